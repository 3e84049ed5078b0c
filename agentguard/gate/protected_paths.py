"""Matches paths against the rules that say which are protected, and why."""

import functools
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from agentguard.git.repository import Repository
from agentguard.util import installation

with installation.open_file(os.path.join(os.path.dirname(__file__), "protected.toml")) as _file:
    LISTS = tomllib.load(_file)

CARRIED = "it is carried: a merge would overwrite yours"


class Rule(NamedTuple):
    """A path pattern, and the reason to give for a path that matches.

    A pattern matches at any depth unless it starts with `/`. `*` and `?` stay within one name; `**` crosses
    directories; a backslash escapes the next character.
    """

    pattern: str
    reason: str


_FILES_ONLY = {Rule(pattern, group["reason"]) for group in LISTS["protected"] for pattern in group.get("files", ())}
_OPEN_ENDED = {
    Rule(pattern, group["reason"]) for group in LISTS["protected"] for pattern in group["paths"] if pattern[-1] == "*"
}
_NO_EXAMPLE = "".join(f"(?<!{re.escape(suffix)})" for suffix in LISTS["example_suffixes"])


def literal(path: str) -> str:
    """Return the pattern for exactly this path from the repository's root."""
    return "/" + re.sub(r"[*?\\]", r"\\\g<0>", path)


def fold(path: str) -> str:
    """Normalize case and Unicode, so that names which some file system treats as the same compare equal."""
    if path.isascii():
        return path.lower()
    return "".join(c for c in unicodedata.normalize("NFKC", path).casefold() if unicodedata.category(c) != "Cf")


@functools.lru_cache(4096)
def _expression(pattern: str) -> str:
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    body = fold(pattern).strip("/").removesuffix("/**")
    pieces = re.findall(r"\\.|\*\*/|\*\*|.", body, re.DOTALL)
    start = r"(?<=\A/)" if pattern.startswith("/") else ""
    return start + "".join(wildcards.get(piece) or re.escape(piece[-1]) for piece in pieces)


def _end(rule: Rule) -> str:
    """Return the regular expression that must follow a match of the rule's pattern."""
    if rule in _FILES_ONLY:
        return _NO_EXAMPLE + r"\Z"
    return rf"(?:/|{_NO_EXAMPLE}\Z)" if rule in _OPEN_ENDED else r"(?:/|\Z)"


def _any_of(patterns: Iterable[tuple[str, str]]) -> re.Pattern[str]:
    """Compile patterns, each with the expression that must follow it, to search a path with a slash before it.

    The slash that they all begin with lets the search skip the rest of a long name.
    """
    by_end: dict[str, list[str]] = {}
    for pattern, end in patterns:
        by_end.setdefault(end, []).append(_expression(pattern))
    either = "|".join(f"(?:{'|'.join(some)}){end}" for end, some in by_end.items())
    return re.compile(f"/(?:{either or '(?!)'})", re.DOTALL)


class Patterns:
    """A set of rules, compiled for matching."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = tuple(rules)
        by_reason: dict[str, list[tuple[str, str]]] = {}
        for rule in self.rules:
            by_reason.setdefault(rule.reason, []).append((rule.pattern, _end(rule)))
        self._matchers = {reason: _any_of(patterns) for reason, patterns in by_reason.items()}
        leading = {
            pattern[: slash.start()] for pattern, _ in self.rules for slash in re.finditer("(?<=[^*/])/(?=.)", pattern)
        }
        self._leading = _any_of((pattern, r"\Z") for pattern in sorted(leading))

    def reason(self, path: str) -> str | None:
        """Return the reason of a rule that matches `path`, if one does."""
        folded = f"/{fold(path)}"
        return next((reason for reason, matcher in self._matchers.items() if matcher.search(folded)), None)

    def leads_to_match(self, path: str) -> bool:
        """Tell whether `path` is a directory on the way to a match, as `.github` is to `.github/workflows`."""
        return bool(self._leading.search(f"/{fold(path)}"))


def listed(kind: str) -> list[Rule]:
    """Return the built-in rules for `protected`, `flagged` or `ordinary` paths."""
    return [
        Rule(pattern, group["reason"])
        for group in LISTS[kind]
        for key in ("paths", "files")
        for pattern in group.get(key, ())
    ]


def of_repository(repository: Repository, env: Mapping[str, str]) -> list[Rule]:
    """Return the paths that git's settings and the caller's variables lead to. It is quick: HOME is not searched."""
    from agentguard.gate.host_setup.discovery import HostSetup

    setup = HostSetup(repository.git, repository.common_dir, env)
    setup.ask_git(repository.config, read_scripts=False)
    setup.ask_environment(os.path.join(repository.root, repository.prefix))
    setup.ask_checkout_links()
    return list(setup.findings().rules)
