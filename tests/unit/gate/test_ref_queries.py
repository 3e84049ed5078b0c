"""A snapshot of the user's refs answers as git does, with no process for each task."""

import os
import subprocess

import pytest

from agentguard.gate.ref_queries import Refs, RefSnapshot
from agentguard.git.command import Git

PUSHED = {"refs/remotes/origin/copy"}
SCRIPT = """
git init -qb main; git commit -q --allow-empty -m first
for name in waiting merged merged-deleted deleted tagged pushed detached; do
    git branch agentguard/$name $(git commit-tree -p HEAD -m $name HEAD^{tree}); git rev-parse agentguard/$name
done
git reset -q $(git commit-tree -p agentguard/merged -p agentguard/merged-deleted -m merge HEAD^{tree})
git tag kept agentguard/tagged; git update-ref refs/remotes/origin/copy agentguard/pushed
git checkout -q --detach agentguard/detached
git branch -qD agentguard/merged-deleted agentguard/deleted agentguard/tagged agentguard/detached
"""


@pytest.fixture
def repository(tmp_path):
    (tmp_path / ".gitconfig").write_text("[user]\nname = A\nemail = a@example.test\n")
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    tips = subprocess.check_output(["sh", "-ec", SCRIPT], cwd=tmp_path, env=env, text=True).split()
    return Git("git", str(tmp_path), env), [*tips, "1" * 40]


def answers(refs, commits):
    return refs.tip("agentguard/waiting"), [(refs.is_merged(one, PUSHED), refs.reach(one)) for one in commits]


def test_a_snapshot_answers_as_git_does_and_runs_nothing_more(repository, monkeypatch):
    user, commits = repository
    expected, snapshot = answers(Refs(user), commits), RefSnapshot(user, commits, PUSHED)
    assert [merged + reached for merged, reached in expected[1]] == [1, 2, 2, 0, 1, 1, 0, 0]
    assert answers(snapshot.current(), commits) == answers(RefSnapshot(user, [], PUSHED), commits) == expected
    monkeypatch.delattr(subprocess, "Popen")
    assert answers(snapshot, commits) == expected


def test_what_is_asked_before_a_removal_sees_a_merge_that_was_undone_since(repository):
    user, (_, merged, *_) = repository
    snapshot = RefSnapshot(user, [merged], ())
    user.run("branch", "-f", "main", f"{merged}^")
    assert (snapshot.is_merged(merged, ()), snapshot.current().is_merged(merged, ())) == (True, False)
