"""Ordinary work inside the jail and outside. Each job times itself, so the task's start is left out."""

import functools
from collections.abc import Iterator

from rig import Rig, Row

_TIMED = "start=$(date +%s%N); {}; echo $(( ($(date +%s%N) - start) / 1000 ))"
_FUNCTION = "double f{}(double *v, int n) {{ double s = 0; while (n--) s += v[n] > {} ? sin(v[n]) : n; return s; }}\n"


def build(rig: Rig) -> Iterator[Row]:
    for file in range(20):
        functions = "".join(_FUNCTION.format(number, file + number) for number in range(40))
        (rig.repo / f"unit{file}.c").write_text(f"#include <math.h>\n#include <stdio.h>\n{functions}")
    return _beside_native(rig, "a build of 20 C files", "for file in *.c; do gcc -O2 -c $file -o ~/out.o; done", 7)


def process_starts(rig: Rig) -> Iterator[Row]:
    return _beside_native(rig, "1,000 process starts", "for n in $(seq 1000); do /bin/true; done", 9)


def _beside_native(rig: Rig, name: str, job: str, rounds: int) -> Iterator[Row]:
    (rig.repo / "job").write_text(_TIMED.format(job))
    rig.run("sh -c 'git add . && git commit -qm job'")

    def took(command: str, config: str) -> float:
        rig.config(config)
        return int(rig.run(command)) / 1000

    inside = "agentguard run --rm sh -e job"
    ways = {
        "native": ("sh -e job", ""),
        name: (inside, ""),
        f"{name}, recorded at the exec": (inside, "commands.record_at_exec = true"),
        f"{name}, commands not recorded": (inside, "commands.record = false"),
    }
    medians = rig.in_turn({way: functools.partial(took, *how) for way, how in ways.items()}, rounds, warm_up=1)
    yield (native := Row("native", medians.pop("native"), "ms"))
    yield from (Row(way, median, "ms", native) for way, median in medians.items())
