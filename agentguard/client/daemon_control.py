"""Stops and restarts the daemon, and lets observers connect without undoing a stop.

systemd's socket outlives the daemon, and a connection queued on it starts the next one. So a stop holds the data
directory's lock, as a start does, and an observer connects only while that lock is free. A restart holds it until the
new daemon answers.
"""

import contextlib
import fcntl
import glob
import os
from collections.abc import Callable, Iterator
from typing import Any

from agentguard import paths
from agentguard.client import connection
from agentguard.client.connection import Connection
from agentguard.errors import AgentGuardError

_MAX_LOSSES = 20  # connections in a row that end before their first frame
_MAX_DAEMONS = 4  # that are asked for one result: the export itself may be what ends them


@contextlib.contextmanager
def _locked(data_dir: str, how: int) -> Iterator[int]:
    directory = connection.open_data_dir(data_dir)
    try:
        fcntl.flock(directory, how)
        yield directory
    finally:
        os.close(directory)


def _has_runners(data_dir: str) -> bool:
    """Tell whether a task's runner may be waiting for a daemon to adopt it."""
    return any(glob.iglob("tasks/*/runner.sock", root_dir=data_dir))


def _connect(directory: int, data_dir: str, *, adopt: bool) -> Connection | None:
    """Connect to the running daemon. With `adopt`, start one if there is none and there are runners."""
    link = connection.connect(directory) if connection.is_running(data_dir) else None
    return link or (connection.start_daemon(directory, data_dir) if adopt and _has_runners(data_dir) else None)


def stop(*, if_idle: bool, on_tasks: Callable[[int], None] | None = None) -> int:
    """Stop the daemon and all tasks and return 0, or, with `if_idle`, return the number of tasks that prevent it.

    `on_tasks` is called with the number of tasks that end with the daemon, if any do.
    """
    if not (connection.is_running(data_dir := paths.data_dir(os.environ)) or _has_runners(data_dir)):
        return 0
    with _locked(data_dir, fcntl.LOCK_EX) as directory:
        if not (link := _connect(directory, data_dir, adopt=not if_idle)):
            return 0
        status = link.request("shutdown", if_idle=if_idle).result()
        if if_idle and status["active_tasks"]:
            return int(status["active_tasks"])
        if on_tasks and status["active_tasks"]:
            on_tasks(status["active_tasks"])
        connection.wait_for_end(status["data_dir"])
    return 0


def tasks_in_the_way(status: dict[str, Any]) -> int:
    """Count the tasks that would end if the daemon with this status did."""
    return 0 if status.get("keeps_tasks") else int(status["active_tasks"])


def _why_tasks_end(status: dict[str, Any]) -> str:
    if "keeps_tasks" in status:
        return "its tasks have no scope of their own, so systemd would end them"
    return f"as release {status['version']} it cannot hand its tasks over"


def restart() -> dict[str, Any]:
    """Replace the daemon with one of this release, and return its status. Refuse if that would end a task."""
    with _locked(data_dir := paths.data_dir(os.environ), fcntl.LOCK_EX) as directory:
        if (old := connection.ask_if_running("status")) and (
            old := connection.ask_if_running("shutdown", if_idle=not old.get("keeps_tasks"), keep_tasks=True)
        ):
            if tasks := tasks_in_the_way(old):
                raise AgentGuardError(
                    f"the daemon was not restarted: {_why_tasks_end(old)}, "
                    f"and {tasks} {'is' if tasks == 1 else 'are'} active.",
                    "Try again when they have ended. To stop and export them now: agentguard daemon stop",
                )
            connection.wait_for_end(data_dir)
        link = connection.start_daemon(directory, data_dir)
        status: dict[str, Any] = link.request("status", bus=paths.session_bus(os.environ)).result()
    return status


def reconnect(data_dir: str) -> Connection | None:
    """Wait for a stop or a restart to end, and connect. Start a daemon only if there are runners for it to adopt."""
    if not os.path.isdir(data_dir):
        return None
    for how, adopt in ((fcntl.LOCK_SH, False), (fcntl.LOCK_EX, True)):
        with _locked(data_dir, how) as directory:
            if link := _connect(directory, data_dir, adopt=adopt):
                return link
    return None


def begin_again(operation: str, **fields: object) -> Connection | None:
    """Send a request like `connection.begin`, to the daemon that `reconnect` finds, if any."""
    link = reconnect(paths.data_dir(os.environ))
    return link and link.request(operation, bus=paths.session_bus(os.environ), **fields)


def begin_if_running(operation: str, **fields: object) -> Connection | None:
    """Send a request like `connection.begin`, but return None if no daemon runs or it is being stopped."""
    data_dir, link = paths.data_dir(os.environ), None
    if connection.is_running(data_dir):
        with contextlib.suppress(BlockingIOError), _locked(data_dir, fcntl.LOCK_SH | fcntl.LOCK_NB) as directory:
            link = _connect(directory, data_dir, adopt=False)
    return link and link.request(operation, bus=paths.session_bus(os.environ), **fields)


def follow(operation: str, fields: Callable[[], dict[str, object]]) -> Iterator[tuple[int, bytes]]:
    """Yield the frames of a request's answer. If the daemon ends, send the request to the next, with new `fields`."""
    link: Connection | None = connection.begin(operation, **fields())
    losses = 0
    while link:
        try:
            frame = link.receive()
        except EOFError:
            losses += 1
            link = begin_again(operation, **fields()) if losses <= _MAX_LOSSES else None
        else:
            losses = 0
            yield frame
    raise connection.daemon_gone()


def run_result(name: str) -> dict[str, Any]:
    """Return the last record of a run whose runner has hung up without it. This starts a daemon, to export its work."""
    for _ in range(_MAX_DAEMONS):
        with contextlib.closing(connection.begin("result", name=name)) as link, contextlib.suppress(EOFError):
            record: dict[str, Any] = connection.checked(link.receive()[1])["value"]
            return record
    raise connection.daemon_gone()
