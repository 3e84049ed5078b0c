"""The `checkpoints` and `rewind` commands."""

import argparse
from typing import Any

from agentguard.cli import diff_pager, output, summary
from agentguard.client import connection
from agentguard.client.connection import ask
from agentguard.errors import FAILED, AgentGuardError
from agentguard.terminal.ansi import visible
from agentguard.util import wording

_NOTE_WIDTH = 70


def _row(one: dict[str, Any], previous: int) -> tuple[str, ...]:
    changes = f"{output.count(one['files_changed'], 'file')} +{one['insertions']} -{one['deletions']}"
    notes = [
        f"from {one['parent']}" * (one["parent"] != previous),
        f"{len(one['held'])} held" * bool(one["held"]),
        one["label"],
        f"committed: {one['subject']}" * bool(one["subject"]),
        *(f"lacks {item}" for item in one["left"][:1]),
    ]
    return (
        f"{one['number']}{'*' * one['current']}",
        output.clock(one["time"], "%b %d %H:%M:%S"),
        one["cause"],
        changes if one["number"] else "-",
        output.cut(visible("; ".join(filter(None, notes))), _NOTE_WIDTH),
    )


def checkpoints(args: argparse.Namespace) -> int:
    if args.number is not None and (args.take or args.json):
        raise AgentGuardError("a number shows that checkpoint's diff, and goes with neither --take nor --json.")
    if args.number is None and (args.since is not None or args.stat):
        raise AgentGuardError(
            "--since and --stat are for a diff.", f"Name a checkpoint: agentguard checkpoints {args.task} 1"
        )
    if args.take or args.message:
        return _take(args)
    if args.number is not None:
        return _diff(args)
    found = ask("checkpoints", name=args.task)
    listed = found["checkpoints"]
    if args.json:
        output.as_json(listed)
    else:
        rows = map(_row, listed, [0, *(one["number"] for one in listed)])
        output.out(*output.table([("N", "TIME", "CAUSE", "CHANGES", "NOTES"), *rows]))
    if found["problem"]:
        output.note(f"agentguard: the last checkpoint is behind: {found['problem']}")
    return 0


def _take(args: argparse.Namespace) -> int:
    taken = ask("checkpoint", name=args.task, label=args.message or "")
    if args.json:
        output.as_json(taken)
        return 0
    output.out(str(taken["number"]))
    headline = "took checkpoint" if taken["new"] else "nothing has changed since checkpoint"
    rows = [("lacks", item) for item in taken["left"]]
    output.note(f"agentguard: {headline} {taken['number']} of {args.task}.", *summary.labelled(rows))
    return 0


def _diff(args: argparse.Namespace) -> int:
    link = connection.begin("checkpoint-diff", name=args.task, number=args.number, since=args.since, stat=args.stat)
    heading = diff_pager.held(connection.answer(link))
    if not diff_pager.show(link, heading, colour=args.color, paged=not args.no_pager):
        output.note("agentguard: no file differs.")
    return 0


def rewind(args: argparse.Namespace) -> int:
    if (args.number is None) != args.undo:
        raise AgentGuardError("name a checkpoint, or give --undo.", f"See `agentguard checkpoints {args.task}`.")
    outcome = ask("rewind", name=args.task, number=args.number)
    task = outcome["task"]
    if args.json:
        output.as_json(outcome)
    else:
        rows = [row for row in summary.details(task, 3) if row[0] in ("held", "not exported", "yours")]
        rows = rows * (task["state"] == "finished") + [("error", task["error"])] * bool(task["error"])
        if task["state"] == "finished" and task["branch"]:
            rows.insert(0, ("branch", f"{task['branch']}: {wording.changes(task)}"))
        rows.append(("undo", f"agentguard rewind {args.task} --undo"))
        headline = f"{args.task} is at checkpoint {outcome['to']}. What it had before is checkpoint {outcome['saved']}."
        output.note(f"agentguard: {headline}", *summary.labelled(rows))
    return FAILED if task["state"] == "failed" else 0
