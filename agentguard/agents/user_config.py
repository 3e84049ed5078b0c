"""Finding and reading the user's own files for an agent: instructions, skills, commands and settings."""

import fnmatch
import glob
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field

from agentguard import paths
from agentguard.policy.agent import Agent
from agentguard.sandbox.mounts.path_resolver import LISTS

MIB = 1024 * 1024
MAX_FILE = 2 * MIB
MAX_SETTINGS = 32 * MIB  # Claude Code keeps each project's records beside its MCP servers
MAX_TOTAL = 16 * MIB
MAX_ENTRIES = 4000

_MADE_AGAIN = (".git", "node_modules", ".venv", "__pycache__", ".system", ".DS_Store")
_SECRET_NAMES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".npmrc", ".pypirc", ".git-credentials", "id_rsa", "id_ed25519"),
    *("*.pem", "*.key", "*.p12", "credentials", "*credentials.json", "auth.json", "token.json", "secrets.*"),
)
_PUBLIC = ("/nix/store", "/gnu/store")  # where home managers keep dotfiles; every sandbox sees them


@dataclass
class Found:
    """The user's files that were read, and those that were left out."""

    files: dict[str, bytes] = field(default_factory=dict)  # by path in HOME
    executable: set[str] = field(default_factory=set)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # by reason


def on_host(agent: Agent, path: str, env: Mapping[str, str]) -> str:
    """Return the host path of the file that a task has at `path` in its HOME."""
    for inside, outside in agent.moved.items():
        variable, slash, rest = outside[1:].partition("/")
        if paths.is_within(path, inside) and os.path.isabs(root := paths.expand(env.get(variable, ""), env)):
            return root + slash + rest + path[len(inside) :]
    return os.path.join(paths.home(env), path)


def collect(agent: Agent, env: Mapping[str, str]) -> Found:
    walk = _Walk(agent, env)
    # Settings first, so that a large folder cannot crowd them out.
    for pattern in sorted(agent.copy, key=lambda path: not agent.settings_of(path)):
        folder, name = os.path.split(pattern)
        names = sorted(glob.glob(name, root_dir=on_host(agent, folder, env))) if "*" in name else [name]
        for path in (os.path.join(folder, one) for one in names):
            if os.path.lexists(source := on_host(agent, path, env)):
                walk.add(path, source, ())
    return walk.found


class _Walk:
    def __init__(self, agent: Agent, env: Mapping[str, str]) -> None:
        self.found = Found()
        self._settings_of = agent.settings_of
        self._home = os.path.realpath(paths.home(env))
        secret = [os.path.join(self._home, name) for name in LISTS["home_secrets"]]
        secret += (on_host(agent, name, env) for name in LISTS["home_secrets"])
        self._own = [os.path.realpath(path) for path in (paths.data_dir(env), paths.config_dir(env), "/proc")]
        self._secret = [os.path.realpath(path) for path in set(secret)]
        self._entries = 0
        self._bytes = 0

    def _leave(self, path: str, reason: str) -> None:
        self.found.left_out.setdefault(reason, []).append(f"~/{path}")

    def add(self, path: str, source: str, above: tuple[str, ...]) -> None:
        """Collect a file or a folder. `above` has the real paths of its parents, from the one the profile names."""
        self._entries += 1
        real = os.path.realpath(source)
        if reason := self._objection(path, real, above):
            self._leave(path, reason)
            return
        try:
            if not os.path.isdir(real):
                self._read(path, real)
                return
            for name in sorted(set(os.listdir(real)).difference(_MADE_AGAIN)):
                if self._entries >= MAX_ENTRIES:
                    self._leave(f"{path}/{name} and what follows", f"there are over {MAX_ENTRIES} files")
                    return
                self.add(f"{path}/{name}", os.path.join(real, name), (*above, real))
        except OSError as error:
            self._leave(path, f"it cannot be read ({error.strerror})")

    def _objection(self, path: str, real: str, above: tuple[str, ...]) -> str | None:
        if any(paths.is_within(real, own) for own in self._own):
            return "it leads to agentguard's own files or the kernel's"
        if not self._settings_of(path) and (
            any(paths.is_within(real, secret) for secret in self._secret)
            or any(fnmatch.fnmatch(os.path.basename(one), name) for one in (path, real) for name in _SECRET_NAMES)
        ):
            return "it may hold a secret"
        if any(paths.is_within(folder, real) for folder in (self._home, *above)):
            return "it is a link to a folder around it"
        # The user links a folder, or a skill in it. Deeper down, a link may be the work of the skill's author:
        # it must stay in the skill, or lead to the same path in another tree, as those of stow do.
        if len(above) > 1:
            same_path = "/" + "/".join(path.split("/")[-len(above) - 1 :])
            if not real.endswith(same_path) and not any(paths.is_within(real, one) for one in (*above, *_PUBLIC)):
                return "it is a link out of its folder"
        return None

    def _read(self, path: str, real: str) -> None:
        if not stat.S_ISREG(mode := os.stat(real).st_mode):
            self._leave(path, "it is not a regular file")
            return
        limit = MAX_SETTINGS if self._settings_of(path) else MAX_FILE
        with open(real, "rb") as file:
            content = file.read(limit + 1)
        counted = 0 if self._settings_of(path) else len(content)
        if len(content) > limit:
            self._leave(path, f"it is over {limit // MIB} MiB")
        elif self._bytes + counted > MAX_TOTAL:
            self._leave(path, f"all together are over {MAX_TOTAL // MIB} MiB")
        else:
            self._bytes += counted
            self.found.files[path] = content
            if mode & stat.S_IXUSR:
                self.found.executable.add(path)
