"""`resume`, `gc`, and work that survives whatever is killed. KILL_ROUNDS sets how many kills are tried."""

import json
import os
import random
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

from support import hosts
from support.runners import is_alive
from support.user import descendants, processes_with, secret, wait_for, write

ROUNDS = int(os.environ.get("KILL_ROUNDS", "3"))
VICTIMS = ("daemon", "runner", "worker", "daemon and runner", "sandbox", "cli")
# Each file is announced only once it is written.
WRITER = """for n in $(seq 30); do
    echo $n > file$n; echo wrote $n; case $n in *5) git add -A; git commit -qm $n;; esac; sleep 0.005
done; : """


def test_resume_has_the_same_worktree_and_home_and_the_first_policy(user):
    user.config('env.set.WHEN = "first"')
    user.task("echo $WHEN >> ~/seen; echo $WHEN >> log; touch .git/index.lock; echo one")
    user.config('env.set.WHEN = "later"')
    assert user.ag("resume", "t").stdout == "one\n"
    script = "cat ~/seen; git status --porcelain; git add log; git commit -qm log; git rev-parse HEAD; exit 4"
    said = user.ag("resume", "t", "--", "sh", "-ec", script, status=4, cwd="/").stdout.splitlines()
    assert said == ["first", "first", "?? log", user.git("rev-parse", "agentguard/t")]
    assert user.ag("logs", "t").stdout.startswith("one\none\nfirst\n")


def test_a_resume_that_cannot_run_or_changes_nothing_loses_nothing(user):
    tip = user.task("touch work")["tip"]
    time.sleep(1.1)  # so that a commit made now would have another date
    for command, status in (("no-such-command", 127), ("./README", 126), ("true", 0)):
        user.ag("resume", "t", "--", command, status=status)
        assert user.wait("t")["tip"] == user.git("rev-parse", "agentguard/t") == tip
    user.ag("resume", "t", "-d", "--", "sleep", "600")
    assert "running already" in user.ag("resume", "t", status=125).stderr


def test_work_after_a_merge_merges_cleanly_again(user):
    user.task("echo 1 > work")
    user.sh("git merge -q agentguard/t; git branch -d agentguard/t")
    user.ag("resume", "t", "--", "sh", "-c", "echo 2 > work")
    user.ag("merge", "t")
    assert user.sh("cat work") == "2"


def test_gc_clears_merged_and_empty_tasks_and_nothing_else(user):
    scripts = {
        "empty": "true",
        "merged": "touch merged",
        "squashed": "touch squashed",
        "unmerged": "touch unmerged",
        "applied": "touch applied",
        "held": "touch held .envrc",
        "stash": "echo x > README; git stash -q",
        "newer": "true",
    }
    for name, script in scripts.items():
        user.task(script, name=name)
    write(next(user.data.glob("tasks/newer.*")) / "checkpoints/index.json", '{"version": 99}')
    user.background("echo ready; sleep 600", name="running")
    for command in ("merge merged", "merge --squash squashed", "merge held", "apply applied"):
        user.ag(*command.split())
    assert "would remove  empty" in user.ag("gc", "--dry-run").stdout
    outcome = json.loads(user.ag("gc", "--json").stdout)
    assert [one["name"] for one in outcome["removed"]] == ["empty", "merged", "squashed"]
    reasons = {one["name"]: one["reason"] for one in outcome["kept"]}
    assert reasons.pop("newer").startswith("it cannot be checked or removed: ")
    assert reasons == {
        "unmerged": "its branch is not merged",
        "applied": "its branch is not merged",
        "held": "held .envrc",
        "stash": "stash",
        "running": "it is running",
    }
    assert user.branches() == ["agentguard/applied", "agentguard/held", "agentguard/unmerged"]
    assert outcome["total_bytes"] > outcome["mirror_bytes"] > 0


def test_gc_drops_a_mirror_that_is_long_unused_and_its_tasks_go_on(user):
    user.task("touch work")
    (mirror,) = user.data.glob("mirrors/*")
    user.ag("gc")
    assert mirror.exists()
    os.utime(mirror, (0, 0))
    user.ag("gc")
    assert not mirror.exists()
    user.ag("resume", "t", "--", "git", "fsck")


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_kill_at_any_moment_loses_no_file(user, seed):
    victim = VICTIMS[seed % len(VICTIMS)]
    marker = secret()
    user.inside("touch x", "--name=warm")
    began = time.monotonic()
    user.inside(WRITER, "--name=measured")
    moment = random.Random(seed).uniform(0, time.monotonic() - began)
    daemon = user.daemon_pid()
    with user.start("run", "--name=t", "sh", "-ec", WRITER + marker) as client:
        time.sleep(moment)
        others = list(descendants(daemon))
        runners, workers = (
            set(others) & set(processes_with(name)) for name in ("agentguard: runner", "agentguard.gate")
        )
        kinds = {
            "cli": [client.pid],
            "daemon": [daemon],
            "runner": runners,
            "worker": workers,
            "sandbox": jails(daemon),
        }
        pids = [pid for kind in victim.split(" and ") for pid in kinds[kind]]
        for pid in pids:
            try:
                os.kill(pid, signal.SIGKILL)
            except ProcessLookupError:
                pass
        said, errors = (text.decode() for text in client.communicate())
    assert "Traceback" not in errors
    wait_for(lambda: all(task["state"] in ("finished", "failed") for task in user.tasks()))
    tasks = {task["name"]: task for task in user.tasks()}
    if "t" in tasks:
        # The jails include the gate's worker. An export whose worker dies is reported, and `stop` tries it again.
        if victim in ("worker", "sandbox") and "the gate's worker failed: it was killed" in (tasks["t"]["error"] or ""):
            user.ag("stop", "t")
            tasks["t"] = user.show("t")
        assert (tasks["t"]["state"], tasks["t"]["left"]) == ("finished", []), tasks["t"]["error"]
        said += user.ag("logs", "t").stdout
        (worktree,) = user.data.glob("tasks/t.*/sandbox/worktree")
        on_disk = {path.name: path.read_text().strip() for path in worktree.glob("file*")}
        assert {name: user.git("show", f"agentguard/t:{name}") for name in on_disk} == on_disk
    else:
        on_disk = {}
    assert {f"file{line.split()[1]}" for line in said.splitlines()} <= on_disk.keys()
    user.git("fsck", "--full", "--strict")
    assert not [*user.repo.glob(".git/**/*.lock"), *user.repo.glob(".git/objects/**/tmp_*")]
    assert user.git("status", "--porcelain") == ""
    user.ag("daemon", "stop")
    wait_for(lambda: not processes_with(marker) and not any(map(is_alive, others)))


def jails(daemon):
    """The daemon's descendants that are process 1 of a namespace inside a monitor's."""
    found = []
    for pid in descendants(daemon):
        try:
            ids = Path(f"/proc/{pid}/status").read_text().partition("NSpid:")[2].partition("\n")[0].split()
        except OSError:
            continue
        found += [pid] if len(ids) > 2 and ids[-1] == "1" else []
    return found


@pytest.mark.parametrize("seed", range(max(2, ROUNDS // 10)))
@pytest.mark.sample(1)
def test_a_full_disk_loses_no_file(user, seed):
    """The daemon's directory is a file system of 12 MB, of which something else takes a part."""
    user.data.mkdir(parents=True)
    size = random.Random(seed).randrange(20_000, 400_000)
    fill = f"n=0; while test $n -lt 1000 && head -c {size} /dev/urandom > file$n; do sha1sum file$n; n=$((n + 1)); done"
    script = f"""
        head -c 10000000 /dev/zero > {user.data}/ballast
        {user.program} run --name=t sh -c '{fill}' > ../sums 2> ../errors && exit 1
        {user.program} rm t && exit 1
        {"kill -9 $(" + user.program + " daemon status --json | tr -dc '0-9,' | cut -d, -f2)" if seed % 2 else ""}
        rm {user.data}/ballast
        {user.program} stop t
        {user.program} daemon stop
    """
    user.call(*hosts.with_root("--size", 12_000_000, "--tmpfs", user.data), "sh", "-ec", script)
    assert "could not be exported" in (user.home / "errors").read_text()
    user.git("checkout", "agentguard/t")
    assert user.sh("sha1sum -c ../sums").count(": OK") > 2
    user.git("fsck", "--full", "--strict")


@pytest.mark.slow
def test_twenty_tasks_at_once_while_the_user_commits(user):
    done, failures = threading.Event(), []

    def keep_committing():
        number = 0
        while not done.is_set():
            write(user.repo / "mine", str(number := number + 1))
            amend = "--amend" if number % 3 == 0 else ""
            collect = "git gc -q" if number % 10 == 0 else ""
            result = user.call("sh", "-ec", f"git add mine; git commit -q {amend} -m {number}; {collect}", status=None)
            failures.extend([result.stderr] if result.returncode or result.stderr else [])

    committer = threading.Thread(target=keep_committing)
    committer.start()
    try:
        script = "echo $0 > file$0; git add .; git commit -qm $0; git fsck --no-dangling"
        clients = [
            user.start("run", f"--name=t{n}", "sh", "-ec", script, str(n), stderr=subprocess.STDOUT) for n in range(20)
        ]
        said = [client.communicate()[0].decode() for client in clients]
    finally:
        done.set()
        committer.join()
    assert [client.returncode for client in clients] == [0] * 20, said
    assert failures == []
    assert int(user.git("rev-list", "--count", "main")) > 3
    assert [user.git("show", f"agentguard/t{n}:file{n}") for n in range(20)] == [str(n) for n in range(20)]
    user.git("fsck", "--full")


def test_rm_force_makes_room_on_a_full_disk(user):
    user.data.mkdir(parents=True)
    script = f"""
        {user.program} run --name=t sh -c 'head -c 20000000 /dev/zero > big' && exit 1
        {user.program} rm --force t
        {user.program} ls --json
        {user.program} run --rm true
        {user.program} daemon stop >&2
    """
    assert user.call(*hosts.with_root("--size", 8_000_000, "--tmpfs", user.data), "sh", "-ec", script).stdout == "[]\n"
