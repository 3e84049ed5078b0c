"""The requests that the guest answers at one go, when no command runs or beside one that does."""

from collections.abc import Callable
from typing import Any

from agentguard.guest import checkout, checkpoint, export, home, sync
from agentguard.guest.untouched import Mark
from agentguard.wire import Link

_Handler = Callable[[Link, dict[str, Any]], None]
_PREPARED = Mark()


def _prepare(link: Link, request: dict[str, Any]) -> None:
    checkout.prepare(request)
    if "restore" in request:  # a fork
        checkpoint.set_back(link, {**request, "running": False})
    elif request["mark"]:
        _PREPARED.set(request["workspace"]["worktree"], request["workspace"]["scratch"])
    link.say(event="prepared")


def _unless_untouched(handler: _Handler) -> _Handler:
    def answer(link: Link, request: dict[str, Any]) -> None:
        if _PREPARED.holds(request["workspace"]["worktree"]):
            link.say(event="exported", tip=request["workspace"]["base"], left=[])
        else:
            handler(link, request)

    return answer


HANDLERS: dict[str, _Handler] = {
    "prepare": _prepare,
    "checkpoint": _unless_untouched(checkpoint.take),
    "restore": checkpoint.restore,
    "spare": checkout.make_spare,
    "reopen": checkout.reopen,
    "export": _unless_untouched(export.export),
    "sync": sync.sync,
    "home": home.replace,
}


def report_failure(link: Link, error: OSError) -> None:
    link.say(event="failed", reason=str(error)[-2000:])


def answer(link: Link, request: dict[str, Any]) -> None:
    try:
        HANDLERS[request["op"]](link, request)
    except OSError as error:
        report_failure(link, error)
