"""The blocking client of the control socket, which also starts the daemon."""

from __future__ import annotations

import _socket  # `socket` itself takes three milliseconds more to import
import os
import struct

from agentguard import __version__, paths
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

STARTER_VARIABLE = "AGENTGUARD_STARTER"  # for `daemon run`: the descriptor on which a client waits

_LOG_BYTES = 1024 * 1024


class Connection(frames.BlockingChannel):
    """One request's connection to the daemon. It closes when it is garbage-collected."""

    def __init__(self, connection: _socket.socket) -> None:
        super().__init__(connection.fileno())
        self.socket = connection

    def close(self) -> None:
        self.socket.close()

    __del__ = close

    def hang_up(self) -> None:
        """Shut the connection down and close it, which ends it even if a forked process has a copy."""
        try:
            self.socket.shutdown(_socket.SHUT_RDWR)
        except OSError:
            pass
        self.close()

    def write(self, data: bytes) -> None:
        """Send data without raising SIGPIPE. A daemon that has gone is noticed by the next read."""
        try:
            self.socket.sendall(data, _socket.MSG_NOSIGNAL)
        except ConnectionError:
            pass

    def request(self, operation: str, **fields: object) -> Connection:
        """Send the request, as `protocol/control.py` describes it, and return this connection."""
        self.write(frames.message({"op": operation, "protocol": frames.PROTOCOL, **fields}))
        return self

    def result(self) -> Any:
        """Return the result of a request that has no other answer, and close the connection."""
        try:
            return answer(self)["value"]
        finally:
            self.close()

    def is_readable(self) -> bool:
        """Tell whether there is input to read, or the daemon has hung up."""
        import select

        poll = select.poll()
        poll.register(self.fd, select.POLLIN)
        return self.has_unread or bool(poll.poll(0))


def daemon_gone() -> AgentGuardError:
    """Return the error for a connection that the daemon has dropped."""
    return AgentGuardError(
        "the daemon ended unexpectedly.", "No work is lost: `agentguard ls` starts a new one, and shows each task."
    )


def connection_lost(name: str) -> AgentGuardError:
    """Return the error for a connection to a task that its runner, or the daemon before it, has dropped."""
    return AgentGuardError(f"the connection to {name} ended unexpectedly.", "No work is lost. See `agentguard ls`.")


def checked(payload: bytes) -> dict[str, Any]:
    """Parse a message from the daemon, and raise AgentGuardError if it reports an error."""
    import json

    fields: dict[str, Any] = json.loads(payload)
    if fields["event"] == "error":
        raise AgentGuardError(fields["message"], fields["fix"], fields["status"])
    return fields


def answer(link: frames.BlockingChannel) -> dict[str, Any]:
    """Receive the daemon's next message, and raise AgentGuardError if it reports an error."""
    import json  # noqa: F401 - now, while the daemon works, and not once it has answered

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


def open_data_dir(path: str | None = None) -> int:
    """Create the data directory if needed, and return a descriptor for it. It must belong to this user."""
    path = path or paths.data_dir(os.environ)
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


def connect(directory: int) -> Connection | None:
    """Connect to the daemon of this data directory. Return None if none is listening."""
    link = Connection(connection := _socket.socket(_socket.AF_UNIX))
    connection.settimeout(None)  # whatever the program has made the default
    try:
        connection.connect(paths.socket_address(directory))
    except (FileNotFoundError, ConnectionRefusedError):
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
    return link


def _is_suspended(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2].startswith(b"T")
    except OSError:
        return False  # it is in another PID namespace


def check_python() -> None:
    """Refuse a Python that was built for a C library of before 2011, as conda's were until 2024."""
    if not hasattr(os, "O_PATH"):
        raise AgentGuardError(
            "this build of Python has no os.O_PATH, without which no jail can be made.",
            "Install agentguard with your system's Python, with uv's, or with conda's 3.12.5 or newer.",
        )


def start_daemon(directory: int, data_dir: str) -> Connection:
    """Start a daemon, unless one listens or systemd does for it, and connect. Locks `directory` until it is closed."""
    import fcntl
    import json
    import subprocess

    from agentguard.util import apparmor

    check_python()
    # Of commands that race, one starts the daemon. The others wait here, and then find it.
    fcntl.flock(directory, fcntl.LOCK_EX)
    if link := connect(directory):
        return link
    log = os.open("daemon.log", os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600, dir_fd=directory)
    if os.fstat(log).st_size > _LOG_BYTES:
        os.ftruncate(log, 0)
    ours, theirs = os.pipe()
    command, env = paths.python_command("agentguard.daemon.main", data_dir, json.dumps({"starter": theirs})), {}
    # AppArmor's profile is tied to the installed command, which the SDK and `python -m agentguard` have not run.
    if apparmor.restricts_namespaces() and (program := apparmor.installed_command()):
        command = [program, "daemon", "run"]
        env = {"XDG_DATA_HOME": os.path.dirname(data_dir), STARTER_VARIABLE: str(theirs)}
        env[paths.TIMEOUT_SCALE_VARIABLE] = os.environ.get(paths.TIMEOUT_SCALE_VARIABLE, "")
    subprocess.Popen(
        command,
        env=env,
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


def begin(operation: str, **fields: object) -> Connection:
    """Send a request, starting the daemon if needed, and return the connection from which to read the answer."""
    directory = open_data_dir()
    try:
        link = connect(directory) or start_daemon(directory, paths.data_dir(os.environ))
    finally:
        os.close(directory)
    return link.request(operation, bus=paths.session_bus(os.environ), **fields)


def ask(operation: str, **fields: object) -> Any:
    """Send a request, starting the daemon if needed, and return its result."""
    return begin(operation, **fields).result()


def is_running(data_dir: str | None = None) -> bool:
    """Tell whether a daemon runs, by testing its lock: under systemd, connecting to the socket would start one."""
    import fcntl

    try:
        with open(os.path.join(data_dir or paths.data_dir(os.environ), "daemon.lock"), "rb") as lock:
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
    return link.request(operation, **fields).result() if link else None
