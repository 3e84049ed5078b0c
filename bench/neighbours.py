"""What a task feels: a keystroke's echo, and a start beside another task that floods agentguard."""

import contextlib
import os
import pty
import re
import shlex
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from rig import Rig, Row

_STARTS = 15
_LONG_PATHS = """
    name=$(printf %0200d 0); blob=$(echo x | git hash-object -w --stdin)
    tree=$(seq 174 | sed "s/^/100644 blob $blob\\t/" | git mktree)
    tree=$(seq 174 | sed "s/^/040000 tree $tree\\t/" | git mktree)
    for n in $(seq 17); do tree=$(printf "040000 tree $tree\\t$name\\n" | git mktree); done
    tree=$( (git ls-tree HEAD; printf "040000 tree $tree\\t.vscode\\n") | git mktree)
    git update-ref HEAD $(git commit-tree -m remove -p $(git commit-tree -m add -p HEAD $tree) HEAD^{tree})
"""
# Each is the end of a command line of `agentguard run`, which is repeated for as long as the starts take.
_FLOODS = {
    "escapes on a terminal": '-d --cpus 1 -- sh -c \'tr "\\0" "\\033" < /dev/zero\'; sleep 600',
    "output that nobody reads": "-- yes | sleep 600",
    "programs": "-d --cpus 1 -- sh -c 'while :; do /bin/true; done'; sleep 600",
    "exports of 50 million lines": "--memory 500M -- sh -c 'yes \"\" | head -c 50M > f'",
    "exports of 30,000 long paths": f"-- sh -ec {shlex.quote(_LONG_PATHS)}",
    "exports of 40,000 held files": "-- sh -c 'mkdir node_modules; cd node_modules; seq 40000 | xargs touch'",
}


def echo(rig: Rig) -> Iterator[Row]:
    """From a key on the user's terminal to the answer of `cat` in a task, which reads it in raw mode."""
    ours, theirs = pty.openpty()
    command = ["agentguard", "run", "--rm", "sh", "-c", "stty raw -echo; echo READY; exec cat"]
    with subprocess.Popen(
        ["setsid", "--ctty", *command], cwd=rig.repo, env=rig.env, stdin=theirs, stdout=theirs, stderr=theirs
    ) as client:
        seen = b""
        while b"READY\n" not in seen:
            seen += os.read(ours, 4096)
        rig.settle()
        times = []
        for _ in range(200):
            time.sleep(0.05)
            start = time.perf_counter()
            os.write(ours, b"x")
            os.read(ours, 1)
            times.append((time.perf_counter() - start) * 1000)
        client.terminate()
    yield Row("a keystroke's echo, median", statistics.median(times), "ms")
    yield Row("a keystroke's echo, 95th percentile", statistics.quantiles(times, n=20)[-1], "ms")


@contextlib.contextmanager
def _flooding(rig: Rig, flood: str) -> Iterator[None]:
    remove = "agentguard rm --force flood; git branch -D agentguard/flood"
    script = f"while :; do agentguard run --name flood {flood}; {remove}; done"
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        ["sh", "-c", script], cwd=rig.repo, env=rig.env, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
    ) as loop:
        try:
            time.sleep(1)
            yield
        finally:
            os.killpg(loop.pid, signal.SIGKILL)
    rig.run(f"sh -c '{remove}; :'")


def floods(rig: Rig) -> Iterator[Row]:
    def starts() -> float:
        times = []
        for _ in range(_STARTS):
            time.sleep(0.5)
            times.append(rig.milliseconds("agentguard run --rm true"))
        return statistics.median(times)

    rig.run("agentguard run --rm true")
    rig.settle()
    yield (quiet := Row("quiet", starts(), "ms"))
    for name, flood in _FLOODS.items():
        with _flooding(rig, flood):
            yield Row(f"run -- true, beside {name}", starts(), "ms", quiet)
        rig.settle()
    peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{rig.processes()[0]}/status").read_text())
    yield Row("the daemon's peak memory", int(peak[0]) * 1024 / 1e6, "MB")
