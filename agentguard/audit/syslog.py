"""Copying records to journald or syslog, where the user's own rights cannot change them."""

import asyncio
import socket
from collections import deque

SOCKETS = {"journald": "/run/systemd/journal/socket", "syslog": "/dev/log"}

_MAX_WAITING = 4096
_INFO_OF_A_USER = 14  # syslog's facility and severity


def check(path: str) -> None:
    """Raise OSError if nothing listens on the socket."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        probe.connect(path)


def message(kind: str, task: str, line: bytes) -> bytes:
    """Format a record for syslog or journald. No record or task name has a line break, so none can add a field."""
    if kind == "syslog":
        return b"<%d>agentguard: %s" % (_INFO_OF_A_USER, line.rstrip())
    return b"SYSLOG_IDENTIFIER=agentguard\nPRIORITY=6\nAGENTGUARD_TASK=%s\nMESSAGE=%s" % (task.encode(), line)


class SyslogForwarder:
    """Sends datagrams through a bounded queue, so that a slow receiver never blocks the daemon."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._waiting: deque[bytes] = deque()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._retry: asyncio.TimerHandle | None = None

    def send(self, data: bytes) -> bool:
        """Queue and send a message. Return False if this or an earlier one has been lost."""
        if len(self._waiting) >= _MAX_WAITING:
            return False
        self._waiting.append(data)
        return self._retry is not None or self._flush()

    def _flush(self) -> bool:
        self._retry, all_sent = None, True
        while self._waiting:
            try:
                self._socket.sendto(self._waiting[0], self._path)
            except BlockingIOError:
                self._retry = asyncio.get_running_loop().call_later(0.01, self._flush)
                break
            except OSError:
                all_sent = False
            self._waiting.popleft()
        return all_sent

    def close(self) -> None:
        self._flush()
        if self._retry:
            self._retry.cancel()
        self._socket.close()
