"""The user's files, variables and programs, without any that the repository supplies."""

import contextlib
import functools
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence

from agentguard import paths
from agentguard.sandbox.mounts.tool_roots import MANAGER_VARIABLES
from agentguard.util import timeouts
from agentguard.util.search_path import SearchPath

TIMEOUT = timeouts.scaled(15)  # seconds for one program to answer
MAX_FILE = 1 << 20
_MAX_LINKS = 40

# Version managers' shims would otherwise download a tool that is missing.
_QUIET = {
    "COREPACK_ENABLE_NETWORK": "0",
    "MISE_OFFLINE": "1",
    "RUSTUP_AUTO_INSTALL": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUTF8": "1",
    "NO_COLOR": "1",
    "COLUMNS": "1000",
}
_VERSION_CHOICES = ("PYENV_VERSION", "RUSTUP_TOOLCHAIN", "ASDF_NODEJS_VERSION", "ASDF_PYTHON_VERSION")


class UnusableSettingError(Exception):
    """A tool's settings cannot be read. The message is shown, so it never quotes a file or a tool's output."""


class NotCachedError(Exception):
    """The answer is not cached, and this HostEnv may not run a program to get it."""


def real(path: str) -> str:
    """Resolve a path through O_PATH, which takes a fifth of `realpath`'s time. It is done at every start."""
    try:
        fd = os.open(path, os.O_PATH)
    except OSError:
        return os.path.normpath(path)
    try:
        return os.readlink(f"/proc/self/fd/{fd}")
    finally:
        os.close(fd)


class HostEnv:
    """Reads the user's files and runs their tools on the host, refusing any from the repository."""

    def __init__(self, env: Mapping[str, str], repo: str, cache_dir: str, *, may_run: bool = True) -> None:
        self.env = env
        self.home = paths.home(env)
        self.cache_dir = cache_dir
        self.texts: dict[str, str] = {}  # of the files read so far
        self._may_run = may_run
        self._repo = real(repo)
        self._search = SearchPath(env)
        self._folders = [one for one in dict.fromkeys(env.get("PATH", os.defpath).split(":")) if one.startswith("/")]

    def is_outside_repo(self, path: str) -> bool:
        """Tell whether a path is absolute and outside the repository. A link in the repository counts as inside it."""
        for _hop in range(_MAX_LINKS):
            if not path.startswith("/") or paths.is_within(os.path.normpath(path), self._repo):
                return False
            folder, _, name = path.rstrip("/").rpartition("/")
            folder = real(folder or "/").rstrip("/")
            if paths.is_within(os.path.normpath(f"{folder}/{name}"), self._repo):
                return False
            try:
                path = os.path.join(folder or "/", os.readlink(f"{folder}/{name}"))
            except OSError:
                return True
        return False

    def path(self, variable: str) -> str | None:
        """Return the path in a variable, unless it is in the repository, where direnv and the like may point it."""
        value = self.env.get(variable)
        return path if value and self.is_outside_repo(path := paths.expand(value, self.env)) else None

    def expand(self, path: str) -> str:
        return paths.expand(path, self.env)

    @functools.cached_property
    def config_home(self) -> str:
        return self.path("XDG_CONFIG_HOME") or f"{self.home}/.config"

    @functools.cached_property
    def config_dirs(self) -> list[str]:
        return [one for one in self.env.get("XDG_CONFIG_DIRS", "").split(":") if self.is_outside_repo(one)] or [
            "/etc/xdg"
        ]

    def read(self, files: Iterable[str | None]) -> dict[str, str]:
        """Return the text of each file that exists, by path. Raises UnusableSettingError for one in the repository."""
        found = {}
        for path in files:
            if not path or not os.path.isfile(path):
                continue
            if not self.is_outside_repo(path):
                raise UnusableSettingError(f"{path} is part of the repository")
            try:
                with open(path, "rb") as file:
                    found[path] = file.read(MAX_FILE).decode("utf-8-sig", "replace")
            except OSError as error:
                raise UnusableSettingError(f"cannot read {path}: {error.strerror}") from None
        self.texts |= found
        return found

    def which(self, name: str) -> str | None:
        for folder in self._folders:
            program = f"{folder}/{name}"
            runnable = os.access(program, os.X_OK) and os.path.isfile(program)
            if runnable and self._may_start(program) and self._interpreter_ok(program):
                return program
        return None

    def _may_start(self, path: str) -> bool:
        """Refuse a program of any repository: another task may have written it."""
        return self.is_outside_repo(path) and not self._search.is_in_repository(path)

    def _interpreter_ok(self, program: str) -> bool:
        try:
            with open(program, "rb") as file:
                line = file.readline(256)
        except OSError:
            return True
        words = line[2:].split() if line.startswith(b"#!") else []
        return not words or self.is_outside_repo(os.fsdecode(words[0]))

    def variables(self) -> dict[str, str]:
        """Return the variables that any tool needs in order to start, except PATH."""
        env = {name: path for name in MANAGER_VARIABLES if (path := self.path(name))}
        env |= {name: self.env[name] for name in _VERSION_CHOICES if "/" not in self.env.get(name, "/")}
        return env | {
            "HOME": self.home,
            "XDG_CONFIG_HOME": self.config_home,
            "XDG_CONFIG_DIRS": ":".join(self.config_dirs),
        }

    def run(self, argv: Sequence[str], env: Mapping[str, str], *, any_status: bool = False) -> str:
        """Run a program and return its output. With `any_status`, include stderr and accept a failure.

        It runs in `/`, where no project is and no other user can write. What it would leave behind goes to a directory
        that is then removed.
        """
        if not self._may_run:
            raise NotCachedError
        search_path = ":".join(filter(self._may_start, self._folders)) or os.defpath
        env = {**self.variables(), "PATH": search_path, **env, **_QUIET}
        try:
            os.makedirs(self.cache_dir, 0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="asking-", dir=self.cache_dir) as scratch:
                places = dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME", "npm_config_cache", "CARGO_HOME"), scratch)
                status, output = _run(argv, {**env, **places}, any_status)
        except OSError as error:
            raise UnusableSettingError(f"cannot run {argv[0]}: {error.strerror}") from None
        if status and not any_status:
            raise UnusableSettingError(f"{argv[0]} failed with status {status}")
        return output


def _run(argv: Sequence[str], env: Mapping[str, str], errors_too: bool) -> tuple[int, str]:
    errors = subprocess.STDOUT if errors_too else subprocess.DEVNULL
    with subprocess.Popen(
        argv, cwd="/", env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
    ) as process:
        try:
            output = process.communicate(timeout=TIMEOUT)[0]
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise UnusableSettingError(f"{argv[0]} gave no answer in {TIMEOUT} seconds") from None
    return process.returncode, output.decode(errors="replace")
