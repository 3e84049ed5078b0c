"""The event bus of the daemon. Each event is a JSON object:

| `event`    | Other keys          | When                                                    |
|------------|---------------------|---------------------------------------------------------|
| `task`     | `task`              | A task is new, or its record has changed                |
| `removed`  | `name`              | A task was removed                                      |
| `approval` | `approval`, `new`   | A question is asked, or its waiting has begun or ended  |
| `resolved` | `id`, `allowed`     | It was answered (with `scope`, `by`), or withdrawn      |
| `alert`    | `name`, `alert`     | An alert is new, or its count has grown                 |
| `uncopied` | `name`, `to`        | An audit record did not reach journald or syslog        |
| `network`  | `name`, `activity`  | The proxy has decided on a connection or a request      |
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

Listener = Callable[[dict[str, Any]], None]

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

    def emit(self, event: str, **fields: object) -> None:
        for listener in list(self._listeners):
            try:
                listener({"event": event, **fields})
            except Exception:
                _log.exception("a listener failed")
