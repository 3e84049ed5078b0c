"""After a kill at any point of a release, the record, the audit log and the branch agree."""

import shutil

import pytest

from support.user import wait_for, write


@pytest.fixture
def kill_at(user):
    """Put a git on PATH that, once asked to, kills the daemon before or after one of its commands."""
    git, order = shutil.which("git", path=user.env["PATH"]), user.place / "order"
    script = f"""#!/bin/sh
        [ -e {order} ] && read when command pid < {order} || exec {git} "$@"
        case " $* " in *" $command "*) rm {order} ;; *) exec {git} "$@" ;; esac
        [ $when = before ] || {git} "$@"
        kill -9 $pid
    """
    user.add_to_path(write(user.home / "tools/git", script, 0o755).parent)
    return lambda point: write(order, f"{point} {user.daemon_pid()}\n")


def gate_state(user):
    return user.show("t")["held"], len(user.audit(event="release")), ".envrc" in user.files_on("agentguard/t")


@pytest.mark.parametrize("point", ["before pack-objects", "before update-ref", "after update-ref"])
@pytest.mark.sample(1)
def test_a_killed_release_is_finished_and_recorded_once(user, kill_at, point):
    user.task("touch .envrc .mcp.json work")
    kill_at(point)
    assert "the daemon ended" in user.ag("release", "--yes", "t", ".envrc", status=None).stderr
    assert gate_state(user) == ([".mcp.json"], 1, True)
    assert user.show("t")["tip"] == user.audit(event="release")[0]["tip"] == user.git("rev-parse", "agentguard/t")
    user.ag("audit", "verify")


@pytest.mark.slow
def test_a_release_that_was_killed_after_its_audit_record_gets_no_second_one(user, kill_at):
    user.task("touch .envrc work")
    kill_at("after update-ref")
    user.ag("release", "--yes", "t", ".envrc", status=None)
    (journal,) = user.data.glob("tasks/*/release.json")
    pending = journal.read_bytes()
    assert gate_state(user) == ([], 1, True)
    user.ag("daemon", "stop")
    write(journal, pending)
    assert gate_state(user) == ([], 1, True)
    wait_for(lambda: not journal.exists())


def test_a_refused_release_is_not_made_by_the_next_daemon(user):
    user.task("touch .envrc work")
    lock = write(user.repo / ".git/refs/heads/agentguard/t.lock", "")
    assert user.ag("release", "--yes", "t", ".envrc", status=None).returncode
    lock.unlink()
    user.ag("daemon", "stop")
    assert gate_state(user) == ([".envrc"], 0, False)
