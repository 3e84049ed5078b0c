"""Compare the back ends: start, memory, and what four kinds of work cost in each.

    python bench/backends.py [--rounds N] [--emulate] [--only ROW] [BUILD-FLAGS...]

agentguard is taken from PATH. The other flags go to `agentguard image build`; its root needs python3 and curl.
"""

import argparse
import glob
import http.server
import os
import re
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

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


def _descendants(pid: str) -> Iterator[str]:
    for listing in glob.glob(f"/proc/{pid}/task/*/children"):
        for child in Path(listing).read_text().split():
            yield child
            yield from _descendants(child)


class _User:
    def __init__(self, home: str, port: int) -> None:
        self._home, self._port = Path(home), port
        self._env = {"HOME": home, "PATH": os.environ["PATH"]}
        (self._home / ".config/agentguard").mkdir(parents=True)
        (self._home / "repo").mkdir()
        for number in range(50):
            (self._home / f"repo/file{number}").write_text(f"{number}\n")
        for step in ("init", "add .", "-c user.name=b -c user.email=b@example.test commit -m files"):
            self.run("git", *step.split())

    def start(self, *argv: str) -> "subprocess.Popen[str]":
        pipe = subprocess.PIPE
        place = self._home / "repo"
        return subprocess.Popen(
            argv, cwd=place, env=self._env, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True
        )

    def run(self, *argv: str) -> str:
        output, errors = (process := self.start(*argv)).communicate()
        if process.returncode:
            raise SystemExit(errors)
        return output

    def configure(self, backend: str, *, emulate: bool, pool: int) -> None:
        (self._home / ".config/agentguard/config.toml").write_text(f"""
            backend = "{backend}"
            microvm = {{ emulate = {str(emulate).lower()}, pool = {pool} }}
            network = {{ allow = ["bench.test"], resolve = {{ "bench.test:80" = "127.0.0.1:{self._port}" }} }}
        """)

    def spares(self) -> int:
        return (self._home / ".local/share/agentguard/daemon.log").read_text().count("spare microVM is ready")

    def times(self, *, pooled: bool) -> tuple[float, float]:
        spares, start = self.spares(), time.perf_counter()
        with self.start("agentguard", "run", "--rm", "sh", "-c", "echo") as process:
            if not (process.stdout and process.stdout.readline()):
                raise SystemExit(process.communicate()[1])
            first = time.perf_counter() - start
            process.communicate()
        whole = time.perf_counter() - start
        while pooled and self.spares() == spares:
            time.sleep(0.1)
        return first, whole

    def memory(self) -> float:
        """What an idle task adds to the daemon's processes, in MiB, with shared pages counted once."""
        daemon = re.findall(r'"pid": (\d+)', self.run("agentguard", "daemon", "status", "--json"))[0]

        def total() -> int:
            time.sleep(3)
            rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in _descendants(daemon))
            return sum(int(size) for text in rollups for size in re.findall(r"^Pss: +(\d+)", text, re.MULTILINE))

        before, name = total(), self.run("agentguard", "run", "-d", "sleep", "600").strip()
        added = total() - before
        self.run("agentguard", "rm", "--force", name)
        return added / 1024


def main() -> int:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--only", choices=ROWS, action="append")
    args, build = parser.parse_known_args()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Zeros)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"{'':14}", *(f"{name:>13}" for name in (*COLUMNS, "load")))
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        user = _User(home, server.server_port)
        try:
            user.run("agentguard", "image", "build", *build)
            for row in args.only or ROWS:
                backend, pool = ROWS[row]
                user.configure(backend, emulate=args.emulate, pool=pool)
                starts = [user.times(pooled=bool(pool)) for _ in range(1 + args.rounds)][1:]
                cells = [f"{statistics.median(column):.2f} s" for column in zip(*starts, strict=True)]
                if not pool:
                    command = ("agentguard", "run", "--rm", "python3", "-c", WORK)
                    rounds = [map(float, user.run(*command).split()) for _ in range(args.rounds)]
                    cells.append(f"{user.memory():.0f} MiB")
                    cells += [f"{statistics.median(column):.2f} s" for column in zip(*rounds, strict=True)]
                cells += [*[""] * (len(COLUMNS) - len(cells)), f"{os.getloadavg()[0]:.1f}"]
                print(f"{row:14}", *(f"{cell:>13}" for cell in cells), flush=True)
        finally:
            user.run("agentguard", "daemon", "stop")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
