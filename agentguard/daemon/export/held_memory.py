"""Holds what a task has changed in its agent's memory and instructions, and writes it to the host at a release."""

import asyncio
import contextlib
import difflib
import os
import tempfile
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

from agentguard import paths
from agentguard.agents import conversations
from agentguard.agents.memory import Known, Memory, digest
from agentguard.agents.path_mapping import PathMapping
from agentguard.agents.user_config import MAX_FILE, SecretPaths
from agentguard.daemon.planning.sandbox_request import describe_workspace
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.git.command import Git, locate
from agentguard.protocol import frames, guest_messages
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.util import atomic, timeouts

_GUEST_SECONDS = timeouts.scaled(120)
_MAX_COMPARED = 3000  # lines; difflib is quadratic at worst


class HostChange(NamedTuple):
    """What releasing one file would do on the host. A content of None is no file."""

    name: str
    real: str
    old: bytes | None
    new: bytes | None
    has_secret: bool  # the task's copy was redacted


async def receive(guest: Channel, task: Task, frozen: TaskConfig, home: str) -> list[str]:
    """Ask an idle guest for the changes, and hold them. Return a description of those that cannot be held."""
    if not (memory := await asyncio.to_thread(Memory.load, task.directory)):
        return []
    request: dict[str, Any] = {"op": "memory", "home": home, "conversations": memory.conversations}
    request["workspace"] = describe_workspace(task, frozen, home)
    request["known"] = {name: known.digests for name, known in memory.known.items()}
    deletable = [name for name, known in memory.known.items() if known.base is not None]
    guest.send_message({**request, "places": memory.places, "deletable": deletable})
    held: dict[str, str | None] = {}
    async with asyncio.timeout(_GUEST_SECONDS):
        for _ in range(frames.MAX_MEMORY_FILES + 1):
            report = guest_messages.parse((await guest.receive())[1])
            if not isinstance(report, guest_messages.MemoryFile):
                break
            if memory.covers(report.name) and (report.text is not None or report.name in deletable):
                held[report.name] = report.text
    if not isinstance(report, guest_messages.MemoryListed):
        raise ChannelClosedError(f"the guest sent {type(report).__name__} out of turn")
    if held != memory.held:
        memory.held = held
        await asyncio.to_thread(memory.save, task.directory)
    task.gate_state.memory = await asyncio.to_thread(_differing, task, frozen, list(held)) if held else []
    task.gate_state.conversations = list(map(conversations.id_in, report.conversations))
    limits = f"text of up to {frames.MAX_MEMORY_BYTES // 1024} KiB, in up to {frames.MAX_MEMORY_FILES} files"
    return [f"{name}: the agent's memory must be {limits}" for name in report.left if memory.covers(name)]


def _differing(task: Task, frozen: TaskConfig, names: list[str]) -> list[str]:
    """Leave out the files that the host has as they are, such as those that came by `--read` or `--carry`."""
    with contextlib.suppress(AgentGuardError, OSError):  # the release says what is wrong
        return [one.name for one in changes(task, frozen, names, refuse=False) if one.old != one.new]
    return names


def select(task: Task, wanted: str, cwd: str) -> list[str]:
    """Return the held names at or below a path, which is absolute, or relative to the root or else to `cwd`."""
    if not task.gate_state.memory or not (memory := Memory.load(task.directory)):
        return []
    home = paths.home(memory.env)
    for base in (task.repository, os.path.realpath(cwd)):
        place = os.path.normpath(os.path.join(base, home + wanted[1:] if wanted.startswith("~/") else wanted))
        if place == task.repository:
            return list(task.gate_state.memory)
        absolute = {n: home + n[1:] if n.startswith("~/") else f"{task.repository}/{n}" for n in task.gate_state.memory}
        if found := [name for name, path in absolute.items() if paths.is_within(path, place)]:
            return found
    return []


def changes(task: Task, frozen: TaskConfig, names: Iterable[str], *, refuse: bool = True) -> list[HostChange]:
    """Work out what each held file would become on the host. What the user has changed meanwhile is kept. Blocks."""
    if not (names := list(names)) or not (memory := Memory.load(task.directory)):
        return []
    agent = frozen.policy.agent
    places = PathMapping(agent, memory.env, repo=task.worktree, cwd=frozen.cwd, main_worktree=memory.main_worktree)
    secret_paths, found = SecretPaths(agent, memory.env, frozen.hidden), []
    for name in (name for name in names if name in memory.held):
        in_home, known, text = name.startswith("~/"), memory.known.get(name, Known([])), memory.held[name]
        path = places.on_host(places.home + name[1:]) if in_home else os.path.join(task.repository, name)
        real = known.real if known.real and in_home else os.path.realpath(path)
        reason = secret_paths.objection(path, real) or _link_objection(memory, name, path, real)
        if reason and refuse:
            raise AgentGuardError(f"{name} cannot be released: {reason}.", "Release the others by name.")
        old, new = _read(name, real), None if text is None else text.encode()
        if old is not None and new is not None and digest(old) not in known.digests[:1]:
            base = "" if not known.digests else known.base
            new = new if base is None else _merged(task, frozen, old, base.encode(), new)
        found.append(HostChange(name, path if new is None else real, old, new, len(known.digests) > 1))
    return found


def _link_objection(memory: Memory, name: str, path: str, real: str) -> str | None:
    """Object to a write through a link that the task's copy did not come through. The repository's may be anyone's."""
    if real in (path, memory.known.get(name, Known([])).real):
        return None
    if not name.startswith("~/") or os.path.islink(path):
        return f"it leads to {real}"
    # Inside a place, a link may be the work of a skill's author.
    while memory.covers(name := os.path.dirname(name)) and name not in memory.places:
        if os.path.islink(path := os.path.dirname(path)):
            is_copied = any(one.real and other.startswith(f"{name}/") for other, one in memory.known.items())
            return None if is_copied else f"it leads to {real}"
    return None


def _read(name: str, real: str) -> bytes | None:
    if not os.path.lexists(real):
        return None
    if not os.path.isfile(real) or os.path.getsize(real) > MAX_FILE:
        raise AgentGuardError(f"{name} cannot be released: yours is no small file.", "Move yours out of the way.")
    with open(real, "rb") as file:
        return file.read()


def _merged(task: Task, frozen: TaskConfig, ours: bytes, base: bytes, theirs: bytes) -> bytes:
    """Merge two changes to a text. Where both touch the same lines, as two notes at its end do, both stay."""
    with tempfile.TemporaryDirectory(prefix="scratch.", dir=task.directory) as folder:
        for name, content in (("ours", ours), ("base", base), ("theirs", theirs)):
            atomic.replace(os.path.join(folder, name), content)
        git = Git(locate(frozen.env), folder, {**frozen.env, "GIT_CEILING_DIRECTORIES": task.directory})
        done = git.attempt("merge-file", "--stdout", "--union", "ours", "base", "theirs")
    return theirs if done.returncode else done.stdout


def token(some: Iterable[HostChange]) -> str:
    """Return a hash by which a release knows that it does just what was shown."""
    return digest(repr(sorted(some)).encode())


def diff(change: HostChange) -> bytes:
    """Format a change as git would. The lines around it are left out if they may have a secret."""
    name = os.fsencode(change.name)
    old, new = ([line + b"\n" for line in (one or b"").split(b"\n")] for one in (change.old, change.new))
    for lines in (old, new):
        lines[-1:] = [] if lines[-1] == b"\n" else [lines[-1] + b"\\ No newline at end of file\n"]
    head = [
        b"diff --git a/%s b/%s\n" % (name, name),
        b"--- /dev/null\n" if change.old is None else b"--- a/%s\n" % name,
        b"+++ /dev/null\n" if change.new is None else b"+++ b/%s\n" % name,
    ]
    if max(len(old), len(new)) > _MAX_COMPARED:
        body = [b"@@ -1,%d +1,%d @@\n" % (len(old), len(new)), *(b"-" + x for x in old), *(b"+" + x for x in new)]
    else:
        body = list(difflib.diff_bytes(difflib.unified_diff, old, new, n=0 if change.has_secret else 3))[2:]
    return b"".join([*head, *body])


def show(task: Task, frozen: TaskConfig, out: IO[bytes], *, stat: bool) -> None:
    """Write the diff of each held file. One that cannot be released is shown whole, as a new file."""
    for name in task.gate_state.memory:
        try:
            found = changes(task, frozen, [name])
        except AgentGuardError:
            text = (Memory.load(task.directory) or Memory()).held.get(name) or ""
            found = [HostChange(name, name, None, text.encode(), has_secret=False)]
        for patch in map(diff, found):
            count = sum(line.startswith((b"+", b"-")) for line in patch.split(b"\n")[3:])
            out.write(f" {name} | {count}\n".encode() if stat else patch)


def write(task: Task, some: list[HostChange]) -> None:
    """Make the changes on the host, and hold those files no longer. A new file is never executable. Blocks."""
    memory = Memory.load(task.directory)
    assert memory is not None
    for change in some:
        try:
            if change.new is not None:
                mode = 0o644 if change.old is None else os.stat(change.real).st_mode & 0o777
                os.makedirs(os.path.dirname(change.real), exist_ok=True)
                atomic.replace(change.real, change.new, mode=mode, durable=True)
            elif change.old is not None:
                os.unlink(change.real)
        except OSError as error:
            raise AgentGuardError(f"cannot write {change.real}: {error.strerror}.", "Mend that first.") from None
        if (text := memory.held.pop(change.name)) is None:
            memory.known.pop(change.name, None)
        else:
            redacted = [digest(change.new or b"")] if change.has_secret else []
            memory.known[change.name] = Known([digest(text.encode()), *redacted], text, change.real)
        memory.save(task.directory)
        task.gate_state.memory = [name for name in task.gate_state.memory if name != change.name]
