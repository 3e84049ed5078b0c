"""The messages and frames that pass between the client, the daemon and a sandbox."""
