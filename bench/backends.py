"""Compare the back ends: start, memory, and what four kinds of work cost in each.

    python bench/backends.py [--rounds N] [--emulate] [--only ROW] [BUILD-FLAGS...]

agentguard is taken from PATH. The other flags go to `agentguard image build`; its root needs python3 and curl.
"""

import argparse
import http.server
import os
import shlex
import statistics
import threading
import time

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
ROWS = {"jail": ("jail", 0), "gvisor": ("gvisor", 0), "microvm": ("microvm", 0), "spare": ("microvm", 1)}
COLUMNS = ("first output", "whole run", "memory", "arithmetic", "200 programs", "1000 files", "32 MiB down")


class _Zeros(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (DOWNLOAD, bytes(DOWNLOAD)))


def _configure(rig: Rig, row: str, port: int, *, emulate: bool) -> None:
    backend, pool = ROWS[row]
    rig.config(f"""
        backend = "{backend}"
        microvm = {{ emulate = {str(emulate).lower()}, pool = {pool} }}
        network = {{ allow = ["bench.test"], resolve = {{ "bench.test:80" = "127.0.0.1:{port}" }} }}
    """)


def _times(rig: Rig, *, pooled: bool) -> tuple[float, float]:
    def spares() -> int:
        return (rig.home / ".local/share/agentguard/daemon.log").read_text().count("spare microVM is ready")

    before, start = spares(), time.perf_counter()
    with rig.started("agentguard run --rm echo ready") as task:
        first = time.perf_counter() - start
        task.communicate()
    whole = time.perf_counter() - start
    while pooled and spares() == before:
        time.sleep(0.1)
    return first, whole


def _memory(rig: Rig) -> float:
    """What an idle task adds to the daemon's processes."""
    time.sleep(3)
    before, name = rig.megabytes(), rig.run("agentguard run -d sleep 600").strip()
    time.sleep(3)
    added = rig.megabytes() - before
    rig.run(f"agentguard rm --force {name}")
    return added


def main() -> int:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--only", choices=ROWS, action="append")
    args, build = parser.parse_known_args()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Zeros)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"{'':14}", *(f"{name:>13}" for name in (*COLUMNS, "load")))
    with fresh_rig() as rig:
        rig.run(shlex.join(("agentguard", "image", "build", *build)))
        for row in args.only or ROWS:
            _configure(rig, row, server.server_port, emulate=args.emulate)
            starts = [_times(rig, pooled=row == "spare") for _ in range(1 + args.rounds)][1:]
            cells = [f"{statistics.median(column):.2f} s" for column in zip(*starts, strict=True)]
            if row != "spare":
                command = shlex.join(("agentguard", "run", "--rm", "python3", "-c", WORK))
                rounds = [map(float, rig.run(command).split()) for _ in range(args.rounds)]
                cells.append(f"{_memory(rig):.0f} MB")
                cells += [f"{statistics.median(column):.2f} s" for column in zip(*rounds, strict=True)]
            cells += [*[""] * (len(COLUMNS) - len(cells)), f"{os.getloadavg()[0]:.1f}"]
            print(f"{row:14}", *(f"{cell:>13}" for cell in cells), flush=True)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
