"""What a sandbox sees of the host: the system, the user's tools, and paths that the user named.

`compose` puts the plan together. The lists are data, in `visible.toml`.
"""
