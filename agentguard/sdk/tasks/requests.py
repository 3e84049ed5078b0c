"""One request to the daemon and its answer, with no I/O."""

import json
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.sdk.tasks.results import DaemonLostError, TaskError, TaskEvent, TaskInfo

MAX_LOSSES = 20  # connections in a row, before a request that follows tasks gives up

_T = TypeVar("_T")


class Request:
    """A request whose answer is one result. Data frames before it are dropped."""

    def __init__(self, operation: str, **fields: object) -> None:
        self.operation, self._fields = operation, fields
        self.follows = operation in ("wait", "watch", "status")  # it is sent again to the next daemon
        self.done = False
        self.value: Any = None

    def fields(self) -> dict[str, object]:
        return self._fields

    def on_frame(self, kind: int, payload: bytes) -> bytes:
        """Take a frame of the answer, and return what is to be sent back."""
        if kind != frames.MESSAGE:
            self.on_data(kind, payload)
            return b""
        message = _checked(payload)
        if message["event"] != "result":
            return self.on_message(message)
        self.done, self.value = True, message["value"]
        return b""

    def on_data(self, kind: int, payload: bytes) -> None:
        pass

    def on_message(self, message: dict[str, Any]) -> bytes:
        return b""


Exchange = Generator[Request, None, _T]  # each request is complete when the generator goes on


def ask(operation: str, **fields: object) -> Exchange[Any]:
    yield (request := Request(operation, **fields))
    return request.value


def _checked(payload: bytes) -> dict[str, Any]:
    message: dict[str, Any] = json.loads(payload)
    if message["event"] == "error":
        raise TaskError(message["message"], message["fix"], message["status"])
    return message


def task_error(failure: AgentGuardError | OSError) -> TaskError:
    """Convert a failure to connect."""
    if isinstance(failure, OSError):
        return TaskError(f"cannot reach the daemon: {failure.strerror}.", "Run `agentguard doctor`.")
    return TaskError(failure.message, failure.fix, failure.status)


def daemon_lost() -> DaemonLostError:
    return DaemonLostError("the daemon ended before it answered.", "No work is lost. See `agentguard ls`.")


class EventDecoder:
    """Turns the frames of `watch` into events. A snapshot becomes one event for each task and each approval."""

    def __init__(self, names: frozenset[str]) -> None:
        self._names = names
        self._known: set[str] = set()

    def events(self, payload: bytes) -> list[TaskEvent]:
        found = list(self._decode(_checked(payload)))
        for event in found:
            (self._known.discard if event.kind == "removed" else self._known.add)(event.name)
        return [event for event in found if not self._names or event.name in self._names]

    def _decode(self, message: dict[str, Any]) -> Iterator[TaskEvent]:
        match message:
            case {"event": "snapshot", "tasks": tasks, "approvals": approvals}:
                yield from (TaskEvent("removed", name) for name in sorted(self._known - {one["name"] for one in tasks}))
                yield from (TaskEvent("task", one["name"], TaskInfo.of(one)) for one in tasks)
                yield from (TaskEvent("approval", one["task"], approval=one) for one in approvals)
            case {"event": "task", "task": task}:
                yield TaskEvent("task", task["name"], TaskInfo.of(task))
            case {"event": "removed", "name": name}:
                yield TaskEvent("removed", name)
            case {"event": "approval", "approval": approval}:
                yield TaskEvent("approval", approval["task"], approval=approval)
            case {"event": "resolved", "approval": approval, "allowed": allowed, "scope": scope}:
                yield TaskEvent("resolved", approval["task"], approval=approval, allowed=allowed if scope else None)
            case {"event": "alert", "name": name, "alert": alert}:
                yield TaskEvent("alert", name, alert=alert)
