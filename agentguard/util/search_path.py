"""Finds the programs that agentguard starts on the host, without taking one from a repository."""

from __future__ import annotations

import os

from agentguard import paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# Lists of files or directories from which an interpreter or the dynamic linker loads code.
LOADER_VARIABLES = (
    "PYTHONPATH",
    "PYTHONHOME",
    "PYTHONUSERBASE",
    "NODE_PATH",
    "PERL5LIB",
    "PERLLIB",
    "RUBYLIB",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "LD_AUDIT",
    "BASH_ENV",
    "GIT_EXEC_PATH",
)


def _main_work_tree(work_tree: str) -> str:
    """Return the main work tree of a linked one."""
    try:
        with open(os.path.join(work_tree, ".git"), "rb") as file:
            git_dir = os.fsdecode(file.readline(8192)).removeprefix("gitdir: ")
    except OSError:
        return work_tree
    main, is_linked, _ = git_dir.rpartition("/.git/worktrees/")
    return os.path.realpath(os.path.join(work_tree, main)) if is_linked else work_tree


def _is_in_virtual_environment(path: str) -> bool:
    parents = (path[:index] for index, character in enumerate(path) if character == "/" and index)
    return any(os.path.isfile(f"{parent}/pyvenv.cfg") for parent in parents)


class SearchPath:
    """The caller's PATH, for work on the repository that `directory` is in."""

    def __init__(self, env: Mapping[str, str], directory: str | None = None) -> None:
        self._env = env
        self._directory = directory
        self._home = os.path.realpath(paths.home(env))
        own = paths.work_trees(os.path.realpath(directory))[:1] if directory else []
        self._own = {*own, *map(_main_work_tree, own)}
        self._entries = env.get("PATH", os.defpath).split(":")

    @classmethod
    def of_process(cls) -> SearchPath:
        try:
            return cls(os.environ, os.getcwd())
        except FileNotFoundError:
            return cls(os.environ)

    def is_in_repository(self, path: str) -> bool:
        """Tell whether a repository decides what is at `path`. A relative path counts as in one.

        HOME and a hidden directory count only if they are the repository at hand: version managers such as
        pyenv install themselves by cloning into one. So it is with /etc, which etckeeper makes a repository,
        and with a virtual environment, which git ignores.
        """
        if not os.path.isabs(path):
            return True
        # A link that is in a repository is the repository's, wherever it leads.
        *links, end = paths.link_chain(path)
        return any(
            top in self._own
            or not (paths.is_within(self._home, top) or self._is_tool(top) or _is_in_virtual_environment(step))
            for step in (*links, end)
            for top in paths.work_trees(step if step == end else os.path.dirname(step))
        )

    @staticmethod
    def _is_tool(work_tree: str) -> bool:
        return os.path.basename(work_tree).startswith(".") or work_tree == "/etc"

    def which(self, name: str, fallback: str = os.defpath) -> str | None:
        """Return the first program of this name that no repository supplies."""
        for folder in (*self._entries, *fallback.split(":")):
            program = os.path.join(folder, name)
            if os.access(program, os.X_OK) and os.path.isfile(program) and not self.is_in_repository(program):
                return program
        return None

    def reordered(self) -> str:
        """Return PATH with a repository's directories last, so that they shadow no other program.

        A command that the user has configured still finds a program that only the repository has. A virtual
        environment keeps its place, since its `python` has packages that another lacks. The gate holds both.
        """
        first, last = [], []
        for entry in self._entries:
            if not os.path.isabs(entry):
                last += [os.path.normpath(os.path.join(self._directory, entry))] if self._directory else []
            elif self.is_in_repository(entry) and not _is_in_virtual_environment(os.path.normpath(entry)):
                last.append(entry)
            else:
                first.append(entry)
        return ":".join([*(first or [os.defpath]), *last])

    def environment(self) -> dict[str, str]:
        """Return the variables for a command that has nothing to do with a repository, such as a pager."""
        env = {**self._env, "PATH": self.reordered()}
        for name in LOADER_VARIABLES:
            entries = env.pop(name, "").split(":")
            if kept := [entry for entry in entries if not self.is_in_repository(entry)]:
                env[name] = ":".join(kept)
        return env
