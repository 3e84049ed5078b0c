"""Expands the start of a task's name, on the command line only: a program that names a task means that one."""

from agentguard.client.connection import ask
from agentguard.errors import AgentGuardError

_MAX_LISTED = 8


def expand(words: list[str]) -> list[str]:
    """Replace each word that begins just one task's name with that name. One that begins none stays as it is."""
    names = ask("names")
    return list(dict.fromkeys(_expanded(word, names) for word in words))


def _expanded(word: str, names: list[str]) -> str:
    found = [word] if word in names else [name for name in names if name.startswith(word)]
    if found[1:]:
        listed = ", ".join(found[:_MAX_LISTED]) + (", ..." if found[_MAX_LISTED:] else "")
        raise AgentGuardError(f"{word} begins the names of {len(found)} tasks: {listed}.", "Type more of the name.")
    return found[0] if found else word
