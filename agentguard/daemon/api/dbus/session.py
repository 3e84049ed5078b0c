"""Runs the D-Bus service and the notifier on one session bus."""

import asyncio
import contextlib
import logging

from dbus_fast import AuthError, DBusError, InvalidAddressError, RequestNameReply

from agentguard.daemon.api.dbus.activity_notifications import ActivityNotifier
from agentguard.daemon.api.dbus.connection import DRIVER, BusConnection
from agentguard.daemon.api.dbus.notifications import Notifier
from agentguard.daemon.api.dbus.service import NAME, DBusService
from agentguard.daemon.api.dispatch import Dispatcher

_log = logging.getLogger(__name__)


async def serve(address: str, dispatcher: Dispatcher, joined: set[str]) -> str | None:
    """Serve on a bus until it ends, unless its id is among those `joined`. Return what went wrong, if anything."""
    try:
        with contextlib.closing(BusConnection(address)) as link:
            await link.open()
            if (identity := (await link.call(DRIVER, "GetId")).body[0]) not in joined:
                joined.add(identity)
                try:
                    await _serve(link, dispatcher)
                finally:
                    joined.remove(identity)
    except (OSError, EOFError, AuthError, DBusError, InvalidAddressError) as error:
        return str(error) or type(error).__name__
    return None


async def _serve(link: BusConnection, dispatcher: Dispatcher) -> None:
    manager = dispatcher.app.manager
    service, notifier, events = DBusService(link, dispatcher), Notifier(link, manager.approvals), manager.events
    activity = ActivityNotifier(link, manager)
    with events.listening(service.on_event), events.listening(notifier.on_event), events.listening(activity.on_event):
        await notifier.listen()
        if (await link.call(DRIVER, "RequestName", "su", NAME, 0)).body[0] == RequestNameReply.IN_QUEUE.value:
            _log.warning("another daemon has the name %s, and this one waits for it", NAME)
        showing = asyncio.create_task(notifier.keep_showing())
        try:
            await link.ended()
        finally:
            showing.cancel()
            await asyncio.gather(service.finish(), activity.finish(), notifier.finish())
