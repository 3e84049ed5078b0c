"""The status bar on the top line."""

from rich.text import Text
from textual.widgets import Static

from agentguard_tui import formatting
from agentguard_tui.state import TaskStates


class StatusBar(Static):
    """Shows the counts of tasks, questions and alerts, or why there is no daemon."""

    _shown: Text | None = None

    def on_click(self) -> None:
        self.call_later(self.app.run_action, "restart" if self.has_class("trouble") else "inbox")

    def show(self, board: TaskStates) -> None:
        tasks = board.tasks.values()
        running, waiting = sum(task["state"] in formatting.LIVE for task in tasks), len(board.waiting())
        later, alerts = len(board.approvals) - waiting, sum(bool(task.get("alerts")) for task in tasks)
        parts = [
            (waiting, f" {waiting} waiting ", "bold reverse yellow"),
            (running, f"{running} running", "green"),
            (len(tasks) - running, f"{len(tasks) - running} ended", "dim"),
            (alerts, f"▲ {alerts} with alerts", "bold red"),
            (later, f"{later} in the inbox", "yellow"),
        ]
        text = Text("  ").join(Text.assemble((label, style)) for number, label, style in parts if number)
        if board.trouble or not board.snapshots:
            text = formatting.plain(board.trouble or "Connecting…")
        if (text := Text.assemble(("agentguard  ", "bold"), text)) != self._shown:
            self._shown = text
            self.set_class(bool(board.trouble), "trouble")
            self.update(text)
