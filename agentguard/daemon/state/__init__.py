"""The daemon's shared state: task records, the database, approvals, events, audit logs and disk space.

A task's *record* is its `Task`. Its *frozen* config is its `TaskConfig`, which is fixed at its start.
"""
