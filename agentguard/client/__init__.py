"""Connects to the daemon, and starts it if none runs. It imports little, since every command waits for it."""
