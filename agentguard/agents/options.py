"""Splitting an agent's command line into options and operands, as the agent's own parser does."""

import fnmatch
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from agentguard.policy.agent import Agent, OptionSpec


class Argument(NamedTuple):
    """One option with its values, or one operand."""

    option: str | None  # its last name in the profile; None for an operand
    values: tuple[str, ...]
    words: tuple[str, ...]  # what gives this argument alone on another command line
    known: bool = True


class Parser:
    """Parses a command line by the options that the agent's profile declares."""

    def __init__(self, agent: Agent) -> None:
        declared = [OptionSpec.parse(text) for text in agent.options]
        implied = [OptionSpec((name,), "VALUE") for name in agent.repeat]
        self._specs = {name: spec for spec in (*implied, *declared) for name in spec.names}
        self._abbreviations = agent.abbreviations

    def name(self, word: str) -> str:
        """Return the one name that stands for every spelling of an option."""
        spec = self._find(word := word.partition("=")[0])
        return spec.names[-1] if spec else word

    def matches(self, argument: Argument, pattern: str) -> bool:
        """Tell whether the argument is `OPTION`, or `OPTION GLOB` with a value that fits."""
        option, _, glob = pattern.partition(" ")
        fits = not glob or any(fnmatch.fnmatchcase(value, glob) for value in argument.values)
        return argument.option == self.name(option) and fits

    def parse(self, words: Sequence[str]) -> Iterator[Argument]:
        """Yield the arguments before `--`. What follows it is the prompt, whatever it looks like."""
        rest = list(reversed(words))
        while rest and (word := rest.pop()) != "--":
            name, equals, value = word.partition("=")
            if not _is_option(word):
                yield Argument(None, (word,), (word,))
            elif spec := self._find(name):
                yield _with_values(spec, word, (value,) if equals else (), rest)
            elif word.startswith("--"):
                yield Argument(name, (value,) if equals else (), (word,), known=False)
            else:
                yield from self._short_options(word, rest)

    def _find(self, name: str) -> OptionSpec | None:
        if name in self._specs or not self._abbreviations or not name.startswith("--"):
            return self._specs.get(name)
        candidates = {spec for full, spec in self._specs.items() if full.startswith(name)}
        return candidates.pop() if len(candidates) == 1 else None

    def _short_options(self, word: str, rest: list[str]) -> Iterator[Argument]:
        """Split `-abVALUE`, as getopt does."""
        for end, letter in enumerate(word[1:], 2):
            name, tail = f"-{letter}", word[end:]
            if not (spec := self._specs.get(name)):
                yield Argument(name, (), (name + tail,), known=False)
                return
            if spec.argument:
                yield _with_values(spec, name + tail, (tail.removeprefix("="),) if tail else (), rest)
                return
            yield Argument(spec.names[-1], (), (name,))


def _is_option(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _with_values(spec: OptionSpec, word: str, attached: tuple[str, ...], rest: list[str]) -> Argument:
    """Take the option's values off `rest`, which is in reverse order."""
    taken: list[str] = []
    if spec.argument and not attached:
        if rest and not spec.argument.startswith("["):
            taken.append(rest.pop())
        while rest and not _is_option(rest[-1]) and ("..." in spec.argument or not taken):
            taken.append(rest.pop())
    return Argument(spec.names[-1], (*attached, *taken), (word, *taken))
