"""The action that compares two attempts of a race, merges the winner and clears the rest."""

import asyncio
from collections.abc import Sequence

from rich.text import Text

from agentguard.orchestration import race
from agentguard.orchestration.group import ending
from agentguard.orchestration.race import Attempt
from agentguard.sdk.tasks.client import TaskClient
from agentguard.sdk.tasks.results import Diff
from agentguard_tui import client, diff, formatting, pane_render
from agentguard_tui.context import ActionContext
from agentguard_tui.dialogs import Dialog, show_toast
from agentguard_tui.formatting import Record, plain
from agentguard_tui.lazy_lines import LazyLines
from agentguard_tui.state import TaskStates
from agentguard_tui.toasts import ProgressToast

_MAX_NAMED = 5
_GAP = Text(" │ ", "dim")


def is_attempt(_: TaskStates, task: Record) -> object:
    return task["branch"] and race.race_of(task["name"], task.get("group"))


class _SideBySide(LazyLines):
    """Two sequences of lines as columns. A line is made only when it is read."""

    def __init__(self, left: Sequence[Text], right: Sequence[Text], half: int) -> None:
        self._sides, self._half = (left, right), half

    def __len__(self) -> int:
        return max(map(len, self._sides))

    def _line(self, index: int) -> Text:
        left, right = (side[index] if index < len(side) else Text() for side in self._sides)
        return Text.assemble(formatting.fitted(left, self._half), _GAP, right)


def _facts(attempt: Attempt, rank: str, patch: Diff, width: int) -> list[Text]:
    task, record = attempt.task, attempt.task.record
    changes = f"{formatting.count(task.files_changed, 'file')}, +{task.insertions} -{task.deletions}"
    rows = [
        ("check", attempt.verdict or "not run", formatting.verdict_style(record)),
        ("TESTS", ", ".join(attempt.tests_changed[:_MAX_NAMED]), "bold red"),
        ("state", "" if task.succeeded else ending(task) if task.ended else task.state, "yellow"),
        ("changes", changes, ""),
        ("held", ", ".join(task.held[:_MAX_NAMED]), "yellow"),
        ("flagged", ", ".join([*task.flagged][:_MAX_NAMED]), "magenta"),
        ("cost", formatting.cost(record).plain, ""),
        ("diff", "too long: only its start is here" * patch.truncated, "yellow"),
    ]
    heading = plain(task.name, "bold") + plain(f"  {formatting.agent(record)[:20]}, {rank}", "dim")
    shown = ((plain(label, "dim"), plain(text, style)) for label, text, style in rows if text)
    return [heading, *pane_render.labelled(shown, width)]


def _dialog(attempts: list[Attempt], pair: list[Attempt], patches: dict[str, Diff], *, dark: bool) -> Dialog:
    names = [one.task.name for one in pair]
    parsed = [diff.parse(patches[name].text) for name in names]

    def renderer(width: int) -> Sequence[Text]:
        half = (width - len(_GAP)) // 2 if pair[1:] else width
        ranks = (f"ranked {attempts.index(one) + 1} of {len(attempts)}" for one in pair)
        tops = [_facts(one, rank, patches[one.task.name], half) for one, rank in zip(pair, ranks, strict=True)]
        sides = []
        for name, files, top in zip(names, parsed, tops, strict=True):
            marks = diff.marks_of({"held": patches[name].held, "flagged": patches[name].flagged})
            padding = [Text()] * (max(map(len, tops)) - len(top))
            sides.append(diff.RenderedDiff(files, marks, half, dark=dark, top=[*top, *padding]))
        return _SideBySide(sides[0], sides[1], half) if sides[1:] else sides[0]

    rest = len(attempts) - 1
    choices = [("M", "Merge the left" + f", discard {'the other' if rest == 1 else rest}" if rest else "Merge", "yes")]
    choices += [("s", "Swap", "")] * bool(pair[1:] and pair[1].task.branch) + [("n", "Next", "")] * (rest > 1)
    return Dialog(f"Is {names[0]} the winner?", renderer, *choices, classes="large wide")


async def pick(ui: ActionContext, task: Record) -> None:
    tasks, patches = TaskClient(task["repository"]), dict[str, Diff]()
    attempts = await asyncio.to_thread(race.ranking, tasks, task["group"])
    order = sorted(attempts, key=lambda one: one.task.name != task["name"])
    while True:
        for name in (one.task.name for one in order[:2] if one.task.name not in patches):
            patches[name] = await asyncio.to_thread(tasks.diff, name, limit=client.MAX_TEXT_BYTES)
        key = await ui.ask(_dialog(attempts, order[:2], patches, dark=ui.app.current_theme.dark))
        if key == "s":
            order[:2] = order[1], order[0]
        elif key == "n":
            order.append(order.pop(1))
        else:
            break
    if not key:
        return
    winner, others = order[0].task, [one.task.name for one in order[1:]]
    ui.app.post_message(ProgressToast(winner.name, "Merging…"))
    merge, cleared = await asyncio.to_thread(race.pick, tasks, winner, others)
    into = (merge.into or "HEAD").removeprefix("refs/heads/")
    removed = ", ".join(f"{name} (was {tip[:10]})" if tip else name for name, tip in cleared.items())
    body = f"Merged into {into}: {formatting.count(merge.files, 'file')} changed." + f" Removed {removed}." * bool(
        removed
    )
    ui.choose(winner.name)
    show_toast(ui.app, winner.name, " ".join((body, *merge.notices)))
