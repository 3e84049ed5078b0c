"""Shows open approvals as desktop notifications, and takes their buttons as answers."""

import asyncio
import collections
import contextlib
import logging
from typing import NamedTuple

from dbus_fast import DBusError, Message, MessageType, Variant

from agentguard.daemon.api.dbus.connection import DRIVER, BusConnection
from agentguard.daemon.api.dbus.notification_text import notice
from agentguard.daemon.state.approvals import Approval, Approvals
from agentguard.errors import AgentGuardError
from agentguard.protocol.events import ApprovalChanged, ApprovalResolved, DaemonEvent

SERVER = "org.freedesktop.Notifications"
MAX_SHOWN = 3  # of one task at a time
_NEVER_EXPIRES = 0

_log = logging.getLogger(__name__)


class _Shown(NamedTuple):
    server: str  # its unique name, which the bus vouches for and never gives out again
    number: int
    answers: tuple[str, ...]


def _topic(approval: Approval) -> str:
    """Return the key of an approval's notification. All of a task's held files share one."""
    return f"held:{approval.task}" if approval.question.kind == "release" else approval.id


class Notifier:
    """Keeps the desktop's notifications in step with the approval queue."""

    def __init__(self, link: BusConnection, approvals: Approvals) -> None:
        self._link = link
        self._approvals = approvals
        self._shown: dict[str, _Shown] = {}
        self._already_shown: set[str] = set()  # so that no task can make one pop up again and again
        self._changed = asyncio.Event()
        self._answering: set[asyncio.Task[None]] = set()

    async def listen(self) -> None:
        """Subscribe to button presses, and to changes of the notification server."""
        self._link.bus.add_message_handler(self._on_message)
        for rule in (
            f"sender='{SERVER}',interface='{SERVER}',member='ActionInvoked'",
            f"sender='{DRIVER}',member='NameOwnerChanged',arg0='{SERVER}'",
        ):
            await self._link.call(DRIVER, "AddMatch", "s", f"type='signal',{rule}")

    def on_event(self, event: DaemonEvent) -> None:
        if isinstance(event, ApprovalChanged | ApprovalResolved):
            self._changed.set()

    async def keep_showing(self) -> None:
        """Update the notifications whenever the approvals change, until cancelled."""
        while True:
            self._changed.clear()
            # With no notification server, the other ways to answer are still there.
            with contextlib.suppress(DBusError, OSError):
                await self._bring_up_to_date()
            await self._changed.wait()

    async def _bring_up_to_date(self) -> None:
        topics = {_topic(approval): approval for approval in self._approvals.pending() if approval.notify}
        self._already_shown &= topics.keys()
        wanted, of_task = {}, collections.Counter[str]()
        for topic, approval in topics.items():
            if of_task[approval.task] < MAX_SHOWN and (topic in self._shown or topic not in self._already_shown):
                of_task[approval.task] += 1
                wanted[topic] = approval
        for topic in self._shown.keys() - wanted.keys():
            self._close(topic)
        for topic, approval in wanted.items():
            if topic not in self._already_shown:
                await self._show(topic, approval)

    async def _show(self, topic: str, approval: Approval) -> None:
        can = await self._link.call(SERVER, "GetCapabilities")
        if can.signature != "as":
            return
        text = notice(approval, markup="body-markup" in can.body[0], buttons={"actions", "body"} <= set(can.body[0]))
        # The key names the question, in case the server gives its number to another notification.
        actions = [word for answer, label in text.buttons.items() for word in (f"{topic}-{answer}", label)]
        hints = {"urgency": Variant("y", 1)}
        words = ("agentguard", 0, "dialog-question", text.summary, text.body, actions, hints, _NEVER_EXPIRES)
        reply = await self._link.call(SERVER, "Notify", "susssasa{sv}i", *words)
        self._already_shown.add(topic)
        if reply.signature == "u":
            self._shown[topic] = _Shown(reply.sender or "", reply.body[0], tuple(text.buttons))

    def _close(self, topic: str) -> None:
        if shown := self._shown.pop(topic, None):
            path = "/" + SERVER.replace(".", "/")
            self._link.send(
                Message(shown.server, path, SERVER, "CloseNotification", signature="u", body=[shown.number])
            )

    def _on_message(self, message: Message) -> None:
        if message.message_type != MessageType.SIGNAL:
            return
        # Anyone on the bus can send us any signal, whatever we have asked for. Only its sender is sure.
        signal = message.interface, message.member, message.signature
        if signal == (SERVER, "ActionInvoked", "us"):
            topic, _, answer = message.body[1].partition("-")
            shown = self._shown.get(topic)
            if shown and (message.sender, message.body[0]) == (shown.server, shown.number) and answer in shown.answers:
                self._answering.add(job := asyncio.create_task(self._answer(shown.server, topic, answer)))
                job.add_done_callback(self._answering.discard)
        elif signal == (DRIVER, "NameOwnerChanged", "sss") and (message.sender, message.body[0]) == (DRIVER, SERVER):
            # A server's notifications go with it, and the next one shows them again.
            for topic in [topic for topic, shown in self._shown.items() if shown.server == message.body[1]]:
                del self._shown[topic]
                self._already_shown.discard(topic)
            if message.body[2]:
                self._changed.set()

    async def _answer(self, server: str, identifier: str, answer: str) -> None:
        try:
            if await self._link.is_the_user(server):
                allow = answer != "deny"
                await self._approvals.resolve(
                    identifier, allow=allow, scope=answer if allow else "once", by="a notification"
                )
        except (AgentGuardError, DBusError, OSError) as error:
            _log.warning("a notification's answer to %s was not taken: %s", identifier, error)

    async def finish(self) -> None:
        """Close all notifications, so that no dead button is left."""
        if self._shown:
            for topic in list(self._shown):
                self._close(topic)
            with contextlib.suppress(DBusError, OSError):
                async with asyncio.timeout(1):
                    await self._link.call(DRIVER, "GetId")  # a round trip, to flush those messages
