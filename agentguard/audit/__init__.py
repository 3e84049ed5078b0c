"""The audit log: a file of JSON Lines for each task, in which each *record* has the hash of the one before.

A log's *head* says how far it has come, and is kept elsewhere, so that a cut tail shows.
"""
