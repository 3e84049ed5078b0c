"""The `pr` command."""

import argparse
from typing import Any

from agentguard.cli import output, summary
from agentguard.client import formatting
from agentguard.client.connection import ask, caller

_OPTIONS = ("branch", "base", "remote", "title", "body", "draft", "program")


def pull_request(args: argparse.Namespace) -> int:
    fields = {"name": args.task, "caller": caller(), **{key: getattr(args, key) for key in _OPTIONS}}
    proposal = ask("show-pull-request", **fields)
    what = f"update {proposal['existing']}" if proposal["existing"] else f"open a request with {proposal['program']}"
    output.note(f"agentguard: this will push, and {what}.", *summary.labelled(_rows(proposal)))
    if not args.yes:
        output.confirm("Go ahead? Others can fetch it, and CI may run it.")
    outcome = ask("pull-request", **fields, token=proposal["token"])
    if args.json:
        output.as_json(outcome)
    else:
        output.out(outcome["url"])
    return 0


def _rows(proposal: dict[str, Any]) -> list[tuple[str, str]]:
    rows, task = formatting.proposal(proposal), proposal["task"]
    rows += [row for row in summary.details(task, 10) if row[0] in ("held", "flagged", "not exported")]
    return [*rows, *(("notice", notice) for notice in proposal["notices"])]
