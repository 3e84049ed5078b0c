"""The `policy show`, `policy check`, `policy explain` and `trust` commands."""

import argparse
import json
import os
import textwrap
from collections.abc import Iterator
from typing import Any

from agentguard import paths
from agentguard.cli import output
from agentguard.client.connection import ask, caller
from agentguard.errors import AgentGuardError
from agentguard.util import wording

_VALUE_WIDTH = 60


def _origin(path: str) -> str:
    shipped = paths.is_within(path, paths.shipped("profiles"))
    return f"built-in {os.path.basename(path).removesuffix('.toml')}" if shipped else output.short(path)


def _by_origin(values: list[dict[str, Any]]) -> Iterator[str]:
    origins: dict[str, dict[str, list[str]]] = {}
    for one in values:
        text = json.dumps(one["value"], ensure_ascii=False)
        text = text if isinstance(one["value"], dict) else output.cut(text, _VALUE_WIDTH)
        origins.setdefault(_origin(one["origin"]), {}).setdefault(one["key"], []).append(text)
    for origin, keys in origins.items():
        yield f"From {origin}:"
        for key, texts in keys.items():
            line = f"{key} = {', '.join(texts)}"
            yield from textwrap.wrap(line, 100, initial_indent="  ", subsequent_indent="      ", break_on_hyphens=False)


def _is_path(text: str) -> bool:
    """Tell a path from a URL.

    A URL may lack its scheme if it starts with a dotted name that is not an existing file.
    """
    first = text.partition("/")[0]
    return "://" not in text and (os.path.lexists(first) or first[:1] in "~." or not set(".:") & set(first))


def _explain(args: argparse.Namespace) -> int:
    if _is_path(args.url):
        path = os.path.abspath(paths.expand(args.url, os.environ))
        found = ask("explain-path", caller=caller(), profile=args.profile, path=path)
    else:
        found = ask("explain", caller=caller(), profile=args.profile, method=args.method, url=args.url)
    if args.json:
        output.as_json(found)
        return 0
    rows = [
        (found["action"], found.get("request") or output.short(found["path"])),
        ("because", found["reason"]),
        ("from", found["origin"] and _origin(found["origin"])),
        ("to allow it", found["fix"]),
    ]
    if "request" in found and found["action"] != "deny":
        rows.append(("proxy", "reads each request" if found["opened"] else "tunnels it unread"))
        rows.append(("may carry", ", ".join(found["credentials"])))
    output.out(*output.table([row for row in rows if row[1]]))
    output.note(*(f"agentguard: {notice}" for notice in found["notices"]))
    return 0


def policy(args: argparse.Namespace) -> int:
    if (args.action == "explain") != (args.url is not None):
        raise AgentGuardError(
            "explain takes a URL or a path, and only it does.", "As in: agentguard policy explain https://example.com/"
        )
    if args.action == "explain":
        return _explain(args)
    found = (
        ask("policy", caller=caller(), profile=args.profile)
        if args.action == "show"
        else ask("check-policy", caller=caller())
    )
    if args.json:
        output.as_json(found)
        return 0
    if args.action == "show":
        output.out(*_by_origin(found["values"]))
    else:
        output.out(*(f"valid: {_origin(path)}" for path in found["files"]))
    output.note(*(f"agentguard: {notice}" for notice in found["notices"]))
    return 0


def trust(args: argparse.Namespace) -> int:
    """Ask about the policy file and then about devcontainer.json, since the first can say which of those counts."""
    answers = []
    for of_devcontainer in (False, True):
        found = ask("untrusted", caller=caller(), devcontainer=of_devcontainer) or {}
        if "digest" in found:
            answers.append(_trust_file(found, yes=args.yes))
        else:
            output.note(*(f"agentguard: {wording.left_out_notice(item)}" for item in found.get("left_out", ())))
    if not answers:
        output.note("agentguard: nothing here is waiting for trust.")
    elif not all(answers):
        changed = "that file is not trusted" if any(answers) else "nothing was changed"
        raise AgentGuardError(f"not confirmed, so {changed}.", "Answer y, or pass --yes.", status=1)
    return 0


def _trust_file(found: dict[str, Any], *, yes: bool) -> bool:
    wanted = [f"  {key} = {json.dumps(value, ensure_ascii=False)}" for key, value in found["values"].items()]
    output.out(f"{found['path']} asks for:", *wanted or ["  nothing that a task can get"])
    output.out(*map(wording.left_out_notice, found.get("left_out", ())))
    if not yes and not output.agrees("Apply this to every task in this checkout, until the file changes?"):
        return False
    ask("trust", repository=found["repository"], digest=found["digest"])
    output.note(f"agentguard: trusted, as SHA-256 {found['digest']}.")
    if found.get("pull"):
        output.note(f"agentguard: its image is not on this machine yet. To get it: {found['pull']}")
    return True
