"""The TUI's state, built from the daemon's events."""

from collections import deque

from rich.text import Text

from agentguard.client.formatting import NEEDS_USER, verdict
from agentguard_tui import formatting
from agentguard_tui.formatting import Record
from agentguard_tui.review import Review
from agentguard_tui.toasts import ToastLog

_KEPT_SAMPLES = 120


class UsageHistory:
    """A running task's last sample, and the history of its CPU (in cores) and memory."""

    def __init__(self) -> None:
        self.last: Record = {}
        self._recent: deque[Record] = deque(maxlen=2)  # a figure lags its sample; a rate over two evens that out
        self.cpu: deque[float] = deque(maxlen=_KEPT_SAMPLES)
        self.memory: deque[float] = deque(maxlen=_KEPT_SAMPLES)

    def add(self, sample: Record) -> None:
        if "cpu" in sample:
            if self._recent and (elapsed := sample["clock"] - self._recent[0]["clock"]) > 0:
                self.cpu.append(max(0, sample["cpu"] - self._recent[0]["cpu"]) / elapsed)
            self._recent.append(sample)
            self.memory.append(sample["memory"])
        self.last |= sample


class TaskStates:
    """The tasks, the open approvals and the resource usage, as the daemon last reported them; reviews and toasts."""

    def __init__(self) -> None:
        self.tasks: dict[str, Record] = {}
        self.approvals: dict[str, Record] = {}
        self.usage: dict[str, UsageHistory] = {}
        self.reviews: dict[str, Review] = {}  # by the task's directory, since a name can be used again
        self.toasts = ToastLog()
        self.snapshots = 0
        self.daemon_problem: str | None = None  # why there is no daemon to listen to

    def apply(self, event: Record) -> None:
        """Apply an event. One of a kind that this release does not know is ignored."""
        match event["event"]:
            case "snapshot":
                self.tasks = {task["name"]: task for task in event["tasks"]}
                self.approvals = {approval["id"]: approval for approval in event["approvals"]}
                self.usage = {name: usage for name, usage in self.usage.items() if self._runs(name)}
                self.snapshots, self.daemon_problem = self.snapshots + 1, None
            case "task":
                self.tasks[name := event["task"]["name"]] = event["task"]
                if not self._runs(name):
                    self.usage.pop(name, None)
            case "removed":
                self.tasks.pop(event["name"], None)
                self.usage.pop(event["name"], None)
            case "approval":
                self.approvals[event["approval"]["id"]] = event["approval"]
            case "resolved":
                self.approvals.pop(event["id"], None)
            case "usage":
                for name in filter(self._runs, event["tasks"]):
                    self.usage.setdefault(name, UsageHistory()).add(event["tasks"][name])
            case "alert" if task := self.tasks.get(event["name"]):
                others = [one for one in task.get("alerts", ()) if one["id"] != event["alert"]["id"]]
                task["alerts"] = [*others, event["alert"]]

    def disconnect(self, why: str) -> None:
        """Note that the daemon has gone: drop its questions and samples, and keep the tasks as last seen."""
        self.daemon_problem, self.approvals, self.usage = why, {}, {}

    def _runs(self, name: str) -> bool:
        return name in self.tasks and self.tasks[name]["state"] == "running"

    def listed(self, wanted: str = "") -> list[Record]:
        """Return the tasks that have every word of the filter.

        First come those that need the user, the longest wait first. Then the live ones, those with work to land, and
        the rest, each with the newest first.
        """
        needles = wanted.casefold().split()
        found = [task for task in self.tasks.values() if all(needle in self._searched(task) for needle in needles)]
        return sorted(sorted(found, key=lambda task: task["created"], reverse=True), key=self._rank)

    def _rank(self, task: Record) -> tuple[int, bool, str]:
        if (status := self.status(task)) in NEEDS_USER:
            return NEEDS_USER.index(status), bool(task.get("merged")), self._since(task) or ""
        has_work = task["state"] == "failed" or task["held"] or (task["branch"] and not task.get("merged"))
        return len(NEEDS_USER) + (0 if task["state"] in formatting.LIVE else 1 if has_work else 2), False, ""

    def needing_user(self) -> list[Record]:
        return sorted((task for task in self.tasks.values() if self.status(task) in NEEDS_USER), key=self._rank)

    def _asked(self, task: Record) -> list[str]:
        """Return when each approval that a task waits for was asked."""
        return [one["created"] for one in self.approvals.values() if one["waiting"] and one["task"] == task["name"]]

    def _since(self, task: Record) -> str | None:
        return min(self._asked(task), default=task.get("activity_since"))

    def status(self, task: Record) -> str:
        return formatting.state(task, waiting=bool(self._asked(task))).plain

    def status_text(self, task: Record) -> Text:
        """Return what a task is doing, and for how long it has."""
        text, since = formatting.state(task, waiting=bool(self._asked(task))), self._since(task)
        return text.append(f" {formatting.age(since)}") if since else text

    def review(self, task: Record) -> Review:
        return self.reviews.setdefault(task["directory"], Review())

    def is_checking(self, task: Record) -> bool:
        return self.review(task).checking

    def can_fix(self, task: Record) -> bool:
        """Tell whether a task has an agent, and a failed check or a conflict with its target to send to that."""
        conflicts = any(other not in self.tasks for other in task.get("conflicts", ()))
        has_failed = conflicts or verdict(task) == "failed" or self.review(task).fix_prompt(task)
        return bool(has_failed and task.get("agent_mode") and task["state"] in ("running", "finished"))

    def inbox(self) -> list[Record]:
        """Return the open approvals: first those that a task is blocked on, and held files last."""
        return sorted(self.approvals.values(), key=lambda one: (not one["waiting"], not one["expires"], one["created"]))

    def waiting(self, name: str | None = None) -> list[Record]:
        return [one for one in self.inbox() if one["waiting"] and name in (None, one["task"])]

    def sample(self, task: Record) -> Record:
        """Return a task's latest usage sample, which is empty unless it is running."""
        return self.usage[task["name"]].last if task["name"] in self.usage else {}

    def traffic(self, task: Record) -> tuple[int, int]:
        """Return the bytes that a task has sent and received."""
        known = task | self.sample(task)
        return known["sent"], known["received"]

    def _searched(self, task: Record) -> str:
        marks = [mark for mark in ("held", "alerts", "merged", "conflicts") if task.get(mark)]
        names = task["name"], task.get("title") or "", formatting.short(task["repository"]), formatting.agent(task)
        words = self.status(task), "running" * (task["state"] == "running")
        return " ".join([*names, task["backend"], *words, *marks]).casefold()
