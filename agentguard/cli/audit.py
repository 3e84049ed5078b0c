"""The `audit show`, `audit verify` and `audit rm` commands."""

import argparse
import json
import shlex
from collections.abc import Callable, Iterable
from typing import Any

from agentguard.cli import output, summary, task_names
from agentguard.client import cost
from agentguard.client.connection import ask
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.util.money import dollars

_Record = dict[str, Any]


def _decision(record: _Record, what: str) -> str:
    return what if record["action"] == "allow" else f"{what}  REFUSED: {record['reason']}"


def _place(record: _Record) -> str:
    return f"{record['host']}:{record['port']}"


def _start(record: _Record) -> str:
    where = f"{output.short(record['repository'])} at {(record['base'] or 'no commit')[:12]}"
    how = f"{record['backend']}, profile {record['profile']}, policy {record['policy_hash'][:12]}"
    how += f"; GPU {' '.join(record['gpu'])}" if record.get("gpu") else ""
    return f"{shlex.join(record['command'])}  ({'resumed ' * record['resumed']}in {where}; {how})"


def _answer(record: _Record) -> str:
    if not record["by"]:
        return f"{record['id']} got no answer, and was withdrawn"
    answer = f"yes for {record['scope']}" if record["allowed"] else "no"
    return f"{record['id']} {record['kind']} {record['subject']}: {answer}, by {record['by']}"


def _code(record: _Record) -> str:
    warnings = (f"; line {one['line']}: {one['message']}" for one in record["warnings"])
    return f"{output.count(record['bytes'], 'byte')}, {record['sha256'][:12]}" + "".join(warnings)


def _usage(record: _Record) -> str:
    price = "no price" if record["cost"] is None else dollars(record["cost"])
    return f"{record['model']}: {cost.tokens(record)}{' (estimated)' * record['estimated']}; {price}"


def _exit(record: _Record) -> str:
    parts = [f"status {record['exit_code']}" + f" ({record['ended_by']})" * (record["ended_by"] != "exit")]
    parts += [output.count(record["commits"], "commit"), *(f"held {path}" for path in record["held"])]
    parts += [f"export failed: {record['error']}"] if record["error"] else []
    return f"{', '.join(parts)}; used {summary.used(record)}"


_TEXTS: dict[str, Callable[[_Record], str]] = {
    "start": _start,
    "command": lambda r: _decision(r, shlex.join([r["program"], *r["argv"][1:]]) + " ..." * ("whole" in r)),
    "exec": lambda r: shlex.join(r["argv"]),
    "python": _code,
    "javascript": _code,
    "file": lambda r: f"{r['action']} {r['path']}",
    "connection": lambda r: _decision(r, _place(r)),
    "request": lambda r: _decision(r, r["request"]),
    "traffic": lambda r: f"{_place(r)} closed: {output.size(r['sent'])} sent, {output.size(r['received'])} received",
    "credential": lambda r: f"{r['name']} for {r['request']}",
    "usage": _usage,
    "asked": lambda r: f"{r['id']} {r['kind']} {r['subject']}",
    "answered": _answer,
    "alert": lambda r: f"{r['kind']}: {summary.alert(r)}",
    "release": lambda r: ", ".join(r["content"]),
    "merge": lambda r: f"{r['how']} into {r['into'] or 'the checkout'}",
    "exit": _exit,
    "removed": lambda r: f"its branch {r['branch']} stays" if r["branch"] else "",
    "lost": lambda r: f"{output.count(r['records'], 'record')} did not fit on the disk",
    "torn": lambda r: "the line before was torn by a crash",
}


def _timeline(lines: Iterable[bytes]) -> None:
    day = ""
    for line in lines:
        try:
            record = json.loads(line)
            text = _TEXTS.get(record["event"], json.dumps)(record)
            today, time = output.clock(record["time"], "%Y-%m-%d %H:%M:%S").split()
        except (ValueError, KeyError, TypeError):
            output.out(f"{'':8}  {'unreadable':10}  {output.cut(line.decode(errors='replace').strip(), 80)}")
            continue
        output.out(*[today] * (today != day), f"{time}  {record['event']:10}  {text}".rstrip())
        day = today


def _as_json(lines: Iterable[bytes]) -> None:
    for line in lines:
        try:
            frames.write_all(1, json.dumps(json.loads(line), separators=(",", ":")).encode() + b"\n")
        except ValueError:
            output.note("agentguard: a line is not whole, and is left out. See `agentguard audit verify`.")


def _show(args: argparse.Namespace) -> int:
    try:
        files = ask("audit-files", name=args.task)
    except AgentGuardError:  # only then is it the start of a name, since a removed task may have had this very one
        files = ask("audit-files", name=task_names.expand([args.task])[0])
    for path in files if args.all else files[-1:]:
        with open(path, "rb") as file:
            (_as_json if args.json else _timeline)(file)
    if len(files) > 1 and not args.all:
        output.note(f"agentguard: {output.count(len(files) - 1, 'earlier task')} had this name. To see them too: --all")
    return 0


def _verify(args: argparse.Namespace) -> int:
    logs = ask("audit-verify", name=args.task)
    whole = all(log["ok"] for log in logs)
    if args.json:
        output.as_json({"ok": whole, "logs": logs})
        return 0 if whole else 1
    rows = []
    for log in logs:
        rows.append(("ok" if log["ok"] else "FAILED", log["task"], output.count(log["records"], "record")))
        rows += [("", one["kind"], one["detail"]) for one in log["findings"]]
        rows += [] if log["ok"] else [("", "file", output.short(log["file"]))]
    changed = sum(not log["ok"] for log in logs)
    output.out(*output.table(rows), f"{output.count(len(logs), 'log')} checked, {changed or 'none'} changed.")
    return 0 if whole else 1


def audit(args: argparse.Namespace) -> int:
    if args.action == "verify":
        return _verify(args)
    if args.task is None:
        raise AgentGuardError(
            f"audit {args.action} needs a task.", "`agentguard audit verify` lists all that have a log."
        )
    if args.action == "show":
        return _show(args)
    output.note(f"agentguard: deleted {output.count(len(ask('audit-remove', name=args.task)), 'log')}.")
    return 0
