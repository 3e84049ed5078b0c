"""Looks at programs, directories and git's hooks: inside a task by a shell script, and outside directly."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from agentguard.util import timeouts
from agentguard.util.search_path import SearchPath

_SECONDS = timeouts.scaled(30)
_VERSION_ARGUMENT = {"go": "version", "java": "-version"}
_OFFLINE = {"COREPACK_ENABLE_NETWORK": "0", "GOTOOLCHAIN": "local", "RUSTUP_AUTO_INSTALL": "0"}
_VERSION = re.compile(r"(?<![\d.])\d+\.\d+(?:\.\d+)?")
_RECORD, _FIELD = "\x1e", "\x1f"
# A program is asked at /, as it is outside, and then in the project, where a version manager may choose another.
_SCRIPT = rf"""
limit=$(command -v timeout) && limit="$limit {_SECONDS}"
program() {{
    found=$(command -v "$1") || return 0
    case $found in /*) ;; *) found=$PWD/$found ;; esac
    anywhere=$(cd / && {" ".join(f"{name}={value}" for name, value in _OFFLINE.items())} $limit "$found" "$2" 2>&1) ||
        anywhere=
    here=$($limit "$found" "$2" 2>&1)
    printf '\036program\037%s\037%s\037%s\037%.400s\037%.800s' "$1" "$found" $? "$anywhere" "$here"
}}
directory() {{ test ! -d "$1" || printf '\036directory\037%s' "$1"; }}
for hook in "$(git rev-parse --git-path hooks)"/*; do
    test ! -x "$hook" || printf '\036hook\037%s' "${{hook##*/}}"
done
"""


class ProgramSeen(NamedTuple):
    """Where a program was found, and what it says of itself."""

    path: str
    version: str | None  # outside any project
    project_version: str | None = None
    failure: str | None = None  # what it printed, if it fails in the project


@dataclass
class Inside:
    """What the script has found in a task."""

    programs: dict[str, ProgramSeen] = field(default_factory=dict)
    directories: set[str] = field(default_factory=set)
    hooks: set[str] = field(default_factory=set)
    is_complete: bool = False


def script(programs: Iterable[str], directories: Iterable[str]) -> str:
    lines = [
        *(shlex.join(("directory", path)) for path in directories),
        *(shlex.join(("program", name, _VERSION_ARGUMENT.get(name, "--version"))) + " &" for name in programs),
    ]
    return "\n".join((_SCRIPT, *lines, r"wait; printf '\036end'"))


def parse(output: str) -> Inside:
    inside = Inside()
    for record in output.split(_RECORD)[1:]:
        match record.split(_FIELD):
            case ["program", name, path, status, anywhere, here]:
                last = next(reversed(here.strip().splitlines()), f"status {status}")
                failure = None if status == "0" else last[:200]
                inside.programs[name] = ProgramSeen(path, _version(anywhere), _version(here), failure)
            case ["directory", path]:
                inside.directories.add(path)
            case ["hook", name]:
                inside.hooks.add(name)
            case ["end"]:
                inside.is_complete = True
    return inside


def _version(said: str) -> str | None:
    return found[0] if (found := _VERSION.search(said)) else None


def find_outside(name: str, env: Mapping[str, str], cwd: str) -> str | None:
    folders = (os.path.join(cwd, folder) for folder in env.get("PATH", os.defpath).split(":"))
    return shutil.which(name, path=":".join(folders))


def ask_outside(name: str, env: Mapping[str, str], cwd: str) -> ProgramSeen | None:
    """Find the program that the user's shell would run, and ask for its version. Blocks.

    Nothing of the checkout runs: a program is asked at /, and not at all if the checkout supplies it.
    """
    if not (path := find_outside(name, env, cwd)):
        return None
    search = SearchPath(env, cwd)
    # A virtual environment's interpreter is a link to one that the user has installed.
    real = os.path.realpath(path)
    candidates = (path, real) if re.fullmatch(r"python[\d.]*", os.path.basename(real)) else (path,)
    if not (program := next((one for one in candidates if not search.is_in_repository(one)), None)):
        return ProgramSeen(path, None)
    try:
        done = subprocess.run(
            [program, _VERSION_ARGUMENT.get(name, "--version")],
            cwd="/",
            env=search.environment() | _OFFLINE,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ProgramSeen(path, None)
    return ProgramSeen(path, None if done.returncode else _version(done.stdout[:400].decode(errors="replace")))
