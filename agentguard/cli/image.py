"""The `image pull`, `image build`, `image ls` and `image rm` commands."""

import argparse
import os
from collections.abc import Callable
from typing import Any

from agentguard.cli import output
from agentguard.client import connection
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames

_FLAGS = {"source": "--from", "without": "--without", "run": "--run", "allow": "--allow", "kernel": "--kernel"}
_MAX_LINE_BYTES = 4096


def image(args: argparse.Namespace) -> int:
    _check(args)
    if args.action == "rm" and args.reference is not None:
        args.name, args.reference = args.reference, None
    flags = {name: getattr(args, name) for name in ("action", "reference", "name", *_FLAGS)}
    result = _follow(connection.begin("image", caller=connection.caller(), **flags))
    if args.action in ("pull", "build"):
        output.note(*(f"agentguard: {notice}" for notice in result.get("notices", ())))
    if args.json:
        output.as_json(result)
    elif args.action == "ls":
        header = ("NAME", "FROM", "KERNEL", "SIZE", "STATE")
        output.out(
            *output.table([header, *map(_row, result)]) if result else ["No images. See `agentguard image --help`."]
        )
    elif args.action == "rm":
        kept = f" Its files stay for as long as {', '.join(result['tasks'])} do." if result.get("tasks") else ""
        output.out(f"Removed the image {result['name']}.{kept}")
    else:
        how = f"is {'pulled' if args.action == 'pull' else 'built'}" if result["made"] else "was up to date"
        kernel = f"Linux {result['kernel']}, " if result["kernel"] else ""
        output.out(f"The image {result['name']} {how}: {kernel}{output.size(result['bytes'])}.")
    return 0


def _check(args: argparse.Namespace) -> None:
    taken = {"build": _FLAGS, "pull": ("kernel",)}.get(args.action, ())
    if wrong := [flag for name, flag in _FLAGS.items() if getattr(args, name) and name not in taken]:
        raise AgentGuardError(f"{wrong[0]} is for `image build`.", "Leave it out.")
    if args.action == "pull" and not args.reference:
        raise AgentGuardError("there is no image to pull.", "Name one, as in: agentguard image pull python:3.13")
    if args.reference is not None and (args.action in ("build", "ls") or (args.action == "rm" and args.name)):
        raise AgentGuardError(f"`image {args.action}` cannot take {args.reference}.", "See `agentguard image --help`.")


def _row(one: dict[str, Any]) -> tuple[str, ...]:
    source = output.short(one["source"]) if one["source"] else "this host's tools"
    state = f"stale: {one['command']}" if one["stale"] else "current"
    if not one["command"]:
        state = f"kept for {', '.join(one['tasks'])}"
    name = one["name"] if one["command"] else one["name"][:19]
    return name, source, one["kernel"] or "-", output.size(one["bytes"]), state


def _next_message(link: frames.BlockingChannel, show: Callable[[bytes], None]) -> dict[str, Any]:
    try:
        while (frame := link.receive())[0] != frames.MESSAGE:
            show(frame[1])
    except EOFError:
        raise connection.daemon_gone() from None
    return connection.checked(frame[1])


def _follow(link: frames.BlockingChannel) -> Any:
    """Show progress and a build's output, and return the result.

    On a terminal, overwrite a step's line; elsewhere, print one per 10%.
    """
    on_terminal, last, pending = os.isatty(2), None, b""

    def show(data: bytes) -> None:
        nonlocal pending, last
        *lines, pending = (pending + data).split(b"\n")
        if len(pending) > _MAX_LINE_BYTES:
            lines, pending = [*lines, pending], b""
        output.note(*(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace").expandtabs() for line in lines))
        last = None

    try:
        while (message := _next_message(link, show))["event"] == "progress":
            step, done, total = message["step"], message["done"], message["total"]
            line = f"{step}: {100 * done // total}% of {output.size(total)}" if total else step
            now = step, 10 * done // (total or 1)
            if on_terminal and last and last[0] == step:
                frames.write_all(2, b"\x1b[A\x1b[K")
            if on_terminal or now != last:
                output.note(line)
            last = now
    finally:
        if pending:
            show(b"\n")
    return message["value"]
