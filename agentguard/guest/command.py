"""Runs the task's command, and serves RPCs and exec streams beside it, until every process has ended."""

from typing import Any

from agentguard.guest import docker, process_tree, rlimits
from agentguard.guest.exec_streams import StreamWorkers
from agentguard.guest.spawn import Streams, spawn
from agentguard.guest.stdio import GuestStdio, child_signals
from agentguard.protocol import frames


def run(link: frames.BlockingChannel, request: dict[str, Any]) -> None:
    """Run the command, relay its streams and report its exit. With no `argv`, only serve exec streams until stopped."""
    streams = Streams(request)
    with child_signals() as wake:
        pid, error = spawn(request, streams) if request["argv"] else (0, 0)
        if error:
            link.send_message(event="unrunnable", errno=error)
            return
        link.send_message(event="started")
        relay = _Command(link, streams, pid, request)
        relay.run(wake)
        leftover_count = rlimits.leftover_processes()
        process_tree.end_all()
        if request.get("docker"):
            docker.stop_engine()
        relay.workers.close()
        relay.finish()
        link.send_message(event="exited", status=relay.status, leftover_count=leftover_count)


class _Command(GuestStdio):
    def __init__(self, link: frames.BlockingChannel, streams: Streams, pid: int, request: dict[str, Any]) -> None:
        super().__init__(link, streams, pid)
        self.workers = StreamWorkers(request, lambda payload: self._unsent.extend(frames.frame(frames.STREAM, payload)))

    def _waits_for(self) -> tuple[list[int], list[int]]:
        return list(self.workers.readers), list(self.workers.writers)

    def _attend(self, readable: list[int]) -> None:
        self.workers.attend(readable)

    def _take(self, kind: int, payload: bytes) -> None:
        if kind == frames.STREAM:
            self.workers.deliver(payload)
        else:
            super()._take(kind, payload)

    def _obey(self, request: dict[str, Any]) -> None:
        if request["op"] == "signal" and not self._pid:
            self.status = 0
        elif request["op"] == "signal" and request.get("everyone"):
            process_tree.send(-1, request["number"])
        elif request["op"] == "open-stream":
            self.workers.open(request["stream"], request["request"])
        elif request["op"] == "end-job":
            process_tree.end(request["job"])
        else:
            super()._obey(request)
