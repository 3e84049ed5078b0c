"""Runs one live task.

Its `TaskRunner` owns the sandbox, the proxy and the `Monitor`, which enforces limits and writes the audit log. A
*viewer* is the client that is attached to its command. An *exec stream* is a byte stream within the guest's channel, to
a process that serves exec requests.
"""
