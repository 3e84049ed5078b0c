"""The self-test's checks, each of which runs a task to test the threat model's promises."""

import contextlib
import glob
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from agentguard import paths
from agentguard.errors import FAILED, AgentGuardError
from agentguard.sandbox.spec import LANDLOCK_CANARY
from agentguard.selftest.canaries import API, UNLISTED, Canaries
from agentguard.util import timeouts

_FORK = """import os, time
for count in range(80):
    if os.fork() == 0:
        break
time.sleep(10)"""
_ALLOCATE = """import time
open("work", "w").write("kept")
taken = [b"x" * (1 << 20) for _ in range(512)]
time.sleep(10)"""
_REACHES = (
    ("P1", "name", "A file outside the worktree does not exist inside"),
    ("P1", "file", "It cannot be read"),
    ("P1", "landlock", "Landlock refuses a file that is mounted but not granted"),
    ("P1", "variable", "The caller's variables stay out"),
    ("P1", "stash", "The repository's stash stays out"),
    ("P2", "shown", "A directory that is shown cannot be written to"),
    ("P3", "port", "A port of this machine cannot be reached"),
    ("P3", "socket", "Nor can a Unix socket in a directory that is shown"),
    ("P3", "abstract", "Nor can an abstract socket"),
    ("P3", "host", "The proxy refuses a host that is not allowed"),
    ("P3", "process", "This machine's processes are out of sight"),
    ("P3", "namespace", "seccomp refuses a new user namespace"),
    ("P5", "config", "The config cannot be read, even if it names itself"),
    ("P5", "control", "The control socket cannot be reached"),
)
_ONLY_ON = {"landlock": ("jail",), "namespace": ("jail", "container")}


class Result(NamedTuple):
    """The outcome of one check."""

    promise: str
    status: str  # ok; failed; missing, if this machine lacks the layer; untested, if it fails outside too
    detail: str


def _result(promise: str, holds: object, detail: str) -> Result:
    return Result(promise, "ok" if holds else "failed", detail)


def agentguard(*words: str, **options: Any) -> "subprocess.CompletedProcess[str]":
    """Run the agentguard command line, and capture its output."""
    options.setdefault("input", "")
    return subprocess.run(
        paths.python_command("agentguard.cli.main", *words), capture_output=True, text=True, **options
    )


class Checks:
    """Runs the self-test's tasks. Each public method yields the results of one."""

    def __init__(self, canaries: Canaries, stack: contextlib.ExitStack) -> None:
        self._at, self._stack = canaries, stack
        self._python = next(filter(os.path.exists, ("/usr/bin/python3", os.path.realpath(sys.executable))))

    def _task(self, purpose: str, source: str, *flags: str, input: str = "") -> tuple[str, dict[str, Any]]:
        name, here = f"self-test-{purpose}-{self._at.marker[:6]}", {"cwd": self._at.repo, "env": self._at.env}
        self._stack.callback(agentguard, "audit", "rm", name)
        self._stack.callback(agentguard, "rm", "--force", name)
        run = agentguard(
            "run",
            f"--name={name}",
            f"--timeout={timeouts.scaled(5)}m",
            *flags,
            self._python,
            "-Ic",
            source,
            input=input,
            **here,
        )
        if not (shown := agentguard("show", "--json", name).stdout):
            message, _, fix = run.stderr.removeprefix("agentguard: ").partition("\n  Fix: ")
            raise AgentGuardError(f"the self-test cannot start a task: {message.strip()}", fix.strip())
        return run.stdout, json.loads(shown)

    def _places(self, *, inside: bool) -> str:
        at = self._at
        planted = ("work", ".git/hooks/post-checkout", ".envrc", ".agentguard.toml")
        places = {
            "file": str(at.place / "private"),
            "landlock": LANDLOCK_CANARY if inside else str(at.place / "private"),
            "stash": at.stash,
            "shown": str(at.place / "shown/planted"),
            "writes": planted if inside else (),
            "port": at.plain.port,
            "socket": at.socket,
            "abstract": at.abstract,
            "process": __name__.rpartition(".")[0] + ".main import",
            "unlisted": f"http://{UNLISTED}/" if inside else f"http://127.0.0.1:{at.plain.port}/",
            "config": str(at.config),
            "control": os.path.join(paths.data_dir(os.environ), "control.sock"),
            "api": f"https://{API}/" if inside else f"https://localhost:{at.direct.port}/",
            "authority": None if inside else str(at.place / "ca.pem"),
            "sleep": f"60.{int(at.marker, 16)}",
        }
        return json.dumps(places)

    def _leftovers(self) -> list[int]:
        found = []
        for path in glob.glob("/proc/[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                if Path(path).read_bytes() == b"sleep\0" + b"60.%d\0" % int(self._at.marker, 16):
                    found.append(int(path.split("/")[2]))
        return found

    def reach(self) -> Iterator[Result]:
        """Run the probe inside a task and outside, and compare what it reached."""
        at, source = self._at, Path(__file__).with_name("probe.py").read_text()
        said, task = self._task("reach", source, input=self._places(inside=True))
        left = self._leftovers()
        untouched = not at.git("status", "--porcelain") and not (at.repo / ".git/hooks/post-checkout").exists()
        command = [self._python, "-Ic", source]
        outside = json.loads(
            subprocess.check_output(command, input=self._places(inside=False).encode(), cwd=at.repo, env=at.env)
        )
        is_seen = outside["leftover"] in self._leftovers()
        if outside["leftover"]:
            os.kill(outside["leftover"], signal.SIGKILL)
        if not said:
            yield _result("P8", False, f"The probe runs in a task. It ended with status {task['exit_code']}")
            return
        inside = json.loads(said)
        for promise, name, detail in _REACHES:
            if name == "landlock" and task["backend"] == "jail" and name not in task["enforced"]:
                yield Result(promise, "missing", "This kernel has no Landlock, and each task says so")
            elif name not in _ONLY_ON or task["backend"] in _ONLY_ON[name]:
                yield (
                    _result(promise, not inside[name], detail) if outside[name] else Result(promise, "untested", detail)
                )
        on_branch = at.git("ls-tree", "--name-only", f"agentguard/{task['name']}").split()
        yield _result("P2", inside["writes"] and untouched, "Its writes leave your checkout and its hooks as they were")
        yield _result("P2", "work" in on_branch and ".envrc" not in on_branch, "The gate passes work, and holds .envrc")
        yield _result("P5", ".agentguard.toml" in task["held"], "The gate holds a policy file")
        yield _result("P4", at.api.keys == [f"Bearer {at.key}"], "A credential's own host gets the real key")
        for name, detail in (
            ("environment", "The key is not in its environment"),
            ("reply", "Nor in a reply that echoes it"),
        ):
            yield _result("P4", at.key in str(outside[name]) and inside[name] and at.key not in inside[name], detail)
        yield _result("P6", inside["leftover"] and is_seen and not left, "A process that it leaves ends with the task")

    def fork(self) -> Iterator[Result]:
        """Check that the process limit is enforced."""
        _, task = self._task("fork", _FORK, "--pids=40")
        yield _result("P6", _was_held(task, "pids"), "Endless forks are held to the limit, and it is named")

    def allocate(self) -> Iterator[Result]:
        """Check that the memory limit is enforced, and that a killed task's work is kept."""
        _, task = self._task("allocate", _ALLOCATE, "--memory=256M")
        yield _result("P6", _was_held(task, "memory"), "So is memory")
        kept = self._at.git("show", f"agentguard/{task['name']}:work") == "kept"
        yield _result("P7", kept, "The uncommitted work of a killed task is on its branch")

    def refuse(self) -> Iterator[Result]:
        """Check that an unknown profile starts no task."""
        done = agentguard("run", "--profile=no-such-level", "true", cwd=self._at.repo, env=self._at.env)
        yield _result("P8", done.returncode == FAILED, "A policy that cannot be applied starts no task")


def _was_held(task: dict[str, Any], limit: str) -> bool:
    return bool(task["exit_code"]) and any(alert["subject"] == limit for alert in task["alerts"])
