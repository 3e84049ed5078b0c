"""The guest: the code that runs inside every sandbox. It uses only the standard library, and is not trusted.

`init` is process 1. It takes requests from the daemon over one byte stream, the channel: make the worktree
(`checkout`), run the command (`command`), send the work out as a git pack (`export`), update its refs (`sync`). Beside
the command it keeps exec streams, each served by a process (`exec_worker`) that runs further commands, reads and writes
files, or keeps an interpreter (`repl`). A job is all the processes that one such request starts. The guest shares no
file with the daemon, and imports nothing once it runs, since Python's own files may no longer be mounted by then.
"""
