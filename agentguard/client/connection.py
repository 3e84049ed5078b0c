"""Sends requests to the daemon over its control socket."""

from __future__ import annotations

import _socket  # `socket` itself takes three milliseconds more to import
import json
import os
import struct

from agentguard import __version__, paths
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_LOG_BYTES = 1024 * 1024


def daemon_gone() -> AgentGuardError:
    """Return the error for a connection that the daemon has dropped."""
    return AgentGuardError(
        "the daemon ended unexpectedly, and its sandboxes with it.",
        "No work is lost: run `agentguard ls`, and a new daemon exports it.",
    )


def checked(payload: bytes) -> dict[str, Any]:
    """Parse a message from the daemon, and raise AgentGuardError if it reports an error."""
    fields: dict[str, Any] = json.loads(payload)
    if fields["event"] == "error":
        raise AgentGuardError(fields["message"], fields["fix"], fields["status"])
    return fields


def answer(link: frames.BlockingChannel) -> dict[str, Any]:
    """Receive the daemon's next message, and raise AgentGuardError if it reports an error."""
    try:
        return checked(link.receive()[1])
    except EOFError:
        raise daemon_gone() from None


def data_frames(link: frames.BlockingChannel) -> Iterator[tuple[int, bytes]]:
    """Yield the data frames that come before a request's result."""
    try:
        while (frame := link.receive())[0] != frames.MESSAGE:
            yield frame
    except EOFError:
        raise daemon_gone() from None
    checked(frame[1])


def caller() -> dict[str, Any]:
    """Return this process's working directory, environment and umask, so that the daemon can act on its behalf."""
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise AgentGuardError("the working directory has been deleted.", "Change into another.") from None
    os.umask(umask := os.umask(0))
    return {"cwd": cwd, "env": dict(os.environ), "umask": umask}


def open_data_dir() -> int:
    """Create the data directory if needed, and return a descriptor for it. It must belong to this user."""
    path = paths.data_dir(os.environ)
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise AgentGuardError(
            f"cannot use {path}: {error.strerror}.", "Set XDG_DATA_HOME to a directory of yours."
        ) from None
    if os.fstat(directory).st_uid != os.getuid():
        raise AgentGuardError(f"{path} belongs to another user.", "Set HOME or XDG_DATA_HOME to a directory of yours.")
    return directory


def connect(directory: int) -> frames.BlockingChannel | None:
    """Connect to the daemon of this data directory. Return None if none is listening."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(paths.socket_address(directory))
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    # Check the peer's uid, since a request carries the caller's environment, which may hold API keys.
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))
    if uid != os.getuid():
        raise AgentGuardError(
            "another user holds the control socket.", f"Check who can write to {paths.data_dir(os.environ)}."
        )
    if _is_suspended(pid):
        raise AgentGuardError(
            f"the daemon, process {pid}, is suspended by a signal and cannot answer.", f"Let it go on: kill -CONT {pid}"
        )
    return frames.BlockingChannel(connection.detach())


def _is_suspended(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2].startswith(b"T")
    except OSError:
        return False  # it is in another PID namespace


def _start_daemon(directory: int) -> frames.BlockingChannel:
    import fcntl
    import subprocess

    data_dir = paths.data_dir(os.environ)
    # Of commands that race, one starts the daemon. The others wait here, and then find it.
    fcntl.flock(directory, fcntl.LOCK_EX)
    if link := connect(directory):
        return link
    log = os.open("daemon.log", os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600, dir_fd=directory)
    if os.fstat(log).st_size > _LOG_BYTES:
        os.ftruncate(log, 0)
    ours, theirs = os.pipe()
    subprocess.Popen(
        paths.python_command("agentguard.daemon.main", data_dir, json.dumps({"starter": theirs})),
        env={},
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        pass_fds=[theirs],
        start_new_session=True,
    ).returncode = 0  # never waited for: it outlives us
    os.close(theirs)
    os.close(log)
    try:
        checked(frames.BlockingChannel(ours).receive()[1])
    except EOFError:
        pass
    finally:
        os.close(ours)
    if link := connect(directory):
        return link
    raise AgentGuardError("the daemon did not start.", f"The reason is in {data_dir}/daemon.log.")


def _send(link: frames.BlockingChannel, operation: str, fields: dict[str, object]) -> frames.BlockingChannel:
    try:
        link.send_message(op=operation, protocol=frames.PROTOCOL, **fields)
    except ConnectionError:
        raise daemon_gone() from None
    return link


def begin(operation: str, **fields: object) -> frames.BlockingChannel:
    """Send a request, starting the daemon if needed, and return the channel from which to read the answer."""
    fields["bus"] = paths.session_bus(os.environ)
    directory = open_data_dir()
    try:
        return _send(connect(directory) or _start_daemon(directory), operation, fields)
    finally:
        os.close(directory)


def _result(link: frames.BlockingChannel) -> Any:
    try:
        return answer(link)["value"]
    finally:
        os.close(link.fd)


def ask(operation: str, **fields: object) -> Any:
    """Send a request, starting the daemon if needed, and return its result."""
    return _result(begin(operation, **fields))


def is_running() -> bool:
    """Tell whether a daemon runs, by testing its lock: under systemd, connecting to the socket would start one."""
    import fcntl

    try:
        with open(os.path.join(paths.data_dir(os.environ), "daemon.lock"), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return True  # locked, or unknown, in which case connecting will report why
    return False


def wait_for_end(data_dir: str) -> None:
    """Block until the daemon has exited."""
    import fcntl

    with open(os.path.join(data_dir, "daemon.lock"), "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)  # free when the daemon has ended


def other_release() -> str | None:
    """Return the running daemon's version if it differs from ours, and otherwise None."""
    try:
        with open(os.path.join(paths.data_dir(os.environ), "daemon.lock"), "rb", buffering=0) as lock:
            release = lock.read(64).decode(errors="replace")
    except OSError:
        return None
    return release if release not in ("", __version__) and is_running() else None


def ask_if_running(operation: str, **fields: object) -> Any:
    """Send a request and return its result, or None if no daemon runs. Start none, and create no directory."""
    if not is_running():
        return None
    directory = open_data_dir()
    try:
        link = connect(directory)
    finally:
        os.close(directory)
    return _result(_send(link, operation, fields)) if link else None
