"""The inputs and the result of looking at a project's set-up."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from agentguard import paths
from agentguard.credentials.secrets import Secret
from agentguard.git.repository import Repository, read_optional
from agentguard.git.working_copy import folders_of
from agentguard.policy.schema import Policy
from agentguard.protocol.left_out import LeftOut
from agentguard.sandbox.mounts.path_resolver import LISTS

FileKind = Literal["file", "executable", "link"]
MAX_FILE_BYTES = 512 * 1024


@dataclass(frozen=True)
class Project:
    """A checkout, and what is known of the task that starts from it."""

    repository: Repository
    policy: Policy
    env: Mapping[str, str] = field(repr=False)  # the caller's
    secrets: Sequence[Secret] = ()
    ignored: Collection[str] = ()  # a wholly ignored directory is named once
    carried: Collection[str] = ()
    hidden: Sequence[str] = ()  # host paths that no task sees, besides the git directory

    @property
    def root(self) -> str:
        return self.repository.root

    @property
    def shows_host_paths(self) -> bool:
        return "filesystem.read" not in self.policy.fixed

    def relative(self, path: str) -> str | None:
        """Return the path from the root, if it is in this checkout or the main one and outside the git directory."""
        common_dir = self.repository.common_dir
        if not paths.is_within(path, common_dir):
            for root in (self.root, common_dir.removesuffix("/.git")):
                if paths.is_within(path, root):
                    return os.path.relpath(path, root)
        return None

    def is_carried(self, path: str) -> bool:
        return any(one in self.carried for one in (path, *folders_of(path)))

    def is_in_worktree(self, path: str) -> bool:
        """Tell whether a task has this path from the root. It may run git."""
        base = self.repository.base
        return self.is_carried(path) or bool(
            base and not self.repository.git.attempt("cat-file", "-e", f"{base}:{path}").returncode
        )

    def is_secret_place(self, real: str) -> bool:
        home = os.path.realpath(paths.home(self.env))
        places = (*self.hidden, *(f"{home}/{name}" for name in LISTS["home_secrets"]), *LISTS["system_secrets"])
        is_listed = any(paths.is_within(real, os.path.realpath(place)) for place in places)
        return is_listed or paths.is_within(real, "/proc")

    def is_shown(self, real: str) -> bool:
        """Tell whether `filesystem.read` covers a path."""
        named = (os.path.realpath(paths.expand(one, self.env)) for one in self.policy.filesystem.read)
        return any(paths.is_within(real, one) for one in named)

    def abbreviated(self, path: str) -> str:
        home = paths.home(self.env)
        if paths.is_within(path, self.root):
            return os.path.relpath(path, self.root)
        return f"~/{os.path.relpath(path, home)}" if paths.is_within(path, home) else path


@dataclass
class ProjectSetup:
    """What is put into a new task, and what is not. None of it holds a secret."""

    config: list[tuple[str, str]] = field(default_factory=list)  # the repository's, once its files are checked out
    preferences: list[tuple[str, str]] = field(default_factory=list)  # for ~/.gitconfig
    filters: dict[str, dict[str, str]] = field(default_factory=dict)  # each one's `clean`, `smudge` and `process`
    files: dict[str, tuple[FileKind, str]] = field(default_factory=dict)  # by path from the worktree's root
    home_files: dict[str, str] = field(default_factory=dict)
    home_executables: list[str] = field(default_factory=list)
    programs: list[str] = field(default_factory=list)  # to show as those on PATH are
    environments: list[str] = field(default_factory=list)  # directories to show, read-only
    left_out: list[LeftOut] = field(default_factory=list)

    @property
    def untracked(self) -> list[str]:
        """List the files that the task's git must ignore."""
        return [path for path in self.files if not path.startswith(".git/")]


def read_small(path: str) -> str | None:
    """Return the text of a regular file, or None if it is anything else, large or binary."""
    try:
        is_small = os.path.isfile(path) and os.path.getsize(path) <= MAX_FILE_BYTES
    except (OSError, ValueError):
        return None
    return text if is_small and "\0" not in (text := read_optional(path)) else None
