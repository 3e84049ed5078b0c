"""The jail: namespaces, an empty root, Landlock and seccomp, on the host's kernel.

`backend` runs in the daemon. Everything else runs in the `launcher`, from which each jail is forked.
"""
