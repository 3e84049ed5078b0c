"""An agent's memory and instructions as a task got them, from which its changes are told.

A file's name is `~/PATH` in HOME, or its path in the repository.
"""

import fnmatch
import hashlib
import os
from collections.abc import Mapping

import msgspec

from agentguard.agents.references import DOCUMENTS
from agentguard.agents.setup_files import Origin, SetupFiles
from agentguard.errors import AgentGuardError, NewerFormatError
from agentguard.policy.agent import SETTINGS_FORMATS
from agentguard.util import atomic

_VERSION = 1
_MAX_BASES = 1024 * 1024
_SPECIAL = frozenset(("", ".", "..", ".git"))


class Known(msgspec.Struct, frozen=True):
    """A file as the task last got it from the host, or gave it."""

    digests: list[str]  # of the task's content, and of the host's if a secret was taken out
    base: str | None = None  # the task's content, for a merge with the user's later changes
    real: str | None = None  # on the host


class Memory(msgspec.Struct):
    """The file `memory.json` of a task."""

    version: int = _VERSION
    env: dict[str, str] = {}  # the variables by which the agent's folders are found on the host
    main_worktree: str | None = None
    places: list[str] = []  # names of files and folders, whose last part may have a `*`
    conversations: str = ""  # a pattern of names
    known: dict[str, Known] = {}
    held: dict[str, str | None] = {}  # the task's new content; None if it has deleted the file

    def covers(self, name: str) -> bool:
        """Tell whether a name, which may be the task's word, is that of a file of memory or instructions."""
        parts = name.split("/")
        if not name.isprintable() or not _SPECIAL.isdisjoint(part.lower() for part in parts):
            return False
        if name.endswith((".json", ".jsonc", ".lock")) and "skills" not in parts:
            return False  # settings, which the agent rewrites by itself
        return any(
            len(pattern) == len(parts) and pattern[:-1] == parts[:-1] and fnmatch.fnmatchcase(parts[-1], pattern[-1])
            if "*" in pattern[-1]
            else pattern == parts[: len(pattern)]
            for pattern in (place.split("/") for place in self.places)
        )

    @classmethod
    def load(cls, task_directory: str) -> "Memory | None":
        try:
            with open(path := os.path.join(task_directory, "memory.json"), "rb") as file:
                memory = msgspec.json.decode(file.read(), type=cls)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            raise AgentGuardError(f"{path} is damaged.", "Delete it, to go on without the agent's memory.") from None
        if memory.version > _VERSION:
            raise NewerFormatError(path, memory.version, _VERSION)
        return memory

    def save(self, task_directory: str) -> None:
        atomic.replace(os.path.join(task_directory, "memory.json"), msgspec.json.encode(self))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def at_start(collector: SetupFiles, home_files: Mapping[str, str]) -> Memory | None:
    """Describe the memory and the instructions that a new task gets. Return None if its profile watches none."""
    places, agent = collector.places, collector.places.agent
    if not agent.memory:
        return None

    def is_usable(path: str) -> bool:
        in_repo = places.in_repo(path)
        return path.isprintable() and (not in_repo.startswith("~") if in_repo else bool(places.in_home(path)))

    patterns = [*agent.project, *collector.names] if agent.project else []
    watched = [f"{places.home}/{places.fill(pattern)}" for pattern in agent.memory] + collector.memory
    watched += (f"{folder}/{one}" for folder in places.project_folders() for one in patterns)
    watched += (path for path in collector.imported if collector.copies[path].origin != Origin.PACKAGE)
    names = (places.shown(one) for one in watched if is_usable(one) and not one.endswith(tuple(SETTINGS_FORMATS)))
    variables = ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", *(v[1:].partition("/")[0] for v in agent.moved.values()))
    listed = agent.conversations.files and places.absolute(places.fill(agent.conversations.files), places.home)
    memory = Memory(
        env={name: places.env[name] for name in variables if name in places.env},
        main_worktree=places.main_worktree,
        places=list(dict.fromkeys(names)),
        conversations=places.shown(listed) if listed and is_usable(listed) else "",
    )
    room, starts = _MAX_BASES, tuple(place.partition("*")[0] for place in memory.places)
    for path, copy in collector.copies.items():
        if not (name := places.shown(path)).startswith(starts) or not is_usable(path):
            continue
        content = os.fsencode(copy.text)
        digests = [digest(one) for one in dict.fromkeys((content, copy.source.content))]
        has_base = path.endswith(DOCUMENTS) and "/skills/" not in path and len(content) <= room
        base = copy.text if has_base and content.decode(errors="replace") == copy.text else None
        room -= len(base or "")
        memory.known[name] = Known(digests, base, copy.source.real if copy.source.real.isprintable() else None)
    for name, text in ((f"~/{name}", text) for name, text in home_files.items()):
        if name not in memory.known and name.startswith(starts):  # the profile's own
            memory.known[name] = Known([digest(os.fsencode(text))])
    return memory
