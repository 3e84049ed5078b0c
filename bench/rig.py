"""What every benchmark needs: a HOME and repositories of its own, a clock, and rows for the table."""

import contextlib
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

WARM_UP = 2


class Row(NamedTuple):
    work: str
    value: float
    unit: str
    against: "Row | None" = None

    def __str__(self) -> str:
        ratio = f"{self.value / self.against.value:6.2f} x {self.against.work}" if self.against else ""
        return f"{self.work:58} {self.value:9.{2 if abs(self.value) < 10 else 0}f} {self.unit:5} {ratio}".rstrip()


class Rig:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.env = {"HOME": str(home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        self.env["AGENTGUARD_TIMEOUT_SCALE"] = os.environ.get("AGENTGUARD_TIMEOUT_SCALE", "")
        (home / ".gitconfig").write_text("[user]\nname = Bench\nemail = bench@example.test\n[gc]\nauto = 0\n")
        self.repo = self.repository("small", 50)

    def repository(self, name: str, files: int) -> Path:
        """A hundred files to a directory."""
        (repo := self.home / name).mkdir()
        stream = [f"commit refs/heads/main\ncommitter Bench <bench@example.test> {int(time.time())} +0000\ndata 0\n"]
        for number in range(files):
            text = f"{number}\n" * 100
            stream.append(f"M 644 inline d{number // 100}/f{number}\ndata {len(text)}\n{text}")
        script = "git init -qb main && git fast-import --quiet --depth=0 && git reset -q --hard"
        subprocess.run(["sh", "-c", script], cwd=repo, env=self.env, input="".join(stream).encode(), check=True)
        return repo

    def config(self, text: str) -> None:
        (folder := self.home / ".config/agentguard").mkdir(parents=True, exist_ok=True)
        (folder / "config.toml").write_text(text)

    def run(self, command: str, cwd: Path | None = None) -> str:
        done = subprocess.run(shlex.split(command), cwd=cwd or self.repo, env=self.env, input=b"", capture_output=True)
        if done.returncode:
            raise RuntimeError(f"{command} ended with {done.returncode}: {done.stderr.decode()[-1000:]}")
        return done.stdout.decode()

    def started(self, command: str, cwd: Path | None = None) -> "subprocess.Popen[bytes]":
        """Once it has printed `ready`."""
        process = subprocess.Popen(
            shlex.split(command), cwd=cwd or self.repo, env=self.env, stdin=-1, stdout=-1, stderr=-1
        )
        if not process.stdout or process.stdout.readline() != b"ready\n":
            raise RuntimeError(f"{command} did not get ready: {process.communicate()[1].decode()[-1000:]}")
        return process

    def milliseconds(self, command: str, cwd: Path | None = None) -> float:
        start = time.perf_counter()
        self.run(command, cwd)
        return (time.perf_counter() - start) * 1000

    def milliseconds_to_ready(self, command: str, cwd: Path | None = None) -> float:
        start = time.perf_counter()
        with self.started(command, cwd) as process:
            took = time.perf_counter() - start
            process.communicate()
        return took * 1000

    def processes(self) -> list[int]:
        """The daemon, and all that descends from it."""
        found = [json.loads(self.run("agentguard daemon start --json"))["pid"]]
        for pid in found:
            for listing in Path(f"/proc/{pid}/task").glob("*/children"):
                with contextlib.suppress(OSError):
                    found += map(int, listing.read_text().split())
        return found

    def megabytes(self) -> float:
        """PSS. A guest's init is not dumpable, so only root can read its share; for others its private pages count."""
        self.settle()
        total = 0
        for pid in self.processes():
            with contextlib.suppress(OSError):
                try:
                    text, name = Path(f"/proc/{pid}/smaps_rollup").read_text(), "Pss"
                except PermissionError:
                    text, name = Path(f"/proc/{pid}/status").read_text(), "RssAnon"
                total += sum(map(int, re.findall(rf"^{name}:\s+(\d+)", text, re.MULTILINE)))
        return total * 1024 / 1e6

    def settle(self) -> None:
        """Until the machine is all but idle, so that what one leaves to the background does not slow the next."""
        for _ in range(600):
            before = _busy_ticks()
            time.sleep(0.1)
            if _busy_ticks() - before <= 2:
                return

    def wait_for_spares(self) -> None:
        """Until no spare worktree has been in the making for longer than the daemon waits before it begins one."""
        since = time.monotonic()
        while time.monotonic() - since < 1.3:
            time.sleep(0.1)
            if any(self.home.glob(".local/share/agentguard/spares/*/history")):
                since = time.monotonic()
        self.settle()

    def in_turn(
        self, cases: Mapping[str, Callable[[], float]], rounds: int, warm_up: int = WARM_UP
    ) -> dict[str, float]:
        """Each case's median."""
        samples: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(warm_up + rounds):
            for name, measure in cases.items():
                self.settle()
                samples[name].append(measure())
        return {name: statistics.median(values[warm_up:]) for name, values in samples.items()}


def _busy_ticks() -> int:
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return user + nice + system


def installed(commands: Mapping[str, str]) -> dict[str, str]:
    """Those whose program is on PATH."""
    return {name: command for name, command in commands.items() if shutil.which(command.split()[0])}


@contextlib.contextmanager
def fresh_rig() -> Iterator[Rig]:
    # Not in /tmp, which may be in memory, and where Codex refuses to keep its HOME.
    with tempfile.TemporaryDirectory(prefix="agentguard-bench-", dir="/var/tmp") as home:
        rig = Rig(Path(home))
        try:
            yield rig
        finally:
            rig.run("agentguard daemon stop")
