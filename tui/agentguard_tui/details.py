"""The chosen task's panes. Only the one in sight costs the daemon anything."""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Awaitable, Callable

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.widgets import ContentSwitcher, Tab, Tabs

from agentguard.errors import Failure
from agentguard_tui import daemon, diff, sheets, words
from agentguard_tui.board import Board
from agentguard_tui.lines import Lines, Sheet, note
from agentguard_tui.timeline import Timeline
from agentguard_tui.words import Record, plain

PANES = ("screen", "network", "files", "diff", "policy", "info", "timeline")
_SETTLE_SECONDS = 0.06  # so that running down the table asks for nothing on the way
_KEPT_NETWORK = 1000
_KEPT_FILES = 2000


class _Tabs(Tabs, can_focus=False):
    pass


class Details(Vertical):
    def __init__(self, board: Board) -> None:
        super().__init__()
        self.pane = PANES[0]
        self.timeline = Timeline()
        self._board = board
        self._task_record: Record | None = None
        self._subject: object = None
        self._version: object = None
        self._labelled: object = None

    def compose(self) -> ComposeResult:
        yield _Tabs(*(Tab(f"{number} {name.title()}", id=f"tab-{name}") for number, name in enumerate(PANES, 1)))
        yield self.timeline
        with ContentSwitcher(initial=self.pane):
            for name in PANES:
                yield Lines(id=name, tail=name in ("screen", "network"))

    @property
    def view(self) -> Lines:
        return self.query_one(f"#{self.pane}", Lines)

    def open(self, pane: str) -> None:
        had_focus, self.pane = self.view.has_focus, pane
        self.query_one(Tabs).active = f"tab-{pane}"
        self.query_one(ContentSwitcher).current = pane
        self.set_class(pane == "timeline", "timeline")
        if had_focus:
            self.view.focus()
        self.show(self._task_record)

    def on_tabs_tab_activated(self) -> None:
        if (pane := self.query_one(Tabs).active.removeprefix("tab-")) != self.pane:
            self.open(pane)

    def on_timeline_moved(self) -> None:
        self.view.scroll_home(animate=False)
        self.reload()

    def jump(self, step: int) -> None:
        """To the next or the previous file of the diff."""
        if isinstance(lines := self.view.lines, diff.Drawn):
            beyond = [start for start in lines.starts[::step] if (start - self.view.scroll_y) * step > 0]
            if beyond:
                self.view.scroll_to(y=beyond[0], animate=False)

    def reload(self) -> None:
        self._version = None
        self.show(self._task_record)

    def show(self, task: Record | None) -> None:
        self._task_record = task
        self._label(task)
        subject = self.pane, task and task["directory"]
        if fresh := subject != self._subject:
            self._subject = subject
            self.view.show(note(), fresh=True)
            self.timeline.follow()
            self.timeline.show([])
        version: list[object] = [subject, self._board.snapshots, self._board.trouble]
        if task:
            version += [task["state"], task["ended"], task["tip"], task["held"]]
            # An answer may have added to the policy.
            version += [[*self._board.approvals]] if self.pane == "policy" else []
            version += [task.get("checkpoint")] if self.pane == "timeline" else []
        if task and self.pane == "info":
            self.view.show(functools.partial(sheets.info, self._board, task), fresh=fresh)
        if version != self._version:
            self._version = version
            self.workers.cancel_group(self, "pane")
            if task and self.pane != "info" and not self._board.trouble:
                self.run_worker(functools.partial(self._follow, task, self.view), group="pane")  # type: ignore[arg-type]

    def _label(self, task: Record | None) -> None:
        title, subtitle = Text(), Text()
        if task:
            where = f" · {words.agent(task)[:20]} · {task['backend']} · {words.short(task['repository'])}"
            title = plain(task["name"], "bold") + plain(where)
            sent, received = self._board.traffic(task)
            traffic = f" · ↑{words.size(sent)} ↓{words.size(received)}" if sent or received else ""
            subtitle = Text.assemble(words.state(task), traffic)
        last = self._board.sample(task) if task else {}
        marks = {
            "files": (last.get("protected") or len(task["held"] if task else ()), "$warning"),
            "info": (len(task.get("alerts", ()) if task else ()), "$error"),
        }
        if (label := (title, subtitle, marks)) == self._labelled:
            return
        self._labelled = label
        self.border_title, self.border_subtitle = title, subtitle
        for pane, (number, colour) in marks.items():
            mark = f" [b {colour}]▲{number}[/]" if number else ""
            self.query_one(f"#tab-{pane}", Tab).label = f"{PANES.index(pane) + 1} {pane.title()}{mark}"

    async def _follow(self, task: Record, view: Lines) -> None:
        await asyncio.sleep(_SETTLE_SECONDS)
        follow: dict[str | None, Callable[[Record, Lines], Awaitable[None]]] = {
            "screen": self._screen,
            "network": self._network,
            "files": self._files,
            "diff": self._diff,
            "policy": self._policy,
            "timeline": self._timeline,
        }
        try:
            if task["state"] == "starting":
                view.show(note("Making its worktree…"))
            else:
                await follow[view.id](task, view)
        except Failure as failure:
            view.show(note(failure.message[:1].upper() + failure.message[1:], failure.fix))

    async def _screen(self, task: Record, view: Lines) -> None:
        async with daemon.request("watch-screen", name=task["name"], columns=view.room) as asked:
            async for event in asked.events():
                lines = sheets.screen(event["lines"])
                view.show(_fixed(lines) if lines else note("It has printed nothing."))

    async def _network(self, task: Record, view: Lines) -> None:
        lines: deque[Text] = deque(maxlen=_KEPT_NETWORK)
        earlier = ["It was refused:", *sheets.refusals(task)] if task["refused"] else []
        empty = "No connection yet." if task["state"] == "running" else "No connection of its last run is on record."

        def take(event: Record) -> None:
            if event["event"] == "snapshot":
                lines.clear()
                lines.extend(map(sheets.network, event["network"]))
            elif event["event"] == "network":
                lines.append(sheets.network(event["activity"]))

        async def draw() -> None:
            view.show(_fixed(list(lines)) if lines else note(*earlier or [empty]))

        await _keep_up(task, take, draw, ("network",))

    async def _files(self, task: Record, view: Lines) -> None:
        if task["state"] != "running":
            notes, files, _ = await _changes(task)
            listing = functools.partial(sheets.changed, files, diff.marks_of(notes))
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

        def sheet(width: int) -> list[Text]:
            said = [remark, "The diff (4) has all that it has changed."] if remark else []
            if not (said or changes):
                said = ["No file has changed in this run yet."]
            return [*note(*said)(width), *sheets.changing(changes.values(), width)]

        async def draw() -> None:
            view.show(sheet)

        await _keep_up(task, take, draw, ("files",))

    def _drawn(self, files: list[diff.File], notes: Record, said: list[str]) -> Sheet:
        def sheet(width: int) -> diff.Drawn:
            top = [line for one in said for line in words.wrapped(plain(one, "yellow"), width)]
            return diff.Drawn(files, diff.marks_of(notes), width, dark=self.app.current_theme.dark, top=top)

        return sheet

    async def _timeline(self, task: Record, view: Lines) -> None:
        name = task["name"]
        found = await daemon.ask("checkpoints", start=False, name=name)
        self.timeline.show(found["checkpoints"])
        said = [f"The last checkpoint is behind: {found['problem']}"] if found["problem"] else []
        if not (chosen := self.timeline.chosen) or not chosen["number"]:
            when = "One is taken when a running task's changes settle, or when you press c."
            view.show(
                note(*said, "What it started from." if found["checkpoints"][1:] else f"No checkpoint yet. {when}")
            )
            return
        notes, files, whole = await _changes(task, "checkpoint-diff", number=chosen["number"], since=None)
        said += [f"It lacks {item}" for item in notes["left"]]
        said += [] if whole else [f"Only its start is here. For all: agentguard checkpoints {name} {chosen['number']}"]
        view.show(self._drawn(files, notes, said) if files or said else note("Only its commits differ, and no file."))

    async def _diff(self, task: Record, view: Lines) -> None:
        async def draw() -> None:
            notes, files, whole = await _changes(task)
            said = [f"Not exported: {item}" for item in notes["left"]]
            said += [] if whole else [f"Only its start is here. For all of it: agentguard diff {task['name']}"]
            view.show(self._drawn(files, notes, said) if files or said else note("It has changed nothing."))

        if not view.lines:
            view.show(note("Reading its changes…"))
        await (_keep_up(task, lambda _: None, draw, ("files",), 1) if task["state"] == "running" else draw())

    async def _policy(self, task: Record, view: Lines) -> None:
        found = await daemon.ask("task-policy", start=False, name=task["name"])
        view.show(functools.partial(sheets.policy, task, found))


def _fixed(lines: list[Text]) -> Sheet:
    return lambda _: lines


async def _changes(task: Record, operation: str = "diff", **which: object) -> tuple[Record, list[diff.File], bool]:
    notes, patch, whole = await daemon.read(operation, name=task["name"], stat=False, **which)
    return notes, await asyncio.to_thread(diff.parse, patch if whole else patch.rpartition("\n")[0]), whole


async def _keep_up(
    task: Record,
    take: Callable[[Record], None],
    draw: Callable[[], Awaitable[None]],
    kinds: tuple[str, ...],
    pause: float = 0.05,
) -> None:
    """Take each of the task's events, and draw after those of some kinds: a quarter of the time at most."""
    stale = asyncio.Event()

    async def listen() -> None:
        async with daemon.request("watch-task", name=task["name"]) as asked:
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
