"""The runner: the process that keeps one task's sandbox, terminal, proxy and limits, and only that task's secrets.

`task_runner.run_task` is its whole life. A *viewer* is the client that is attached to its command. An *exec stream* is
a byte stream within the guest's channel, to a process that serves exec requests.
"""
