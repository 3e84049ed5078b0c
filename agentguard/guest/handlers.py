"""Handlers for one-shot requests, which the guest answers while no command runs, or as an RPC beside one."""

from collections.abc import Callable
from typing import Any

from agentguard.guest import checkout, checkpoint, commits, export, home, memory, sync
from agentguard.protocol.frames import BlockingChannel

_Handler = Callable[[BlockingChannel, dict[str, Any]], None]


def _prepare(link: BlockingChannel, request: dict[str, Any]) -> None:
    failed = checkout.prepare(request)
    if "restore" in request:  # a fork
        checkpoint.restore_worktree(link, {**request, "running": False})
    if request.get("project_files"):
        memory.add_project_files(request["workspace"], request["project_files"])
    link.send_message(event="prepared", failed_filters=[name[:255] for name in failed[:200]])


HANDLERS: dict[str, _Handler] = {
    "prepare": _prepare,
    "checkpoint": checkpoint.take,
    "restore": checkpoint.restore,
    "spare": checkout.make_spare,
    "reopen": checkout.reopen,
    "export": export.export,
    "export-commits": commits.export,
    "fast-forward": commits.fast_forward,
    "rebase": commits.rebase,
    "sync": sync.sync,
    "home": home.replace,
    "memory": memory.report,
}


def report_failure(link: BlockingChannel, error: OSError) -> None:
    link.send_message(
        event="failed", reason=str(error)[-2000:], unchanged=isinstance(error, checkpoint.RestoreRefusedError)
    )


def answer(link: BlockingChannel, request: dict[str, Any]) -> None:
    try:
        HANDLERS[request["op"]](link, request)
    except OSError as error:
        report_failure(link, error)
