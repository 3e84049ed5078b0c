"""Time the SDK against a running daemon, under the shipped policy, in a HOME of its own.

    python bench/sdk.py [ROUNDS] [BACKEND]

`subprocess.run` is there for scale: it is what starting a program costs on this machine, under its present load.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from agentguard import Sandbox

WARM_UP = 3


def _samples(rounds: int, work: Callable[[], object], then: Callable[[], object] = lambda: None) -> list[float]:
    found = []
    for _ in range(WARM_UP + rounds):
        start = time.perf_counter()
        work()
        found.append((time.perf_counter() - start) * 1000)
        then()
    return sorted(found[WARM_UP:])


def _measure(rounds: int, backend: str) -> dict[str, list[float]]:
    boxes: list[Sandbox] = []

    def true(box: Sandbox) -> None:
        if (result := box.exec(["true"])).exit_code:
            raise SystemExit(f"true has failed: {result}")

    def start() -> Sandbox:
        boxes.append(Sandbox(backend=backend))
        return boxes[-1]

    def close() -> None:
        boxes.pop().close()
        time.sleep(0.1)  # so that what one leaves to the background does not slow the next

    times = {
        'Sandbox(), exec(["true"])': _samples(rounds, lambda: true(start()), close),
        'Sandbox(), run_python("1")': _samples(rounds, lambda: start().run_python("1"), close),
    }
    with start() as box:
        data = os.urandom(1_000_000)
        return times | {
            'exec(["true"])': _samples(10 * rounds, lambda: true(box)),
            'run_python("1")': _samples(10 * rounds, lambda: box.run_python("1")),
            "write, 1 MB": _samples(rounds, lambda: box.write("data", data)),
            "read, 1 MB": _samples(rounds, lambda: box.read("data")),
            'subprocess.run(["true"])': _samples(10 * rounds, lambda: subprocess.run(["true"], check=True)),
        }


def main() -> int:
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 30
    backend = sys.argv[2] if len(sys.argv) > 2 else "jail"
    path, load = os.environ["PATH"], os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as home:
        os.environ.clear()
        os.environ.update(HOME=home, PATH=path)
        try:
            times = _measure(rounds, backend)
        finally:
            subprocess.run([sys.executable, "-m", "agentguard", "daemon", "stop"], capture_output=True)
    print(f"{backend}, {os.cpu_count()} processors, load {load:.1f} before and {os.getloadavg()[0]:.1f} after")
    print(f"{'milliseconds':28} {'least':>7} {'median':>7} {'90%':>7}")
    for name, samples in times.items():
        print(f"{name:28} {samples[0]:7.1f} {statistics.median(samples):7.1f} {samples[len(samples) * 9 // 10]:7.1f}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
