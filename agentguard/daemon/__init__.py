"""The per-user daemon.

A *task* is a record in the database and a directory. While it runs it also has a `Session`, which
owns its sandbox and its proxy. `Service` starts and stops tasks; `Review`, `Cleanup` and `Policies`
do the rest of what can be asked. `control` and `viewing` are their face on the control socket.
"""
