"""The jail back end: namespaces, an empty root, Landlock and seccomp, on the host's kernel.

The modules here run in the daemon. Those in `child` run in the launcher, from which each jail is forked.
"""
