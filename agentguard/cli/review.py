"""`diff`, `release`, `merge`, `apply`, `open` and `sync`."""

import argparse

from agentguard.cli import patch, report, say
from agentguard.client import connection
from agentguard.client.connection import ask, caller

_MAX_HEADING = 100


def diff(args: argparse.Namespace) -> int:
    link = connection.begin("diff", name=args.task, stat=args.stat)
    notes = connection.answer(link)
    heading = [
        *patch.held(notes),
        *(f"flagged: {path}: {reason}" for path, reason in notes["flagged"].items()),
        *(f"not exported: {item}" for item in notes["left"]),
    ]
    if len(heading) > _MAX_HEADING:
        heading[_MAX_HEADING:] = [f"and {len(heading) - _MAX_HEADING} more: agentguard show {args.task}"]
    if not patch.show(link, heading, colour=args.color, paged=not args.no_pager):
        say.note(f"agentguard: {args.task} has changed nothing.")
    return 0


def release(args: argparse.Namespace) -> int:
    link = connection.begin("show-release", name=args.task, paths=args.paths, caller=caller())
    notes = connection.answer(link)
    heading = patch.held(notes)
    patch.show(link, heading, colour="auto", paged=not args.yes)
    if not args.yes:
        say.confirm(f"Let {say.count(len(heading), 'change')} through, exactly as shown?")
    task = ask("release", name=args.task, paths=list(notes["held"]), exported=notes["exported"])
    say.note(
        f"agentguard: released. {report.changes(task)}, on {task['branch']}.", *report.labelled(report.details(task, 3))
    )
    return 0


def merge(args: argparse.Namespace) -> int:
    return _take(args, "squash" if args.squash else "merge")


def apply(args: argparse.Namespace) -> int:
    return _take(args, "apply")


def _take(args: argparse.Namespace, how: str) -> int:
    outcome = ask("merge", name=args.task, caller=caller(), how=how)
    if args.json:
        say.as_json(outcome)
        return 0
    task, files = outcome["task"], say.count(outcome["files"], "file")
    into = (outcome["into"] or "HEAD").removeprefix("refs/heads/")
    if outcome["head"]:
        said = (
            f"{'squashed' if outcome['how'] == 'squash' else 'merged'} {task['branch']} into {into}: {files} changed."
        )
    elif outcome["files"]:
        said = f"applied {task['branch']} to {outcome['checkout']}: {files} changed, and left uncommitted."
    else:
        said = f"{outcome['checkout']} has all of {task['branch']} already."
    rows = [row for row in report.details(task, 3) if row[0] in ("held", "not exported")]
    notices = [("notice", notice) for notice in outcome.get("notices", ())]
    if task["held"]:
        rows.append(("release", f"agentguard release {task['name']} PATH..."))
    elif outcome["head"] and not rows:
        rows.append(("next", f"agentguard rm {task['name']}"))
    say.note(f"agentguard: {said}", *report.labelled([*notices, *rows]))
    return 0


def open_worktree(args: argparse.Namespace) -> int:
    say.out(ask("open", name=args.task))
    return 0


def sync(args: argparse.Namespace) -> int:
    outcome = ask("sync", name=args.task, caller=caller())
    if args.json:
        say.as_json(outcome)
        return 0
    rows = [(label, ref.split("/", 2)[-1]) for label in ("updated", "kept") for ref in outcome[label]]
    said = (
        f"updated {say.count(len(outcome['updated']), 'ref')} in {args.task}."
        if rows
        else f"{args.task} is up to date."
    )
    kept = " Those that it has moved itself, or is on, are kept." if outcome["kept"] else ""
    say.note(f"agentguard: {said}{kept}", *report.labelled(rows[-20:]))
    return 0
