"""A git operation that a task has left half done never reaches its branch or the user's."""

import pytest

from support.checkouts import TAKES, refused, subjects, then

TWO_COMMITS = "echo task > README; git commit -qam one; echo two > two; git add two; git commit -qm two"
# The first commit of `side` applies, and the second conflicts.
SIDE = (
    "git switch -qc side main; touch half; git add half; git commit -qm half; echo side > README; git commit -qam side;"
    "git switch -q -"
)
OPERATIONS = {
    "an unfinished rebase": "! git rebase side",
    "an unfinished rebase, by patches": "! git rebase --apply side",
    "an unfinished rebase, at an edit": "git -c sequence.editor='sed -i 1s/pick/edit/' rebase -i main",
    "an unfinished merge": "! git merge side",
    "an unfinished merge, with its markers staged": "! git merge side; git add README",
    "an unfinished cherry-pick": "! git cherry-pick side",
    "an unfinished cherry-pick, of a range": "! git cherry-pick main..side",
    "an unfinished revert": "! git revert --no-edit HEAD side",
    "an unfinished am": "git format-patch --stdout main..side > ~/mail; ! git am -3 ~/mail",
    "an unfinished bisect": "git bisect start HEAD main; echo probe >> README",
    "an unresolved conflict": "! git merge --squash side",
    "an unresolved conflict, of a rebase that was quit": "! git rebase side; git rebase --quit",
    "an unresolved conflict, from a stash": (
        "git switch -q side; echo x > README; git stash; git switch -q -; ! git stash pop"
    ),
}


def test_a_rebase_that_stops_on_a_conflict_leaves_the_branch_and_can_be_finished(user):
    tip = user.task(TWO_COMMITS)["tip"]
    user.commit({"README": "main\n"})
    user.ag("sync", "t")
    said = user.ag("resume", "t", "--", "git", "rebase", "main", status=1).stderr
    assert "not exported: an unfinished rebase" in said
    assert user.git("rev-parse", "agentguard/t") == tip
    assert "<<<<" not in user.ag("diff", "t").stdout
    for take in TAKES:
        assert "git rebase --abort" in refused(user, *take, "t")
    assert "an unfinished rebase" in refused(user, "rm", "t")
    then(user, "echo both > README; git add README; git -c core.editor=true rebase --continue")
    user.ag("merge", "t")
    assert (subjects(user), user.sh("cat README")) == (["two", "one", "change", "first"], "both")


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.sample(2)
def test_the_branch_gets_the_state_from_before_the_operation(user, name):
    task = user.task(f"{TWO_COMMITS}; {SIDE}; {OPERATIONS[name]}")
    assert task["left"][0] == name.partition(",")[0]
    assert subjects(user, "agentguard/t") == ["two", "one", "first"]
    assert task["left"][0] in refused(user, "merge", "t")


def test_uncommitted_work_that_the_operation_has_stashed_stays_on_the_branch(user):
    tip = user.task(f"{TWO_COMMITS}; {SIDE}; echo edit >> two")["tip"]
    then(user, "! git rebase --autostash side")
    assert (user.git("rev-parse", "agentguard/t"), user.git("show", "agentguard/t:two")) == (tip, "two\nedit")


@pytest.mark.slow
def test_a_checkpoint_from_the_middle_is_still_unfinished_after_a_rewind_or_a_fork(user):
    user.task(f"{TWO_COMMITS}; {SIDE}; ! git rebase side")
    user.ag("fork", "t", "--name=f", "--", "grep", "-q", "<<<<", "README")
    user.ag("rewind", "t", 0)
    user.ag("rewind", "t", "--undo")
    for name in ("t", "f"):
        assert "an unfinished rebase" in refused(user, "merge", name)
    assert "<<<<" not in user.git("log", "--all", "--patch")
    then(user, "echo both > README; git commit -qam resolved", "f")
    user.ag("merge", "f")


def test_work_is_not_merged_into_the_middle_of_the_users_bisect_or_conflict(user):
    user.task("touch work")
    user.sh("echo 1 > README; git stash -q; echo 2 > README; git commit -qam two; ! git stash pop")
    assert "middle of a conflict" in refused(user, "merge", "t")
    user.sh("git reset -q --hard; git commit -q --allow-empty -m three; git bisect start HEAD HEAD~2")
    assert "middle of a bisect" in refused(user, "merge", "t")


def test_commits_after_a_failed_am_come_out(user):
    user.task(
        "echo a > README; git commit -qam one; git format-patch -1 --stdout > /tmp/p;"
        "echo b > README; git commit -qam two;"
        "git am /tmp/p || true; echo c > c; git add c; git commit -qm three"
    )
    assert "three" in subjects(user, "agentguard/t")
