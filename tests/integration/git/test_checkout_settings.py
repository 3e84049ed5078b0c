"""Checkouts that are sparse, signed, moved, or where an agent keeps its own state."""

import pytest

from support.checkouts import opened, refused, subjects, then
from support.requirements import needs_git
from support.user import need, write


@pytest.mark.parametrize("index", ["--no-sparse-index", "--sparse-index"])
@pytest.mark.sample(1)
def test_apply_refuses_files_outside_a_sparse_cone_and_writes_new_ones(user, index):
    user.commit({"docs/a": "a\n", "docs/b": "b\n"})
    user.git("sparse-checkout", "set", "--cone", index, "src")
    user.config("git.sparse = false")
    user.task("echo new > docs/a; rm docs/b; touch src/c")
    assert "leaves out files that the task has changed: docs/a, docs/b." in refused(user, "apply", "t")
    user.task("mkdir other; echo new > other/new", name="new")
    assert "1 file changed" in user.ag("apply", "new").stderr
    assert user.sh("cat other/new; test ! -e docs") == "new"
    user.git("sparse-checkout", "add", "docs")
    user.ag("apply", "t")
    assert user.sh("cat docs/*") == "new"


@needs_git(34)
def test_unsigned_commits_are_named_if_the_user_signs(user):
    need("ssh-keygen")
    user.task("touch work")
    user.task("touch other", name="other")
    user.sh("ssh-keygen -qt ed25519 -N '' -f ~/key; git config gpg.format ssh; git config user.signingKey ~/key")
    user.git("config", "commit.gpgSign", "true")
    assert "1 of the new commits is not signed" in user.ag("merge", "t").stderr
    assert "not signed" not in user.ag("merge", "--squash", "other").stderr


def test_the_users_wish_for_merge_commits_is_obeyed(user):
    user.git("config", "merge.ff", "false")
    user.task("touch work")
    user.ag("merge", "t")
    assert subjects(user)[0] == "Merge branch 'agentguard/t'"


@pytest.mark.slow
def test_tasks_follow_a_repository_that_has_moved(user):
    user.task("touch work .envrc")
    user.task("touch other", name="other")
    user.background("touch live; echo ready; sleep 600", name="live")
    path, old = opened(user), user.repo
    user.repo = old.rename(user.home / "moved")
    for command in ("open t", "release --yes t .envrc", "rm other", "stop live", "merge t", "fork t", "rewind t 0"):
        said = user.ag(*command.split(), cwd="/", status=125).stderr
        assert f"no longer at {old}" in said and "agentguard sync" in said, command
    assert "work" in user.ag("diff", "t").stdout

    user.ag("sync", "t")
    assert {task["repository"] for task in user.tasks()} == {str(user.repo)}
    assert then(user, "pwd; touch more") == str(old)
    assert user.ag("fork", "t", "--", "ls", "more").stdout == "more\n"
    assert user.sh("git status --short; ls more", cwd=path) == "more"
    for command in ("stop live", "merge live", "merge other", "release --yes t .envrc", "merge t"):
        user.ag(*command.split(), cwd="/")
    assert user.files_on("main") >= {"work", ".envrc", "other", "live", "more"}


def test_a_merge_in_the_new_place_is_enough_and_another_repository_is_not_taken_for_it(user):
    user.task("touch work")
    stranger = user.make_repo(user.home / "stranger")
    user.repo = user.repo.rename(user.home / "moved")
    assert "no longer at" in user.ag("merge", "t", cwd=stranger, status=125).stderr
    user.ag("merge", "t")
    assert (user.repo / "work").exists()


@pytest.mark.parametrize(
    ("repository", "state"),
    [
        (".claude", ".claude/projects"),
        (".config/opencode/agents", ".config/opencode/agents"),
        (".local", ".local/state"),
    ],
)
@pytest.mark.sample(1)
def test_an_agents_state_is_not_work_where_the_repository_lies_in_its_place(user, repository, state):
    user.env["XDG_DATA_HOME"] = str(user.place / "data")
    user.repo = user.make_repo(user.home / repository)
    user.task(f"mkdir -p ~/{state}; echo token > ~/{state}/x; touch work")
    assert [line for line in user.ag("diff", "t").stdout.split("\n") if line.startswith("diff")] == [
        "diff --git a/work b/work"
    ]


def test_nor_is_state_that_a_variable_puts_there(user):
    user.config('env.pass = ["CLAUDE_CONFIG_DIR"]')
    user.env["CLAUDE_CONFIG_DIR"] = str(user.repo / "local/claude")
    user.task("mkdir -p $CLAUDE_CONFIG_DIR; echo token > $CLAUDE_CONFIG_DIR/x; touch local/work")
    assert user.files_on("agentguard/t") == {"README", "src/app.py", "local/work"}


def test_nor_is_what_a_profile_puts_into_home(user):
    write(user.home / ".config/agentguard/profiles/mine.toml", '[agent.home]\n".mine/state" = "seeded"\n')
    user.repo = user.make_repo(user.home / ".mine")
    assert user.inside("cat ~/.mine/state", "--profile=mine", "--name=t") == "seeded"
    assert user.branches() == []


def test_open_runs_no_script_of_the_tasks_that_a_filter_has_come_to_name_since_the_export(user):
    write(user.repo / "scripts/f.sh", "#!/bin/sh\ncat\n", 0o755)
    user.commit({".gitattributes": "*.txt filter=x\n", "z.txt": "z\n"})
    fired = user.place / "fired"
    assert user.task(f"echo 'touch {fired}' >> scripts/f.sh; touch work")["held"] == []
    user.git("config", "filter.x.smudge", "./scripts/f.sh")
    user.git("worktree", "add", "--detach", "../plain", "agentguard/t")
    fired.unlink()  # plain git does run it
    assert (opened(user) / "work").exists()
    assert (fired.exists(), user.show("t")["held"]) == (False, ["scripts/f.sh"])


@needs_git(34)
def test_a_failed_merge_in_a_sparse_checkout_can_be_tried_again(user):
    user.commit({"far/x": "1\n"})
    user.git("sparse-checkout", "set", "src")
    user.task("mkdir -p far; echo 2 > far/x; echo 2 > README; git add --sparse -A; git commit -qm one")
    lock = write(user.repo / ".git/index.lock", "")
    user.ag("merge", "t", status=125)
    lock.unlink()
    user.ag("merge", "t")
    assert user.git("show", "main:far/x") == "2"


def test_apply_keeps_an_ignored_file_in_a_directory_that_becomes_a_file(user):
    user.commit({".gitignore": "*.local\n", "conf/a": "a\n"})
    write(user.repo / "conf/mine.local", "only copy")
    user.task("git rm -rq conf; rm -rf conf; echo x > conf")
    assert "in the way: conf/mine.local" in refused(user, "apply", "t")


def test_running_the_tests_in_the_opened_worktree_is_no_work(user):
    user.commit({".gitignore": ".coverage\n*.egg-info/\n"})
    user.task("touch a")
    user.sh("touch .coverage; mkdir x.egg-info; touch x.egg-info/P", cwd=opened(user))
    user.ag("merge", "t")
    user.ag("rm", "t")
    user.assert_nothing_left()
