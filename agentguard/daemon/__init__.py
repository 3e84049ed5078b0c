"""The per-user daemon.

A *task* is a record in the database and a directory. While it runs it also has a `TaskRunner`. `TaskManager` starts and
stops tasks, using `planning`, `export` and `state`. Above it, `operations` handles requests, `watchers` does background
work, and `api` serves the control socket and D-Bus.
"""
