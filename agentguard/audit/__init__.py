"""The audit log: a hash-chained JSON Lines file for each task.

Each *record* has the hash of the one before. A log's *head* is its record count, last hash and size. It is kept
elsewhere, so that truncation can be detected.
"""
