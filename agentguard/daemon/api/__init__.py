"""The daemon's two APIs, the control socket and D-Bus. Both are thin layers over one `App`."""
