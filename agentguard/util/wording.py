"""Phrases that more than one of the command line, the TUI, the editor's bridge, the SDK and the daemon use.

Every command imports this, so it imports nothing slow.
"""

from __future__ import annotations

import os

from agentguard import paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

# By a task's `ended_by`, to follow its name.
ENDINGS = {"stop": "was stopped", "timeout": "timed out", "limit": "went over limit", "crash": "was cut short"}


def count(number: int, noun: str) -> str:
    """Return the number with the noun, in the plural if needed."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[str], most: int) -> str:
    """Join up to `most` names with commas, and say how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def short(path: str) -> str:
    """Abbreviate the home directory in a path to `~`."""
    home = paths.home(os.environ)
    return "~" + path[len(home) :] if home != "/" and paths.is_within(path, home) else path


def changes(task: Mapping[str, Any]) -> str:
    """Describe a task's commits and changed files in one line."""
    size = f"{count(task['files_changed'], 'file')} changed (+{task['insertions']} -{task['deletions']})"
    return f"{count(task['commits'], 'commit')}, {size}"


def refused(item: Mapping[str, Any]) -> str:
    """Name the request, or else the host and port, that an item of a task's `refused` is about."""
    return str(item.get("request") or f"{item['host']}:{item['port']}")


def left_out(item: Mapping[str, str]) -> str:
    """Describe an item of a task's `left_out`, for a row that has its own label."""
    return f"{item['what']}: {item['why']}." + (f" Fix: {item['fix']}" if item["fix"] else "")


def left_out_notice(item: Mapping[str, str]) -> str:
    return f"Left out {left_out(item)}"
