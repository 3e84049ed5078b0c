"""Tells uv that an editable install is current, where the worktree's manifest is the one that it was built from."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterable, Mapping

from agentguard.guest.fsutil import read_text


def _time(nanoseconds: int) -> dict[str, int]:
    return {"secs_since_epoch": nanoseconds // 10**9, "nanos_since_epoch": nanoseconds % 10**9}


def _birth_time(path: str, env: Mapping[str, str]) -> int:
    """Ask stat(1), since Python has no statx."""
    said = subprocess.run(["stat", "-c", "%.9W", "--", path], env=env, stdin=subprocess.DEVNULL, capture_output=True)
    return int(said.stdout.replace(b".", b""))


def update(installs: Iterable[list[str]], env: Mapping[str, str]) -> None:
    """Put the worktree's times into each record. Where that fails, uv builds the project again."""
    for path, folder, manifest in installs:
        with contextlib.suppress(OSError, ValueError, LookupError):
            record = json.loads(read_text(path))
            has_sources = os.path.isdir(sources := f"{folder}/src")
            if read_text(f"{folder}/pyproject.toml") != manifest or has_sources != bool(record["directories"]["src"]):
                continue
            record["timestamp"] = _time(os.stat(f"{folder}/pyproject.toml").st_ctime_ns)
            record["directories"]["src"] = _time(_birth_time(sources, env)) if has_sources else None
            with open(path, "w") as file:
                file.write(json.dumps(record))
