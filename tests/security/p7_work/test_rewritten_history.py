"""When either side rewrites history, only the task's own changes land, and each commit lands once."""

import pytest

from support.checkouts import each_way, opened, refused, subjects, then
from support.user import wait_for, write

TWO_COMMITS = "touch a; git add a; git commit -qm one; echo b > b; git add b; git commit -qm two"
AMEND = "git rm -q secret; git commit -q --amend -m clean"


def has_secret(user):
    return (user.repo / "secret").exists() or " secret\n" in user.git("rev-list", "--objects", "HEAD") + "\n"


@each_way
@pytest.mark.sample(1)
def test_a_file_that_the_user_amended_out_of_the_root_commit_stays_out(user, take):
    user.sh("echo hunter2 > secret; git add secret; git commit -q --amend -m first")
    user.task(TWO_COMMITS)
    user.sh(AMEND)
    said = user.ag(*take, "t").stderr
    assert (has_secret(user), user.sh("cat a b")) == (False, "b")
    assert "only the task's own changes" in said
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
@pytest.mark.sample(1)
def test_nor_does_any_other_rewrite_of_the_base_bring_it_back(user, rewrite, inside):
    user.commit({"secret": "hunter2\n", "kept": "kept\n"}, "leak")
    user.task(TWO_COMMITS)
    user.sh(rewrite)
    user.ag("sync", "t")
    then(user, inside)
    user.ag("merge", "t")
    assert (has_secret(user), user.sh("cat a b")) == (False, "b")
    assert "leak" not in subjects(user, "HEAD")


@pytest.mark.slow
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
@pytest.mark.sample(1)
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


@pytest.mark.slow
def test_so_does_a_release_after_a_merge(user):
    user.task("touch a .envrc; git add .; git commit -qm one")
    user.ag("merge", "t")
    user.ag("release", "--yes", "t", ".envrc")
    user.ag("merge", "t")
    assert (subjects(user).count("one"), user.files_on("main") >= {"a", ".envrc"}) == (1, True)


@pytest.mark.slow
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
@pytest.mark.sample(1)
def test_the_agent_goes_on_from_the_users_commit(user, sync):
    user.task(TWO_COMMITS)
    mine = commit_on_the_branch(user, "echo mine >> b; touch .envrc")
    assert not sync or "agentguard/t" in user.ag("sync", "t").stderr
    assert then(user, "git rev-parse HEAD; git status --short; echo again >> b; git commit -qam three") == mine
    assert user.show("t")["held"] == []
    assert "+b\n+mine\n+again" in user.ag("diff", "t").stdout
    user.ag("merge", "t")
    assert (subjects(user), user.git("rev-parse", "main~")) == (["three", "mine", "two", "one", "first"], mine)


@pytest.mark.slow
def test_held_changes_stay_in_the_worktree_and_held_when_it_does(user):
    user.task("echo b > b; echo evil > .envrc; git add .; git commit -qm one; touch loose")
    commit_on_the_branch(user)
    assert then(user, "cat b .envrc; git status --short") == "b\nmine\nevil\n?? .envrc"
    assert (user.show("t")["held"], user.show("t")["left"]) == ([".envrc"], [])
    assert "evil" not in user.git("log", "--all", "--patch")


@pytest.mark.slow
def test_the_agent_may_rebase_the_users_commit_and_one_that_it_drops_gets_a_branch(user):
    user.task(TWO_COMMITS)
    mine = commit_on_the_branch(user, "echo mine > mine")
    user.commit({"newer": ""})
    user.ag("sync", "t")
    then(user, "git rebase -q main")
    assert (subjects(user, "agentguard/t"), user.branches()) == (
        ["mine", "two", "one", "change", "first"],
        ["agentguard/t"],
    )
    said = user.ag("resume", "t", "--", "git", "reset", "--hard", "HEAD~2").stderr
    assert subjects(user, "agentguard/t") == ["one", "change", "first"]
    assert (kept := user.show("t")["your_commits"]) in said
    assert user.git("rev-parse", kept) == mine


@pytest.mark.slow
def test_so_does_one_that_a_rewind_takes_off(user):
    user.task(TWO_COMMITS)
    mine = commit_on_the_branch(user)
    user.ag("sync", "t")
    user.ag("rewind", "t", 0)
    assert user.git("rev-parse", user.show("t")["your_commits"], "agentguard/t").split() == [
        mine,
        user.git("rev-parse", "main"),
    ]


def test_work_that_the_user_takes_off_the_branch_leaves_the_worktree_and_is_kept(user):
    user.task(TWO_COMMITS)
    user.git("reset", "--hard", "HEAD~", cwd=opened(user))
    assert then(user, "ls; git log -1 --format=%s --branches=before*") == "README\na\nsrc\ntwo"
    assert "branch before-" in refused(user, "rm", "t")


def test_a_commit_of_the_users_while_the_agent_works_on_the_same_lines(user):
    user.config("filesystem.live_branch = false")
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


@pytest.mark.slow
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


@pytest.mark.parametrize("inside", ["git rebase -q --onto main HEAD~ || true", "git merge -q main || true"])
@pytest.mark.sample(1)
def test_the_agent_can_resolve_a_conflict_with_a_rewritten_base(user, inside):
    user.commit({"f": "v1\n"})
    user.task("echo task > f; git commit -qam one")
    user.sh("echo v1b > f; git commit -qa --amend -m amended")
    user.ag("merge", "t", status=125)
    user.ag("sync", "t")
    finish = "GIT_EDITOR=true git rebase --continue" if "rebase" in inside else "git commit -qm merged"
    then(user, f"{inside}; echo resolved > f; git add f; {finish}")
    user.git("merge-base", "--is-ancestor", "main", "agentguard/t")
    user.ag("merge", "t")
    assert user.sh("cat f") == "resolved"


def test_the_user_can_resolve_it_on_the_branch(user):
    user.commit({"f": "v1\n"})
    user.task("echo task > f; git commit -qam one")
    user.sh("echo v1b > f; git commit -qa --amend -m amended")
    user.sh("git rebase -q -X theirs --onto main HEAD~", cwd=opened(user))
    user.ag("merge", "t")
    assert user.sh("cat f") == "task"


def test_a_task_stacked_on_another_tasks_branch(user):
    user.task("echo a > a; git add a; git commit -qm one", name="a")
    user.task("echo b > b; git add b; git commit -qm two", "--from", "agentguard/a", name="b")
    said = user.ag("merge", "b").stderr
    assert ("rewritten" in said, subjects(user)) == (False, ["two", "one", "first"])


@pytest.mark.slow
def test_a_deletion_that_the_task_amends_into_its_base_lands(user):
    user.commit({"secret": "hunter2\n", "kept": "kept\n"}, "feature")
    user.task("git rm -q secret; git commit -q --amend --no-edit; echo b > b; git add b; git commit -qm two")
    assert "-hunter2" in user.ag("diff", "t").stdout
    user.ag("merge", "t")
    assert ("secret" in user.files_on("main"), subjects(user).count("feature")) == (False, 1)


@pytest.mark.slow
def test_a_merged_commit_that_the_user_rewords_does_not_land_again(user):
    user.task("echo a > a; git add a; git commit -qm one")
    user.ag("merge", "t")
    user.git("commit", "--amend", "-m", "better words")
    then(user, "echo b > b; git add b; git commit -qm two")
    user.ag("merge", "t")
    assert "one" not in subjects(user)


@pytest.mark.slow
def test_what_the_task_took_back_does_not_land_after_a_push(user):
    user.task("echo hunter2 > secret; touch a; git add -A; git commit -qm one")
    user.git("update-ref", "refs/remotes/origin/agentguard/t", "agentguard/t")
    then(user, "git rm -q secret; git commit -q --amend -m clean")
    user.ag("merge", "t")
    assert "hunter2" not in user.git("log", "-p", "main")


def test_a_renamed_branch_is_not_rewritten(user):
    user.git("switch", "-c", "feature")
    user.commit({"feature": "1\n"})
    user.task("echo 2 > feature; git commit -qam one")
    user.sh("git branch -m feat; git switch -q main")
    user.ag("merge", "t")
    assert user.sh("cat feature") == "2"


@pytest.mark.slow
def test_a_commit_moved_from_main_to_a_branch_before_the_task_is_not_rewritten(user):
    user.commit({"feature": "1\n"})
    user.sh("git switch -qc feature; git branch -f main HEAD~")
    user.task("echo b > b; git add b; git commit -qm one")
    user.git("switch", "main")
    said = user.ag("merge", "t").stderr
    assert "feature" in user.files_on("main"), said


def test_a_resume_with_no_commit_of_the_users_leaves_the_worktree(user):
    user.task("echo a > a")
    user.ag("merge", "t")
    then(user, "echo b > b")
    done = user.ag("resume", "t", "--", "git", "status", "--short")
    assert "as you have left it" not in done.stderr, done.stdout


@pytest.mark.slow
def test_a_task_that_takes_its_work_back_after_a_squash(user):
    user.task("echo a > a; echo b > b")
    user.ag("merge", "--squash", "t")
    then(user, "rm a b")
    user.ag("merge", "--squash", "t")
    assert user.files_on("main") == {"README", "src/app.py"}


def test_a_squash_that_drops_the_users_file_lands_what_diff_shows(user):
    user.task("echo a > a; git add a; git commit -qm one")
    user.sh("echo mine > mine; git add mine; git commit -qm mine", cwd=opened(user))
    user.ag("sync", "t")
    then(user, "git rm -q mine; git commit -qm drop; git reset -q --soft main; git commit -qm all")
    shown = user.ag("diff", "t").stdout
    user.ag("merge", "t")
    assert ("mine" in user.files_on("main")) == ("mine" in shown)


def test_a_resolution_that_keeps_a_line_which_the_user_took_out_is_refused(user):
    user.commit({"f": "hunter2\nv1\n"})
    user.task("echo task >> f; git commit -qam one")
    user.sh("echo v2 > f; git commit -qa --amend -m amended")
    user.ag("sync", "t")
    then(user, "git merge -q --no-edit -X ours main")
    assert "conflicts with your checkout in: f." in refused(user, "merge", "t")


@pytest.mark.slow
def test_what_the_user_amended_into_a_merge_is_kept_when_a_rebase_drops_that(user):
    user.task(TWO_COMMITS)
    user.commit({"newer": ""})
    user.ag("sync", "t")
    then(user, "git merge -q --no-edit main")
    user.sh("echo mine > mine; git add mine; git commit -q --amend --no-edit", cwd=opened(user))
    then(user, "git rebase -q main")
    assert "mine" in user.files_on(user.show("t")["your_commits"]) - user.files_on("agentguard/t")
