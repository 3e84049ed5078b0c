"""Runs the task's command, and serves RPCs and exec streams beside it, until every process has ended."""

import os
from typing import Any

from agentguard.guest import handlers, process_tree, rlimits
from agentguard.guest.exec_streams import ExecWorkers
from agentguard.guest.spawn import Streams, spawn
from agentguard.guest.stdio import GuestStdio, child_signals, forget_child_signals
from agentguard.protocol import frames
from agentguard.util.fds import close_all_but


def run(link: frames.BlockingChannel, request: dict[str, Any]) -> None:
    """Run the command, relay its streams and report its exit. With no `argv`, only serve exec streams until stopped."""
    streams = Streams(request)
    with child_signals() as wake:
        pid, error = spawn(request, streams) if request["argv"] else (0, 0)
        if error:
            link.send_message(event="unrunnable", errno=error)
            return
        link.send_message(event="started")
        relay = _Command(link, streams, pid, ExecWorkers(request))
        relay.run(wake)
        leftover_count = rlimits.leftover_processes()
        process_tree.end_all()
        relay.finish()
        link.send_message(event="exited", status=relay.status, leftover_count=leftover_count)


class _Command(GuestStdio):
    def __init__(self, link: frames.BlockingChannel, streams: Streams, pid: int, exec_streams: ExecWorkers) -> None:
        super().__init__(link, streams, pid)
        self._exec_streams = exec_streams

    def _waits_for(self) -> tuple[list[int], list[int]]:
        return self._exec_streams.waits_for()

    def _attend(self, readable: list[int]) -> None:
        self._unsent += self._exec_streams.carry(readable)

    def _take(self, kind: int, payload: bytes) -> None:
        if kind == frames.EXEC_STREAM:
            self._exec_streams.deliver(payload)
        else:
            super()._take(kind, payload)

    def _obey(self, request: dict[str, Any]) -> None:
        if request["op"] == "signal" and not self._pid:
            self.status = 0
        elif request["op"] == "signal" and request.get("everyone"):
            process_tree.send(-1, request["number"])
        elif request["op"] == "rpc":
            self._close_outputs(frames.RPC)
            self._streams.outputs[_answer_rpc(request["request"])] = frames.RPC
        elif request["op"] == "open-stream":
            self._unsent += self._exec_streams.open(request["exec_stream"])
        elif request["op"] == "credit":
            self._exec_streams.grant_credit(request["exec_stream"], request["bytes"])
        elif request["op"] == "end-job":
            process_tree.end(request["job"])
        else:
            super()._obey(request)


def _answer_rpc(request: dict[str, Any]) -> int:
    """Answer an RPC in a child process, so that the command's streams keep flowing. Return the pipe with the answer."""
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
    """Fork, or return None if that fails: a task at its process limit then gets an empty answer and keeps running."""
    try:
        return os.fork()
    except OSError:
        return None
