"""The records, queues and files that all the rest shares."""
