"""Which paths are protected, and why."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from agentguard import paths
from agentguard.workspace.repository import Repository

with open(os.path.join(os.path.dirname(__file__), "protected.toml"), "rb") as _file:
    LISTS = tomllib.load(_file)

CARRIED = "it is carried: a merge would overwrite yours"


class Rule(NamedTuple):
    """A pattern matches at any depth unless it starts with `/`. `*` and `?` stay within one name;
    `**` crosses directories; a backslash takes the next character as it is."""

    pattern: str
    reason: str


def literal(path: str) -> str:
    """The pattern for exactly this path from the repository's root."""
    return "/" + re.sub(r"[*?\\]", r"\\\g<0>", path)


def fold(path: str) -> str:
    """One spelling for all that some file system takes for the same name."""
    if path.isascii():
        return path.lower()
    return "".join(c for c in unicodedata.normalize("NFKC", path).casefold() if unicodedata.category(c) != "Cf")


def _expression(pattern: str) -> str:
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    body = fold(pattern).strip("/").removesuffix("/**")
    pieces = re.findall(r"\\.|\*\*/|\*\*|.", body, re.DOTALL)
    start = r"\A" if pattern.startswith("/") else "(?<![^/])"
    return start + "".join(wildcards.get(piece) or re.escape(piece[-1]) for piece in pieces)


def _any_of(patterns: Iterable[str], end: str) -> re.Pattern[str]:
    return re.compile("(?:" + ("|".join(map(_expression, patterns)) or "(?!)") + ")" + end, re.DOTALL)


class Patterns:
    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = tuple(rules)
        by_reason: dict[str, list[str]] = {}
        for pattern, reason in self.rules:
            by_reason.setdefault(reason, []).append(pattern)
        self._matchers = {reason: _any_of(patterns, r"(?:/|\Z)") for reason, patterns in by_reason.items()}
        leading = {
            pattern[: slash.start()] for pattern, _ in self.rules for slash in re.finditer("(?<=[^*/])/(?=.)", pattern)
        }
        self._leading = _any_of(sorted(leading), r"\Z")

    def reason(self, path: str) -> str | None:
        folded = fold(path)
        return next((reason for reason, matcher in self._matchers.items() if matcher.search(folded)), None)

    def leads_to_match(self, path: str) -> bool:
        """Whether `path` is a directory on the way to a match, as `.github` is to `.github/workflows`."""
        return bool(self._leading.search(fold(path)))


def listed(kind: str) -> list[Rule]:
    """The built-in rules for `protected` or for `flagged` paths."""
    return [Rule(pattern, group["reason"]) for group in LISTS[kind] for pattern in group["paths"]]


def of_repository(repository: Repository, env: Mapping[str, str]) -> list[Rule]:
    """Paths in the checkout that the user's own git setup runs or reads."""
    root = repository.root
    found: list[tuple[str, str]] = []
    hook_dirs = [os.path.join(repository.common_dir, "hooks")]
    for origin, key, value in repository.config:
        if key == "core.hookspath":
            hook_dirs.append(os.path.join(root, paths.expand(value, env)))
        elif key == "core.fsmonitor" and "/" in value:
            found.append((os.path.join(root, paths.expand(value, env)), "your core.fsmonitor runs it"))
        elif re.fullmatch(r"include(if\..*)?\.path", key):
            path = os.path.join(root, os.path.dirname(origin), paths.expand(value, env))
            found.append((path, "your git config includes it"))
    for folder in hook_dirs:
        found += ((path, "git runs it as a hook") for path in (folder, *_links_in(folder)))
    # The gate sees the links that are committed. These may not be.
    folders = (root, *(entry.path for entry in os.scandir(root) if entry.name[0] == "." and entry.name != ".git"))
    if links := [link for folder in folders if not os.path.islink(folder) for link in _links_in(folder)]:
        protected = Patterns(listed("protected"))
        for link in links:
            if protected.reason(name := os.path.relpath(link, root)) or protected.leads_to_match(name):
                found.append((os.path.realpath(link), f"your link {name} leads to it"))
    places = {(form(path), reason) for path, reason in found for form in (os.path.normpath, os.path.realpath)}
    # From a linked worktree, the shared hooks and config lead into the main one, which gets the same files.
    roots = {root, repository.common_dir.removesuffix("/.git")} - {repository.common_dir}
    return sorted(
        {
            Rule(literal(os.path.relpath(path, top)) if path != top else "/*", reason)
            for path, reason in places
            for top in roots
            if paths.is_within(path, top) and not paths.is_within(path, os.path.join(top, ".git"))
        }
    )


def _links_in(folder: str) -> list[str]:
    try:
        return [entry.path for entry in os.scandir(folder) if entry.is_symlink()]
    except OSError:
        return []
