"""When either side rewrites history, only the task's own changes land, and each commit lands once."""

import pytest

from support.checkouts import each_way, opened, refused, subjects, then
from support.user import wait_for, write

TWO_COMMITS = "touch a; git add a; git commit -qm one; echo b > b; git add b; git commit -qm two"
AMEND = "git rm -q secret; git commit -q --amend -m clean"


def has_secret(user):
    return (user.repo / "secret").exists() or " secret\n" in user.git("rev-list", "--objects", "HEAD") + "\n"


@each_way
def test_a_file_that_the_user_amended_out_of_the_root_commit_stays_out(user, take):
    user.sh("echo hunter2 > secret; git add secret; git commit -q --amend -m first")
    user.task(TWO_COMMITS)
    user.sh(AMEND)
    assert "only the task's own changes" in user.ag(*take, "t").stderr
    assert (has_secret(user), user.sh("cat a b")) == (False, "b")
    if take == ["merge"]:
        assert subjects(user) == ["two", "one", "clean"]
        assert "already" in user.ag("merge", "t").stderr
        then(user, "echo newer > b; git commit -qam three")
        user.ag("merge", "t")
        assert (subjects(user), has_secret(user)) == (["three", "two", "one", "clean"], False)
        user.ag("gc")
        user.assert_nothing_left()


@pytest.mark.parametrize(
    ("rewrite", "inside"),
    [
        ("git reset -q --hard HEAD~", "true"),
        (f"git branch backup; git update-ref refs/remotes/origin/main HEAD; {AMEND}", "true"),
        (f"{AMEND}; git reflog expire --expire=now --all; git gc -q --prune=now", "true"),
        (f"git switch -qc other; {AMEND}", "true"),
        (AMEND, "git merge -q --no-edit main"),
        (AMEND, "git rebase -q main"),
        (AMEND, "git rebase -q main; git rm -q secret; git commit -qm oops"),
    ],
)
def test_nor_does_any_other_rewrite_of_the_base_bring_it_back(user, rewrite, inside):
    user.commit({"secret": "hunter2\n", "kept": "kept\n"}, "leak")
    user.task(TWO_COMMITS)
    user.sh(rewrite)
    user.ag("sync", "t")
    then(user, inside)
    user.ag("merge", "t")
    assert (has_secret(user), user.sh("cat a b")) == (False, "b")
    assert "leak" not in subjects(user, "HEAD")


def test_nor_does_a_commit_that_the_task_got_by_sync_and_the_user_then_dropped(user):
    user.task(TWO_COMMITS)
    user.commit({"secret": "hunter2\n"})
    user.ag("sync", "t")
    then(user, "git rebase -q main")
    user.git("reset", "--hard", "HEAD~")
    user.ag("merge", "t")
    assert (subjects(user), has_secret(user)) == (["two", "one", "first"], False)


def test_a_conflict_after_a_rewrite_does_not_advise_a_plain_merge(user):
    user.commit({"secret": "hunter2\n", "kept": ""})
    user.task("echo more >> secret")
    user.sh(AMEND)
    said = refused(user, "merge", "t")
    assert "secret" in said and "git merge" not in said


def test_a_task_that_amends_its_base_does_not_undo_the_users_revert_of_it(user):
    user.commit({"secret": "hunter2\n"})
    user.task("touch a; git add a; git commit -q --amend -m amended")
    user.git("revert", "--no-edit", "HEAD")
    assert "secret" not in user.ag("diff", "t").stdout
    user.ag("merge", "t")
    assert user.files_on("main") == {"README", "src/app.py", "a"}


def test_commits_of_another_branch_that_come_along_are_named(user):
    user.git("switch", "-c", "feature")
    user.commit({"feature": ""})
    user.task("touch work")
    user.git("switch", "main")
    assert "built on 1 commit of yours" in user.ag("merge", "t").stderr


def test_work_that_was_merged_and_undone_is_merged_again(user):
    tip = user.task(TWO_COMMITS)["tip"]
    user.ag("merge", "t")
    user.git("reset", "--hard", "HEAD~2")
    user.ag("merge", "t")
    assert user.git("rev-parse", "main") == tip


@pytest.mark.parametrize("use", ["open", "push", "fork"])
def test_a_rebase_inside_brings_each_commit_once(user, use):
    tip = user.task(TWO_COMMITS)["tip"]
    uses = {
        "open": lambda: opened(user),
        "push": lambda: user.git("update-ref", "refs/remotes/origin/agentguard/t", tip),
        "fork": lambda: user.ag("fork", "t", "--name=f", "--", "true"),
    }
    uses[use]()
    user.commit({"newer": ""})
    user.ag("sync", "t")
    then(user, "git rebase -q main")
    assert user.sh("git status --porcelain; ls newer", cwd=opened(user)) == "newer"
    user.ag("merge", "t")
    assert subjects(user) == ["two", "one", "change", "first"]


def test_so_does_a_release_after_a_merge(user):
    user.task("touch a .envrc; git add .; git commit -qm one")
    user.ag("merge", "t")
    user.ag("release", "--yes", "t", ".envrc")
    user.ag("merge", "t")
    assert (subjects(user).count("one"), user.files_on("main") >= {"a", ".envrc"}) == (1, True)


def test_so_does_a_merge_after_the_user_has_rebased_what_they_merged(user):
    user.task("echo a > a; git add a; git commit -qm one")
    user.ag("merge", "t")
    user.sh("git switch -qc up HEAD~; git commit -q --allow-empty -m up; git rebase -q up main")
    then(user, "echo b > a; git commit -qam two")
    user.ag("merge", "t")
    assert subjects(user) == ["two", "one", "up", "first"]


def commit_on_the_branch(user, script="echo mine >> b"):
    return user.sh(f"{script}; git add -A; git commit -qm mine; git rev-parse HEAD", cwd=opened(user))


@pytest.mark.parametrize("sync", [True, False])
def test_the_agent_goes_on_from_the_users_commit(user, sync):
    user.task(TWO_COMMITS)
    mine = commit_on_the_branch(user, "echo mine >> b; touch .envrc")
    assert not sync or "agentguard/t" in user.ag("sync", "t").stderr
    assert then(user, "git rev-parse HEAD; git status --short; echo again >> b; git commit -qam three") == mine
    assert user.show("t")["held"] == []
    assert "+b\n+mine\n+again" in user.ag("diff", "t").stdout
    user.ag("merge", "t")
    assert (subjects(user), user.git("rev-parse", "main~")) == (["three", "mine", "two", "one", "first"], mine)


def test_held_changes_stay_in_the_worktree_and_held_when_it_does(user):
    user.task("echo b > b; echo evil > .envrc; git add .; git commit -qm one; touch loose")
    commit_on_the_branch(user)
    assert then(user, "cat b .envrc; git status --short") == "b\nmine\nevil\n?? .envrc"
    assert (user.show("t")["held"], user.show("t")["left"]) == ([".envrc"], [])
    assert "evil" not in user.git("log", "--all", "--patch")


def test_the_agent_cannot_drop_the_users_commit_but_may_rebase_it(user):
    user.task(TWO_COMMITS)
    commit_on_the_branch(user, "echo mine > mine")
    user.commit({"newer": ""})
    user.ag("sync", "t")
    then(user, "git rebase -q main")
    assert subjects(user, "agentguard/t") == ["mine", "two", "one", "change", "first"]
    then(user, "git reset -q --hard HEAD~2")
    assert subjects(user, "agentguard/t") == ["mine", "one", "change", "first"]


def test_work_that_the_user_takes_off_the_branch_leaves_the_worktree_and_is_kept(user):
    user.task(TWO_COMMITS)
    user.git("reset", "--hard", "HEAD~", cwd=opened(user))
    assert then(user, "ls; git log -1 --format=%s --branches=before*") == "README\na\nsrc\ntwo"
    assert "branch before-" in refused(user, "rm", "t")


def test_a_commit_of_the_users_while_the_agent_works_on_the_same_lines(user):
    user.task(TWO_COMMITS)
    user.ag("resume", "t", "-d", "--", "sh", "-c", "echo theirs > b; git commit -qam three; echo ready; sleep 600")
    wait_for(lambda: "ready" in user.ag("logs", "t").stdout)
    mine = commit_on_the_branch(user)
    assert "user/agentguard/t" in user.ag("stop", "t", status=125).stderr
    assert user.git("rev-parse", "agentguard/t") == mine
    assert "+theirs" in user.ag("diff", "t").stdout
    then(user, "git merge -q --no-edit -X ours user/agentguard/t")
    user.ag("merge", "t")
    assert (user.sh("cat b"), sorted(subjects(user))[1:]) == ("theirs", ["first", "mine", "one", "three", "two"])


def test_a_commit_of_the_users_while_the_agent_rebases(user):
    user.task(TWO_COMMITS)
    user.commit({"newer": ""})
    user.ag("sync", "t")
    user.ag("resume", "t", "-d", "--", "sh", "-c", "git rebase -q main; echo ready; sleep 600")
    wait_for(lambda: "ready" in user.ag("logs", "t").stdout)
    commit_on_the_branch(user)
    write(opened(user) / "README", "an edit")
    user.ag("stop", "t")
    assert subjects(user, "agentguard/t") == ["mine", "two", "one", "change", "first"]
    assert user.git("status", "--short", cwd=opened(user)) == "M README"
