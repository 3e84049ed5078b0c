"""The `image build`, `image ls` and `image rm` commands."""

import argparse
import os
from typing import Any

from agentguard.cli import output
from agentguard.client import connection
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames


def image(args: argparse.Namespace) -> int:
    if args.action != "build" and (args.source or args.kernel or args.without):
        raise AgentGuardError("--from, --kernel and --without are for `image build`.", "Leave them out.")
    flags = {name: getattr(args, name) for name in ("action", "name", "source", "kernel", "without")}
    result = _follow(connection.begin("image", caller=connection.caller(), **flags))
    if args.json:
        output.as_json(result)
    elif args.action == "ls":
        header = ("NAME", "FROM", "KERNEL", "SIZE", "STATE")
        output.out(
            *output.table([header, *map(_row, result)]) if result else ["No images. See `agentguard image --help`."]
        )
    elif args.action == "rm":
        output.out(f"Removed the image {result['name']}.")
    else:
        how = "is built" if result["made"] else "was up to date"
        output.out(f"The image {result['name']} {how}: Linux {result['kernel']}, {output.size(result['bytes'])}.")
    return 0


def _row(one: dict[str, Any]) -> tuple[str, ...]:
    source = output.short(one["source"]) if one["source"] else "this host's tools"
    state = f"stale: {one['command']}" if one["stale"] else "current"
    return one["name"], source, one["kernel"], output.size(one["bytes"]), state


def _follow(link: frames.BlockingChannel) -> Any:
    """Show progress and return the result. On a terminal, overwrite a step's line; elsewhere, print one per 10%."""
    on_terminal, last = os.isatty(2), None
    while (message := connection.answer(link))["event"] == "progress":
        step, done, total = message["step"], message["done"], message["total"]
        line = f"{step}: {100 * done // total}% of {output.size(total)}" if total else step
        now = step, 10 * done // (total or 1)
        if on_terminal and last and last[0] == step:
            frames.write_all(2, b"\x1b[A\x1b[K")
        if on_terminal or now != last:
            output.note(line)
        last = now
    return message["value"]
