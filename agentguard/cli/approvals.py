"""The `approvals`, `approve` and `deny` commands."""

import argparse
from typing import Any

from agentguard.cli import output
from agentguard.client import formatting
from agentguard.client.connection import ask


def _state(approval: dict[str, Any]) -> str:
    if not approval["expires"]:
        return "held"
    left = max(0, int(-formatting.seconds_since(approval["expires"])))
    return f"waits, {left}s left" if approval["waiting"] else "for its next try"


def _lines(approval: dict[str, Any]) -> list[str]:
    return [
        f"{approval['id']}  {approval['task']}  {approval['kind']}  {approval['subject']}  ({_state(approval)})",
        *(f"  | {line}" for line in formatting.detail(approval)),
        f"  {approval['why']}",
        *([f"  With --scope task or always: {approval['covers']}."] if approval["covers"] else []),
    ]


def approvals(args: argparse.Namespace) -> int:
    found = ask("approvals")
    if args.json:
        output.as_json(found)
    elif found:
        output.out(*[line for approval in found for line in ("", *_lines(approval))][1:])
        output.note("", "To answer: agentguard approve ID, or agentguard deny ID")
    else:
        output.note("Nothing waits for an answer.")
    return 0


def _answer(args: argparse.Namespace, *, allow: bool, scope: str) -> int:
    approval = ask("resolve", id=args.id, allow=allow, scope=scope, by="the command line")
    if args.json:
        output.as_json(approval)
        return 0
    if not allow:
        outcome = f"denied {approval['subject']}"
    elif approval["kind"] == "release":
        outcome = f"released {approval['subject']}"
    else:
        outcome = f"allowed {formatting.allowed(approval, scope)}"
    output.note(f"agentguard: {approval['task']}: {outcome}.")
    return 0


def approve(args: argparse.Namespace) -> int:
    return _answer(args, allow=True, scope=args.scope)


def deny(args: argparse.Namespace) -> int:
    return _answer(args, allow=False, scope="once")
