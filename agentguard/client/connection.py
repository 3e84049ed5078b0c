"""A connection to the control socket."""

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
    return AgentGuardError(
        "the daemon ended unexpectedly, and its sandboxes with it.",
        "No work is lost: run `agentguard ls`, and a new daemon exports it.",
    )


def checked(payload: bytes) -> dict[str, Any]:
    """A message from the daemon. One that tells of an error is raised."""
    fields: dict[str, Any] = json.loads(payload)
    if fields["event"] == "error":
        raise AgentGuardError(fields["message"], fields["fix"], fields["status"])
    return fields


def answer(link: frames.BlockingChannel) -> dict[str, Any]:
    try:
        return checked(link.receive()[1])
    except EOFError:
        raise daemon_gone() from None


def data_frames(link: frames.BlockingChannel) -> Iterator[tuple[int, bytes]]:
    """The data that comes before a request's result."""
    try:
        while (frame := link.receive())[0] != frames.MESSAGE:
            yield frame
    except EOFError:
        raise daemon_gone() from None
    checked(frame[1])


def caller() -> dict[str, Any]:
    """What the daemon must know of us to act as we would."""
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise AgentGuardError("the working directory has been deleted.", "Change into another.") from None
    os.umask(umask := os.umask(0))
    return {"cwd": cwd, "env": dict(os.environ), "umask": umask}


def open_data_dir() -> int:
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
    """To the daemon of this data directory, if there is one."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(paths.socket_address(directory))
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    # A request carries the caller's variables, keys among them.
    if struct.unpack("iII", connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))[1] != os.getuid():
        raise AgentGuardError(
            "another user holds the control socket.", f"Check who can write to {paths.data_dir(os.environ)}."
        )
    return frames.BlockingChannel(connection.detach())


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
    """Send a request, to a new daemon if need be. The answer is the caller's to read."""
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
    return _result(begin(operation, **fields))


def is_running() -> bool:
    """Told by the daemon's lock, since under systemd a look at its socket would start it."""
    import fcntl

    try:
        with open(os.path.join(paths.data_dir(os.environ), "daemon.lock"), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return True  # or it cannot be told, and connecting will say why
    return False


def wait_for_end(data_dir: str) -> None:
    import fcntl

    with open(os.path.join(data_dir, "daemon.lock"), "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)  # free when the daemon has ended


def other_release() -> str | None:
    """The running daemon's release, if it is not ours."""
    try:
        with open(os.path.join(paths.data_dir(os.environ), "daemon.lock"), "rb", buffering=0) as lock:
            release = lock.read(64).decode(errors="replace")
    except OSError:
        return None
    return release if release not in ("", __version__) and is_running() else None


def ask_if_running(operation: str, **fields: object) -> Any:
    """None if there is no daemon. Starts none, and makes no directory."""
    if not is_running():
        return None
    directory = open_data_dir()
    try:
        link = connect(directory)
    finally:
        os.close(directory)
    return _result(_send(link, operation, fields)) if link else None
