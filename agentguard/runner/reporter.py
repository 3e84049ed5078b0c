"""Keeps a run's live state, alerts and audit records, and tells the daemon of them."""

import asyncio
import os
from collections import deque
from collections.abc import Callable

from agentguard.audit.redaction import Redactor
from agentguard.audit.spool import SpoolWriter
from agentguard.protocol import runner as messages
from agentguard.protocol.run_state import KEPT_ACTIVITY, Activity, Alert
from agentguard.runner.alerts import Alerts
from agentguard.runner.daemon_link import DaemonLink, hello

MAX_LOGGED_BYTES = 256 * 1024 * 1024  # of one run's commands and connections

_RECORD_BYTES = 250  # besides its own fields
_PAUSE_SECONDS = 0.03  # between two reports
_ACTIVITY_A_REPORT = 100
_REPEAT_SECONDS = 1  # between two announcements of one alert
_BUSY_BYTES = 64 * 1024  # with so much unsent, the daemon is behind or suspended


class Reporter:
    """Sends the daemon at most one `Progress` in each pause, so that a flood in one task costs it little."""

    def __init__(self, config: messages.Configure, daemon: DaemonLink) -> None:
        self.state = config.state
        self.alerts = Alerts(self.state.alerts, self._on_alert)
        self.catch_up: Callable[[], None] = lambda: None  # records the programs that have started by now
        self._daemon, self._sealed = daemon, config.sealed
        self._spool = SpoolWriter(os.path.join(config.directory, messages.AUDIT_SPOOL))
        self._redactor = Redactor(config.policy.env.set)
        self._room = MAX_LOGGED_BYTES
        self._activity: deque[Activity] = deque(maxlen=KEPT_ACTIVITY)
        self._unsent_activity: deque[Activity] = deque(maxlen=_ACTIVITY_A_REPORT)
        self._announced: list[Alert] = []
        self._repeated: dict[int, Alert] = {}
        self._is_due = self._state_changed = False
        self._timer: asyncio.Handle | None = None

    def on_adopted(self) -> None:
        """Bring a new daemon up to date."""
        self._daemon.send(hello(activity=list(self._activity), sealed=self._sealed))
        self._unsent_activity.clear()
        self.flush()

    def progress(self, *, state: bool = False) -> None:
        """Note that the output or the spool has grown, or with `state` that the state has changed."""
        self._is_due = True
        self._state_changed |= state
        self._timer = self._timer or asyncio.get_running_loop().call_soon(self._report_if_due)

    def _report_if_due(self) -> None:
        self._timer = None
        if self._is_due:
            if self._daemon.link.backlog < _BUSY_BYTES or self._daemon.link.closed.is_set():
                self._report()
            self._timer = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._report_if_due)

    def _report(self) -> None:
        self.state.lost_records = self._spool.lost
        state = self.state if self._state_changed else None
        self._daemon.send(messages.Progress(state, self._announced, list(self._unsent_activity)))
        self._unsent_activity.clear()
        self._announced, self._is_due, self._state_changed = [], False, False

    def flush(self) -> None:
        """Send the state and all alerts that are due, at once."""
        self._announce_repeats()
        self._state_changed = True
        self._report()

    def _on_alert(self, alert: Alert) -> None:
        if alert.count == 1:
            self._append("alert", {"kind": alert.kind, "subject": alert.subject, "detail": alert.detail})
            self._announced.append(alert)
        else:
            if not self._repeated:
                asyncio.get_running_loop().call_later(_REPEAT_SECONDS, self._announce_repeats)
            self._repeated[alert.id] = alert
        self.progress(state=True)

    def _announce_repeats(self) -> None:
        if self._repeated:
            self._announced += [alert for alert in self._repeated.values() if alert not in self._announced]
            self._repeated.clear()
            self.progress(state=True)

    def network(self, activity: Activity) -> None:
        """Pass a decision of the proxy on, for those who watch. The audit log has it even if this drops it."""
        self._activity.append(activity)
        self._unsent_activity.append(activity)
        self.progress()

    def record(self, event: str, /, **fields: object) -> None:
        """Append an audit record of a kind that a task can cause without end, up to MAX_LOGGED_BYTES a run."""
        if self._room > 0:
            self._room -= _RECORD_BYTES + len(ascii(fields))
            self._append(event, fields)
        else:
            self.alerts.add("audit", "full", "this run has filled its log: later commands and connections are left out")

    def _append(self, event: str, fields: dict[str, object]) -> None:
        if event != "command":
            self.catch_up()
        self._spool.append(event, self._redactor.fields(fields))
        self.progress()
