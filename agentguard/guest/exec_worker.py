"""An exec stream's worker, which serves requests in turn. It is a fork of process 1, and likewise not dumpable."""

import contextlib
import errno
import os
import select
import signal
from typing import Any

from agentguard.guest import file_access, process_tree
from agentguard.guest.repl import Repl
from agentguard.guest.spawn import Streams, spawn
from agentguard.guest.stdio import GuestStdio, child_signals
from agentguard.protocol import frames

# Signals that stopping the task, or a script's `pkill python`, sends to every process. They get a handler, since
# commands would inherit SIG_IGN.
_OUTLIVED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGPIPE)


def serve(link: frames.BlockingChannel, task: dict[str, Any]) -> None:
    os.setsid()  # so that it can have a terminal of its own
    os.umask(task["umask"])
    for number in _OUTLIVED:
        signal.signal(number, lambda *_: None)
    with child_signals() as wake:
        cells = Repl(link, wake)
        while True:
            cells.idle()
            request = {**task, "terminal": None, "more_env": {}, **link.receive_message()}
            try:
                if request["op"] == "exec":
                    _execute(link, request, wake)
                elif request["op"] in ("python", "javascript"):
                    cells.run(request)
                # Anything else was meant for a command that has ended since.
                elif request["op"] in file_access.HANDLERS:
                    file_access.HANDLERS[request["op"]](link, os.path.join(task["cwd"], request["path"]), request)
            except ConnectionError:
                raise
            except OSError as error:
                link.send_message(event="refused", errno=error.errno or errno.EIO)


def _execute(link: frames.BlockingChannel, request: dict[str, Any], wake: int) -> None:
    if request["directory"]:
        request["cwd"] = os.path.normpath(os.path.join(request["cwd"], request["directory"]))
        os.close(os.open(request["cwd"], os.O_PATH | os.O_DIRECTORY))
        request["more_env"]["PWD"] = request["cwd"]
    with contextlib.closing(Streams(request)) as streams:
        pid, error = spawn(request, streams)
        if error:
            link.send_message(event="unrunnable", errno=error)
            return
        relay = GuestStdio(link, streams, pid)
        try:
            relay.run(wake)
        except (EOFError, ConnectionError):
            process_tree.send(-pid, signal.SIGKILL)
            process_tree.end(request["job"])
            raise
        relay.finish()
        if left := [fd for fd in streams.outputs if fd != streams.master]:
            _discard_in_a_fork(link, left)
        link.send_message(event="exited", status=relay.status)


def _discard_in_a_fork(link: frames.BlockingChannel, pipes: list[int]) -> None:
    """Drain `pipes` in a child, so that a process left behind, such as a server, does not die of SIGPIPE."""
    with contextlib.suppress(OSError):
        if os.fork() == 0:
            try:
                os.close(link.fd)
                while pipes:
                    for fd in select.select(pipes, [], [])[0]:
                        if not os.read(fd, frames.CHUNK):
                            pipes.remove(fd)
            finally:
                os._exit(0)
