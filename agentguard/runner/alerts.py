"""Alerts: what a live task does that its user should know of."""

from collections import Counter
from collections.abc import Callable

from agentguard.protocol.run_state import Alert, AlertKind, now

MAX_OF_A_KIND = 25  # so that a flood of one kind hides no other
OTHERS = "others"

_MAX_TEXT = 500


class Alerts:
    """Collects one run's alerts in `listed`. Repeats are folded into one alert with a count."""

    def __init__(self, listed: list[Alert], on_alert: Callable[[Alert], None]) -> None:
        """`on_alert` is called with each new alert, and with each whose count has risen."""
        self._listed, self._on_alert = listed, on_alert
        self._known: dict[tuple[str, str], Alert] = {}
        self._kinds: Counter[str] = Counter()

    def add(self, kind: AlertKind, subject: str, detail: str) -> bool:
        """Raise an alert, or count a repeat of it. Return whether it is new."""
        subject, detail = subject[:_MAX_TEXT], detail[:_MAX_TEXT]
        if (kind, subject) not in self._known and self._kinds[kind] >= MAX_OF_A_KIND:
            subject, detail = OTHERS, "more of this kind than are listed"
        if alert := self._known.get((kind, subject)):
            alert.count, alert.time = alert.count + 1, now()
            self._on_alert(alert)
            return False
        self._known[kind, subject] = alert = Alert(len(self._known) + 1, now(), kind, subject, detail)
        self._kinds[kind] += 1
        self._listed.append(alert)
        self._on_alert(alert)
        return True

    def has(self, kind: AlertKind, subject: str) -> bool:
        return (kind, subject) in self._known
