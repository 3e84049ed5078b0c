"""Memory, and what many tasks and long logs cost."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import Rig, Row

_IDLE_SECONDS = 60


def _cpu_seconds(rig: Rig) -> Callable[[], float]:
    """A clock of what the daemon's processes, and the programs that they have waited for, use from now on."""

    def ticks(pids: Iterable[int]) -> dict[int, int]:
        found = {}
        for pid in pids:
            with contextlib.suppress(OSError):
                found[pid] = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
        return found

    start = ticks(rig.processes())
    return lambda: sum(now - start[pid] for pid, now in ticks(start).items()) / os.sysconf("SC_CLK_TCK")


def at_once(rig: Rig) -> Iterator[Row]:
    rig.run("agentguard run --rm true")
    yield Row("memory of the daemon, its launchers and spares, idle", idle := rig.megabytes(), "MB")
    start = time.perf_counter()
    with ThreadPoolExecutor(100) as pool:
        list(pool.map(rig.run, ["agentguard run -d sleep 600"] * 100))
    yield Row("starting 100 tasks at once", time.perf_counter() - start, "s")
    yield Row(
        "of those, running", sum(one["state"] == "running" for one in json.loads(rig.run("agentguard ls --json"))), ""
    )
    time.sleep(_IDLE_SECONDS)
    bound = ", at most: only root can read its PSS" if os.getuid() else ""
    yield Row(f"memory of a task{bound}", (rig.megabytes() - idle) / 100, "MB")
    used = _cpu_seconds(rig)
    time.sleep(_IDLE_SECONDS)
    yield Row("100 idle tasks in their second minute, of one processor", used() / _IDLE_SECONDS * 100, "%")


def growth(rig: Rig) -> Iterator[Row]:
    done = 0
    for count in (100, 1000):
        for _ in range(count - done):
            rig.run("agentguard run true")
        done = count
        yield Row(f"memory after {count:,} tasks", rig.megabytes(), "MB")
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


def agents(rig: Rig) -> Iterator[Row]:
    """Twenty stand-ins for an agent, whose screens the runners read."""
    rig.config("[network]\npresets = []\n[agent]\ncommand = 'sh'\n[agent.activity]\nidle = ['ready>\\Z']\n")
    with ThreadPoolExecutor(4) as pool:
        names = list(pool.map(rig.run, ["agentguard run -d sh -c 'seq 100; printf \"ready>\"; exec cat'"] * 20))
    rig.run(f"agentguard wait --timeout 2m {' '.join(names)}")
    time.sleep(_IDLE_SECONDS / 3)
    used = _cpu_seconds(rig)
    time.sleep(_IDLE_SECONDS / 3)
    yield Row("20 idle agents, of one processor", used() / (_IDLE_SECONDS / 3) * 100, "%")
    yield Row("ls, with 20 idle agents", min(rig.milliseconds("agentguard ls") for _ in range(9)), "ms")
