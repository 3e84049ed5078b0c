"""git works inside as it does outside, and whatever state it ends in, the work comes out."""

import pytest

from support.user import wait_for, write


def subjects(user):
    return user.git("log", "--format=%s", "main..agentguard/t").splitlines()


def test_everyday_commands_and_the_agents_own_commit_ids(user):
    tip = user.inside(
        """exec 3>&1 >&2
        echo a > a; git add -A; git commit -m wrong; git commit --amend -m one
        echo b >> a; git stash; git stash pop; git commit -am two
        git switch -c side main; git mv src lib; git commit -m move
        git rebase agentguard/t
        git init --bare /tmp/remote; git remote add up /tmp/remote; git push -u up side
        git gc; git fsck; git rev-parse HEAD >&3
        """,
        "--name=t",
    )
    assert user.git("rev-parse", "agentguard/t") == tip
    assert subjects(user) == ["move", "two", "one"]
    assert user.files_on(tip) == {"README", "a", "lib/app.py"}
    assert user.show("t")["left"] == []


def test_the_identity_from_an_include_if_and_signing_on_the_host(user):
    write(
        user.home / "work.inc",
        '[user]\nname = "Ada \\"at\\" Work"\nemail = ada@work.test\nsigningKey = ABC\n',
    )
    user.git("config", "--global", "includeIf.gitdir:~/project/.path", "~/work.inc")
    user.sh("git config --global commit.gpgSign true; git config --global gpg.program false")
    user.inside("git commit -q --allow-empty -m one; touch left", "--name=t")
    assert set(user.git("log", "--format=%an <%ae>%n%cn <%ce>", "main..agentguard/t").splitlines()) == {
        'Ada "at" Work <ada@work.test>'
    }


def test_a_user_without_an_identity_can_still_commit(user):
    (user.home / ".gitconfig").unlink()
    assert user.task("git commit -q --allow-empty -m one")["commits"] == 1


def test_what_was_left_uncommitted_becomes_one_last_commit(user):
    user.commit({".gitignore": "*.o\n", "file": "", "dir/file": ""})
    task = user.task(
        "echo a > a; git add a; git commit -qm one; rm README; chmod +x src/app.py; ln -s a link; touch built.o kept.o;"
        "git add -f kept.o; rm file; mkdir file; touch file/inner; rm -r dir; touch dir; touch ':(glob)*' -- -n"
    )
    assert subjects(user) == ["Save work left uncommitted", "one"]
    expected = {".gitignore", "a", "link", "src/app.py", "file/inner", "dir", ":(glob)*", "-n"}
    assert (user.files_on("agentguard/t"), task["held"]) == (expected, ["kept.o"])
    assert user.git("ls-tree", "agentguard/t", "src/app.py").startswith("100755")
    assert (task["commits"], task["files_changed"], task["insertions"], task["deletions"]) == (2, 10, 2, 1)


@pytest.mark.parametrize(
    "script",
    [
        "true",
        "git checkout -qf HEAD~",
        "git checkout -qf other",
        "touch README",
        "echo x > x; git add x; rm x",
        "git switch -qc side",
    ],
)
@pytest.mark.sample(2)
def test_a_task_that_changed_nothing_leaves_no_branch(user, script):
    # git calls this file modified for ever, since it was committed before the rule on line ends.
    user.commit({"old.txt": "crlf\r\n"})
    user.sh(
        "echo '*.txt text' > .gitattributes; git add .gitattributes; git commit -qm rule; git branch line\u2028break"
    )
    user.git("branch", "other", user.git("commit-tree", "-p", "HEAD", "-m", "other", "HEAD^{tree}"))
    assert user.task(script)["branch"] is None
    assert user.branches() == []


@pytest.mark.parametrize(
    "damage",
    [
        "touch .git/index.lock .git/HEAD.lock .git/refs/heads/agentguard/t.lock",
        "echo '[broken' > .git/config",
        "echo garbage > .git/index",
        "echo garbage > .git/HEAD",
        "git checkout -q --detach",
        "git update-index --assume-unchanged done; git config core.safecrlf true",
        "git checkout -q --orphan nothing",
        "git update-index --split-index",
        "git pack-refs --all",
        "git config core.fsmonitor 'sleep 600'; git config filter.x.clean 'sleep 600';"
        "echo '* filter=x' > .git/info/attributes",
        "chmod 0 loose src .git .",
        "mkfifo .gitignore .git/refs/heads/fifo",
        "git checkout -qb side main; echo 1 > done; git add done; git commit -qm clash;"
        "git checkout -q -; ! git merge side; echo > done",
        "(while :; do echo >> loose; done) & sleep 0.1",
    ],
)
@pytest.mark.sample(2)
def test_commits_and_files_come_out_of_any_state(user, damage):
    task = user.task(f"echo > done; git add done; git commit -qm one; echo > loose; {damage}")
    assert task["state"] == "finished"
    assert "one" in subjects(user)
    assert user.files_on("agentguard/t") == {"README", "src/app.py", "done", "loose"}


@pytest.mark.parametrize("damage", ["rm -rf .git", "rm -rf .git/objects/??", "echo garbage > .git/packed-refs"])
@pytest.mark.sample(1)
def test_files_come_out_when_the_git_directory_is_beyond_use(user, damage):
    task = user.task(f"echo > done; git add done; git commit -qm one; echo > loose; {damage}")
    assert user.files_on("agentguard/t") == {"README", "src/app.py", "done", "loose"}
    assert "damaged" in task["left"][0]


def test_ending_on_the_users_branch_does_not_hide_the_work(user):
    user.task("git commit -q --allow-empty -m one; git checkout -q main")
    assert subjects(user) == ["one"]


def test_what_an_export_cannot_carry_is_reported_and_kept(user):
    done = user.ag(
        "run",
        "--name=t",
        "sh",
        "-ec",
        "git switch -qc side; git commit -q --allow-empty -m side; git switch -q -; echo x >> README; git stash -q;"
        "git branch merely-old; git init -q empty; git init -q nested;"
        "git -C nested commit -q --allow-empty -m n; touch ok",
    )
    left = ["nested repository empty", "nested repository nested", "branch side", "stash"]
    assert user.show("t")["left"] == left
    assert "not exported: nested repository empty" in done.stderr
    assert user.files_on("agentguard/t") == {"README", "src/app.py", "ok"}
    assert "branch side, stash" in user.ag("rm", "t", status=125).stderr
    assert list(user.data.glob("tasks/t.*/sandbox/worktree/nested/.git"))


def test_a_nested_repository_that_was_committed_is_reported_too(user):
    task = user.task("git init -q n; git -C n commit -q --allow-empty -m n; git add -A; git commit -qm all")
    assert (task["left"], task["held"]) == (["nested repository n"], ["n"])


def test_a_tree_that_git_refuses_fails_the_export_and_keeps_the_worktree(user):
    script = """touch kept; blob=$(echo x | git hash-object -w --stdin)
        inner=$(printf '100644 blob %s\\tconfig\\n' $blob | git mktree)
        bad=$(git commit-tree -p HEAD -m bad $(printf '040000 tree %s\\t.GIT\\n' $inner | git mktree))
        git update-ref HEAD $(git commit-tree -p $bad -m good HEAD^{tree})"""
    assert "hasDotgit" in user.ag("run", "--name=t", "sh", "-ec", script, status=125).stderr
    assert (user.show("t")["state"], user.branches()) == ("failed", [])
    user.ag("rm", "t", status=125)
    assert list(user.data.glob("tasks/t.*/sandbox/worktree/kept"))


def test_a_branch_that_appeared_meanwhile_is_not_overwritten_and_the_export_can_be_retried(user):
    user.background("touch work; echo ready; sleep 600")
    user.git("branch", "agentguard/t")
    assert "exists, with other commits" in user.ag("stop", "t", status=125).stderr
    assert user.git("rev-parse", "agentguard/t") == user.git("rev-parse", "main")
    user.git("branch", "-m", "agentguard/t", "mine")
    user.ag("stop", "t")
    assert "work" in user.files_on("agentguard/t")


def test_a_directory_that_became_a_link(user):
    user.task("mv src lib; ln -s lib src")
    assert user.files_on("agentguard/t") == {"README", "lib/app.py", "src"}


@pytest.mark.parametrize("option", ["--assume-unchanged", "--skip-worktree"])
def test_an_edit_that_git_was_told_to_overlook_comes_out(user, option):
    user.task(f"git update-index {option} README; echo edited > README")
    assert user.git("show", "agentguard/t:README") == "edited"


def test_ending_on_an_older_commit_does_not_hide_the_work(user):
    user.task("git commit -q --allow-empty -m one; git commit -q --allow-empty -m two; git checkout -q HEAD~")
    assert subjects(user) == ["two", "one"]


@pytest.mark.parametrize(
    ("script", "left"),
    [
        ("git tag -am note v1", "tag v1"),
        (
            "echo x > .git/info/exclude; git init -q x/y; git -C x/y commit -q --allow-empty -m y",
            "nested repository x/y",
        ),
        ("git update-ref refs/wip/x $(git commit-tree -m x HEAD^{tree})", "ref refs/wip/x"),
        ("git update-ref refs/data $(echo x | git hash-object -w --stdin)", "ref refs/data"),
        ("mkdir .Git; echo x > .Git/x", "the file .Git/x, whose name git refuses"),
        ("echo x > src/GIT~1", "the file src/GIT~1, whose name git refuses"),
        ("mkdir -p fx/.git; echo x > fx/.git/config", "nested repository fx"),
        ("mkdir -p src/a/b; touch src/a/seen; echo x > src/a/b/.git", "nested repository src/a/b"),
        ("echo x > x; git add x; rm x", "the staged version of x"),
        ("echo x > README; git add README; git show HEAD:README > README", "the staged version of README"),
        ("git init -q src", "nested repository src"),
        ("git worktree add -q --detach /tmp/other", "linked worktree other"),
        (
            "git switch -qc side; echo 1 > x; git add x; git commit -qm x; git switch -q -; echo 2 > x; git add x;"
            "git commit -qm y; echo edit > README; ! git merge --autostash side; git branch -qD side",
            "the stash of an unfinished merge or rebase",
        ),
    ],
)
@pytest.mark.sample(4)
def test_run_rm_keeps_work_in_odd_places(user, script, left):
    assert [one for one in user.task(script, "--rm")["left"] if one != "an unfinished merge"] == [left]


def test_a_staged_file_that_was_only_added_to_is_not_reported(user):
    assert user.task("echo x > x; git add x; echo y >> x; mkdir empty")["left"] == []


@pytest.mark.slow
def test_a_very_deep_ignored_directory_keeps_nothing_from_coming_out(user):
    user.commit({".gitignore": "deep\n"})
    deep = "d/" * 1200
    assert user.task(f"mkdir -p deep/{deep} .git/{deep}; touch work")["files_changed"] == 1
    user.ag("resume", "t", "--", "true")
    user.ag("rewind", "t", 0)
    assert user.files_on("agentguard/t") == {".gitignore", "README", "src/app.py"}


def test_commits_come_out_even_if_the_uncommitted_files_cannot(user):
    task = user.task(
        "git commit -q --allow-empty -m one; printf 'x working-tree-encoding=UTF-16' > .gitattributes; echo xx > x"
    )
    assert subjects(user) == ["one"]
    assert task["left"][0].startswith("uncommitted changes: ")


def test_a_task_outlives_the_linked_worktree_that_it_started_in(user):
    user.git("worktree", "add", "-b", "side", "../linked")
    user.ag("run", "-d", "--name=t", "sh", "-c", "touch work; echo ready; sleep 600", cwd=user.home / "linked")
    wait_for(lambda: "ready" in user.ag("logs", "t").stdout)
    user.git("worktree", "remove", "../linked")
    user.ag("stop", "t")
    assert "work" in user.files_on("agentguard/t")


def test_a_shallow_clone_of_a_tag_in_an_ignored_directory_is_no_work(user):
    user.commit({".gitignore": "build/\n"})
    user.git("tag", "v1")
    assert (
        user.task("git clone -q --depth 1 --branch v1 file://$PWD build/_deps/dep 2>/dev/null; touch a")["left"] == []
    )


def test_commits_left_on_a_detached_head_are_reported(user):
    script = "git switch -q --detach; git commit -q --allow-empty -m one; git rev-parse HEAD; git switch -q -"
    commit = user.inside(script, "--name=t", "--rm")
    assert user.show("t")["left"] == [f"commit {commit[:12]}, left on a detached HEAD"]
