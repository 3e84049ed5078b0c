"""Alerts: what a live task does that its user should know of."""

import asyncio
from collections import Counter

import msgspec

from agentguard.daemon.state.audit_writer import Auditor
from agentguard.daemon.state.events import Events
from agentguard.daemon.state.task import Alert, AlertKind, Task, now
from agentguard.protocol.events import AlertRaised

MAX_OF_A_KIND = 25  # so that a flood of one kind hides no other
OTHERS = "others"

_MAX_TEXT = 500
_REPEAT_SECONDS = 1


class Alerts:
    """Collects and publishes one run's alerts. Repeats are folded into one alert with a count."""

    def __init__(self, task: Task, events: Events, auditor: Auditor) -> None:
        self._task, self._events, self._auditor = task, events, auditor
        self._known: dict[tuple[str, str], Alert] = {}
        self._kinds: Counter[str] = Counter()
        self._repeated: dict[int, Alert] = {}
        task.alerts = []

    def add(self, kind: AlertKind, subject: str, detail: str) -> bool:
        """Raise an alert, or count a repeat of it. Return whether it is new."""
        subject, detail = subject[:_MAX_TEXT], detail[:_MAX_TEXT]
        if (kind, subject) not in self._known and self._kinds[kind] >= MAX_OF_A_KIND:
            subject, detail = OTHERS, "more of this kind than are listed"
        if alert := self._known.get((kind, subject)):
            alert.count, alert.time = alert.count + 1, now()
            if not self._repeated:
                asyncio.get_running_loop().call_later(_REPEAT_SECONDS, self.flush)
            self._repeated[alert.id] = alert
            return False
        self._known[kind, subject] = alert = Alert(len(self._known) + 1, now(), kind, subject, detail)
        self._kinds[kind] += 1
        self._task.alerts.append(alert)
        self._auditor.write_often(self._task, "alert", kind=kind, subject=subject, detail=detail)
        self._tell(alert)
        return True

    def has(self, kind: AlertKind, subject: str) -> bool:
        return (kind, subject) in self._known

    def flush(self) -> None:
        """Publish the alerts whose counts have risen."""
        while self._repeated:
            self._tell(self._repeated.popitem()[1])

    def _tell(self, alert: Alert) -> None:
        self._events.emit(AlertRaised(self._task.name, msgspec.to_builtins(alert)))
