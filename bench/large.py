"""Large repositories, beside git: several tasks that start at once, and a task's end."""

import contextlib
import shlex
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from rig import Rig, Row

ROUNDS = 3
_AT_ONCE = 5


def five_tasks(rig: Rig) -> Iterator[Row]:
    """Each round has a clone that the daemon has never seen. Its files go before the kernel has written them."""
    origin = rig.repository("origin", 20_000)
    rig.run("git rm -rq .", origin)
    rig.run("agentguard run --rm true")
    rounds = []
    for number in range(ROUNDS):
        rig.run(f"git clone -q {origin} {(repo := rig.home / f'clone{number}')}")
        rig.wait_for_spares()
        rig.run("git status", repo)  # as in any checkout that is in use, no file is as new as the index
        added = rig.milliseconds(f"git worktree add -q --detach {repo}-linked", repo)
        rig.settle()
        first = _to_last_output(rig, repo)
        rig.wait_for_spares()
        rounds.append((added, first, _to_last_output(rig, repo)))
        rig.run("agentguard gc")
        rig.run(f"rm -rf {repo} {repo}-linked")
    added, first, again = map(statistics.median, zip(*rounds, strict=True))
    yield (add := Row("git worktree add", added, "ms"))
    yield Row("five tasks at once in 20,000 files, the first time", first, "ms", add)
    yield Row("five tasks at once in 20,000 files, again", again, "ms", add)


def _to_last_output(rig: Rig, repo: Path) -> float:
    command = shlex.split("agentguard run sh -c 'test -f d199/f19999 && echo ready; read line'")
    with contextlib.ExitStack() as stack:
        start = time.perf_counter()
        tasks = [
            stack.enter_context(subprocess.Popen(command, cwd=repo, env=rig.env, stdin=-1, stdout=-1, stderr=-1))
            for _ in range(_AT_ONCE)
        ]
        assert [task.stdout and task.stdout.readline() for task in tasks] == [b"ready\n"] * _AT_ONCE
        took = time.perf_counter() - start
        for task in tasks:
            task.communicate(b"\n")
    return took * 1000


def end(rig: Rig) -> Iterator[Row]:
    """From the command's last input to the exit of `run`, with one changed file on the branch."""
    repo = rig.repository("large", 50_000)
    rig.run("agentguard run --rm true", repo)
    rounds = []
    for number in range(ROUNDS):
        rig.wait_for_spares()
        with rig.started(f"agentguard run --name=t{number} sh -c 'echo ready; read x; echo x >> d0/f0'", repo) as task:
            rig.wait_for_spares()
            status = statistics.median(rig.milliseconds("git status", repo) for _ in range(3))
            start = time.perf_counter()
            task.communicate(b"\n")
            rounds.append((status, (time.perf_counter() - start) * 1000))
        assert rig.run(f"git diff --name-only HEAD agentguard/t{number}", repo) == "d0/f0\n"
        rig.run(f"agentguard rm t{number}")
    status, ended = map(statistics.median, zip(*rounds, strict=True))
    yield (beside := Row("git status", status, "ms"))
    yield Row("the end, one file changed, 50,000 files", ended, "ms", beside)
