"""The control socket and D-Bus: two thin faces of one service."""
