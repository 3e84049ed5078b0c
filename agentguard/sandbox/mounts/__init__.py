"""Decides what a sandbox sees of the host: the system, the user's tools, and paths that the user named.

`builder` puts the SandboxSpec together. The lists of paths are data, in `visible.toml`.
"""
