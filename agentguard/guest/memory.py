"""Writes the agent's files that git does not bring into the worktree, and reports changes to its memory."""

import contextlib
import glob
import hashlib
import os
import subprocess
from collections.abc import Iterator, Mapping
from typing import Any

from agentguard.guest.fsutil import walk, write_files
from agentguard.protocol.frames import MAX_MEMORY_BYTES, MAX_MEMORY_FILES, BlockingChannel
from agentguard.util import timeouts

_MADE_AGAIN = (".git", "node_modules", ".venv", "__pycache__", ".system")
_MAX_READ = 4 * 1024 * 1024  # more than any file that a task is given
_MAX_LISTED = 100
_GIT_SECONDS = timeouts.scaled(60)


def add_project_files(workspace: Mapping[str, Any], files: Mapping[str, list[Any]]) -> None:
    """Write each file that the worktree lacks, and have git ignore it. Each has its text, mode and ignore pattern."""
    worktree, patterns = workspace["worktree"], ""
    for name, (text, is_executable, pattern) in files.items():
        if os.path.lexists(path := os.path.join(worktree, name)) or os.path.realpath(path) != path:
            continue
        with contextlib.suppress(NotADirectoryError, FileExistsError):  # the base has a file in its way
            write_files(worktree, {name: text})
            if is_executable:
                os.chmod(path, 0o700)
            patterns += f"{pattern}\n"
    if patterns:
        with open(os.path.join(workspace["git_dir"], "info/exclude"), "ab") as file:
            file.write(os.fsencode(patterns))


def report(link: BlockingChannel, request: dict[str, Any]) -> None:
    """Send each file of memory or instructions that differs from what is known, unless the export has it."""
    worktree, known = request["workspace"]["worktree"], request["known"]

    def path_of(name: str) -> str:
        return os.path.join(request["home"], name[2:]) if name.startswith("~/") else os.path.join(worktree, name)

    def matches(name: str) -> Iterator[str]:
        start = name[: name.partition("*")[0].rfind("/") + 1]
        rest = glob.glob(name[len(start) :], root_dir=path_of(start)) if "*" in name else [name[len(start) :]]
        for found in (start + one for one in rest):
            if not os.path.isdir(top := path_of(found)) or os.path.islink(top):
                yield found
                continue
            for folder, folders, names in walk(top):
                folders[:] = [one for one in folders if one not in _MADE_AGAIN]
                yield from (f"{found}{folder[len(top) :]}/{one}" for one in names)

    changed: dict[str, bytes | None] = {
        name: None for name in request["deletable"] if not os.path.lexists(path_of(name))
    }
    for name in sorted({name for place in request["places"] for name in matches(place)}):
        with contextlib.suppress(OSError):
            if os.path.isfile(path := path_of(name)) and not os.path.islink(path):
                with open(path, "rb") as file:
                    content = file.read(_MAX_READ)
                if hashlib.sha256(content).hexdigest()[:32] not in known.get(name, ()):
                    changed[name] = content[: MAX_MEMORY_BYTES + 1]
    in_worktree = [name for name in changed if not name.startswith("~/")]
    exported = set(in_worktree) - _ignored(request["workspace"], in_worktree)
    left, sent = [], 0
    for name, new in changed.items():
        if name in exported:
            continue
        text = None if new is None else new.decode(errors="replace")
        is_text = new is None or (len(new) <= MAX_MEMORY_BYTES and str(text).encode() == new and b"\0" not in new)
        if is_text and sent < MAX_MEMORY_FILES and name.isprintable() and len(name) <= 1000:
            link.send_message(event="memoryfile", name=name, text=text)
            sent += 1
        else:
            left.append(ascii(name[:150])[1:-1][:1000])
    found = matches(request["conversations"]) if request["conversations"] else ()
    conversations = ["/".join(name.split("/")[-2:])[-200:] for name in found if os.path.isfile(path_of(name))]
    conversations = [name for name in conversations if name.isprintable()]
    link.send_message(event="memorylisted", left=left[:_MAX_LISTED], conversations=conversations[-_MAX_LISTED:])


def _ignored(workspace: Mapping[str, Any], names: list[str]) -> set[str]:
    """Return the names that git ignores. If git cannot tell, that is all of them."""
    if not names:
        return set()
    program = workspace["git"] if os.path.exists(workspace["git"]) else "git"
    try:
        done = subprocess.run(
            [program, "-c", "core.fsmonitor=false", "check-ignore", "-z", "--stdin"],
            input=b"".join(b"./%s\0" % os.fsencode(name) for name in names),
            cwd=workspace["worktree"],
            env={**workspace["env"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"},
            capture_output=True,
            timeout=_GIT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return set(names)
    return {name[2:] for name in os.fsdecode(done.stdout).split("\0")} if done.returncode in (0, 1) else set(names)
