"""Fetches each pane's content from the daemon, and keeps it up to date."""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from rich.text import Text

from agentguard.errors import AgentGuardError
from agentguard_tui import client, diff, formatting, pane_render
from agentguard_tui.diff_view import DiffView
from agentguard_tui.formatting import Record, plain
from agentguard_tui.line_view import Lines, Renderer, note
from agentguard_tui.review import Review
from agentguard_tui.timeline import Timeline

_SETTLE_SECONDS = 0.06  # so that moving through the table sends no request for the rows passed
_CHECK_SECONDS = 0.25
_KEPT_NETWORK = 1000
_KEPT_FILES = 2000


async def follow(task: Record, view: Lines, timeline: Timeline, review: Review, size: tuple[int, int]) -> None:
    """Fill a pane and keep it up to date, until this is cancelled. `size` is for the task's terminal."""
    await asyncio.sleep(_SETTLE_SECONDS)
    panes: dict[str | None, Callable[[Record, Lines], Awaitable[None]]] = {
        "screen": functools.partial(_screen, size),
        "network": _network,
        "files": _files,
        "diff": functools.partial(_diff, review),
        "policy": _policy,
        "timeline": functools.partial(_timeline, timeline),
        "check": functools.partial(_check, review),
    }
    try:
        if task["state"] == "starting":
            view.show(note("Making its worktree…"))
        else:
            await panes[view.id](task, view)
    except AgentGuardError as failure:
        view.show(note(failure.message[:1].upper() + failure.message[1:], failure.fix))


async def _screen(size: tuple[int, int], task: Record, view: Lines) -> None:
    def fitting(lines: list[Text], _: int) -> list[Text]:
        is_live = task["terminal"] and task["state"] == "running"
        return pane_render.without_gaps(lines, view.size.height) if is_live else lines

    async with client.request("watch-screen", name=task["name"], columns=size[0], rows=size[1]) as asked:
        async for event in asked.events():
            lines = pane_render.screen(event["lines"])
            view.show(functools.partial(fitting, lines) if lines else note("It has printed nothing."))


async def _network(task: Record, view: Lines) -> None:
    lines: deque[Text] = deque(maxlen=_KEPT_NETWORK)
    earlier = ["It was refused:", *pane_render.refusals(task)] if task["refused"] else []
    empty = "No connection yet." if task["state"] == "running" else "No connection of its last run is on record."

    def take(event: Record) -> None:
        if event["event"] == "snapshot":
            lines.clear()
            lines.extend(map(pane_render.network, event["network"]))
        elif event["event"] == "network":
            lines.append(pane_render.network(event["activity"]))

    async def draw() -> None:
        view.show(_fixed(list(lines)) if lines else note(*earlier or [empty]))

    await _redraw_on_events(task, take, draw, ("network",))


async def _files(task: Record, view: Lines) -> None:
    if task["state"] != "running":
        notes, files, _ = await _changes(task)
        listing = functools.partial(pane_render.changed, files, diff.marks_of(notes))
        view.show(listing if files else note("It has changed nothing."))
        return
    changes: dict[str, Record] = {}
    remark = ""

    def take(event: Record) -> None:
        nonlocal remark
        remark = event.get("note", remark)
        if event["event"] == "snapshot":
            changes.clear()
        for one in event.get("files", ()):
            changes.pop(one["path"], None)
            if one["kind"] != "gone":
                changes[one["path"]] = one
        for one in sorted(changes.values(), key=lambda one: bool(one["protected"]))[:-_KEPT_FILES]:
            del changes[one["path"]]

    def renderer(width: int) -> list[Text]:
        notices = [remark, "The diff (4) has all that it has changed."] if remark else []
        if not (notices or changes):
            notices = ["No file has changed in this run yet."]
        return [*note(*notices)(width), *pane_render.changing(changes.values(), width)]

    async def draw() -> None:
        view.show(renderer)

    await _redraw_on_events(task, take, draw, ("files",))


def _drawn(
    view: Lines, files: list[diff.FileDiff], notes: Record, notices: list[str], comments: Sequence[diff.Comment] = ()
) -> Renderer:
    def renderer(width: int) -> diff.RenderedDiff:
        top = [line for one in notices for line in formatting.wrapped(plain(one, "yellow"), width)]
        dark = view.app.current_theme.dark
        return diff.RenderedDiff(files, diff.marks_of(notes), width, dark=dark, top=top, comments=comments)

    return renderer


async def _timeline(timeline: Timeline, task: Record, view: Lines) -> None:
    name = task["name"]
    found = await client.ask("checkpoints", start=False, name=name)
    timeline.show(found["checkpoints"])
    notices = [f"The last checkpoint is behind: {found['problem']}"] if found["problem"] else []
    if not (chosen := timeline.chosen) or not chosen["number"]:
        when = "One is taken when a running task's changes settle, or when you press c."
        view.show(note(*notices, "What it started from." if found["checkpoints"][1:] else f"No checkpoint yet. {when}"))
        return
    notes, files, whole = await _changes(task, "checkpoint-diff", number=chosen["number"], since=None)
    notices += [f"It lacks {item}" for item in notes["left"]]
    notices += [] if whole else [f"Only its start is here. For all: agentguard checkpoints {name} {chosen['number']}"]
    view.show(
        _drawn(view, files, notes, notices) if files or notices else note("Only its commits differ, and no file.")
    )


async def _diff(review: Review, task: Record, view: Lines) -> None:
    async def draw() -> None:
        assert isinstance(view, DiffView)
        notes, files, whole = await _changes(task, commits=True)
        view.commits = notes.get("commits", [])
        notices = [f"Not exported: {item}" for item in notes["left"]]
        notices += [] if whole else [f"Only its start is here. For all of it: agentguard diff {task['name']}"]
        renderer = _drawn(view, files, notes, notices, review.comments)
        view.show(renderer if files or notices or review.comments else note("It has changed nothing."))

    if not view.lines:
        view.show(note("Reading its changes…"))
    await (_redraw_on_events(task, lambda _: None, draw, ("files",), 1) if task["state"] == "running" else draw())


async def _check(review: Review, task: Record, view: Lines) -> None:
    while review.checking:
        began = time.monotonic()
        view.show(functools.partial(pane_render.check, review, task))
        await asyncio.sleep(max(_CHECK_SECONDS, 3 * (time.monotonic() - began)))
    view.show(functools.partial(pane_render.check, review, task))


async def _policy(task: Record, view: Lines) -> None:
    found = await client.ask("task-policy", start=False, name=task["name"])
    view.show(functools.partial(pane_render.policy, task, found))


def _fixed(lines: list[Text]) -> Renderer:
    return lambda _: lines


async def _changes(task: Record, operation: str = "diff", **which: object) -> tuple[Record, list[diff.FileDiff], bool]:
    notes, patch, whole = await client.read(operation, name=task["name"], stat=False, **which)
    return notes, await asyncio.to_thread(diff.parse, patch if whole else patch.rpartition("\n")[0]), whole


async def _redraw_on_events(
    task: Record,
    take: Callable[[Record], None],
    draw: Callable[[], Awaitable[None]],
    kinds: tuple[str, ...],
    pause: float = 0.05,
) -> None:
    """Pass the task's events to `take`, and `draw` after those of `kinds`, for at most a quarter of the time."""
    stale = asyncio.Event()

    async def listen() -> None:
        async with client.request("watch-task", name=task["name"]) as asked:
            async for event in asked.events():
                take(event)
                if event["event"] in ("snapshot", *kinds):
                    stale.set()

    async def redraw() -> None:
        while await stale.wait():
            stale.clear()
            began = time.monotonic()
            await draw()
            await asyncio.sleep(max(pause, 3 * (time.monotonic() - began)))

    jobs = [asyncio.create_task(listen()), asyncio.create_task(redraw())]
    try:
        await asyncio.gather(*jobs)
    finally:
        for job in jobs:
            job.cancel()
