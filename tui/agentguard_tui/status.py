"""The status bar on the top line."""

import collections

from rich.text import Text
from textual.widgets import Static

from agentguard.client.cost import spent
from agentguard.util.money import dollars
from agentguard_tui import formatting
from agentguard_tui.state import TaskStates


class StatusBar(Static):
    """Shows the counts of tasks, questions and alerts, and the cost, or why there is no daemon."""

    _shown: Text | None = None

    def on_click(self) -> None:
        self.call_later(self.app.run_action, "restart" if self.has_class("no-daemon") else "inbox")

    def show(self, states: TaskStates) -> None:
        tasks = states.tasks.values()
        live = collections.Counter(states.status(task) for task in tasks if task["state"] in formatting.LIVE)
        ended, alerts = len(tasks) - live.total(), sum(bool(task.get("alerts")) for task in tasks)
        later, cost = len(states.approvals) - len(states.waiting()), sum(map(spent, tasks))
        parts = [
            *((live[word], f"{live[word]} {word}", style) for word, style in formatting.STATE_STYLES.items()),
            (cost, dollars(cost), ""),
            (alerts, f"▲ {alerts} with alerts", "bold red"),
            (later, f"{later} in the inbox", "yellow"),
            (ended, f"{ended} ended", "dim"),
        ]
        text = Text("  ").join(Text.assemble((label, style)) for number, label, style in parts if number)
        if states.daemon_problem or not states.snapshots:
            text = formatting.plain(states.daemon_problem or "Connecting…")
        if (text := Text.assemble(("agentguard  ", "bold"), text)) != self._shown:
            self._shown = text
            self.set_class(bool(states.daemon_problem), "no-daemon")
            self.update(text)
