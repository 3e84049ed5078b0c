"""A rewind, merge, apply or rm that is cut short can be finished or undone, and loses nothing."""

import json
import os
import signal
import sqlite3

import pytest

from support import hosts
from support.checkouts import InterruptedGit, each_way, opened, refused, then
from support.runners import kill_all
from support.user import descendants, wait_for, write

FILES = "for n in $(seq 40); do echo $n > file$n; done"
LARGE = (
    "echo new > README; rm src/app.py; mkdir d; for n in 1 2 3 4; do seq 50000 > d/$n; echo $n >> d/$n; done; touch z"
)
WRITES_FILES = "*--ff-only*|*'read-tree -m -u'*"
KILL_DAEMON = "kill -9 $PPID; exit 1"


@pytest.fixture
def git(user):
    return InterruptedGit(user)


def hang_in_a_rewind(user, git):
    """Start `rewind t 0`, and return once half of the files have gone."""
    git.on("*'read-tree --reset -u'*", "rm file2*; touch /tmp/half; sleep 600")
    client = user.start("rewind", "t", "0")
    wait_for(lambda: list(user.data.glob("tasks/t.*/sandbox/tmp/half")))
    git.reset()
    return client


@pytest.mark.parametrize("cut_by", ["daemon", "command", "daemon, at rest"])
@pytest.mark.sample(1)
def test_a_rewind_that_is_cut_short_is_undone_and_keeps_rm_away(user, git, cut_by):
    user.config("checkpoints.auto = false")
    if cut_by.endswith("at rest"):
        user.task(FILES)
    else:
        user.background(f"{FILES}; echo ready; until test -e /tmp/half -a {cut_by} = command; do sleep 0.1; done")
    with hang_in_a_rewind(user, git) as client:
        if cut_by != "command":
            kill_all(user, *["t"] if cut_by == "daemon" else [])
        assert client.wait() == 125
    wait_for(lambda: "an unfinished rewind" in user.show("t")["left"])
    assert "rewind t --undo" in refused(user, "merge", "t")
    assert "an unfinished rewind" in refused(user, "rm", "t")
    if cut_by == "command":  # finishing it keeps the way back
        user.ag("rewind", "t", 0)
    user.ag("rewind", "t", "--undo")
    user.ag("merge", "t")
    assert len(list(user.repo.glob("file*"))) == 40
    user.ag("rm", "t")


@pytest.mark.parametrize(
    ("loss", "is_lost"),
    [
        ("git clean -qfd; touch new", True),
        ("git checkout README", True),
        ("echo other > file7", True),
        ("echo more >> file7; git add -A; git commit -qm all; git mv file8 moved; git rm -q file9", False),
    ],
)
@pytest.mark.sample(2)
def test_rm_and_gc_keep_a_kept_checkpoint_with_content_that_is_nowhere_else(user, loss, is_lost):
    user.task(f"{FILES}; echo edit >> README")
    user.ag("checkpoints", "t", "--take")
    then(user, loss)
    user.ag("merge", "t")
    assert bool(json.loads(user.ag("gc", "--dry-run", "--json").stdout)["kept"]) == is_lost
    assert ("checkpoint 1" in user.ag("rm", "t", status=125 * is_lost).stderr) == is_lost


def test_a_rewind_keeps_what_was_only_staged(user):
    user.task("echo staged > x; git add x; rm x")
    user.ag("rewind", "t", 0)
    assert then(user, "git show $(git branch --list 'before*'):x") == "staged"
    refused(user, "rm", "t")


@each_way
@pytest.mark.sample(1)
def test_a_disk_that_fills_during_a_merge_leaves_the_checkout_as_it_was(user, take):
    small = user.home / "small"
    small.mkdir()
    script = f"""
        git clone -q . {small}; cd {small}; {user.program} run --name=t sh -ec '{LARGE}'
        head -c $(($(stat -f -c '%a * %S' .) - 600000)) /dev/zero > .git/ballast
        {user.program} {" ".join(take)} t 2>&1 && exit 1
        git status --porcelain; cat README; rm .git/ballast
        {user.program} {" ".join(take)} t; {user.program} daemon stop >&2; cat README; tail -n1 d/4
    """
    said = user.call(*hosts.with_root("--size", 4_000_000, "--tmpfs", small), "sh", "-ec", script).stdout
    assert "Nothing was changed" in said
    assert said.splitlines()[2:] == ["hello", "new", "4"]


@each_way
@pytest.mark.sample(1)
def test_a_merge_that_is_killed_halfway_is_finished_by_the_next_but_overwrites_no_edit(user, git, take):
    user.task(LARGE)
    git.on(WRITES_FILES, f'ulimit -f 64; trap "" XFSZ; real "$@"; {KILL_DAEMON}')
    user.ag(*take, "t", status=125)
    git.reset()
    assert 0 < (user.repo / "d/1").stat().st_size < 50000
    write(user.repo / "README", "the user's, since")
    assert "in the way: README." in user.ag(*take, "t", status=125).stderr
    assert user.git("status", "--short") == "M README"
    user.git("checkout", "README")
    user.ag(*take, "t")
    assert user.sh("cat README; tail -n1 d/4; test ! -e src") == "new\n4"


def test_a_merge_that_cannot_move_head_is_undone(user):
    user.task(LARGE)
    write(user.repo / ".git/refs/heads/main.lock", "")
    assert "main.lock" in user.ag("merge", "t", status=125).stderr
    assert user.sh("git status --short; ls") == "README\nsrc"


@each_way
@pytest.mark.sample(1)
def test_a_merge_that_outlives_the_daemon_is_recorded(user, git, take):
    user.task("echo 1 > work")
    git.on(WRITES_FILES, 'kill -9 $PPID; sleep 1; real "$@"; exit')
    user.ag(*take, "t", status=125)
    git.reset()
    assert len(wait_for(lambda: user.audit("t", "merge"))) == 1
    then(user, "echo 2 > work")
    user.ag(*take, "t")
    assert user.sh("cat work") == "2"


@pytest.mark.slow
def test_an_opened_worktree_that_is_updated_halfway_is_finished_too(user, git):
    user.task("touch work")
    path = opened(user)
    git.on(WRITES_FILES, f'ulimit -f 64; trap "" XFSZ; real "$@"; {KILL_DAEMON}')
    then(user, LARGE, status=125)
    git.reset()
    assert user.wait("t")["state"] == "finished"
    assert user.sh("git status --short; tail -n1 d/4", cwd=path) == "4"


def test_an_rm_that_is_killed_after_the_files_have_gone_is_finished(user):
    user.task("touch work")
    user.ag("daemon", "stop")
    with sqlite3.connect(user.data / "state.db") as database:
        database.execute("CREATE TRIGGER stuck BEFORE DELETE ON tasks BEGIN SELECT RAISE(FAIL, 'stuck'); END")
    database.close()
    user.ag("rm", "t", status=125)
    daemon = user.daemon_pid()
    others = list(descendants(daemon))
    os.kill(daemon, signal.SIGKILL)
    wait_for(lambda: not any(os.path.exists(f"/proc/{pid}/exe") for pid in (daemon, *others)))
    with sqlite3.connect(user.data / "state.db") as database:
        database.execute("DROP TRIGGER stuck")
    database.close()
    (user.data / "daemon.log").unlink()  # which has that fault
    assert (user.tasks(), user.branches()) == ([], ["agentguard/t"])


def test_an_open_that_is_killed_during_the_checkout_is_done_again(user):
    user.commit({".gitattributes": "src/* filter=slow\n"})
    user.task("touch work")
    # git leads a process group of its own, with the filter in it.
    user.git("config", "filter.slow.smudge", "kill -9 0")
    user.ag("open", "t", status=125)
    user.git("config", "--remove-section", "filter.slow")
    assert user.sh("git status --short; ls work", cwd=opened(user)) == "work"
