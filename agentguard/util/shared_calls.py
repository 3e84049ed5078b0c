"""Lets threads that ask the same slow question at about the same time share an answer."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

_T = TypeVar("_T")


@dataclass
class _Calls(Generic[_T]):
    running: threading.Lock = field(default_factory=threading.Lock)
    callers: int = 0
    begun: int = 0
    last: tuple[int, _T] | None = None  # the number of the last call that returned, and its result


class SharedCalls(Generic[_T]):
    """Makes one call at a time for each key. No caller gets the result of a call that began before it asked."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._keys: dict[Hashable, _Calls[_T]] = {}

    def call(self, key: Hashable, work: Callable[[], _T]) -> _T:
        with self._lock:
            calls = self._keys.setdefault(key, _Calls())
            calls.callers += 1
            too_early = calls.begun
        try:
            with calls.running:
                if not calls.last or calls.last[0] <= too_early:
                    calls.begun += 1
                    calls.last = calls.begun, work()
                return calls.last[1]
        finally:
            with self._lock:
                calls.callers -= 1
                if not calls.callers:
                    del self._keys[key]
