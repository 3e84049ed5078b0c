"""Runs git on the host, and gives each task its history and git config.

The *repository* is the user's. Its *mirror* is the daemon's cache of packs of what its refs reach. A task's *history*
is a bare repository of hard links to those packs, which the task can only read.
"""
