"""The daemon's event bus. The events are in `protocol/events.py`."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from agentguard.protocol.events import DaemonEvent

Listener = Callable[[DaemonEvent], None]

_log = logging.getLogger(__name__)


class Events:
    """Broadcasts events to listeners."""

    def __init__(self) -> None:
        self._listeners: list[Listener] = []

    def listen(self, listener: Listener) -> None:
        """Add a listener, which is called in the event loop. It must not block, nor change the event."""
        self._listeners.append(listener)

    @contextlib.contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Add a listener for the duration of the block."""
        self.listen(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def emit(self, event: DaemonEvent) -> None:
        for listener in list(self._listeners):
            try:
                listener(event)
            except Exception:
                _log.exception("a listener failed")
