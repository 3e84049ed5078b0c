"""Reads the user's own files for an agent, and refuses those that may be secrets."""

import fnmatch
import functools
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from agentguard import paths
from agentguard.agents.references import DOCUMENTS, SCRIPTS
from agentguard.policy.agent import Agent
from agentguard.sandbox.mounts.path_resolver import LISTS

MIB = 1024 * 1024
MAX_FILE = 2 * MIB
MAX_SETTINGS = 32 * MIB  # Claude Code keeps each project's records beside its MCP servers
MAX_TOTAL = 16 * MIB
MAX_ENTRIES = 4000

SECRET = "it may hold a secret"
DEPENDENCIES = ("node_modules", ".venv")
_MADE_AGAIN = frozenset((".git", "__pycache__", ".system", ".DS_Store", ".in_use"))
_SECRET_NAMES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".npmrc", ".pypirc", ".git-credentials", "id_rsa", "id_ed25519"),
    *("*.pem", "*.key", "*.p12", "credentials", "*credentials.json", "auth.json", "token.json", "secrets.*"),
    *(".secrets*", "secrets", "secret", "secret.*", "token", ".token", "*[._-]token", "token.txt", "password*.txt"),
    *("id_ecdsa", ".pgpass", "env.sh", ".env[._-]*"),
)
_SECRET_NAME = re.compile("|".join(map(fnmatch.translate, _SECRET_NAMES)))
_SECRET_FOLDER = re.compile(r"/\.?(secrets?|credentials|keys|tokens)/")
_SECRET_WORD = re.compile(r"(?<![a-z])(api)?(key|token|secret|pass(word|wd)?|cred(ential)?|auth|pat)s?(?![a-z])", re.I)
_PUBLIC = ("/nix/store/", "/gnu/store/")  # where home managers keep dotfiles; every sandbox sees them


class HostFile(NamedTuple):
    """A file of the user's, as it was read."""

    path: str  # where the task has it
    real: str
    content: bytes
    executable: bool


def on_host(agent: Agent, path: str, env: Mapping[str, str]) -> str:
    """Return the host path of the file that a task has at `path` in its HOME."""
    for inside, outside in agent.moved.items():
        variable, slash, rest = outside[1:].partition("/")
        if (
            variable in env
            and paths.is_within(path, inside)
            and os.path.isabs(root := paths.expand(env[variable], env))
        ):
            return root + slash + rest + path[len(inside) :]
    return os.path.join(paths.home(env), path)


def sounds_secret(real: str) -> bool:
    """Tell whether a file that is known only by being named has the name of a secret, or lies in a folder of them."""
    folder, name = os.path.split(real)
    is_data = not name.endswith((*DOCUMENTS, *SCRIPTS)) and os.path.isfile(real) and not is_program(real)
    return bool(_SECRET_FOLDER.search(f"{folder}/") or (is_data and _SECRET_WORD.search(name)))


def is_program(real: str) -> bool:
    """Tell whether a file is a script, by its name or its first bytes, or a compiled program."""
    try:
        if not os.path.isfile(real):
            return False
        with open(real, "rb") as file:
            return real.endswith(SCRIPTS) or file.read(4).startswith((b"#!", b"\x7fELF"))
    except OSError:
        return False


class SecretPaths:
    """Tells which host paths must never be copied to a task, nor written for one."""

    def __init__(self, agent: Agent, env: Mapping[str, str], more: Iterable[str] = ()) -> None:
        self.home = os.path.realpath(paths.home(env))
        listed = {os.path.join(self.home, name) for name in LISTS["home_secrets"]}
        listed |= {on_host(agent, name, env) for name in LISTS["home_secrets"]}
        present = {*(path for path in listed if os.path.lexists(path)), *more}
        self._secret = tuple(f"{path}/" for path in listed | set(map(os.path.realpath, present)))
        self._present = present
        self._own = tuple(f"{os.path.realpath(one)}/" for one in (paths.data_dir(env), paths.config_dir(env), "/proc"))

    def objection(self, path: str, real: str, *, is_settings: bool = False) -> str | None:
        """Say why the file at `path`, which is `real` on the host, stays out. Settings are redacted instead."""
        if f"{real}/".startswith(self._own):
            return "it leads to agentguard's own files or the kernel's"
        if is_settings:
            return None
        name, real_name = os.path.basename(path), os.path.basename(real)
        is_named = _SECRET_NAME.match(real_name) or (name != real_name and _SECRET_NAME.match(name))
        return SECRET if is_named or f"{real}/".startswith(self._secret) else None

    @functools.cached_property
    def inodes(self) -> set[tuple[int, int]]:
        """Return the device and inode of each known secret file, by which a hard link to one is known."""
        files = set(self._present)
        for folder in filter(os.path.isdir, self._present):
            files.update(os.path.join(folder, name) for name in next(os.walk(folder), ("", [], []))[2])
        return {(status.st_dev, status.st_ino) for status in map(os.stat, filter(os.path.isfile, files))}


class Reader:
    """Reads files and folders within the limits. It reads each path once, and records what it leaves out."""

    def __init__(self, secret_paths: SecretPaths, is_settings: Callable[[str], bool]) -> None:
        self.refused: dict[str, str] = {}  # from a path to the reason
        self.dependencies: dict[str, str] = {}  # folders of installed packages, which are too large to copy
        self.packages: set[str] = set()  # real paths of folders in which no link is the user's
        self._secret_paths, self._is_settings = secret_paths, is_settings
        self._seen: set[str] = set()
        self._entries = 0
        self._bytes = 0

    def read(self, path: str, source: str, may_follow: Callable[[str, str], bool] | None = None) -> Iterator[HostFile]:
        """Yield the files at or below the host's `source`. `may_follow` has the last word on a link and its target."""
        real = os.path.realpath(source)
        return self._add(path, real, (), may_follow, is_link=real != source)

    def _add(
        self,
        path: str,
        real: str,
        above: tuple[str, ...],
        may_follow: Callable[[str, str], bool] | None,
        *,
        is_link: bool,
    ) -> Iterator[HostFile]:
        """Yield a file, or those in a folder. `above` has the real paths of its parents, from the one asked for."""
        if path in self._seen or (is_link and may_follow and not may_follow(path, real)):
            return
        self._seen.add(path)
        self._entries += 1
        is_settings = self._is_settings(path)
        reason = self._secret_paths.objection(path, real, is_settings=is_settings and not above)
        try:
            if reason := reason or (self._link_objection(path, real, above) if is_link or not above else None):
                self.refused[path] = reason
            elif not stat.S_ISDIR((status := os.stat(real)).st_mode):
                yield from self._file(path, real, status, is_settings=is_settings)
            elif os.path.basename(real) in DEPENDENCIES:
                self.dependencies[path] = real
            else:
                for entry in sorted(os.scandir(real), key=lambda entry: entry.name):
                    if self._entries >= MAX_ENTRIES:
                        self.refused[f"{path}/{entry.name}"] = f"there are over {MAX_ENTRIES} files before it"
                        return
                    if entry.name not in _MADE_AGAIN:
                        inner, linked = f"{path}/{entry.name}", entry.is_symlink()
                        target = os.path.realpath(entry) if linked else entry.path
                        yield from self._add(inner, target, (*above, real), may_follow, is_link=linked)
        except OSError as error:
            self.refused[path] = f"it cannot be read ({error.strerror})"

    def _link_objection(self, path: str, real: str, above: tuple[str, ...]) -> str | None:
        if any(paths.is_within(folder, real) for folder in (self._secret_paths.home, *above)):
            return "it is a link to a folder around it"
        if not above or real.startswith(_PUBLIC) or paths.is_within(real, above[0]):
            return None
        # The user links a folder, or a skill in it. Deeper down, a link may be the work of the skill's author:
        # it must stay in the skill, or lead to the same path in another tree, as those of stow do.
        if real.endswith("/" + "/".join(path.split("/")[-len(above) - 1 :])):
            return None
        if len(above) > 1 or above[0] in self.packages:
            return None if any(paths.is_within(real, one) for one in above) else "it is a link out of its folder"
        is_alike = os.path.basename(path) == os.path.basename(real) or all(p.endswith(DOCUMENTS) for p in (path, real))
        if is_alike or not os.path.isfile(real) or is_program(real):
            return None
        return "it is a link to a file that is no script and no Markdown"

    def _file(self, path: str, real: str, status: os.stat_result, *, is_settings: bool) -> Iterator[HostFile]:
        limit, counted = (MAX_SETTINGS, 0) if is_settings else (MAX_FILE, status.st_size)
        if not stat.S_ISREG(status.st_mode):
            self.refused[path] = "it is not a regular file"
        elif status.st_nlink > 1 and not is_settings and (status.st_dev, status.st_ino) in self._secret_paths.inodes:
            self.refused[path] = SECRET
        elif status.st_size > limit:
            self.refused[path] = f"it is over {limit // MIB} MiB"
        elif self._bytes + counted > MAX_TOTAL:
            self.refused[path] = f"all together are over {MAX_TOTAL // MIB} MiB"
        else:
            self._bytes += counted
            with open(real, "rb", buffering=0) as file:
                content = file.read(status.st_size)
            yield HostFile(path, real, content, bool(status.st_mode & stat.S_IXUSR))
