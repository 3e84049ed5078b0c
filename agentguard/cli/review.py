"""The `diff`, `release`, `apply`, `open` and `sync` commands."""

import argparse
from typing import Any

from agentguard.cli import diff_pager, output, summary
from agentguard.client import connection, formatting
from agentguard.client.connection import ask, caller
from agentguard.util import wording

_MAX_HEADING = 100


def diff(args: argparse.Namespace) -> int:
    link = connection.begin("diff", name=args.task, stat=args.stat)
    notes = connection.answer(link)
    heading = [
        *(f"{kind}: {line}" for kind in ("held", "flagged") for line in formatting.folded(notes[kind])),
        *(f"not exported: {item}" for item in notes["left"]),
    ]
    if len(heading) > _MAX_HEADING:
        heading[_MAX_HEADING:] = [f"and {len(heading) - _MAX_HEADING} more: agentguard show {args.task}"]
    if not diff_pager.show(link, heading, colour=args.color, paged=not args.no_pager):
        output.note(f"agentguard: {args.task} has changed nothing.")
    return 0


def release(args: argparse.Namespace) -> int:
    link = connection.begin("show-release", name=args.task, paths=args.paths, caller=caller())
    notes = connection.answer(link)
    heading = diff_pager.held(notes)
    diff_pager.show(link, heading, colour="auto", paged=not args.yes)
    if not args.yes:
        is_folded = any(path.endswith("/") for path in notes["held"])
        what = "all these changes" if is_folded else output.count(len(heading), "change")
        output.confirm(f"Let {what} through, exactly as shown?")
    task = ask("release", name=args.task, paths=list(notes["held"]), exported=notes["exported"])
    output.note(
        "agentguard: released." + (f" {wording.changes(task)}, on {task['branch']}." if task["branch"] else ""),
        *summary.labelled(summary.details(task, 3)),
    )
    return 0


def apply(args: argparse.Namespace) -> int:
    outcome = ask("merge", name=args.task, caller=caller(), how="apply")
    if args.json:
        output.as_json(outcome)
    else:
        report_merge(outcome)
    return 0


def report_merge(outcome: dict[str, Any]) -> None:
    """Print what a merge or an apply has done."""
    task, files = outcome["task"], output.count(outcome["files"], "file")
    into = (outcome["into"] or "HEAD").removeprefix("refs/heads/")
    if outcome["head"]:
        said = (
            f"{'squashed' if outcome['how'] == 'squash' else 'merged'} {task['branch']} into {into}: {files} changed."
        )
    elif outcome["files"]:
        said = f"applied {task['branch']} to {outcome['checkout']}: {files} changed, and left uncommitted."
    else:
        said = f"{outcome['checkout']} has all of {task['branch']} already."
    rows = [row for row in summary.details(task, 3) if row[0] in ("held", "not exported")]
    notices = [("notice", notice) for notice in outcome.get("notices", ())]
    if task["held"]:
        rows.append(("release", f"agentguard release {task['name']} PATH..."))
    elif outcome["head"] and not rows and task["state"] != "running":
        rows.append(("next", f"agentguard rm {task['name']}"))
    output.note(f"agentguard: {said}", *summary.labelled([*notices, *rows]))


def open_worktree(args: argparse.Namespace) -> int:
    output.out(ask("open", name=args.task))
    return 0


def sync(args: argparse.Namespace) -> int:
    outcome = ask("sync", name=args.task, caller=caller())
    if args.json:
        output.as_json(outcome)
        return 0
    rows = [(label, ref.split("/", 2)[-1]) for label in ("updated", "kept") for ref in outcome[label]]
    said = (
        f"updated {output.count(len(outcome['updated']), 'ref')} in {args.task}."
        if rows
        else f"{args.task} is up to date."
    )
    kept = " Those that it has moved itself, or is on, are kept." if outcome["kept"] else ""
    output.note(f"agentguard: {said}{kept}", *summary.labelled(rows[-20:]))
    return 0
