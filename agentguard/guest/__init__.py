"""What runs inside every sandbox. Standard library only, and trusted with nothing.

`init` is process 1. It takes requests from the daemon over one byte stream: make the worktree
(`checkout`), run the command (`command`), send the work out as a git pack (`export`), move its refs
(`sync`). Beside the command it keeps `lanes`, each a process (`worker`) that runs further commands, reads
and writes files, or keeps a Python interpreter. It shares no file with the daemon, and imports nothing once
it runs, since Python's own files may be out of sight by then.
"""
