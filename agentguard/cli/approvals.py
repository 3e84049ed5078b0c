"""`approvals`, `approve` and `deny`."""

import argparse
import datetime
from typing import Any

from agentguard.cli import say
from agentguard.client.connection import ask


def _state(approval: dict[str, Any]) -> str:
    if not approval["expires"]:
        return "held"
    left = datetime.datetime.fromisoformat(approval["expires"]) - datetime.datetime.now(datetime.UTC)
    return f"waits, {max(0, int(left.total_seconds()))}s left" if approval["waiting"] else "for its next try"


def _lines(approval: dict[str, Any]) -> list[str]:
    """The detail is behind a bar, so that none of it can pass for a line of ours."""
    detail = approval["detail"].removesuffix("\n").split("\n") if approval["detail"] else []
    return [
        f"{approval['id']}  {approval['task']}  {approval['kind']}  {approval['subject']}  ({_state(approval)})",
        *(f"  | {line}" for line in detail),
        f"  {approval['why']}",
        *([f"  With --scope task or always: {approval['covers']}."] if approval["covers"] else []),
    ]


def approvals(args: argparse.Namespace) -> int:
    found = ask("approvals")
    if args.json:
        say.as_json(found)
    elif found:
        say.out(*[line for approval in found for line in ("", *_lines(approval))][1:])
        say.note("", "To answer: agentguard approve ID, or agentguard deny ID")
    else:
        say.note("Nothing waits for an answer.")
    return 0


def _answer(args: argparse.Namespace, *, allow: bool, scope: str) -> int:
    approval = ask("resolve", id=args.id, allow=allow, scope=scope, by="the command line")
    if args.json:
        say.as_json(approval)
        return 0
    outcome = {
        "once": f"allowed {approval['subject']} {'once' if approval['waiting'] else 'for its next try'}",
        "task": f"allowed {approval['covers']}",
        "always": f"allowed {approval['covers']}, and added that to your config",
    }[scope]
    outcome = f"released {approval['subject']}" if approval["kind"] == "release" else outcome
    say.note(f"agentguard: {approval['task']}: {outcome if allow else 'denied ' + approval['subject']}.")
    return 0


def approve(args: argparse.Namespace) -> int:
    return _answer(args, allow=True, scope=args.scope)


def deny(args: argparse.Namespace) -> int:
    return _answer(args, allow=False, scope="once")
