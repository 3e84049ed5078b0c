"""The per-user daemon.

A *task* is a record in the database and a directory. While it runs it also has a `Session`, which
owns its sandbox and its proxy. `Service` is all that can be asked of the daemon; `control` is that
service's face on the control socket.
"""
