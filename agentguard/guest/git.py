"""Runs git inside the sandbox, ignoring the global and system configuration, which the command may have changed."""

import contextlib
import copy
import os
import resource
import select
import signal
import subprocess
from collections.abc import Callable, Generator, Iterator, Mapping

from agentguard.guest import rlimits
from agentguard.util.fds import memory_file

_STALL_SECONDS = 2
_MAX_FILTER_BYTES = 2 << 30
# The worktree's own config has the user's hooks, and whatever the command has made of them.
_NO_HOOKS = ("-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false")


class GitError(OSError):
    """A git command failed, or the git directory is unusable."""


class GitTimeoutError(GitError):
    """A git command has taken too long."""


class GuestGit:
    """Runs git on one worktree and git directory."""

    def __init__(self, program: str, worktree: str, git_dir: str, env: Mapping[str, str]) -> None:
        self.on_stall: Callable[[], None] | None = None  # called once, if git is silent for long
        self._program = program if os.path.exists(program) else "git"  # an image may keep its own elsewhere
        self._worktree = worktree
        self._env = {
            **env,
            "GIT_DIR": git_dir,
            "GIT_WORK_TREE": worktree,
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_NO_LAZY_FETCH": "1",
            "GIT_NO_REPLACE_OBJECTS": "1",
            "GIT_OPTIONAL_LOCKS": "0",
            "LC_ALL": "C",
        }

    def with_index(self, path: str) -> "GuestGit":
        """Return a git that uses another index file."""
        other = copy.copy(self)
        other._env = {**self._env, "GIT_INDEX_FILE": path}
        return other

    def _read(self, fd: int) -> bytes:
        if self.on_stall and not select.select([fd], [], [], _STALL_SECONDS)[0]:
            self.on_stall()
            self.on_stall = None
        return os.read(fd, 1 << 16)

    def stream(self, *args: str, stdin: bytes = b"", fatal_warning: bytes = b"") -> Iterator[bytes]:
        """Yield git's output in chunks. Raise GitError if git fails, or if its stderr contains `fatal_warning`."""
        return filter(None, self._pieces(args, stdin, fatal_warning))

    def begin(self, *args: str, fatal_warning: bytes = b"") -> Generator[bytes, None, None]:
        """Start git now, and return a generator of its output as `stream` does. Close it if you do not read it."""
        next(pieces := self._pieces(args, b"", fatal_warning))
        return pieces

    def _pieces(self, args: tuple[str, ...], stdin: bytes, fatal_warning: bytes) -> Generator[bytes, None, None]:
        # Input and errors are files, so one pipe is all there is to wait on.
        with (
            memory_file(stdin) as source,
            memory_file() as errors,
            subprocess.Popen(
                [self._program, *_NO_HOOKS, *args],
                cwd=self._worktree,
                env=self._env,
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=errors,
            ) as process,
        ):
            assert process.stdout is not None
            try:
                yield b""
                while data := self._read(process.stdout.fileno()):
                    yield data
            except GeneratorExit:
                process.kill()
                raise
            status = process.wait()
            errors.seek(0)
            said = errors.read(1 << 20)
        if status or (fatal_warning and fatal_warning in said):
            raise GitError(said.decode(errors="replace").strip() or f"git {args[0]} ended with {status}")

    def run(self, *args: str, stdin: bytes = b"", fatal_warning: bytes = b"") -> str:
        output = b"".join(self.stream(*args, stdin=stdin, fatal_warning=fatal_warning))
        return os.fsdecode(output).removesuffix("\n")

    def run_with_timeout(self, *args: str, settings: Mapping[str, str], stdin: bytes, seconds: float) -> str:
        """Run a git that starts programs of the worktree's, with more settings. End those programs afterwards."""
        env = self._env | {"GIT_CONFIG_COUNT": str(len(settings)), "LC_ALL": "C.UTF-8"}
        for number, (key, value) in enumerate(settings.items()):
            env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        # Files, since a program that stays behind would keep a pipe open.
        with memory_file(stdin) as source, memory_file() as output, memory_file() as errors:
            process = subprocess.Popen(
                [self._program, *_NO_HOOKS, *args],
                cwd=self._worktree,
                env=env,
                stdin=source,
                stdout=output,
                stderr=errors,
                start_new_session=True,
                preexec_fn=_limit_resources,  # noqa: PLW1509  the guest has no threads
            )
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                raise GitTimeoutError(f"it takes more than {seconds:.0f} seconds") from None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            if status:
                said = os.pread(errors.fileno(), 300, 0).decode(errors="replace").strip()
                raise GitError(said.partition("\n")[0] or f"git {args[0]} ended with {status}")
            return os.fsdecode(os.pread(output.fileno(), 4096, 0)).removesuffix("\n")


def _limit_resources() -> None:
    """Count a process as the command's, and bound its memory and files: an export's own sandbox has no runner."""
    rlimits.enter({})
    for kind in (resource.RLIMIT_DATA, resource.RLIMIT_FSIZE):
        most = min(one for one in (_MAX_FILTER_BYTES, *resource.getrlimit(kind)) if one != resource.RLIM_INFINITY)
        resource.setrlimit(kind, (most, most))
