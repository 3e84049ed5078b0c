"""The description of one tool, and the `TaskSetup` to which it adds what a task needs of the user's set-up."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from agentguard import paths
from agentguard.protocol.left_out import LeftOut
from agentguard.sandbox.mounts.overlays import Overlay
from agentguard.sandbox.mounts.path_resolver import LISTS
from agentguard.toolchains.host_env import HostEnv, real
from agentguard.toolchains.project import ProjectTree, is_environment, listing, text_of
from agentguard.toolchains.settings import IndexSettings, Kind

_XDG = {"$XDG_CACHE_HOME": "~/.cache", "$XDG_CONFIG_HOME": "~/.config", "$XDG_DATA_HOME": "~/.local/share"}
_OF_A_VENV = frozenset((*LISTS["prefix_parts"], "etc", "man", "CACHEDIR.TAG"))
_POETRY_CREDENTIALS = ("[http-basic", "http-basic.", "[pypi-token", "pypi-token.")


class Cache(NamedTuple):
    """A tool's download cache."""

    # The first that applies counts. Each starts with `~`, or with a variable, which must be set unless it is XDG's.
    places: tuple[str, ...]
    keep: tuple[str, ...] = ("*",)  # patterns for the entries of its top level that are shown
    hide: tuple[str, ...] = ()  # paths below it that are hidden, even if they appear later
    find_private: Callable[[HostEnv, str], Iterable[str]] | None = None  # more of these, by the cache's content


def _holds_credential(text: str) -> bool:
    return bool(re.search(r"://[^/\s@:]*:[^/\s@]+@", text)) or any(key in text for key in _POETRY_CREDENTIALS)


def resolve(places: Iterable[str], variable: Callable[[str], str | None]) -> str:
    """Return the first of a Cache's places that applies. It may start with `~`."""
    for place in places:
        start, slash, rest = place.partition("/")
        if base := (variable(start[1:]) or _XDG.get(start)) if start.startswith("$") else start:
            return base + slash + rest
    return ""


class TaskSetup:
    """What one task gets of the user's toolchains, besides their indexes."""

    def __init__(
        self, outside: HostEnv, project: ProjectTree, inside: Mapping[str, str], *, caches: bool, environments: bool
    ) -> None:
        """`inside` has the variables that policy gives the task."""
        self.outside, self.project, self.inside = outside, project, inside
        self.with_caches, self.with_environments = caches, environments
        self.variables: dict[str, str] = {}
        self.files: dict[str, str] = {}  # for HOME
        self.programs: list[str] = []  # whose installations are shown
        self.carried: list[str] = []  # from the repository's root
        self.overlays: list[Overlay] = []
        self.caches: list[str] = []  # the host's paths, whether shown or not
        self.environments: list[str] = []  # the host's paths
        self.references: dict[str, str] = {}  # paths outside the repository, and what leads to each
        self.uv_installs: list[tuple[str, str, str]] = []  # for the guest, as `uv_installs.current` gives them
        self.left_out: list[LeftOut] = []

    def place(self, *places: str) -> str:
        """Return the host's path for the first of these places that applies."""
        return paths.expand(resolve(places, self.outside.path), self.outside.env)

    def carry(self, path: str) -> bool:
        """Give the task a copy of a path in the repository, if git ignores it. Tell whether it does."""
        if not self.project.is_ignored(path := os.path.normpath(path)):
            return False
        if name := self.with_environments and self.project.relative(path):
            if _holds_credential(text_of(path)):
                self.leave_out(name, "git ignores it, and it holds a credential", f"--carry {name}")
            else:
                self.carried.append(name)
        return True

    def add_environment(self, path: str) -> None:
        """Give the task a private, writable copy of a Python environment, at the same path."""
        path = os.path.normpath(path)
        if not is_environment(path) or path in self.environments or path == self.project.root:
            return
        self.environments.append(path)
        if name := self.project.relative(path):
            if not self.carry(path) and self.with_environments:
                self.leave_out(f"the environment {name}", "git does not ignore it", f"add /{name} to .gitignore")
            elif os.path.islink(path):
                self.add_environment(os.path.join(os.path.dirname(path), os.readlink(path)))
        elif self.project.relative(real(path)):  # by way of a link to the repository
            self.add_environment(real(path))
        elif self.with_environments:
            self.programs.append(f"{path}/bin/python")
            # `python -m venv .` makes an environment of a directory that holds much else.
            names = listing(path).names
            others = () if "conda-meta" in names else sorted(names - _OF_A_VENV)
            self.overlays.append(Overlay(path, path, tuple(others)))

    def add_cache(self, cache: Cache, configured: str | None = None, *, same_path: bool = False) -> str:
        """Show a cache copy-on-write, and return its path on the host. `configured` is its path by a config file.

        Inside, it is where the tool looks by default. With `same_path` it keeps its path, because the project's files
        record that, and is an empty directory if it is not shown.
        """
        given = resolve((one for one in cache.places if one.split("/")[0] not in (*_XDG, "~")), self.outside.path)
        source = paths.expand(given or configured or resolve(cache.places, self.outside.path), self.outside.env)
        path = source if same_path else resolve(cache.places, self.inside.get)
        self.add_cache_at(cache, source, path, needed=same_path)
        return source

    def add_cache_at(self, cache: Cache, source: str, path: str, *, needed: bool = False) -> None:
        """Show the cache `source` at `path`. If it is `needed`, that is a writable directory in any case."""
        names = listing(source).names
        is_there = bool(names) and self.outside.is_outside_repo(source)
        self.caches += [source] * is_there
        if is_there and self.with_caches:
            unknown = (name for name in names if not any(fnmatch.fnmatchcase(name, one) for one in cache.keep))
            private = cache.find_private(self.outside, source) if cache.find_private else ()
            self.overlays.append(Overlay(path, source, tuple(sorted({*unknown, *cache.hide, *private}))))
        elif needed:
            self.overlays.append(Overlay(path))

    def refer(self, origin: str, target: str) -> None:
        """Note that the file `origin` needs `target`, so that the user is told if the task cannot see it."""
        target = os.path.normpath(os.path.join(os.path.dirname(origin), target))
        if not paths.is_within(target, self.project.root) and os.path.exists(target):
            self.references.setdefault(target, self.project.relative(origin) or origin)

    def leave_out(self, what: str, why: str, fix: str = "") -> None:
        self.left_out.append(LeftOut(what, why, fix))


class Toolchain(NamedTuple):
    """All that agentguard knows of one tool."""

    name: str
    kind: Kind
    programs: tuple[str, ...]  # its own first, then the language's
    markers: tuple[str, ...]  # a repository uses the tool if it has a file of one of these names
    read: Callable[[IndexSettings], None]  # collects its indexes
    default: Callable[[HostEnv], str | None] | None = None  # asks for its default indexes' URLs, between spaces
    everywhere: bool = False  # whether those are allowed in a repository that does not use it
    # The rest applies where it is used.
    variables: tuple[str, ...] = ()  # harmless ones that are passed in
    carried: tuple[str, ...] = ()  # paths beside a marker, which are carried if git ignores them
    caches: tuple[Cache, ...] = ()
    set_up: Callable[[TaskSetup, list[str]], None] | None = None  # anything else, given the directories with a marker
