"""Connects the daemon to session buses. It has no environment, so each client sends its own bus address.

No D-Bus code is imported until there is a bus, and then not before the task that is starting has started.
"""

import asyncio
import importlib
import logging

import msgspec

from agentguard.daemon.api.dispatch import Dispatcher
from agentguard.daemon.state.lifecycle import State
from agentguard.protocol.control import Envelope
from agentguard.protocol.events import DaemonEvent, TaskChanged

MAX_BUSES = 8
_DELAY_SECONDS = 0.3  # loading would slow the request that has brought the address
_NO_REQUEST_SECONDS = 10

_log = logging.getLogger(__name__)


class BusManager:
    """Keeps one connection to each session bus that a client has named, up to MAX_BUSES."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._for_later: set[str] = set()
        self._joined: set[str] = set()  # their ids, since one bus has many spellings
        self._troubles: dict[str, str] = {}
        self._closing = False

    def expect(self, address: str) -> None:
        """Join a bus after the request that is on its way, or in a while if none comes."""
        self._for_later.add(address)
        asyncio.get_running_loop().call_later(_NO_REQUEST_SECONDS, self._catch_up)

    def on_request(self, envelope: Envelope) -> None:
        """Note a request's bus address, and join it: for `run` and `resume`, only once the task has started.

        Must be called in the asyncio task that serves the request.
        """
        if isinstance(envelope.bus, str):
            self._for_later.add(envelope.bus)
        if envelope.op not in ("run", "resume"):
            if envelope.bus is not msgspec.UNSET:  # `daemon status` changes nothing
                self._catch_up()
        elif request := asyncio.current_task():
            request.add_done_callback(lambda _: self._catch_up())

    def on_event(self, event: DaemonEvent) -> None:
        if isinstance(event, TaskChanged) and event.state == State.RUNNING:
            self._catch_up()

    def _catch_up(self) -> None:
        while self._for_later:
            self.join(self._for_later.pop(), _DELAY_SECONDS)

    def join(self, address: str, delay: float) -> None:
        """Connect to a bus and serve until it ends. One that ends or cannot be reached is retried when next named."""
        if address not in self._jobs and len(self._jobs) < MAX_BUSES and not self._closing:
            self._jobs[address] = job = asyncio.create_task(self._serve(address, delay))
            job.add_done_callback(lambda _: self._jobs.pop(address))

    async def _serve(self, address: str, delay: float) -> None:
        await asyncio.sleep(delay)
        try:
            session = await asyncio.to_thread(importlib.import_module, "agentguard.daemon.api.dbus.session")
            trouble = await session.serve(address, self._dispatcher, self._joined)
        except Exception:
            _log.exception("the D-Bus service failed")
            return
        if trouble and trouble != self._troubles.get(address):
            _log.warning("not on the session bus at %s: %s", address, trouble)
            self._troubles = {address: trouble}

    async def close(self) -> None:
        self._closing = True
        for job in (jobs := list(self._jobs.values())):
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
