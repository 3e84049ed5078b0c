"""Has git check and index a pack that cannot be trusted."""

import os
from dataclasses import replace
from typing import IO

from agentguard.errors import AgentGuardError
from agentguard.git.command import Git, GitCommandError, object_count
from agentguard.util import timeouts

MAX_OBJECTS = 2_000_000
MAX_UNPACKED_OBJECT = "1g"
CHECK_SECONDS = timeouts.scaled(300)

# The gate holds every change to .gitmodules, so a fault in that file need not keep the rest back.
_STRICT = "--strict=" + ",".join(f"gitmodules{fault}=ignore" for fault in ("Name", "Parse", "Path", "Update", "Url"))


def limited(git: Git) -> Git:
    """Return a Git that refuses large allocations: a few bytes of a delta can stand for gigabytes."""
    return replace(git, env={**git.env, "GIT_ALLOC_LIMIT": MAX_UNPACKED_OBJECT})


def index(git: Git, *args: str, pack: IO[bytes], strict: bool = True) -> None:
    """Run `git index-pack` with `pack` as its standard input. Raise AgentGuardError if it is refused."""
    if object_count(pack) > MAX_OBJECTS:
        raise AgentGuardError(f"its pack has more than {MAX_OBJECTS} objects")
    os.lseek(pack.fileno(), 0, os.SEEK_SET)
    try:
        options = ("--no-rev-index", *([_STRICT] if strict else []))
        git.run("-c", "core.fsync=none", "index-pack", *options, *args, stdin=pack, timeout=CHECK_SECONDS)
    except GitCommandError as failure:
        raise AgentGuardError(f"git refuses its pack: {failure.said}") from None
