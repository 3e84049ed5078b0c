"""Running the task's command, and all that is asked beside it, until every process has ended."""

import os
from typing import Any

from agentguard.guest import handlers, process_tree, rlimits
from agentguard.guest.exec_streams import ExecWorkers
from agentguard.guest.spawn import Streams, spawn
from agentguard.guest.stdio import GuestStdio, child_signals, forget_child_signals
from agentguard.protocol import frames
from agentguard.util.fds import close_all_but


def run(link: frames.BlockingChannel, request: dict[str, Any]) -> None:
    """With no `argv` there is no command, and the sandbox serves its lanes until it is told to stop."""
    streams = Streams(request)
    with child_signals() as wake:
        pid, error = spawn(request, streams) if request["argv"] else (0, 0)
        if error:
            link.say(event="unrunnable", errno=error)
            return
        link.say(event="started")
        relay = _Command(link, streams, pid, ExecWorkers(request))
        relay.run(wake)
        crowd = rlimits.leftover_processes()
        process_tree.end_all()
        relay.finish()
        link.say(event="exited", status=relay.status, crowd=crowd)


class _Command(GuestStdio):
    def __init__(self, link: frames.BlockingChannel, streams: Streams, pid: int, lanes: ExecWorkers) -> None:
        super().__init__(link, streams, pid)
        self._lanes = lanes

    def _waits_for(self) -> tuple[list[int], list[int]]:
        return self._lanes.waits_for()

    def _attend(self, readable: list[int]) -> None:
        self._unsent += self._lanes.carry(readable)

    def _take(self, kind: int, payload: bytes) -> None:
        if kind == frames.LANE:
            self._lanes.deliver(payload)
        else:
            super()._take(kind, payload)

    def _obey(self, request: dict[str, Any]) -> None:
        if request["op"] == "signal" and not self._pid:
            self.status = 0
        elif request["op"] == "signal" and request.get("everyone"):
            process_tree.send(-1, request["number"])
        elif request["op"] == "aside":
            self._close_outputs(frames.ASIDE)
            self._streams.outputs[_answer_aside(request["request"])] = frames.ASIDE
        elif request["op"] == "open-lane":
            self._unsent += self._lanes.open(request["lane"])
        elif request["op"] == "widen-lane":
            self._lanes.widen(request["lane"], request["bytes"])
        elif request["op"] == "end-family":
            process_tree.end(request["family"])
        else:
            super()._obey(request)


def _answer_aside(request: dict[str, Any]) -> int:
    """In a process of its own, so that the command's streams keep flowing. Returns where to read the answer."""
    ours, theirs = os.pipe()
    if _fork() == 0:
        try:
            forget_child_signals()
            close_all_but(theirs)
            handlers.answer(frames.BlockingChannel(theirs), request)
        finally:
            os._exit(0)
    os.close(theirs)
    os.set_blocking(ours, False)
    return ours


def _fork() -> int | None:
    """A task at its limit gets an empty answer, and goes on."""
    try:
        return os.fork()
    except OSError:
        return None
