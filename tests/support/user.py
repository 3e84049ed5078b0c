"""A user of agentguard, with a HOME, a repository and a daemon of their own."""

import contextlib
import fcntl
import glob
import hashlib
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

from agentguard.protocol import frames
from agentguard.util import timeouts

from support.requirements import SYSTEM_PATH, need, need_programs_in  # noqa: F401  tests take `need` from here

AGENTGUARD = os.environ.get("AGENTGUARD_UNDER_TEST") or str(Path(sys.executable).parent / "agentguard")
# No test waits for a person, or looks for this machine's package indexes, unless it means to.
QUIET_DEFAULTS = '[network]\nunknown = "deny"\npresets = []\n'


def wait_for(condition, seconds=30, explain=lambda: ""):
    deadline = time.monotonic() + seconds * timeouts.SCALE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out. {explain()}"
        time.sleep(0.02 + (timeouts.SCALE - 1) / 4)  # on a slow machine, asking takes much of its time
    return result


def write(path, content, mode=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    if mode:
        path.chmod(mode)
    return path


def processes_with(marker):
    """The ids of the processes whose command line has `marker`."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if marker.encode() in (entry / "cmdline").read_bytes():
                found.append(int(entry.name))
        except OSError:
            pass
    return found


def descendants(pid):
    for listing in glob.glob(f"/proc/{pid}/task/*/children"):
        try:
            children = Path(listing).read_text().split()
        except OSError:
            continue
        for child in children:
            yield int(child)
            yield from descendants(child)


def command_lines(pid):
    """Map the descendants of a process to their command lines, without those that end meanwhile."""
    found = {}
    for child in descendants(pid):
        with contextlib.suppress(OSError):
            found[child] = Path(f"/proc/{child}/cmdline").read_bytes()
    return found


class User:
    def __init__(self, place):
        self.place = place
        self.home = place / "home"
        self.data = self.home / ".local/share/agentguard"
        self.program = AGENTGUARD
        self.env = {
            "HOME": str(self.home),
            "PATH": SYSTEM_PATH,
            "LANG": "C.UTF-8",
            "GIT_CONFIG_NOSYSTEM": "1",
            # The clouds' credential chains end at a metadata address, which no test may try.
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
            **dict(assignment.split("=") for assignment in timeouts.ASSIGNMENTS),
        }
        write(
            self.home / ".gitconfig",
            "[user]\nname = Ada Tester\nemail = ada@example.test\n[init]\ndefaultBranch = main\n",
        )
        self.repo = self.make_repo(self.home / "project")
        self.defaults()

    def defaults(self, text=QUIET_DEFAULTS):
        """What this user adds to the standard profile. With "", it is as shipped."""
        return write(self.home / ".config/agentguard/profiles/standard.toml", text)

    def make_repo(self, path):
        write(path / "README", "hello\n")
        write(path / "src/app.py", "print('app')\n")
        self.sh("git init -q && git add -A && git commit -qm first", cwd=path)
        return path

    def commit(self, files, message="change"):
        for name, content in files.items():
            write(self.repo / name, content)
        self.sh(f"git add -Af && git commit -qm {message}")
        return self.git("rev-parse", "HEAD")

    def config(self, text):
        return write(self.home / ".config/agentguard/config.toml", text)

    def add_to_path(self, *directories):
        self.env["PATH"] = ":".join([*map(str, directories), self.env["PATH"]])

    def need_programs_in(self, argv):
        need_programs_in(" ".join(map(str, argv)), self.env.get("PATH", ""))

    def call(self, *argv, cwd=None, env=None, status=0, input="", **options):
        """Run a program on the host. `status=None` accepts any."""
        self.need_programs_in(argv)
        text = {"encoding": "utf-8", "errors": "surrogateescape"} if isinstance(input, str) else {}
        done = subprocess.run(
            list(map(str, argv)),
            cwd=cwd or self.repo,
            env={**self.env, **(env or {})},
            input=input,
            capture_output=True,
            **text,
            **options,
        )
        assert status is None or done.returncode == status, f"{done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def sh(self, script, **options):
        return self.call("sh", "-ec", script, **options).stdout.strip()

    def git(self, *args, **options):
        return self.call("git", *args, **options).stdout.strip()

    def ag(self, *args, **options):
        return self.call(self.program, *args, **options)

    def start(self, *args, **options):
        return self.start_program(self.program, *args, **options)

    def start_program(self, *argv, **options):
        self.need_programs_in(argv)
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(argv, cwd=self.repo, env=self.env, **{**streams, **options})

    def inside(self, script, *flags, **options):
        """Run a shell script in a sandbox, and give its output."""
        return self.ag("run", *flags, "--", "sh", "-ec", script, **options).stdout.strip()

    def task(self, script, *flags, name="t", **options):
        """Run a shell script in a sandbox, and give the task's record."""
        self.inside(script, "--name", name, *flags, **options)
        return self.show(name)

    def background(self, script, *flags, name="t"):
        """Leave a script running, once it has printed `ready`."""
        self.ag("run", "-d", "--name", name, *flags, "--", "sh", "-ec", script)
        wait_for(lambda: "ready" in self.ag("logs", name).stdout, explain=lambda: self.ag("logs", name).stdout)

    def show(self, name):
        return json.loads(self.ag("show", name, "--json").stdout)

    def tasks(self):
        return json.loads(self.ag("ls", "--json").stdout)

    def wait(self, name):
        wait_for(lambda: self.show(name)["state"] in ("finished", "failed"))
        return self.show(name)

    def alerts(self, name="t"):
        return {(one["kind"], one["subject"]): one for one in self.show(name)["alerts"]}

    def audit(self, name="t", event=None):
        records = map(json.loads, self.ag("audit", "show", name, "--json").stdout.splitlines())
        return [record for record in records if event in (None, record["event"])]

    def approvals(self):
        return json.loads(self.ag("approvals", "--json").stdout)

    def asked(self):
        """The first question that something waits for, once there is one."""
        return wait_for(lambda: next((one for one in self.approvals() if one["waiting"]), None))

    def daemon_pid(self):
        return json.loads(self.ag("daemon", "status", "--json").stdout)["pid"]

    def branches(self):
        return self.git("branch", "--format=%(refname:short)", "--list", "agentguard/*").split()

    def files_on(self, revision, **options):
        return set(self.git("ls-tree", "-rz", "--name-only", revision, **options).split("\0")) - {""}

    def assert_nothing_left(self):
        assert self.tasks() == []
        assert self.branches() == []
        wait_for(lambda: not [*self.data.glob("tasks/*"), *self.data.glob("trash/*")])

    def _stop_daemon_directly(self):
        """Do what `daemon stop` does without starting Python, if the daemon listens in the usual place."""
        try:
            with socket.socket(socket.AF_UNIX) as connection, open(self.data / "daemon.lock") as lock:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    return False  # none runs there
                connection.connect(str(self.data / "control.sock"))
                connection.sendall(frames.message({"op": "shutdown"}))
                assert connection.recv(frames.CHUNK)
                fcntl.flock(lock, fcntl.LOCK_SH)
        except OSError:
            return False
        return "XDG_DATA_HOME" not in self.env

    def finish(self):
        if not self._stop_daemon_directly():
            self.ag("daemon", "stop", cwd="/")
        if (log := self.data / "daemon.log").exists():
            assert "Traceback" not in log.read_text(), log.read_text()
            assert " ERROR " not in log.read_text(), log.read_text()


def secret():
    return "canary-" + os.urandom(16).hex()


def plant_hunter(user, key, *passed_over):
    """Commit the program that looks for `key`, and give the command that runs it."""
    user.commit({"hunt.py": (Path(__file__).parent / "hunt.py").read_text()})
    digest = hashlib.sha256(key.encode()).hexdigest()
    return shlex.join(["python3", "hunt.py", key[:6], str(len(key)), digest, *map(str, passed_over)])
