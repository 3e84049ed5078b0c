"""The task client's methods. Each yields its requests, and returns its result."""

import os
import shlex
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

from agentguard.protocol import frames
from agentguard.sdk.calls import Command as Command
from agentguard.sdk.calls import StrPath
from agentguard.sdk.options import RunOptions, refuse_unknown, request_for, umask
from agentguard.sdk.results import SandboxError
from agentguard.sdk.tasks.requests import Exchange, Request, ask, task_error
from agentguard.sdk.tasks.results import ChangedFile, CheckOutcome, Cost, Diff, MergeOutcome, TaskError, TaskInfo
from agentguard.util import wording

MAX_TEXT = 10_000_000  # bytes of a diff or of output, unless the caller says otherwise

_SIZE = {"rows": 24, "columns": 80}
_TOKENS = ("input", "output", "cache_read", "cache_write")


class StartOptions(RunOptions, total=False):
    """A task's options: those of `agentguard run`."""

    title: str | None
    env: Mapping[str, str]
    keep: bool  # False: nothing that it writes is kept
    terminal: bool  # its output goes to a terminal, as an interactive agent's must
    policy: Mapping[str, Any]  # further keys, in the tables of config.toml


class _Start(Request):
    """Starts a task, and keeps the notices that have not been printed for its repository."""

    def __init__(self, request: dict[str, Any], *, terminal: bool) -> None:
        super().__init__("run", request=request)
        self._terminal = terminal
        self.notices: list[str] = []

    def on_message(self, message: dict[str, Any]) -> bytes:
        if message["event"] != "ready":
            return b""
        self.notices = [*message["new"]["notices"], *map(wording.left_out_notice, message["new"]["left_out"])]
        terminal = {**_SIZE, "streams": [0, 1, 2] if self._terminal else [0], "raw": True}
        return frames.message({"op": "go", "detach": True, "joined": self._terminal, "terminal": terminal})


class _Wait(Request):
    def __init__(self, timeout: float | None, **fields: object) -> None:
        super().__init__("wait", **fields)
        self._deadline = None if timeout is None else time.monotonic() + timeout

    def fields(self) -> dict[str, object]:
        left = None if self._deadline is None else max(0.0, self._deadline - time.monotonic())
        return super().fields() | {"timeout": left}


class _Text(Request):
    """Collects the start, or else the end, of the data frames of some kinds."""

    def __init__(self, operation: str, kinds: Sequence[int], limit: int, *, end: bool, **fields: object) -> None:
        super().__init__(operation, **fields)
        self._kinds, self._limit, self._end = kinds, limit, end
        self._data = bytearray()
        self.truncated = False
        self.notes: dict[str, Any] = {}

    def on_message(self, message: dict[str, Any]) -> bytes:
        self.notes = message
        return b""

    def on_data(self, kind: int, payload: bytes) -> None:
        self._data += payload if kind in self._kinds else b""
        if (excess := len(self._data) - self._limit) > 0:
            del self._data[slice(excess) if self._end else slice(self._limit, None)]
            self.truncated = True

    @property
    def text(self) -> str:
        return self._data.decode(errors="replace")


def _argv(command: Command) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    tables = {key: _merged(below.get(key, {}), value) for key, value in above.items() if isinstance(value, Mapping)}
    return {**below, **above, **tables}


class Operations:
    """What both clients can do, for the checkout that a directory is in."""

    def __init__(self, repo: StrPath) -> None:
        self.repo = os.path.abspath(repo)

    def _caller(self) -> dict[str, Any]:
        return {"cwd": self.repo, "env": dict(os.environ), "umask": umask()}

    def start(self, command: Command, **options: Unpack[StartOptions]) -> Exchange[TaskInfo]:
        """Start a task in the background, and return once its command runs. It outlives this program."""
        refuse_unknown("a task", options, StartOptions)
        try:
            fields = request_for(self.repo, options)
        except SandboxError as failure:
            raise task_error(failure) from None
        own: dict[str, Any] = {"env": {"set": env}} if (env := options.get("env")) else {}
        own |= {} if options.get("keep", True) else {"filesystem": {"keep": False}}
        fields["policy"] = _merged(_merged(options.get("policy", {}), fields["policy"]), own)
        fields |= {"argv": _argv(command), "name": options.get("name"), "title": options.get("title")}
        fields["env"].setdefault("TERM", "xterm-256color")
        yield (request := _Start(fields, terminal=options.get("terminal", False)))
        return TaskInfo.of(request.value | {"notices": request.notices})

    def agent_command(self, agent: str, prompt: str) -> Exchange[list[str]]:
        """Return the command on which an agent, such as `claude` or `codex -m o3`, answers a prompt and exits."""
        try:
            program, *options = shlex.split(agent)
        except ValueError:
            raise TaskError(f"{agent!r} is no agent's command.", "Name one, such as claude.") from None
        policy = yield from self.policy(name := os.path.basename(program))
        if policy.get("agent.command") != [name] or not (words := policy.get("agent.unattended")):
            raise TaskError(
                f"{name} is no agent that runs unattended.",
                "Name one such as claude or codex, or give its profile agent.command and agent.unattended.",
            )
        prompt = f" {prompt}" if prompt.startswith("-") else prompt
        if words[0].startswith("-"):
            return [program, *options, words[0], prompt]
        return [program, words[0], *options, prompt]

    def policy(self, profile: str | None = None) -> Exchange[dict[str, list[Any]]]:
        """Return the policy that a task would get: each dotted key with its value, or its list's items."""
        values: dict[str, list[Any]] = {}
        for one in (yield from ask("policy", caller=self._caller(), profile=profile))["values"]:
            values.setdefault(one["key"], []).extend([] if one["value"] in (None, []) else [one["value"]])
        return values

    def resume(self, name: str, command: Command = (), *, terminal: bool = False) -> Exchange[TaskInfo]:
        """Run an ended task again in the background, on the same files."""
        request, how = self._caller() | {"argv": _argv(command)}, {"pipes": not terminal}
        return TaskInfo.of((yield from ask("resume-detached", name=name, request=request, how=how)))

    def send(self, name: str, text: str) -> Exchange[Literal["sent", "queued", "resumed"]]:
        """Give a task's agent a prompt, now or when it is idle. An ended one goes on with its conversation."""
        [task] = yield from self.wait(name, timeout=0)
        how = {"pipes": task.record["agent_mode"] == "unattended"}
        sent = yield from ask("send", name=name, text=text, caller=self._caller(), how=how)
        delivery: Literal["sent", "queued", "resumed"] = sent["delivery"]
        return delivery

    def wait(
        self, *names: str, any: bool = False, end: bool = False, timeout: float | None = None
    ) -> Exchange[list[TaskInfo]]:
        """Wait until each task, or `any`, is idle, needs the user or has ended; with `end`, only for that.

        Return all their records. Each has the `reason`, or None if it is not ready, as at the timeout.
        """
        yield (request := _Wait(timeout, names=names, any=any, end=end))
        return list(map(TaskInfo.of, request.value["tasks"]))

    def get(self, name: str) -> Exchange[TaskInfo]:
        """Return a task's record."""
        return TaskInfo.of((yield from ask("show", name=name)))

    def names(self) -> Exchange[list[str]]:
        """Return the names of all tasks, of any repository."""
        return list((yield from ask("names")))

    def tasks(self, *, group: str | None = None) -> Exchange[list[TaskInfo]]:
        """Return the records of all tasks, or of a group's."""
        return [TaskInfo.of(one) for one in (yield from ask("list")) if group in (None, one["group"])]

    def output(self, name: str, *, stderr: bool = False, limit: int = MAX_TEXT) -> Exchange[str]:
        """Return the last `limit` bytes that a task has printed, in all its runs."""
        kinds = (frames.STDOUT, frames.TERMINAL, *[frames.STDERR] * stderr)
        yield (request := _Text("logs", kinds, limit, end=True, name=name))
        return request.text

    def diff(self, name: str, *, stat: bool = False, limit: int = MAX_TEXT) -> Exchange[Diff]:
        """Return the first `limit` bytes of a task's diff, held files first. It may be running."""
        yield (request := _Text("diff", [frames.STDOUT], limit, end=False, name=name, stat=stat))
        return Diff(request.text, request.truncated, request.notes["held"], request.notes["flagged"])

    def files(self, name: str) -> Exchange[list[ChangedFile]]:
        """Return the first 1,000 files that differ on a task's branch."""
        [task] = yield from ask("compare", names=[name])
        return [ChangedFile(path, **counts) for path, counts in task["files"].items()]

    def check(self, name: str, command: Command = (), *, onto: str | None = None) -> Exchange[CheckOutcome]:
        """Run a command, or else the project's check, on the result of merging a task into `onto` or the checkout."""
        fields = yield from ask("check", name=name, caller=self._caller(), argv=_argv(command), onto=onto)
        return CheckOutcome.of(fields)

    def preview(self, name: str, *, onto: str | None = None) -> Exchange[CheckOutcome]:
        """Tell whether a task merges cleanly into `onto` or the checkout. Nothing is run."""
        return CheckOutcome.of((yield from ask("preview-merge", name=name, caller=self._caller(), onto=onto)))

    def merge(
        self, name: str, *, squash: bool = False, message: str | None = None, checked: CheckOutcome | None = None
    ) -> Exchange[MergeOutcome]:
        """Merge a task's branch into the checkout. With `checked`, only the very tree that passed that check."""
        if checked and not (checked.passed and checked.command):
            raise TaskError(f"{name} has not passed a check: {checked.summary}", "Merge it once it has.")
        fields = {"how": "squash" if squash else "merge", "message": message, "checked": checked and checked.tree}
        done = yield from ask("merge", name=name, caller=self._caller(), **fields)
        return MergeOutcome(done["into"], done["head"], done["files"], done["notices"])

    def sync(self, name: str, *others: str) -> Exchange[None]:
        """Give a task your newer commits, and each other task's branch as `user/agentguard/TASK`."""
        yield from ask("sync", name=name, caller=self._caller(), others=others)

    def cost(self, name: str | None = None, *, group: str | None = None) -> Exchange[Cost]:
        """Return what a task has used of models, or a whole group. A group's dollars include its removed tasks."""
        if (name is None) == (group is None):
            raise TypeError("cost takes either a task's name or a group")
        found = yield from (self.tasks(group=group) if name is None else self.wait(name, timeout=0))
        records = [task.record for task in found]
        dollars = sum(one["cost"] or 0 for record in records for one in record.get("models", ()))
        dollars += sum(record.get("cost_of_removed", 0) for record in records) if group else 0
        return Cost(
            dollars=round(dollars, 10),
            unpriced=any(task.cost is None for task in found),
            budget=records[0]["group_budget" if group else "budget"] if records else None,
            tokens={kind: sum(record["tokens"][kind] for record in records) for kind in _TOKENS},
        )

    def stop(self, name: str) -> Exchange[TaskInfo]:
        """End a task, and export its work."""
        return TaskInfo.of((yield from ask("stop", name=name)))

    def remove(self, name: str, *, force: bool = False, branch: bool = False) -> Exchange[TaskInfo]:
        """Remove a task. `force` discards what is not on its branch, and with `branch` that goes too."""
        if branch and not force:
            raise ValueError("deleting a branch discards work: give force too")
        return TaskInfo.of((yield from ask("remove", name=name, force=force, branch=branch)))
