"""Finds the recorded exchange for a request. Every call blocks."""

import difflib
import threading
from dataclasses import dataclass

from agentguard.policy.hosts import Target
from agentguard.proxy.recording import matching
from agentguard.proxy.recording.format import MESSAGE, Exchange, Recording, Request

_COMPARED = 12  # candidates for the nearest request, whose bodies are read


class ReplayMissError(Exception):
    """No recorded exchange matches. The message says how the request differs from the nearest one."""


@dataclass
class _Entry:
    exchange: Exchange
    name: str  # the method and the URL, without the query
    exact: bytes
    used: bool = False


def _name(request: Request) -> str:
    return f"{request.method} {request.url.partition('?')[0]}"


class RecordingIndex:
    """A recording's exchanges, indexed by normalized request, and which of them have been replayed."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.targets: set[Target] = set()
        self._entries: list[_Entry] = []
        self._alike: dict[bytes, list[_Entry]] = {}
        self._turn = threading.Lock()  # so a task takes one core, and holds one large body, at most
        for exchange in recording.exchanges:
            request = recording.request(exchange)
            if exchange.response or request.method == MESSAGE:
                self.targets.add(request.target)
                self._entries.append(entry := _Entry(exchange, _name(request), matching.exactly(request)))
                self._alike.setdefault(matching.digest(matching.form(request)), []).append(entry)

    @property
    def unused(self) -> int:
        return sum(not entry.used for entry in self._entries)

    def take(self, request: Request) -> tuple[Exchange, dict[bytes, bytes]]:
        """Return the exchange for a request and the ids that have changed since, or raise ReplayMissError.

        Requests that are alike get their responses in recorded order.
        """
        with self._turn:
            form, exact = matching.form(request), matching.exactly(request)
            alike = self._alike.get(matching.digest(form)) or self._alike.get(matching.digest(form | {"body": None}))
            unused = [entry for entry in alike or () if not entry.used]
            # Reading something again changes nothing, and how often a client polls depends on the clock.
            again = [entry for entry in alike or () if entry.exact == exact and request.method in ("GET", "HEAD")]
            if not (found := [entry for entry in unused if entry.exact == exact] or unused or again[-1:]):
                raise ReplayMissError(self._why_not(request, len(alike or ())))
            found[0].used = True
            return found[0].exchange, matching.renamed(self.recording.request(found[0].exchange), request)

    def _why_not(self, request: Request, times: int) -> str:
        cut = " The file is cut short, so it may have come later." * self.recording.is_cut
        if times:
            return f"it was recorded only {'once' if times == 1 else f'{times} times'}.{cut}"
        if not self._entries:
            return f"the recording has no exchange.{cut}"
        names = difflib.get_close_matches(_name(request)[:300], {entry.name[:300] for entry in self._entries}, 1, 0)
        # In a conversation, the nearest is among the next that are due.
        same = sorted((entry for entry in self._entries if entry.name[:300] in names), key=lambda entry: entry.used)
        form = matching.form(request)
        forms = (matching.form(self.recording.request(entry.exchange)) for entry in same[:_COMPARED])
        nearest = min(forms, key=lambda recorded: matching.distance(recorded, form))
        return f"in the nearest one, {names[0]}, {matching.describe(nearest, form)}.{cut}"
