"""What a task may do.

A *layer* is one TOML file, or the flags. `load` reads and merges layers into a `Policy`, which is
frozen for the life of the task. `hosts` and `network` decide; a decision does no I/O.
"""
