"""Stopping the daemon, and looking on without undoing that.

systemd's socket outlasts the daemon, and a connection that waits there starts the next one. So a stop holds the
data directory's lock, as a start does, and an onlooker connects only while that is free.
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
    """Gives 0 once the daemon has ended, or else how many tasks keep it. `on_tasks` hears how many end with it."""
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
    """As `connection.begin`, but None unless a daemon runs and is not being stopped."""
    if not connection.is_running():
        return None
    with contextlib.suppress(BlockingIOError), _locked(fcntl.LOCK_SH | fcntl.LOCK_NB) as directory:
        # A whole stop may have passed since the first look.
        if connection.is_running() and (link := connection.connect(directory)):
            with contextlib.suppress(ConnectionError):  # noticed by reading
                link.send_message(op=operation, protocol=frames.PROTOCOL, bus=paths.session_bus(os.environ), **fields)
            return link
    return None
