"""The lines below a task's pane, which say what it needs from the user, and which key does that."""

from collections.abc import Iterator

from rich.text import Text
from textual.widgets import Static

from agentguard.client.formatting import verdict
from agentguard_tui import formatting
from agentguard_tui.formatting import Record, plain
from agentguard_tui.state import TaskStates

_Item = tuple[Text, str]  # a text, and the key that deals with it followed by what that does


def _items(states: TaskStates, task: Record, pane: str) -> Iterator[_Item]:
    """Yield what there is to say, the most urgent first."""
    review, name = states.review(task), task["name"]
    fix = "F sends it back" if states.can_fix(task) else ""
    if task.get("activity") == "asking":
        label = plain(f"asking for {formatting.age(task['activity_since'])}  ", "bold yellow")
        yield label + plain((task["question"] or "See its screen.").partition("\n")[0]), "a answers"
    if task["error"]:
        yield plain("error  ", "bold red") + plain(task["error"]), ""
    if review.comments:
        count = formatting.count(len(review.comments), "comment")
        yield plain(f"{count}  ", "bold magenta") + plain("not sent yet"), "p sends"
    for other, paths in task.get("conflicts", {}).items():
        if other not in states.tasks:
            yield plain(f"conflicts with {other}  ", "bold red") + plain(", ".join(paths)), fix
            break
    else:
        if verdict(task) == "failed" and not states.is_checking(task):
            yield plain("check failed  ", "bold red") + plain(task["check"]["command"]), fix
        elif review.fix_prompt(task):
            yield plain("conflicts  ", "bold red") + plain(f"{name} cannot be rebased or merged as it is"), fix
    if task.get("queued"):
        yield plain(f"{formatting.count(task['queued'], 'prompt')} queued  ", "cyan") + plain("until it is idle"), ""
    if others := {other: paths for other, paths in task.get("conflicts", {}).items() if other in states.tasks}:
        paths = dict.fromkeys(path for paths in others.values() for path in paths)
        yield plain(f"conflicts with {', '.join(others)}  ", "yellow") + plain(", ".join(paths)), ""
    if task.get("pull_request"):
        yield plain("pull request  ", "blue") + plain(task["pull_request"]), ""
    if task.get("last_message") and task["activity"] in ("idle", None) and pane in ("diff", "files"):
        yield plain("it said  ", "cyan") + plain(formatting.one_line(task["last_message"])), ""


def lines(states: TaskStates, task: Record, pane: str, width: int, most: int) -> list[Text]:
    """Return up to `most` lines. Only the first item, which may be a question, gets more than one."""
    shown: list[Text] = []
    for text, hint in _items(states, task, pane):
        key = Text.assemble((f"  {hint[:1]}", "bold"), (hint[1:], "dim")) if hint else Text()
        first, *more = formatting.clipped(text, width - len(key), 1 if shown else most)
        shown += [Text.assemble(formatting.fitted(first, width - len(key)), key), *more]
    return shown[:most]


class TaskSummary(Static):
    """Shows those lines. It takes no room if there are none."""

    _shown: list[Text] | None = None

    def show(self, shown: list[Text]) -> None:
        if shown != self._shown:
            self._shown, self.display = shown, bool(shown)
            self.update(Text("\n").join(shown))
