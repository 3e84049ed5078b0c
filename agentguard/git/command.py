"""Runs the host's git, on the user's repository or on one of the daemon's own."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from typing import IO, TypeVar

from agentguard.errors import AgentGuardError
from agentguard.util import atomic, coredumps
from agentguard.util.fds import memory_file
from agentguard.util.search_path import LOADER_VARIABLES, SearchPath

# What git and the gate need of the caller's environment to find the user's configuration. Each names paths, and
# so is no secret.
USER_VARIABLES = (
    "PATH",
    "HOME",
    "XDG_CONFIG_HOME",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
    "GIT_CONFIG_NOSYSTEM",
    "XDG_DATA_HOME",
    "ZDOTDIR",
    "CLAUDE_CONFIG_DIR",
    "CODEX_HOME",
    *LOADER_VARIABLES,
)

_PIECE_BYTES = 64 * 1024
_T = TypeVar("_T")
_THREADS = ThreadPoolExecutor(32)
_ALWAYS = {
    "LC_ALL": "C",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_NO_REPLACE_OBJECTS": "1",
}
# A hook may call a script that the agent has changed, so none runs. The rest would leave files behind.
_OVERRIDES = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "core.splitIndex=false",
    "core.quotePath=false",
    "submodule.recurse=false",
    "maintenance.auto=false",
)


class GitCommandError(AgentGuardError):
    """A git command failed. `said` is its error output, or the cause."""

    def __init__(self, command: str, said: str) -> None:
        self.said = said
        super().__init__(f"git {command} failed: {said}")


def _end(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


class GitCanceller:
    """Lets one thread kill the git commands and workers that another runs, both current and future ones."""

    def __init__(self) -> None:
        self._callbacks: list[Callable[[], None]] = []
        self._cancelled = False

    def on_cancel(self, callback: Callable[[], None]) -> None:
        """Register what ends a process, and call it at once if already cancelled."""
        self._callbacks.append(callback)
        if self._cancelled:
            callback()

    def cancel(self) -> None:
        self._cancelled = True
        for callback in self._callbacks:
            callback()


CANCELLER: ContextVar[GitCanceller | None] = ContextVar("canceller", default=None)


async def run_cancellable(work: Callable[[], _T]) -> _T:
    """Run `work` in a thread. On cancellation, kill its git commands and wait for the thread to end."""
    CANCELLER.set(canceller := GitCanceller())
    thread = asyncio.create_task(asyncio.to_thread(work))
    try:
        return await asyncio.shield(thread)
    except asyncio.CancelledError:
        canceller.cancel()
        await asyncio.gather(thread, return_exceptions=True)
        raise


def locate(env: Mapping[str, str], directory: str | None = None) -> str:
    """Return the user's git, but never one that a repository supplies. `directory` is in the repository at hand."""
    if program := SearchPath(env, directory).which("git"):
        return program
    raise AgentGuardError("git is not installed.", "Install git 2.31 or newer, outside the repository.")


def lines(items: Iterable[str]) -> bytes:
    """Encode items as newline-terminated lines for git's standard input."""
    return b"".join(os.fsencode(item) + b"\n" for item in items)


@dataclass(frozen=True)
class Git:
    """A git program, with the directory, environment and umask that its commands run in."""

    program: str
    directory: str
    env: Mapping[str, str]
    umask: int = 0o077
    search_path: str | None = None  # PATH for git's own children, where it is not the caller's

    def own(self, directory: str) -> "Git":
        """Return a Git for one of the daemon's own git directories, which ignores the user's and the system's
        config.
        """
        env = {"GIT_DIR": directory, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        return Git(self.program, directory, {**env, "PATH": self.search_path or self.env.get("PATH", os.defpath)})

    def _start(
        self, args: Sequence[str], stdin: int | IO[bytes], stdout: int | IO[bytes], stderr: int | IO[bytes]
    ) -> "subprocess.Popen[bytes]":
        # `git config` must show the user's values for the keys that are overridden elsewhere.
        overrides = () if args[0] == "config" else _OVERRIDES
        try:
            process = subprocess.Popen(
                [self.program, *(word for one in overrides for word in ("-c", one)), *args],
                cwd=self.directory,
                env={**self.env, **_ALWAYS, **({"PATH": self.search_path} if self.search_path else {})},
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                umask=self.umask,
                start_new_session=True,
            )
        except OSError as error:
            raise GitCommandError(args[0], f"{error.filename}: {error.strerror}") from None
        coredumps.restore_in(process.pid)
        if canceller := CANCELLER.get():
            canceller.on_cancel(lambda: _end(process))
        return process

    def attempt(
        self,
        *args: str,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        timeout: float | None = None,
    ) -> "subprocess.CompletedProcess[bytes]":
        """Run a git command and return the finished process, whatever its exit status."""
        source = subprocess.PIPE if isinstance(stdin, bytes) else stdin
        with self._start(args, source, stdout or subprocess.PIPE, subprocess.PIPE) as process:
            try:
                output, errors = process.communicate(stdin if isinstance(stdin, bytes) else None, timeout)
            except subprocess.TimeoutExpired:
                _end(process)
                raise GitCommandError(args[0], f"it took more than {timeout:.0f} seconds") from None
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    def stream(self, *args: str, stdin: bytes = b"") -> Iterator[bytes]:
        """Yield a git command's output in pieces. Raise GitCommandError if it fails."""
        with memory_file(stdin) as source, memory_file() as errors:
            with self._start(args, source, subprocess.PIPE, errors) as process:
                assert process.stdout is not None
                try:
                    while data := os.read(process.stdout.fileno(), _PIECE_BYTES):
                        yield data
                except BaseException:
                    _end(process)
                    raise
            if process.returncode:
                said = os.fsdecode(os.pread(errors.fileno(), 2000, 0)).strip()
                raise GitCommandError(args[0], said or f"status {process.returncode}")

    def fields(self, *args: str, stdin: bytes = b"") -> Iterator[str]:
        """Yield the NUL-terminated fields of a git command's output, without holding them all."""
        rest = b""
        for data in self.stream(*args, stdin=stdin):
            *whole, rest = (rest + data).split(b"\0")
            if len(rest) > _PIECE_BYTES:
                raise GitCommandError(args[0], f"it lists a path of more than {_PIECE_BYTES} bytes")
            yield from map(os.fsdecode, whole)

    def run(
        self,
        *args: str,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        timeout: float | None = None,
    ) -> str:
        """Run a git command and return its output without the last newline. Raise GitCommandError if it fails."""
        done = self.attempt(*args, stdin=stdin, stdout=stdout, timeout=timeout)
        if done.returncode:
            raise GitCommandError(args[0], os.fsdecode(done.stderr).strip()[-2000:] or f"status {done.returncode}")
        return os.fsdecode(done.stdout or b"").removesuffix("\n")

    def commit(self, revision: str) -> str | None:
        """Resolve a revision to a commit id, or None if there is no such commit."""
        done = self.attempt("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        return None if done.returncode else done.stdout.decode().strip()

    def common_dir(self) -> str:
        return self.run("rev-parse", "--path-format=absolute", "--git-common-dir")

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.attempt("merge-base", "--is-ancestor", older, newer).returncode == 0

    def merge_bases(self, commit: str, others: Sequence[str]) -> list[str]:
        """List the newest commits that `commit` shares with any of `others`."""
        return self.attempt("merge-base", "--all", commit, *others).stdout.decode().split() if others else []

    def resolve(self, names: Iterable[str]) -> list[str | None]:
        """Return the id of each named object, or None where it does not exist locally. Nothing is fetched."""
        local = replace(self, env={**self.env, "GIT_NO_LAZY_FETCH": "1"})
        rows = local.run("cat-file", "--batch-check=%(objectname)", stdin=lines(names)).split("\n")
        return [None if " " in row else row for row in rows]

    def types(self, oids: Iterable[str]) -> dict[str, str]:
        """Return the type of each of these objects that exists locally. Nothing is fetched."""
        local = replace(self, env={**self.env, "GIT_NO_LAZY_FETCH": "1"})
        rows = local.run("cat-file", "--batch-check=%(objectname) %(objecttype)", stdin=lines(oids))
        return {oid: kind for oid, kind in map(str.split, rows.splitlines()) if kind != "missing"}


def submit(work: Callable[[], _T]) -> "Future[_T]":
    """Start `work` in a thread pool, so that several git commands can run at once."""
    return _THREADS.submit(copy_context().run, work)


def make_bare(path: str, files: Mapping[str, str]) -> None:
    """Create a bare repository with these extra files, without `git init`: no template, and so no hook."""
    for folder in ("objects/info", "objects/pack", "refs"):
        os.makedirs(os.path.join(path, folder), exist_ok=True)
    for name, content in {"HEAD": "ref: refs/heads/none\n", "config": "[core]\nbare = true\n", **files}.items():
        if content:
            atomic.replace(os.path.join(path, name), os.fsencode(content))


def object_count(pack: IO[bytes]) -> int:
    """Return the number of objects that a pack's header states, or 0 if it is not a pack."""
    header = os.pread(pack.fileno(), 12, 0)
    return int.from_bytes(header[8:]) if header.startswith(b"PACK") else 0
