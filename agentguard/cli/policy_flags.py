"""Turns the flags of `run` and `resume` into a layer of policy."""

from __future__ import annotations

import os

from agentguard import paths
from agentguard.cli import output
from agentguard.errors import AgentGuardError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace
    from typing import Any


def of_run(args: Namespace) -> dict[str, Any]:
    passed, values = _variables(args.env)
    tables: dict[str, dict[str, Any]] = {
        "network": {"allow": args.allow, "publish": args.publish, "presets": args.preset},
        "env": {"pass": passed, "set": values},
        "filesystem": {"read": list(map(_host_path, args.read)), "carry": list(map(_carry_pattern, args.carry))},
    }
    return _given(tables) | {key: True for key in ("gpu", "docker") if getattr(args, key)}


def of_resume(args: Namespace) -> dict[str, Any]:
    limits = {} if args.budget is None else {"limits": {"budget": args.budget}}
    return _given({"network": {"allow": args.allow, "presets": args.preset}}) | limits


def _given(tables: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Leave out what is empty, since an empty list switches off what the config names."""
    kept = {name: {key: value for key, value in table.items() if value} for name, table in tables.items()}
    return {name: table for name, table in kept.items() if table}


def _variables(given: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return the names to pass and the values to set. The last word on a name counts."""
    last = {name: value if equals else None for name, equals, value in (word.partition("=") for word in given)}
    passed = [name for name, value in last.items() if value is None]
    for name in passed:
        if name.isidentifier() and name not in os.environ:
            output.note(f"agentguard: -e {name}: it is not set here. Export it, or write -e {name}=VALUE")
    return passed, {name: value for name, value in last.items() if value is not None}


def _host_path(path: str) -> str:
    """Make a path absolute. A shell leaves the tilde of `--read=~/data` alone."""
    return os.path.abspath(paths.expand(path, os.environ))


def _checkout_root() -> str:
    folder = here = os.getcwd()
    while not os.path.lexists(os.path.join(folder, ".git")):
        if folder == "/":
            return here  # the daemon will say that this is no repository
        folder = os.path.dirname(folder)
    return folder


def _carry_pattern(path: str) -> str:
    """Return the pattern for a path from here, or else from the checkout's root. A pattern stays as it is."""
    root = _checkout_root()
    found = next(filter(os.path.lexists, (_host_path(path), os.path.normpath(os.path.join(root, path)))), None)
    if not found and ("*" in path or "?" in path):
        return path
    if not found:
        raise AgentGuardError(f"--carry {path}: there is no such file.", "Name an ignored path of this checkout.")
    found = os.path.join(os.path.realpath(os.path.dirname(found)), os.path.basename(found))
    if found == root or not paths.is_within(found, root):
        raise AgentGuardError(
            f"--carry {path}: it is not inside this checkout.", "Name a path in it. For one elsewhere, use --read."
        )
    return "/" + "".join(f"\\{one}" if one in "*?[{\\" else one for one in os.path.relpath(found, root))
