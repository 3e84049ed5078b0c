"""Starts a race's attempts, checks and ranks them, and keeps the winner. A race has no record but its tasks."""

import math
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from agentguard.errors import AgentGuardError
from agentguard.orchestration.changed_tests import changed_tests
from agentguard.orchestration.group import Group, ending
from agentguard.sdk.tasks.client import TaskClient
from agentguard.sdk.tasks.operations import StartOptions
from agentguard.sdk.tasks.results import ChangedFile, MergeOutcome, TaskError, TaskInfo

MAX_ATTEMPTS = 16

_ATTEMPT = re.compile(r"(.+)-([1-9][0-9]?)")


def race_of(name: str, group: str | None) -> str | None:
    """Return the race in which a task of this name and group is an attempt, if any."""
    return group if (match := _ATTEMPT.fullmatch(name)) and match[1] == group else None


@dataclass(frozen=True)
class Attempt:
    """One task of a race, with the files on its branch."""

    task: TaskInfo
    files: list[ChangedFile]

    @property
    def verdict(self) -> Literal["passed", "failed"] | None:
        """Return the result of the last check, unless the branch has moved since."""
        check = self.task.record["check"]
        return None if not check or check["commit"] != self.task.tip else "passed" if check["passed"] else "failed"

    @property
    def tests_changed(self) -> list[str]:
        found = changed_tests(self.files, (self.task.record["check"] or {}).get("command"))
        unseen = self.task.files_changed - len(self.files)
        return [*found, f"perhaps some of {unseen} more files"] if unseen > 0 else found

    @property
    def can_win(self) -> bool:
        """Tell whether it has work, and has passed its check, or without one has ended well."""
        is_unchecked = not self.task.record["check"] and self.task.succeeded and not self.task.unfinished
        return bool(self.task.files_changed) and (self.verdict == "passed" or is_unchecked)

    def sort_key(self) -> tuple[object, ...]:
        task, record = self.task, self.task.record
        return (
            not task.files_changed,
            ("passed", None, "failed").index(self.verdict),
            bool(self.tests_changed),
            not task.succeeded,
            record["held_count"] + record["flagged_count"],
            task.insertions + task.deletions,
            math.inf if task.cost is None else task.cost,
            int(task.name.rpartition("-")[2]),
        )

    def public(self, rank: int) -> dict[str, Any]:
        return {**self.task.record, "rank": rank, "tests_changed": self.tests_changed}


def members(client: TaskClient, race: str) -> list[TaskInfo]:
    """Return a race's tasks. Raise AgentGuardError if it has none."""
    if found := [task for task in client.tasks(group=race) if race_of(task.name, task.group)]:
        return found
    raise AgentGuardError(f"there is no race named {race}.", "See `agentguard ls`: its tasks end in -1, -2 and so on.")


def ranking(client: TaskClient, race: str) -> list[Attempt]:
    """Return a race's attempts, the best first, by the checks that have been run."""
    attempts = (Attempt(task, client.files(task.name)) for task in members(client, race))
    return sorted(attempts, key=Attempt.sort_key)


def start(group: Group, commands: Sequence[list[str]], options: StartOptions) -> None:
    """Start an attempt for each command. If one cannot start, remove the others."""
    client, names = group.client, [f"{group.name}-{number}" for number in range(1, len(commands) + 1)]
    if taken := [task.name for task in client.tasks() if task.name in names or task.group == group.name]:
        raise AgentGuardError(
            f"the name {group.name} is in use, by the task {taken[0]}.",
            f"Choose another --name. To go on with a race of that name: agentguard race --name {group.name}",
        )
    started: list[str] = []
    try:
        for name, command in zip(names, commands, strict=True):
            started.append(group.start(command, **options | {"name": name}).name)
    except TaskError as failure:
        for name in started:
            client.remove(name, force=True)
        raise TaskError(f"{names[len(started)]}: {failure.message}", failure.fix, failure.status) from None


def finish(group: Group, check: str | None, *, has_own_check: bool) -> list[Attempt]:
    """Wait for each attempt, run `check` or else the project's own on its work, and return the ranking."""
    failures: list[Exception] = []

    def finish_one(name: str) -> None:
        try:
            [task] = group.client.wait(name, end=True)
            result = _check(group.client, task, check) if task.files_changed and (check or has_own_check) else None
            group.note(f"{name} {ending(task)}{result or ('' if task.files_changed else ', and changed nothing')}.")
        except Exception as failure:
            failures.append(failure)

    names = [task.name for task in members(group.client, group.name)]
    threads = [threading.Thread(target=finish_one, args=(name,), daemon=True) for name in names]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return ranking(group.client, group.name)


def _check(client: TaskClient, task: TaskInfo, check: str | None) -> str:
    if task.state == "failed" or task.unfinished:
        return ", and cannot be checked, since its work is not whole"
    outcome = client.check(task.name, check or ())
    if outcome.conflicts:
        return f", and conflicts with your checkout in {', '.join(outcome.conflicts[:5])}"
    return f", and {'passes' if outcome.passed else 'fails'} the check"


class Picked(NamedTuple):
    """The winner's merge, and what the other attempts' branches were at."""

    merge: MergeOutcome
    cleared: dict[str, str | None]


def pick(
    client: TaskClient, winner: TaskInfo, others: Sequence[str], *, squash: bool = False, message: str | None = None
) -> Picked:
    """Merge the winner, as the user was shown it. Only then remove the other attempts, with their branches."""
    client.files(winner.name)  # which brings a running task's branch up to date
    if client.wait(winner.name, timeout=0)[0].tip != winner.tip:
        raise AgentGuardError(f"{winner.name} has changed since it was shown. Nothing was changed.", "Pick again.")
    merge, cleared = client.merge(winner.name, squash=squash, message=message), {}
    for name in others:
        cleared[name] = client.remove(name, force=True, branch=True).tip
    return Picked(merge, cleared)
