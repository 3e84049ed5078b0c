"""Finds the conversation of the user's that a command line asks the agent to continue."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agentguard.agents import arguments
from agentguard.agents.options import Parser
from agentguard.agents.path_mapping import PathMapping
from agentguard.agents.redaction import SettingsRedactor
from agentguard.agents.user_config import MAX_SETTINGS, MIB
from agentguard.credentials.secrets import Secret
from agentguard.errors import AgentGuardError
from agentguard.policy.agent import Agent

MAX_OFFERED = 10  # to an agent that lets the user choose

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ID = re.compile(r"[0-9a-f]{7}[0-9a-f-]{0,29}|ses_\w+")
_HEAD = 4096


class Wanted(NamedTuple):
    """The conversation that a command line asks for. With neither field, the agent chooses among several."""

    latest: bool
    id: str = ""  # or the start of one


class Found(NamedTuple):
    """One of the user's conversations."""

    path: str  # in a task
    id: str
    time: float


def wanted(agent: Agent, argv: list[str]) -> Wanted | None:
    """Tell which earlier conversation a command line asks for, if any."""
    rules, words = agent.conversations, arguments.own_words(agent, argv)
    if not words or not (rules.latest or rules.chosen):
        return None
    parser = Parser(agent)
    given = list(parser.parse(words))
    operands = [one.values[0] for one in given if one.option is None and one.values[0] not in agent.unattended]
    chosen = [one.values[:1] for one in given if any(parser.matches(one, option) for option in rules.chosen)]
    chosen += [tuple(operands[1:2])] if operands and operands[0] in rules.chosen else []
    if any(parser.matches(one, option) for one in given for option in rules.latest):
        return Wanted(latest=True)
    if not chosen:
        return None
    value = "".join(chosen[0]).lower() if not "".join(chosen[0]).startswith("ses_") else "".join(chosen[0])
    return Wanted(value == "latest", value if _ID.fullmatch(value) else "")


def id_in(path: str, head: str = "") -> str:
    """Return a conversation's id: from its path, or its first bytes, or else the part of one that ends its name."""
    found = _UUID.search("/".join(path.split("/")[-2:])) or _UUID.search(head) or re.search(r"[0-9a-f]{8}(?=\.)", path)
    return found[0] if found else ""


def is_same(one: str, other: str) -> bool:
    return bool(one and other) and (one.startswith(other) or other.startswith(one))


def find(places: PathMapping, asked: Wanted) -> list[Found]:
    """List the user's conversations that the agent would look among, the newest first."""
    if not (pattern := places.agent.conversations.files):
        return []
    found = []
    for path, time in sorted(_files(places, pattern), key=lambda one: -one[1]):
        if asked.id and id_in(path) and not is_same(id_in(path), asked.id):
            continue
        with open(places.on_host(path), "rb") as file:
            head = file.read(_HEAD).decode(errors="replace")
        spellings = (json.dumps(places.cwd, ensure_ascii=False), f"cwd: {places.cwd}\n")
        is_here = "${" in pattern or any(spelling in head for spelling in spellings)
        if is_same(id_in(path, head), asked.id) if asked.id else is_here:
            found.append(Found(path, id_in(path, head), time))
            if asked.latest or asked.id or len(found) == MAX_OFFERED:
                break
    return found


def _files(places: PathMapping, pattern: str) -> Iterator[tuple[str, float]]:
    for path in places.matches(places.absolute(places.fill(pattern), places.home), most=None):
        source = places.on_host(path)
        if os.path.isfile(source) and not os.path.islink(source) and os.access(source, os.R_OK):
            yield path, os.path.getmtime(source)


def read(
    places: PathMapping, found: list[Found], secrets: Mapping[str, Secret], provider: str | None
) -> dict[str, str]:
    """Return the conversations' files without keys, by path. Codex finds only those of its present `provider`."""
    texts, size = {}, 0
    for number, one in enumerate(found):
        beside = (f"{os.path.dirname(one.path)}/{name}" for name in places.agent.conversations.beside)
        sources = {path: places.on_host(path) for path in (one.path, *beside)}
        sources = {path: real for path, real in sources.items() if os.path.isfile(real) and not os.path.islink(real)}
        if (size := size + sum(map(os.path.getsize, sources.values()))) > MAX_SETTINGS:
            if number:
                break
            raise AgentGuardError(
                f"the conversation {places.shown(one.path)} is over {MAX_SETTINGS // MIB} MiB.",
                "Start a new one from a summary of it.",
            )
        for path, source in sources.items():
            with open(source, "rb") as file:
                texts[path] = SettingsRedactor(secrets, ()).prose(os.fsdecode(file.read(MAX_SETTINGS)))
        if provider:
            for key in ("model_provider", "model_provider_id"):
                texts[one.path] = texts[one.path].replace(f'"{key}":"openai"', f'"{key}":{json.dumps(provider)}')
    return texts
