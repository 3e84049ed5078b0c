"""Serves the D-Bus interface `org.agentguard.Daemon1`."""

import asyncio
import functools
from collections.abc import Iterable
from typing import Any

from dbus_fast import ArgDirection, DBusError, ErrorType, Message, MessageFlag, MessageType, introspection
from dbus_fast.service import ServiceInterface

from agentguard.daemon.api.dbus import variants
from agentguard.daemon.api.dbus.connection import BusConnection
from agentguard.daemon.api.dbus.errors import AccessDeniedError, kind_of
from agentguard.daemon.api.dbus.methods import METHODS, Method, MethodCall, arguments
from agentguard.daemon.api.dispatch import Dispatcher
from agentguard.daemon.api.errors import failure_of
from agentguard.errors import AgentGuardError
from agentguard.protocol import events

NAME = "org.agentguard.Daemon1"
PATH = "/org/agentguard/Daemon1"

_SIGNALS = {
    "TaskChanged": arguments("a{sv} task"),
    "TaskRemoved": arguments("s name"),
    "ApprovalRequested": arguments("a{sv} approval"),
    "ApprovalChanged": arguments("a{sv} approval"),
    "ApprovalResolved": arguments("s id, b allowed"),
    "NetworkActivity": arguments("s task, a{sv} activity"),
    "Alert": arguments("s task, a{sv} alert"),
}


def _signal(event: events.DaemonEvent) -> tuple[str, list[object]] | None:
    """Return the name and the arguments of an event's signal, if it has one."""
    match event:
        case events.TaskChanged():
            return "TaskChanged", [event.task]
        case events.TaskRemoved():
            return "TaskRemoved", [event.name]
        case events.ApprovalChanged():
            return "ApprovalRequested" if event.new else "ApprovalChanged", [event.approval]
        case events.ApprovalResolved():
            return "ApprovalResolved", [event.id, event.allowed]
        case events.NetworkActivity():
            return "NetworkActivity", [event.name, event.activity]
        case events.AlertRaised():
            return "Alert", [event.name, event.alert]
    return None


def _described(named: dict[str, str], direction: ArgDirection = ArgDirection.OUT) -> list[introspection.Arg]:
    return [introspection.Arg(signature, direction, name) for name, signature in named.items()]


def _body(named: dict[str, str], given: Iterable[object]) -> tuple[str, list[Any]]:
    return "".join(named.values()), [variants.typed(*pair) for pair in zip(named.values(), given, strict=True)]


class _Description(ServiceInterface):
    """Describes the interface for introspection only: dbus-fast's dispatch would not tell a method who calls it."""

    def introspect(self) -> introspection.Interface:
        methods = [
            introspection.Method(name, _described(method.takes, ArgDirection.IN), _described(method.gives))
            for name, method in METHODS.items()
        ]
        signals = [introspection.Signal(name, _described(named)) for name, named in _SIGNALS.items()]
        return introspection.Interface(NAME, methods, signals)


class DBusService:
    """Dispatches method calls from the daemon's own user, and emits the daemon's events as signals."""

    def __init__(self, link: BusConnection, dispatcher: Dispatcher) -> None:
        self._link = link
        self._dispatcher = dispatcher
        self._calls: set[asyncio.Task[None]] = set()
        link.bus.export(PATH, _Description(NAME))
        link.bus.add_message_handler(self._on_message)

    def on_event(self, event: events.DaemonEvent) -> None:
        if signal := _signal(event):
            name, values = signal
            self._link.send(Message.new_signal(PATH, NAME, name, *_body(_SIGNALS[name], values)))

    def _on_message(self, message: Message) -> bool:
        if message.message_type != MessageType.METHOD_CALL or message.path != PATH:
            return False
        if message.interface not in (NAME, None) or not (method := METHODS.get(message.member or "")):
            return False
        if message.signature != (wanted := "".join(method.takes.values())):
            raise DBusError(ErrorType.INVALID_ARGS, f"{message.member} takes ({wanted}), not ({message.signature}).")
        # It is carried through even if the caller or the bus goes: a merge is not left half done.
        self._calls.add(call := asyncio.create_task(self._answer(message, method)))
        call.add_done_callback(self._calls.discard)
        return True

    async def _answer(self, message: Message, method: Method) -> None:
        try:
            reply = Message.new_method_return(message, *await self._carry_out(message, method))
        except Exception as error:
            reply = _error(message, failure_of(error, self._dispatcher.app.manager.data_dir))
        if not message.flags & MessageFlag.NO_REPLY_EXPECTED:
            self._link.send(reply)

    async def _carry_out(self, message: Message, method: Method) -> tuple[str, list[Any]]:
        sender = message.sender or ""
        try:
            is_the_user = await self._link.is_the_user(sender)
        except DBusError:
            is_the_user = False  # it has left, so nobody can say who it was
        if not is_the_user:
            raise AccessDeniedError("the daemon serves only its own user.")
        call = MethodCall(self._dispatcher, functools.partial(self._process_of, sender))
        result = await method.function(call, *variants.plain(message.body))
        return _body(method.gives, result if len(method.gives) > 1 else [result][: len(method.gives)])

    async def _process_of(self, sender: str) -> int | None:
        try:
            return await self._link.process_of(sender)
        except DBusError:
            return None

    async def finish(self) -> None:
        """Wait up to a second for open calls to be answered."""
        if self._calls:
            await asyncio.wait(self._calls, timeout=1)


def _error(call: Message, failure: AgentGuardError) -> Message:
    words = f"{failure.message}\nFix: {failure.fix}" if failure.fix else failure.message
    return Message.new_error(call, f"{NAME}.Error.{kind_of(failure)}", variants.text(words))
