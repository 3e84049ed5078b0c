"""Talking to the daemon, and starting it when there is none. Imports little: every command waits for it."""
