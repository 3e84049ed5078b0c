"""Maps the paths in a profile to those in a task, and those to the host's."""

import contextlib
import glob
import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from agentguard import paths
from agentguard.agents import config_formats, user_config
from agentguard.git.repository import Repository
from agentguard.git.working_copy import folders_of
from agentguard.policy.agent import Agent

_FIELD = re.compile(r"\$\{(\w+)\}")
_MAX_SLUG = 200


def slug(path: str) -> str:
    """Return the name of the folder in which Claude Code keeps a project's memory and conversations."""
    data = path.encode("utf-16-le", "surrogatepass")
    units = [int.from_bytes(data[at : at + 2], "little") for at in range(0, len(data), 2)]
    name = "".join(chr(unit) if unit < 128 and chr(unit).isalnum() else "-" for unit in units)
    if len(name) <= _MAX_SLUG:
        return name
    number, digits = 0, ""
    for unit in units:  # Java's String.hashCode
        number = (number * 31 + unit) % 2**32
    number = min(number, 2**32 - number)
    while number:
        number, digits = number // 36, "0123456789abcdefghijklmnopqrstuvwxyz"[number % 36] + digits
    return f"{name[:_MAX_SLUG]}-{digits}"


class PathMapping:
    """One task's HOME, repository and working directory, as an agent's profile refers to them."""

    def __init__(
        self,
        agent: Agent,
        env: Mapping[str, str],
        *,
        repo: str,
        cwd: str,
        ignored: Collection[str] = (),
        main_worktree: str | None = None,
    ) -> None:
        """Take `ignored`, the checkout's ignored paths, and the main worktree if `repo` is a linked one."""
        self.agent, self.env, self.repo, self.cwd = agent, env, repo, cwd
        self.home = os.path.realpath(paths.home(env))
        self.ignored, self.main_worktree = frozenset(ignored), main_worktree
        # If the repository holds HOME or the agent's folder, or lies in that, a task's HOME is elsewhere.
        folders = {f"{self.home}/{os.path.dirname(pattern)}" for pattern in agent.copy if "/" in pattern}
        self._has_home = paths.is_within(self.home, repo) or any(
            paths.is_within(repo, folder) or paths.is_within(folder, repo) for folder in folders
        )
        self.fields = {"repo": repo, "cwd": cwd, "repo_slug": slug(repo), "cwd_slug": slug(cwd)}
        # All worktrees of a repository share the main one's memory.
        self._shared_memory = (f"/{slug(repo)}/memory", f"/{slug(main_worktree or repo)}/memory")
        if agent.layout == "gemini":
            self.fields["project"] = self._gemini_project()

    @classmethod
    def of(
        cls,
        agent: Agent,
        env: Mapping[str, str],
        repository: Repository,
        ignored: Collection[str],
        cwd: str | None = None,
    ) -> "PathMapping":
        main, name = os.path.split(repository.common_dir)
        cwd = cwd or os.path.normpath(os.path.join(repository.root, repository.prefix))
        main_worktree = main if name == ".git" else None
        return cls(agent, env, repo=repository.root, cwd=cwd, ignored=ignored, main_worktree=main_worktree)

    def fill(self, template: str) -> str:
        return _FIELD.sub(lambda field: self.fields.get(field[1], field[0]), template)

    def absolute(self, path: str, base: str) -> str:
        """Return the task's path for one that is absolute, starts with `~`, or is relative to `base`."""
        path, home = os.path.normpath(os.path.join(base, paths.expand(path, self.env))), paths.home(self.env)
        return self.home + path[len(home) :] if paths.is_within(path, home) else path

    def in_repo(self, path: str) -> str | None:
        """Return the path from the repository's root, if it is the project's. HOME's own files never are."""
        if not path.startswith(f"{self.repo}/") or (self._has_home and paths.is_within(path, self.home)):
            return None
        return path[len(self.repo) + 1 :]

    def in_home(self, path: str) -> str | None:
        is_there = path.startswith(f"{self.home}/") and self.in_repo(path) is None
        return path[len(self.home) + 1 :] if is_there else None

    def is_ignored(self, path: str) -> bool:
        name = self.in_repo(path)
        return name is not None and not self.ignored.isdisjoint((name, *folders_of(name)))

    def on_host(self, path: str) -> str:
        if (name := self.in_home(path)) is None:
            return path
        return user_config.on_host(self.agent, name.replace(*self._shared_memory), self.env)

    def shown(self, path: str) -> str:
        """Return a path as the user would write it."""
        return self.in_repo(path) or (f"~/{name}" if (name := self.in_home(path)) else path)

    def matches(self, pattern: str, most: int | None = user_config.MAX_ENTRIES) -> Iterator[str]:
        """Yield the task's paths for what an absolute path, with any `*`, stands for on the host."""
        if "*" not in pattern:
            yield from [pattern] if os.path.lexists(self.on_host(pattern)) else ()
            return
        folder = os.path.dirname(pattern.partition("*")[0])
        found = glob.iglob(pattern[len(folder) + 1 :], root_dir=self.on_host(folder), recursive=True)
        yield from sorted(f"{folder}/{name}" for name in itertools.islice(found, most))

    def project_folders(self) -> list[str]:
        """List the folders from the root to the working directory, and those with an ignored file of the agent's."""
        firsts = {pattern.partition("/")[0] for pattern in self.agent.project}
        names = [*folders_of(f"{self.in_repo(self.cwd)}/-")] if self.in_repo(self.cwd) else []
        for parts in (path.split("/") for path in sorted(self.ignored)):
            names += ("/".join(parts[:depth]) for depth, part in enumerate(parts) if depth and part in firsts)
        return [self.repo, *(f"{self.repo}/{name}" for name in dict.fromkeys(names))]

    def document(self, path: str) -> dict[str, Any]:
        """Parse one of the user's settings files. One that cannot be used is empty."""
        with contextlib.suppress(OSError, config_formats.SettingsFormatError):
            if os.path.isfile(source := self.on_host(path)):
                with open(source, "rb") as file:
                    return config_formats.parse(path, file.read(user_config.MAX_SETTINGS))
        return {}

    def _gemini_project(self) -> str:
        """Return the name under which Gemini CLI files this directory, or would."""
        known = self.document(f"{self.home}/.gemini/projects.json").get("projects")
        known = known if isinstance(known, dict) else {}
        if isinstance(name := known.get(self.cwd), str) and re.fullmatch(r"[\w-]+", name):
            return name
        stem = re.sub(r"[^a-z0-9]+", "-", os.path.basename(self.cwd).lower()).strip("-") or "project"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(1)))
        return next(name for name in names if name not in known.values())
