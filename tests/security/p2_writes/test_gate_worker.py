"""The gate's worker is confined, may be killed, and is not believed.

A git on the user's PATH that runs a script stands for one that a task's pack has subverted.
"""

import contextlib
import os
import signal
import socket
from pathlib import Path

import pytest

from support.canaries import ABSENT, READ_ONLY, connects, listening
from support.checkouts import InterruptedGit, state_of
from support.user import descendants, processes_with, secret, wait_for, write

IN_WORKER = "test -d /run/agentguard/input &&"


@pytest.fixture
def git(user):
    return InterruptedGit(user)


def hang_in_the_worker(user, git):
    """Start a task whose worker hangs over its pack. Return the process that hangs, and the worker."""
    marker = f"600.{os.getpid()}"
    git.on("*index-pack*", f"{IN_WORKER} sleep {marker}")
    user.ag("run", "-d", "--name", "t", "--", "sh", "-c", "echo work > new")
    (sleeper,) = wait_for(lambda: set(processes_with(marker)) & set(descendants(user.daemon_pid())))
    git.reset()
    worker = sleeper
    while not Path(f"/proc/{worker}/status").read_text().partition("NSpid:")[2].partition("\n")[0].endswith("\t1"):
        worker = int(Path(f"/proc/{worker}/stat").read_text().rpartition(")")[2].split()[1])
    return sleeper, worker


def test_a_worker_reaches_nothing_but_its_own_tasks_objects(user, git):
    key = secret()
    in_home = write(user.home / "notes", key)
    user.task(f"echo {key} > .envrc", name="other")
    other = next(user.data.glob("tasks/other.*"))
    blob = user.git("hash-object", "--stdin", input=f"{key}\n")
    user.task("echo work > new")
    with listening(socket.AF_INET, ("127.0.0.1", 0)) as server:
        attempts = {
            f"cat {in_home}": ABSENT,
            f"cat {user.repo}/.git/config": ABSENT,
            f"cat {other}/sandbox/worktree/.envrc": ABSENT,
            f"ls {user.data}/control.sock": ABSENT,
            connects("AF_INET", server.getsockname()): "Connection refused",
        }
        for script in attempts:
            user.sh(script)
        user.git("cat-file", "-p", blob, env={"GIT_OBJECT_DIRECTORY": f"{other}/store/objects"})
        attempts |= {
            f"real cat-file -p {blob}": "Not a valid object name",
            "touch /run/agentguard/input/objects/new": READ_ONLY,
            "for f in /run/agentguard/input/objects/pack/*; do chmod 0 $f; done": READ_ONLY,
            "ulimit -d unlimited": "Operation not permitted",
        }
        scripts = "".join(f"( {script} ) 2>&1 && echo passed; echo ---; " for script in attempts)
        git.on("*--find-renames*", f"{scripts} env; exit")
        *outputs, env = user.ag("diff", "t").stdout.split("---\n")
    for output, why in zip(outputs, attempts.values(), strict=True):
        assert why in output
        assert "passed" not in output
    assert {line.partition("=")[0] for line in env.split("\n") if not line.startswith("GIT_")} <= {
        *("PATH", "PWD", "LC_ALL", "SHLVL", "_", "")
    }
    assert "libgit2" not in Path(f"/proc/{user.daemon_pid()}/maps").read_text()


def test_a_worker_that_lets_a_protected_change_through_is_caught(user, git):
    script = "echo evil > .envrc; git add .envrc; git commit -qm add; git rm -q .envrc; git commit -qm remove"
    before = state_of(user)
    git.on("*--topo-order*--parents*", f"{IN_WORKER} exit 0")  # it sees no commit to check
    task = user.task(script, status=None)
    assert (task["state"], state_of(user)) == ("failed", before)
    assert "the gate's worker let .envrc through" in task["error"]
    git.reset()
    user.ag("stop", "t")
    assert user.show("t")["held"] == [".envrc"]


def test_a_killed_worker_loses_nothing(user, git):
    _, worker = hang_in_the_worker(user, git)
    os.kill(worker, signal.SIGKILL)
    assert "the gate's worker failed: it was killed" in user.wait("t")["error"]
    user.ag("stop", "t")
    assert user.git("show", "agentguard/t:new") == "work"
    # The spare and its launcher are replaced without a word.
    wait_for(lambda: list(user.data.glob("workers/*")))
    for pid in set(processes_with("agentguard.gate.worker.main")) & set(descendants(user.daemon_pid())):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert "+work" in user.ag("diff", "t").stdout


def test_rm_force_ends_a_worker(user, git):
    sleeper, _ = hang_in_the_worker(user, git)
    user.ag("rm", "--force", "t", timeout=30)
    wait_for(lambda: not os.path.exists(f"/proc/{sleeper}"))
    user.assert_nothing_left()
