"""Memory, and what many tasks and long logs cost."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import Rig, Row

_IDLE_SECONDS = 20


def _megabytes(rig: Rig) -> float:
    """PSS. A guest's init is not dumpable, so only root can read its share; for others its private pages count."""
    rig.settle()
    total = 0
    for pid in rig.processes():
        with contextlib.suppress(OSError):
            try:
                text, name = Path(f"/proc/{pid}/smaps_rollup").read_text(), "Pss"
            except PermissionError:
                text, name = Path(f"/proc/{pid}/status").read_text(), "RssAnon"
            total += sum(map(int, re.findall(rf"^{name}:\s+(\d+)", text, re.MULTILINE)))
    return total * 1024 / 1e6


def _cpu_seconds(pids: list[int]) -> float:
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(one[11]) + int(one[12]) for one in fields) / os.sysconf("SC_CLK_TCK")


def at_once(rig: Rig) -> Iterator[Row]:
    rig.run("agentguard run --rm true")
    yield Row("memory of the daemon and the launcher, idle", idle := _megabytes(rig), "MB")
    start = time.perf_counter()
    with ThreadPoolExecutor(100) as pool:
        list(pool.map(rig.run, ["agentguard run -d sleep 600"] * 100))
    yield Row("starting 100 tasks at once", time.perf_counter() - start, "s")
    yield Row(
        "of those, running", sum(one["state"] == "running" for one in json.loads(rig.run("agentguard ls --json"))), ""
    )
    time.sleep(_IDLE_SECONDS)
    yield Row("memory of a task", (_megabytes(rig) - idle) / 100, "MB")
    before = _cpu_seconds(pids := rig.processes())
    time.sleep(_IDLE_SECONDS)
    yield Row("100 idle tasks, of one processor", (_cpu_seconds(pids) - before) / _IDLE_SECONDS * 100, "%")


def growth(rig: Rig) -> Iterator[Row]:
    done = 0
    for count in (100, 1000):
        for _ in range(count - done):
            rig.run("agentguard run true")
        done = count
        yield Row(f"memory after {count:,} tasks", _megabytes(rig), "MB")
        cases = {
            "run -- true": lambda: rig.milliseconds("agentguard run --rm true"),
            "ls": lambda: rig.milliseconds("agentguard ls"),
        }
        yield from (
            Row(f"{name}, with {count:,} tasks kept", took, "ms") for name, took in rig.in_turn(cases, 5).items()
        )
    for count in (5_000, 50_000):
        rig.run(f"agentguard run --name log{count} sh -c 'seq {count} | xargs -n 1 /bin/true'")
        for action in ("show", "verify"):
            yield Row(
                f"audit {action}, {count:,} records", rig.milliseconds(f"agentguard audit {action} log{count}"), "ms"
            )
