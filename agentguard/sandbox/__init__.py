"""Builds sandboxes.

A `SandboxSpec` says what a sandbox contains, as data. A `Backend` starts a sandbox from it, with the guest running
inside, and returns a `SandboxHandle`. `mounts` builds the spec, which is the same for every back end.
"""
