"""Starting and ending: in a small repository beside the peers, and in large ones beside git."""

import functools
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from rig import Rig, Row, installed

PEERS = {
    "srt": "srt true",
    "codex sandbox": "codex sandbox -- true",
    "sandlock": """python3 -c 'import sandlock; assert sandlock.Sandbox(fs_readable=["/"]).run(["true"]).success'""",
    "bubblewrap": "bwrap --unshare-all --ro-bind / / true",
}


def small(rig: Rig) -> Iterator[Row]:
    ours = {"run -- true": "agentguard run -- true", "run, changing one file": "agentguard run -- touch new"}
    peers = installed(PEERS)
    if subprocess.run(["python3", "-c", "import sandlock"], env=rig.env, capture_output=True).returncode:
        del peers["sandlock"]
    cases = {name: functools.partial(rig.milliseconds, line) for name, line in (peers | ours).items()}
    medians = rig.in_turn(cases, 30)

    def cold() -> float:
        rig.run("agentguard daemon stop")
        return rig.milliseconds(ours["run -- true"])

    medians |= rig.in_turn({"run -- true, daemon down": cold}, 15)
    srt = Row("srt", medians["srt"], "ms") if "srt" in medians else None
    for name, median in medians.items():
        yield Row(name, median, "ms", srt)


def large(rig: Rig) -> Iterator[Row]:
    for files in (5_000, 50_000):
        yield from _beside_git(rig, rig.repository(f"large{files}", files), f"{files:,} files")


def carried(rig: Rig) -> Iterator[Row]:
    """The user changes one file of the carried directory before each task."""
    modules = rig.repo / "node_modules"
    rig.repository("modules", 30_000).rename(modules)
    rig.run("sh -c 'rm -rf node_modules/.git; echo node_modules >> .git/info/exclude'")

    def copy() -> float:
        took = rig.milliseconds("cp -a node_modules ../copy")
        rig.run("rm -r ../copy")
        return took

    def first_output() -> float:
        wait_for_spare(rig)
        (modules / "d0/f0").write_text(mark := str(start := time.perf_counter()))
        with rig.started("agentguard run --rm sh -c 'echo ready; read line; cat node_modules/d0/f0'") as task:
            took = time.perf_counter() - start
            assert task.communicate(b"\n")[0].decode() == mark
        return took * 1000

    medians = rig.in_turn({"copy": copy, "first": first_output}, 5, warm_up=1)
    yield (copied := Row("cp -a", medians["copy"], "ms"))
    yield Row("time to the first output, 30,000 carried files", medians["first"], "ms", copied)


def wait_for_spare(rig: Rig) -> None:
    """It is begun a second after a task's start, and is ready a second after its checkout."""
    for _ in range(2):
        time.sleep(1.2)
        rig.settle()


def _beside_git(rig: Rig, repo: Path, size: str) -> Iterator[Row]:
    ends = []

    def worktree() -> float:
        took = rig.milliseconds("git worktree add -q --detach ../linked", repo)
        rig.run("git worktree remove ../linked", repo)
        return took

    def first_output() -> float:
        wait_for_spare(rig)
        start = time.perf_counter()
        with rig.started("agentguard run --name=t sh -c 'echo ready; read line; echo more >> d0/f0'", repo) as task:
            took = time.perf_counter() - start
            rig.settle()
            start = time.perf_counter()
            task.communicate(b"\n")
            ends.append((time.perf_counter() - start) * 1000)
        assert rig.run("git diff --name-only HEAD agentguard/t", repo) == "d0/f0\n"
        rig.run("sh -c 'agentguard rm t && git branch -D agentguard/t'", repo)
        return took * 1000

    cases = {"add": worktree, "first": first_output, "status": lambda: rig.milliseconds("git status", repo)}
    medians = rig.in_turn(cases, 5, warm_up=1)
    yield (add := Row("git worktree add", medians["add"], "ms"))
    yield Row(f"time to the first output, {size}", medians["first"], "ms", add)
    yield (status := Row("git status", medians["status"], "ms"))
    yield Row(f"the end, one file changed, {size}", sorted(ends[1:])[2], "ms", status)
