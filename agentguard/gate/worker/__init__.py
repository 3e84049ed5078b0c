"""The gate's worker: the jailed process that parses a task's objects, with git and libgit2.

It has no secret and no network, and can write only to its own `/tmp`. The daemon never imports this package: it talks
to it through `gate.worker_client`, and takes every answer as hostile.
"""
