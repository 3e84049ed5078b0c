"""Tells, without starting a task, which parts of an agent's set-up a task would get."""

import os
from collections.abc import Mapping
from typing import Literal, NamedTuple

from agentguard.agents import home
from agentguard.agents.path_mapping import PathMapping
from agentguard.agents.references import DOCUMENTS
from agentguard.git import working_copy
from agentguard.git.repository import Repository
from agentguard.policy.schema import Policy
from agentguard.protocol.left_out import LeftOut

Kind = Literal["instructions", "memory", "skill", "command", "agent", "hook", "MCP server", "plugin", "settings"]

_BY_FOLDER: dict[str, Kind] = {
    **dict.fromkeys(("memory", "memories", "agent-memory", "agent-memory-local"), "memory"),
    **dict.fromkeys(("command", "commands", "prompts"), "command"),
    **dict.fromkeys(("agent", "agents"), "agent"),
}


class Part(NamedTuple):
    """A part of an agent's set-up that a task gets."""

    kind: Kind
    name: str  # a path as the user would write it; for a hook its event and command, without secrets
    file: str = ""  # the settings that define a hook or a server


class Inventory(NamedTuple):
    """What a task would get of an agent's set-up, and what it would lack."""

    arrives: list[Part]
    left_out: list[LeftOut]


def take(policy: Policy, env: Mapping[str, str], repository: Repository) -> Inventory:
    """List what a task at the caller's place in `repository` would get. Reads no credential's source, and blocks."""
    root, git = repository.root, repository.git
    places = PathMapping.of(policy.agent, env, repository, working_copy.ignored_roots(git))

    def is_committed(path: str) -> bool:
        return not git.attempt("cat-file", "-e", f"{repository.base}:{path}").returncode

    seed = home.build(places, {}, readable=policy.filesystem.read, is_committed=is_committed)
    if not (collector := seed.collector):
        return Inventory([], seed.left_out)
    parts = [
        Part(kind, places.shown(path))
        for path, copy in collector.copies.items()
        if (kind := "settings" if copy.document is not None else _kind(os.path.relpath(path, root)))
    ]
    parts += (Part("MCP server", str(name), places.shown(file)) for file, name in collector.servers)
    parts += (
        Part("hook", f"{command.key[1]}: {command.line}", places.shown(file))
        for file, command in collector.commands
        if command.key[0] == "hooks" and len(command.key) > 1
    )
    parts += (Part("plugin", name) for name in seed.plugins)
    return Inventory(parts, seed.left_out)


def _kind(path: str) -> Kind | None:
    *folders, name = path.split("/")
    if "skills" in folders or "skill" in folders:
        return "skill" if name == "SKILL.md" else None
    kind = next((_BY_FOLDER[folder] for folder in reversed(folders) if folder in _BY_FOLDER), None)
    if name.endswith(DOCUMENTS):
        return kind or (None if "plugins" in folders or "extensions" in folders else "instructions")
    return kind if name.endswith(".toml") else None
