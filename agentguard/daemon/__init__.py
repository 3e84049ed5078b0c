"""The per-user daemon.

A *task* is a record in the database and a directory. While it runs it also has a *session*. `Service` starts
and stops tasks, with what is in `live`, `work`, `planning` and `state`. Above it are `actions`, and their `faces`.
"""
