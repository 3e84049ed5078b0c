"""The `race` and `pick` commands."""

import argparse
import itertools
import os
import shlex
from collections.abc import Sequence
from typing import Any, cast

from agentguard.cli import compare, output, policy_flags
from agentguard.client import cost
from agentguard.errors import AgentGuardError
from agentguard.orchestration import race as races
from agentguard.orchestration.group import Group, default_agent, ending
from agentguard.orchestration.race import Attempt
from agentguard.sdk.tasks.client import TaskClient
from agentguard.sdk.tasks.operations import StartOptions


def note(text: str) -> None:
    output.note(f"agentguard: {text}")


def task_options(args: argparse.Namespace) -> StartOptions:
    """Return the flags that were given for each task of a race or a plan."""
    given: dict[str, Any] = {"policy": policy_flags.of_run(argparse.Namespace(**vars(args), publish=[])) or None}
    flags = ("profile", "backend", "image", "memory", "pids", "cpus", "disk", "timeout")
    given |= {key: getattr(args, key) for key in flags}
    return cast(StartOptions, {key: value for key, value in given.items() if value is not None})


def _commands(client: TaskClient, args: argparse.Namespace) -> list[list[str]]:
    if args.command and (args.prompt or args.agent):
        raise AgentGuardError("race takes a prompt for agents, or else a command after --.", "Give only one of them.")
    count = max(2, len(args.agent)) if args.number is None else args.number
    if not max(1, len(args.agent)) <= count <= races.MAX_ATTEMPTS:
        raise AgentGuardError(
            f"a race cannot have {count} attempts.",
            f"Give -n up to {races.MAX_ATTEMPTS}, and at least one for each agent.",
        )
    if args.command:
        return [args.command] * count
    each = [client.agent_command(agent, args.prompt) for agent in args.agent or [default_agent()]]
    return list(itertools.islice(itertools.cycle(each), count))


def race(args: argparse.Namespace) -> int:
    is_new = bool(args.prompt or args.command)
    if not is_new and not args.name:
        raise AgentGuardError("there is no prompt.", 'Give one, as in: agentguard race -n 3 "Fix the login"')
    client = TaskClient()
    group = Group(client, name := args.name or f"race-{os.urandom(2).hex()}", note)
    has_own_check = any(line.strip() for line in client.policy(args.profile).get("check", ()))
    commands = _commands(client, args) if is_new else []
    if not (args.check or has_own_check):
        note("there is no check, so no attempt is tested. Name one with --check, or in a trusted .agentguard.toml.")
    try:
        group.follow()
        if commands:
            own: StartOptions = {"start": args.start, "dirty": args.dirty, "group_budget": args.budget}
            races.start(group, commands, task_options(args) | own)
            listed = (f"{name}-{n} ({os.path.basename(command[0])})" for n, command in enumerate(commands, 1))
            note(f"started {', '.join(listed)}.")
        attempts = races.finish(group, args.check, has_own_check=has_own_check)
    except KeyboardInterrupt:
        again = shlex.join(["agentguard", "race", "--name", name, *(["--check", args.check] if args.check else [])])
        note(f"the attempts go on. To wait for them again: {again}")
        raise
    if args.json:
        output.as_json([attempt.public(rank) for rank, attempt in enumerate(attempts, 1)])
    else:
        output.out(*_table(attempts))
        _name_changed_tests(attempts)
        best = attempts[0]
        note(
            f"to merge {best.task.name} and clear the rest: agentguard pick {name}" if best.can_win else "none has won."
        )
    return int(not attempts[0].can_win)


def _table(attempts: Sequence[Attempt]) -> list[str]:
    rows = [["", "TASK", "BY", "CHECK", "CHANGES", "COST", ""]]
    for rank, attempt in enumerate(attempts, 1):
        task, record = attempt.task, attempt.task.record
        remarks = ["CHANGES TESTS"] * bool(attempt.tests_changed) + [ending(task)] * (not task.succeeded)
        remarks += [f"{count} {kind}" for kind in ("held", "flagged") if (count := record[f"{kind}_count"])]
        changes = f"{output.count(task.files_changed, 'file')}, +{task.insertions} -{task.deletions}"
        changes = changes if task.files_changed else "none"
        by = os.path.basename(record["command"][0])
        rows.append(
            [str(rank), task.name, by, attempt.verdict or "-", changes, cost.amount(record), ", ".join(remarks)]
        )
    return output.table(rows)


def _name_changed_tests(attempts: Sequence[Attempt]) -> None:
    for attempt in attempts:
        if paths := attempt.tests_changed:
            note(f"{attempt.task.name} edits or deletes tests: {output.cut(', '.join(paths), 200)}")


def pick(args: argparse.Namespace) -> int:
    client = TaskClient()
    named = next((task for task in client.tasks() if task.name == args.winner), None)
    name = (named and races.race_of(named.name, named.group)) or args.winner
    attempts = races.ranking(client, name)
    winner = next((one for one in attempts if one.task.name == args.winner), attempts[0])
    if name == args.winner and not winner.can_win:
        raise AgentGuardError(
            f"no attempt of {name} has won.", f"To take one all the same: agentguard pick {name}-N", 1
        )
    if name == args.winner and any(one.task.state in ("starting", "running") for one in attempts):
        raise AgentGuardError(f"{name} is not over.", f"Name its winner, or wait: agentguard race --name {name}")
    others = [one.task.name for one in attempts if one is not winner]
    output.note(*compare.columns([winner.task.name, *others[:1]]))
    _name_changed_tests([winner])
    if not args.yes:
        rest = f", and discard {', '.join(others)} with {'their branches' if others[1:] else 'its branch'}"
        output.confirm(f"Merge {winner.task.name}{rest * bool(others)}?")
    merge, cleared = races.pick(client, winner.task, others, squash=args.squash, message=args.message)
    if args.json:
        output.as_json({"name": winner.task.name, "head": merge.head, "files": merge.files, "cleared": cleared})
        return 0
    into = (merge.into or "HEAD").removeprefix("refs/heads/")
    note(f"{winner.task.name} is merged into {into}: {output.count(merge.files, 'file')}.")
    output.note(*(f"agentguard: {notice}" for notice in merge.notices))
    if held := winner.task.held:
        note(f"held, and so not merged: {output.cut(', '.join(held), 200)}. See `agentguard diff {winner.task.name}`.")
    if cleared:
        note("removed " + ", ".join(f"{one} (was {tip[:10]})" if tip else one for one, tip in cleared.items()) + ".")
    return 0
