"""A runner holds its own task's secrets alone, and even a subverted one can reach no other."""

import base64
import json
import re
from pathlib import Path

from support.isolation import CHECKOUT
from support.patched import use_patched
from support.requirements import needs_landlock
from support.runners import runner_pid
from support.user import secret, wait_for, write

RUNNER = "agentguard/runner/task_runner.py"
STARTED = "        daemon.send(messages.Started())\n"
PROGRAM = (CHECKOUT / "tests/support/subverted_runner.py").read_text()
SUBVERTED = [
    (RUNNER, STARTED, f"{STARTED}        await try_everything(daemon, config)\n"),
    (RUNNER, "async def _worktree_made", f"{PROGRAM}\n\nasync def _worktree_made"),
]
UNCONFINED = [
    ("agentguard/runner/confine.py", "    syscalls.capset_none()\n", "    return\n"),
    ("agentguard/runner/confine.py", "    ruleset.apply()\n", ""),
]


def attack(user, changes):
    """Start the task `other`, and beside it `t` with a subverted runner. Return what that achieved, and the secrets."""
    use_patched(user, changes)
    keys = {name: secret() for name in ("OWN", "OTHER", "UNRELATED")}
    user.env["UNRELATED"] = keys["UNRELATED"]

    def start(name, credential, more=""):
        source = write(user.home / credential, keys[credential])
        user.config(f'credentials.{credential} = {{ hosts = ["a.test"], source = "file:{source}" }}\n{more}')
        user.ag("run", "-d", "--name", name, "sleep", "600")

    start("other", "OTHER")
    targets = {
        "home file": str(user.home / "OTHER"),
        "other file": str(next(user.data.glob("tasks/other.*/frozen.json"))),
        "other": runner_pid(user, "other"),
        "daemon": user.daemon_pid(),
        "socket": str(user.data / "control.sock"),
    }
    start("t", "OWN", f"env.set.TARGETS = '{json.dumps(targets)}'")
    report = wait_for(lambda: "".join(path.read_text() for path in user.data.glob("tasks/t.*/output/attempts.json")))
    return json.loads(report), keys


def memory_of(pid):
    pieces = []
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for start, end in re.findall(r"^(\w+)-(\w+) rw", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE):
            memory.seek(int(start, 16))
            pieces.append(memory.read(int(end, 16) - int(start, 16)))
    return b"".join(pieces)


def test_without_its_confinement_a_runner_can_do_all_that_and_still_has_only_its_own_secret(user):
    report, keys = attack(user, SUBVERTED + UNCONFINED)
    assert set(report["outcomes"].values()) == {"done"}
    memory = memory_of(runner_pid(user))
    assert {name for name, key in keys.items() if key.encode() in memory} == {"OWN"}


@needs_landlock
def test_a_subverted_runner_reads_neither_home_nor_another_tasks_secret(user):
    report, keys = attack(user, SUBVERTED)
    by_landlock = {name for name in report["outcomes"] if name.startswith(("read", "list", "change its"))}
    assert report["outcomes"] == {name: "EACCES" if name in by_landlock else "ENOSYS" for name in report["outcomes"]}
    assert report["secrets"] == {"OWN": keys["OWN"], "OTHER": None}
    assert keys["UNRELATED"].encode() not in base64.urlsafe_b64decode(report["sealed"])
    status = Path(f"/proc/{runner_pid(user)}/status")
    assert {"NoNewPrivs:\t1", "Seccomp:\t2"} <= set(status.read_text().splitlines())
    assert status.stat().st_uid != Path(f"/proc/{user.daemon_pid()}/status").stat().st_uid  # it is not dumpable
