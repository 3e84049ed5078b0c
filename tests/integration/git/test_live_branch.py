"""A running task's branch."""

from pathlib import Path

import pytest

from support.checkpoints import Shell
from support.user import wait_for, write


def test_the_branch_follows_commits_through_the_gate_and_the_users_commits_reach_the_task(user):
    shell = Shell(user)
    shell("touch one .envrc; git add .; git commit -qm one; touch draft")
    wait_for(user.branches)
    assert user.files_on("agentguard/t") == {"README", "src/app.py", "one"}
    shell("touch two; git add two; git commit -qm two")
    said = user.ag("merge", "t").stderr
    assert "has not committed" in said
    assert ".envrc" in said
    assert user.files_on("main") == {"README", "src/app.py", "one", "two"}

    opened = Path(user.ag("open", "t").stdout.strip())
    write(opened / "mine", "the user's\n")
    user.sh("git add .; git commit -qm mine", cwd=opened)
    wait_for(lambda: shell("git show user/agentguard/t:mine") == "the user's")
    shell("git merge -q --no-edit user/agentguard/t")
    shell.end()
    assert user.files_on("agentguard/t") == {"README", "src/app.py", "one", "two", "mine", "draft"}
    user.ag("merge", "t")
    assert sorted(user.git("log", "--no-merges", "--format=%s").split("\n")) == [
        "Save work left uncommitted", "first", "mine", "one", "two",
    ]  # fmt: skip


@pytest.mark.slow
def test_a_worktree_is_fast_forwarded_and_rebased_while_it_runs(user):
    shell = Shell(user)
    shell("touch one; git add .; git commit -qm one; echo draft > README")
    opened = Path(user.ag("open", "t").stdout.strip())
    user.sh("echo x > mine; git add .; git commit -qm mine", cwd=opened)
    wait_for(lambda: shell("cat mine README") == "x\ndraft")
    moved = user.commit({"newer": "x"})
    user.ag("rebase", "t")
    assert user.git("rev-parse", "agentguard/t~2") == moved
    shell("git stash -q; git -c sequence.editor='sed -i 1s/pick/edit/' rebase -qi main")
    assert "middle of a rebase" in user.ag("merge", "t", status=125).stderr
    shell.end()


@pytest.mark.slow
def test_a_resumed_task_keeps_its_leftovers_on_the_branch_until_it_has_committed_them(user):
    user.task("touch one two")
    user.ag("resume", "-d", "t", "--", "sleep", "600")
    user.ag("exec", "t", "--", "sh", "-c", "git add one; git commit -qm one")
    user.ag("open", "t")
    assert user.files_on("agentguard/t") >= {"one", "two"}
    user.ag("exec", "t", "--", "sh", "-c", "git add two; git commit -qm two")
    user.ag("open", "t")
    assert user.git("log", "--format=%s", "agentguard/t").split() == ["two", "one", "first"]


@pytest.mark.slow
def test_a_daemon_killed_as_the_branch_moves_loses_nothing(user):
    real = user.sh("command -v git")
    killer = 'case "$*" in *update-ref*agentguard/t*) rm ~/armed 2>/dev/null && kill -9 $PPID;; esac'
    write(user.home / "bin/git", f'#!/bin/sh\n{real} "$@" || exit\n{killer}\nexit 0\n', 0o755)
    user.add_to_path(user.home / "bin")
    armed = write(user.home / "armed", "")
    script = (
        "touch one; git add .; git commit -qm one; echo ready; read line; git commit -q --amend -m again; touch two"
    )
    running = user.start("run", "--name", "t", "--", "sh", "-ec", script)
    wait_for(lambda: not armed.exists())
    assert user.git("log", "-1", "--format=%s", "agentguard/t") == "one"
    running.communicate(b"\n")
    assert user.wait("t")["state"] == "finished"
    assert user.git("log", "--format=%s", "agentguard/t~").split() == ["again", "first"]


@pytest.mark.slow
def test_the_branch_can_be_left_until_the_end(user):
    user.config("filesystem.live_branch = false\n")
    user.background("git commit -q --allow-empty -m one; echo ready; sleep 600")
    assert "t is running." in user.ag("merge", "t", status=125).stderr
    assert user.branches() == []
