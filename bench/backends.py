"""Compare the back ends: start, memory, and what four kinds of work cost in each.

    python bench/backends.py [--rounds N] [--emulate] [--starts] [--only ROW] [BUILD-FLAGS...]

agentguard is taken from PATH. The other flags go to `agentguard image build`; its root needs python3 and curl.
The row `container` uses your own Podman or Docker, whose processes are not counted as memory.
"""

import argparse
import functools
import http.server
import os
import shlex
import statistics
import threading
import time
from collections.abc import Callable

from rig import Rig, fresh_rig

DOWNLOAD = 32 * 1024 * 1024
WORK = """
import os, subprocess, time
def timed(work):
    start = time.perf_counter(); work(); print(time.perf_counter() - start)
def files():
    os.mkdir("many")
    for number in range(1000):
        with open(f"many/{number}", "w") as file: file.write(str(number))
    subprocess.run("git add -A; git rm -rqf many", shell=True, check=True)
timed(lambda: sum(number * number for number in range(3_000_000)))
timed(lambda: subprocess.run("for n in $(seq 200); do /bin/true; done", shell=True, check=True))
timed(files)
timed(lambda: subprocess.run("curl -fsS -o /dev/null http://bench.test/", shell=True, check=True))
"""
ROWS = {"jail": "jail", "gvisor": "gvisor", "microvm": "microvm", "snapshot": "microvm", "spare": "microvm"}
ROWS |= {"container": "container"}
COLUMNS = ("first output", "whole run", "memory", "arithmetic", "200 programs", "1000 files", "32 MiB down")


class _Zeros(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (DOWNLOAD, bytes(DOWNLOAD)))


def _configure(rig: Rig, row: str, port: int, *, emulate: bool) -> None:
    pool, snapshot = int(row == "spare"), str(row != "microvm").lower()
    rig.config(f"""
        backend = "{ROWS[row]}"
        microvm = {{ emulate = {str(emulate).lower()}, pool = {pool}, snapshot = {snapshot} }}
        network = {{ allow = ["bench.test"], resolve = {{ "bench.test:80" = "127.0.0.1:{port}" }} }}
    """)


def _logged(rig: Rig, text: str) -> int:
    return (rig.home / ".local/share/agentguard/daemon.log").read_text().count(text)


def _times(rig: Rig, row: str) -> tuple[float, float]:
    """Time one task. Then wait for the spare or the snapshot that the row's next task should find."""
    before, start = _logged(rig, "spare microVM is ready"), time.perf_counter()
    with rig.started("agentguard run --rm echo ready") as task:
        first = time.perf_counter() - start
        task.communicate()
    whole = time.perf_counter() - start
    while (row == "spare" and _logged(rig, "spare microVM is ready") == before) or (
        row == "snapshot" and not _logged(rig, "snapshot is ready")
    ):
        if _logged(rig, " WARNING ") or _logged(rig, "did not start"):
            raise RuntimeError(f"no {row} came: {(rig.home / '.local/share/agentguard/daemon.log').read_text()}")
        time.sleep(0.1)
    return first, whole


def _starts(rig: Rig, rows: list[str], rounds: int, configure: Callable[[str], None]) -> dict[str, list[float]]:
    """The medians of each row's times. The rows take turns, so that a change of load falls on all alike."""
    samples: dict[str, list[tuple[float, float]]] = {row: [] for row in rows}
    # A task of any other row would end the spare.
    for turn in ([row for row in rows if row != "spare"], [row for row in rows if row == "spare"]):
        for row in turn * (1 + rounds):
            configure(row)
            samples[row].append(_times(rig, row))
    return {row: list(map(statistics.median, zip(*times[1:], strict=True))) for row, times in samples.items()}


def _memory(rig: Rig) -> float:
    """What an idle task adds to the daemon's processes."""
    time.sleep(3)
    before, name = rig.megabytes(), rig.run("agentguard run -d sleep 600").strip()
    time.sleep(3)
    added = rig.megabytes() - before
    rig.run(f"agentguard rm --force {name}")
    return added


def _engine_variables() -> dict[str, str]:
    """What leads an engine's client to the user's engine, though the benchmark has a HOME of its own."""
    names = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "DOCKER_HOST", "CONTAINER_HOST")
    prefixed = (name for name in os.environ if name.startswith("CONTAINERS_"))
    return {name: os.environ[name] for name in (*names, *prefixed) if name in os.environ}


def main() -> int:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--starts", action="store_true", help="measure only the first two columns")
    parser.add_argument("--only", choices=ROWS, action="append")
    args, build = parser.parse_known_args()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Zeros)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"{'':14}", *(f"{name:>13}" for name in (*COLUMNS, "load")))
    with fresh_rig() as rig:
        rig.env |= _engine_variables()
        rig.run("agentguard ls")  # starts the daemon
        if any(ROWS[row] == "microvm" for row in args.only or ROWS):
            rig.run(shlex.join(("agentguard", "image", "build", *build)))
        configure = functools.partial(_configure, rig, port=server.server_port, emulate=args.emulate)
        starts = _starts(rig, args.only or list(ROWS), args.rounds, configure)
        for row, times in starts.items():
            cells = [f"{seconds:.2f} s" for seconds in times]
            if row != "spare" and not args.starts:
                configure(row)
                command = shlex.join(("agentguard", "run", "--rm", "python3", "-c", WORK))
                rounds = [map(float, rig.run(command).split()) for _ in range(args.rounds)]
                cells.append("" if row == "container" else f"{_memory(rig):.0f} MB")
                cells += [f"{statistics.median(column):.2f} s" for column in zip(*rounds, strict=True)]
            cells += [*[""] * (len(COLUMNS) - len(cells)), f"{os.getloadavg()[0]:.1f}"]
            print(f"{row:14}", *(f"{cell:>13}" for cell in cells), flush=True)
        if (store := rig.home / ".local/share/containers").exists():  # some of its files are subordinate ids'
            rig.run("agentguard daemon stop")
            remove = 'umount "$0/storage/overlay"; rm -rf "$0"'  # Podman keeps that one mounted
            rig.run(shlex.join(("podman", "unshare", "sh", "-c", remove, str(store))))
    if starts.keys() >= {"microvm", "snapshot"}:
        print(f"From a snapshot the first output takes {starts['snapshot'][0] / starts['microvm'][0]:.2f} of a boot's.")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
