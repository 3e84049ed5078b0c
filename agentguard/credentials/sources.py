"""Where secrets come from. Everything here blocks, and no error quotes what was read."""

import math
import os
import signal
import subprocess
from collections.abc import Callable, Mapping

from agentguard import paths
from agentguard.util import timeouts
from agentguard.util.fds import memory_file
from agentguard.util.search_path import SearchPath

CACHE_SECONDS = 60
COMMAND_SECONDS = timeouts.scaled(60)  # enough to unlock a password manager
_MAX_BYTES = 1 << 16


class SecretNotFoundError(Exception):
    """A source has no secret to give. It carries the reason and a fix."""

    def __init__(self, why: str, fix: str) -> None:
        super().__init__(why)
        self.why = why
        self.fix = fix


class Source:
    """The base class of the places from which a secret is read."""

    lasts: float = CACHE_SECONDS  # how long a value is used before it is read again
    files: tuple[str, ...] = ()  # where the secret is kept, which no sandbox may see
    exposed = False  # the task holds the secret itself, and the proxy only tells it from a foreign one

    def read(self) -> str:
        """Return the secret. Raises SecretNotFoundError if there is none."""
        raise NotImplementedError

    def renew(self, refused: str) -> str:
        """Return a value to use after a server has answered `refused` with a 401."""
        return self.read()

    def placeholder(self, value: str) -> str | None:
        """Return a random placeholder for a program that needs a special shape, or None for the default."""
        return None

    def home(self, placeholder: str) -> dict[str, str]:
        """Return files for a task's HOME, for a program that looks for the secret there."""
        return {}

    def variables(self, placeholder: str) -> dict[str, str | None]:
        """Return more variables for a task. One that is None is taken out."""
        return {}


class EnvSource(Source):
    """A secret in one of the caller's environment variables."""

    lasts = math.inf

    def __init__(self, name: str, env: Mapping[str, str]) -> None:
        self._name, self._value = name, env.get(name, "").strip()

    def read(self) -> str:
        if not self._value:
            raise SecretNotFoundError(f"{self._name} is not set", f"export {self._name}=...")
        return self._value


class FileSource(Source):
    """A secret in a file, which is read at each use."""

    lasts = 0

    def __init__(self, path: str, env: Mapping[str, str]) -> None:
        self._written = path
        self.files = (paths.expand(path, env),)

    def read(self) -> str:
        try:
            with open(self.files[0], encoding="utf-8-sig", errors="replace") as file:
                if value := file.read(_MAX_BYTES).strip():
                    return value
        except FileNotFoundError:
            pass
        except OSError as error:
            why = f"{self._written} cannot be read ({error.strerror})"
            raise SecretNotFoundError(why, "Name a file that you may read") from None
        raise SecretNotFoundError(f"{self._written} is missing or empty", f"Put the key in {self._written}")


class CommandSource(Source):
    """A secret that a shell command prints."""

    def __init__(self, script: str, env: Mapping[str, str]) -> None:
        self._argv = ["/bin/sh", "-c", script]
        self._env = dict(env)

    def _missing(self, status: int | None) -> SecretNotFoundError:
        how = "took too long" if status is None else f"ended with status {status}" if status else "printed nothing"
        return SecretNotFoundError(f"its command {how}", "Run that command yourself to see why")

    def read(self) -> str:
        """Run the command in HOME, where no repository affects it. Its stderr is dropped: it may quote the secret."""
        home = paths.home(self._env)
        # Not a pipe, which an agent that the command leaves running would keep open.
        with memory_file(b"") as output:
            process = subprocess.Popen(
                self._argv,
                cwd=home if os.path.isdir(home) else "/",
                env=SearchPath(self._env, self._env.get("PWD")).environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            try:
                status = process.wait(COMMAND_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                raise self._missing(None) from None
            value = os.pread(output.fileno(), _MAX_BYTES, 0).decode(errors="replace").strip()
        if status or not value:
            raise self._missing(status)
        return value


class KeyringSource(CommandSource):
    """A secret in the keyring, read in a subprocess, since the library finds the keyring by the caller's variables."""

    def __init__(self, name: str, env: Mapping[str, str]) -> None:
        super().__init__("", env)
        self._name = name
        self._argv = paths.python_command("agentguard.credentials.keyring", name)

    def _missing(self, status: int | None) -> SecretNotFoundError:
        if status == 0:
            return SecretNotFoundError(f"the keyring has no {self._name}", f"agentguard secret set {self._name}")
        return SecretNotFoundError("the keyring is locked, or there is none", "Unlock it from a desktop session")


Kinds = Mapping[str, Callable[[str, Mapping[str, str]], Source]]
KINDS: Kinds = {"env": EnvSource, "file": FileSource, "command": CommandSource, "keyring": KeyringSource}


def find(text: str, env: Mapping[str, str], more: Kinds | None = None) -> Source:
    """Return the source that `KIND:PLACE` names. `env` is the caller's."""
    kind, _, place = text.partition(":")
    if not (make := {**KINDS, **(more or {})}.get(kind)):
        raise SecretNotFoundError(f"{kind}: cannot be used here", "Name another source")
    return make(place, env)
