"""Expands the start of a task's name, on the command line only: a program that names a task means that one."""

from collections.abc import Callable

from agentguard.cli import output
from agentguard.client.connection import ask
from agentguard.errors import AgentGuardError

_MAX_LISTED = 8


def expand(words: list[str]) -> list[str]:
    """Replace each word that begins just one task's name with that name. One that begins none stays as it is."""
    try:
        names = ask("names")
    except AgentGuardError:
        return words  # the daemon is of an earlier release, or the command itself will meet the same failure
    return list(dict.fromkeys(_expanded(word, names) for word in words))


def for_each(names: list[str], action: Callable[[str], int]) -> int:
    """Apply `action` to each name, and print its failures. Return the last status that is not 0."""
    status = 0
    for name in names:
        try:
            status = action(name) or status
        except AgentGuardError as failure:
            output.failure(failure)
            status = failure.status
    return status


def _expanded(word: str, names: list[str]) -> str:
    found = [word] if word in names else [name for name in names if name.startswith(word)]
    if found[1:]:
        listed = ", ".join(found[:_MAX_LISTED]) + (", ..." if found[_MAX_LISTED:] else "")
        raise AgentGuardError(f"{word} begins the names of {len(found)} tasks: {listed}.", "Type more of the name.")
    return found[0] if found else word
