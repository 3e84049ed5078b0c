"""The bridge between an editor and agents in tasks, by version 1 of the Agent Client Protocol.

The editor talks only to the bridge (`server`). Each of its sessions is a task (`session`), whose agent is hostile.
No message is passed on as it came: each is built again from an allowlist (`from_agent`, `from_editor`).
"""
