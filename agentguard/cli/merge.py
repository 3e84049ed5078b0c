"""The `check`, `merge` and `rebase` commands, and sending their failures back to the agent."""

import argparse
import codecs
import time
from collections.abc import Callable
from typing import Any

from agentguard.cli import output, review, summary, task_names
from agentguard.client import connection
from agentguard.client.connection import ask, caller
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames

_Outcome = dict[str, Any]
_ANSWER_SECONDS = 1
_MAX_LINE = 64 * 1024


def check(args: argparse.Namespace) -> int:
    outcome = _with_fixes(args.fix, lambda: _check(args.task, args.command, show=not args.json))
    return _conclude(outcome, as_json=args.json)


def rebase(args: argparse.Namespace) -> int:
    outcome = _with_fixes(args.fix, lambda: ask("rebase", name=args.task, caller=caller()))
    return _conclude(outcome, as_json=args.json)


def merge(args: argparse.Namespace) -> int:
    """Merge each task in turn. One that fails lands nothing, and does not keep the rest from landing."""
    names = list(dict.fromkeys(task_names.expand(args.tasks)))
    outcomes, left, status = [], [], 0
    for name in names:
        try:
            outcome = _land(name, args)
        except AgentGuardError as failure:
            if not names[1:]:
                raise
            output.failure(AgentGuardError(f"{name}: {failure.message}", failure.fix))
            outcome, status = {"name": name, "landed": False, "error": failure.message}, failure.status
        outcomes.append(outcome)
        left += [] if outcome["landed"] else [name]
    if args.json:
        output.as_json(outcomes if args.tasks[1:] else outcomes[0])
    elif names[1:]:
        rest = f" Not merged: {', '.join(left)}." if left else ""
        output.note(f"agentguard: {len(names) - len(left)} of {len(names)} tasks merged.{rest}")
    return status or int(bool(left))


def _land(name: str, args: argparse.Namespace) -> _Outcome:
    tried: _Outcome = {}
    if args.check:
        tried = _with_fixes(args.fix, lambda: _check(name, [], show=not args.json))
    elif args.fix:
        tried = _with_fixes(args.fix, lambda: ask("preview-merge", name=name, caller=caller()))
    if tried.get("prompt"):
        if not args.json:
            _conclude(tried, as_json=False)
        return {"name": name, "landed": False, "check": tried}
    how = "squash" if args.squash else "merge"
    outcome = ask("merge", name=name, caller=caller(), how=how, message=args.message, checked=tried.get("tree"))
    if not args.json:
        review.report_merge(outcome)
    return {**outcome, "name": name, "landed": True, "check": tried or None}


def _check(name: str, argv: list[str], *, show: bool) -> _Outcome:
    """Run a check, and print its output as plain text, line by line."""
    link = connection.begin("check", name=name, caller=caller(), argv=argv)
    decoder, rest = codecs.getincrementaldecoder("utf-8")("replace"), ""
    try:
        while (frame := link.receive())[0] != frames.MESSAGE:
            *lines, rest = (rest + decoder.decode(frame[1])).replace("\r\n", "\n").split("\n")
            if len(rest) > _MAX_LINE:
                lines, rest = [*lines, rest], ""
            if show:
                output.out(*(line.expandtabs() for line in lines))
    except EOFError:
        raise connection.daemon_gone() from None
    if show and rest:
        output.out(rest)
    outcome: _Outcome = connection.checked(frame[1])["value"]
    return outcome


def _with_fixes(tries: int, attempt: Callable[[], _Outcome]) -> _Outcome:
    """Make an attempt. While its outcome has a prompt, give the agent that and try again, up to `tries` times."""
    outcome = attempt()
    for number in range(1, tries + 1):
        if not outcome["prompt"]:
            break
        name = outcome["name"]
        output.note(f"agentguard: {outcome['summary']} Sending that to its agent ({number} of {tries}).")
        ask("sync", name=name, caller=caller())
        _send_and_wait(name, outcome["prompt"])
        outcome = attempt()
    return outcome


def _send_and_wait(name: str, prompt: str) -> None:
    ask("send", name=name, text=prompt, caller=caller())
    told = None
    while (reason := ask("wait", names=[name])["tasks"][0]["reason"]) in ("asking", "approval"):
        if reason != told:
            how = f"attach {name}" if reason == "asking" else "approvals"
            output.note(f"agentguard: {name} waits for your answer: agentguard {how}")
        told = reason
        time.sleep(_ANSWER_SECONDS)


def _conclude(outcome: _Outcome, *, as_json: bool) -> int:
    if as_json:
        output.as_json(outcome)
    else:
        rows = [("notice", notice) for notice in outcome.get("notices", ())]
        if outcome["prompt"] and ask("show", name=outcome["name"]).get("agent_mode"):
            rows.append(("next", "To have its agent mend that, add --fix 1"))
        output.note(f"agentguard: {outcome['summary']}", *summary.labelled(rows))
    return int(bool(outcome["prompt"]))
