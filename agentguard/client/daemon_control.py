"""Stops the daemon, and lets observers connect without starting it again.

systemd's socket outlives the daemon, and a connection queued on it starts the next one. So a stop holds the data
directory's lock, as a start does, and an observer connects only while that lock is free.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from typing import Any

from agentguard import paths
from agentguard.client import connection
from agentguard.protocol import frames


@contextlib.contextmanager
def _locked(how: int) -> Iterator[int]:
    directory = connection.open_data_dir()
    try:
        fcntl.flock(directory, how)
        yield directory
    finally:
        os.close(directory)


def stop(*, if_idle: bool, on_tasks: Callable[[int], None] | None = None) -> int:
    """Stop the daemon and return 0, or, with `if_idle`, return the number of active tasks that prevent it.

    `on_tasks` is called with the number of tasks that end with the daemon, if any do.
    """
    if not connection.is_running():
        return 0
    with _locked(fcntl.LOCK_EX):
        if not (status := connection.ask_if_running("shutdown", if_idle=if_idle)):
            return 0
        if if_idle and status["active_tasks"]:
            return int(status["active_tasks"])
        if on_tasks and status["active_tasks"]:
            on_tasks(status["active_tasks"])
        connection.wait_for_end(status["data_dir"])
    return 0


def look(operation: str, **fields: Any) -> frames.BlockingChannel | None:
    """Send a request like `connection.begin`, but return None if no daemon runs or it is being stopped."""
    if not connection.is_running():
        return None
    with contextlib.suppress(BlockingIOError), _locked(fcntl.LOCK_SH | fcntl.LOCK_NB) as directory:
        # The daemon may have been stopped since the first check.
        if connection.is_running() and (link := connection.connect(directory)):
            with contextlib.suppress(ConnectionError):  # noticed by reading
                link.send_message(op=operation, protocol=frames.PROTOCOL, bus=paths.session_bus(os.environ), **fields)
            return link
    return None
