"""Checkpoints, rewinds and forks."""

import json

import pytest

from support.backends import choose
from support.checkpoints import STATE, WORK, WORKED, Shell, delete_everything_and_rewind, listed, take, then
from support.user import need, wait_for, write

ONLY_ASKED = "checkpoints.auto = false\n"


@pytest.mark.parametrize("kind", ["jail", "gvisor"])
@pytest.mark.sample(1)
def test_an_agent_that_deletes_everything_loses_nothing_older_than_its_last_checkpoint(user, kind):
    choose(user, kind)
    delete_everything_and_rewind(user)


def test_a_rewind_overwrites_no_file_that_was_too_large_to_save(user):
    user.commit({"db": "old\n"})
    user.task("echo precious > db; truncate -s 1001M db")
    assert "overwrite db, which is too large" in user.ag("rewind", "t", 0, status=125).stderr
    assert then(user, "head -c 8 db") == "precious"


def test_ignored_files_stay_ignored_across_a_rewind_and_what_it_left_is_not_collected(user):
    user.config(ONLY_ASKED)
    user.task(
        "echo 'my*' > .gitignore; mkdir 'my [data]'; echo precious > 'my [data]/db'; git add -A; git commit -qm a"
    )
    user.ag("rewind", "t", 0)
    assert user.files_on("agentguard/t") == {"README", "src/app.py"}
    assert "nowhere else: checkpoint 1" in user.ag("rm", "t", status=125).stderr
    user.ag("gc")
    user.ag("rewind", "t", "--undo")
    assert then(user, "cat my*/db; git status --short") == "precious"
    user.ag("rm", "t")


def test_a_running_task_is_rewound_and_that_is_undone(user):
    user.config(f"filesystem.live_branch = false\n{ONLY_ASKED}")
    user.commit({".gitignore": "*.log\n"}, "first --amend")
    shell = Shell(user)
    shell(f"{WORK}; echo forced > forced.log; git add -f forced.log")
    first = shell(STATE)
    assert (take(user, "-m", "good"), take(user)) == (1, 1)
    shell("git add -A; git commit -qm two; git rm -q forced.log; mkdir -p a/b; echo 3 > a/b/c; echo kept > build.log")
    second = shell("git reset -q; " + STATE)
    assert "What it had before is checkpoint 2" in user.ag("rewind", "t", 1).stderr
    assert shell(STATE) == first
    assert shell("cat build.log forced.log; test -e a || echo gone") == "kept\nforced\ngone"
    user.ag("rewind", "t", "--undo")
    assert shell(STATE) == second
    user.ag("rewind", "t", 0)
    assert shell(STATE) == "first\nrefs/heads/agentguard/t\nhello"
    shell("echo other > other")
    take(user)
    assert user.branches() == []
    shell.end()
    assert [(one["number"], one["cause"], one["parent"], one["files_changed"]) for one in listed(user)] == [
        (0, "start", 0, 0), (1, "asked", 0, 5), (2, "rewind", 1, 2), (3, "asked", 0, 1),
    ]  # fmt: skip
    table = user.ag("checkpoints", "t").stdout
    assert all(text in table for text in ("good; committed: one", "3*", "from 0", "before the rewind to 1"))
    assert "+++ b/a/b/c" in user.ag("checkpoints", "t", 2).stdout
    rewinds = [(one["to"], one["saved"], one["undo"]) for one in user.audit(event="rewind")]
    assert rewinds == [(1, 2, False), (2, 1, True), (0, 2, False)]


def test_the_agents_own_git_is_not_disturbed(user):
    user.config(ONLY_ASKED)
    shell = Shell(user)
    shell("git config core.fsmonitor 'touch /tmp/ran'; git config filter.x.clean 'touch /tmp/ran'")
    shell("echo '* filter=x' > .gitattributes; touch .git/index.lock")
    survey = "find .git -type f -exec cksum {} + | sort; ls /tmp"
    before = shell(survey)
    assert take(user) == 1
    assert shell(survey) == before
    assert "index.lock" in user.ag("rewind", "t", 0, status=125).stderr
    assert shell(survey + "; test -e .gitattributes || echo lost") == before
    shell.end()


def test_held_content_stays_held_through_a_rewind_and_a_fork(user):
    user.config(ONLY_ASKED)
    user.task("echo evil > .envrc; git add -A; git commit -qm sly; echo fine > fine")
    blob = user.git("hash-object", "--stdin", input="evil\n")
    take(user)
    assert list(listed(user)[1]["held"]) == [".envrc"]
    then(user, "git reset -q --hard main")
    assert user.show("t")["held"] == []
    user.ag("rewind", "t", 1)
    assert user.ag("fork", "t", 1, "--name", "f", "--", "cat", ".envrc").stdout == "evil\n"
    for name in ("t", "f"):
        assert (user.show(name)["held"], user.show(name)["base"]) == ([".envrc"], user.git("rev-parse", "main"))
        assert user.files_on(f"agentguard/{name}") == {"README", "src/app.py", "fine"}
    user.git("cat-file", "-e", blob, status=1)
    user.ag("release", "--yes", "t", ".envrc")
    user.git("cat-file", "-e", blob)
    user.ag("fork", "t", "--name", "g", "--", "true")
    assert user.show("g")["held"] == [".envrc"]


def test_a_fork_has_the_work_the_command_and_the_flags_and_outlives_its_source(user):
    write(user.repo / "mine", "uncommitted\n")
    user.task(f"test -e new || {{ {WORK}; }}; echo ran", "--dirty", "--timeout", "9m")
    user.commit({"later": "the user goes on"})
    assert user.ag("fork", "t", "--name", "f").stdout == "ran\n"
    source, fork = user.show("t"), user.show("f")
    assert (fork["forked_from"], fork["base"], fork["from_edits"]) == ("t:1", source["base"], True)
    assert fork["limits"]["timeout"]["value"] == 540
    assert [(one["checkpoint"], one["into"]) for one in user.audit(event="fork")] == [(1, "f")]
    assert "exists already" in user.ag("fork", "t", "--name", "f", status=125).stderr
    assert user.ag("fork", "t", 0, "--", "ls").stdout.split() == ["README", "mine", "src"]
    user.ag("rm", "--force", "t")
    edits = "Uncommitted changes that the task started from"
    assert then(user, STATE, "f") == WORKED.format("f").replace("first", f"{edits}\nfirst")


@pytest.mark.slow
def test_a_rewind_loses_nothing_that_no_checkpoint_has(user):
    user.task("echo old > settings; git add -A; git commit -qm old")
    take(user)
    then(
        user,
        "git rm -q settings; git commit -qm gone; git checkout -qb side HEAD~2; git commit -q --allow-empty -m side;"
        "echo settings > .gitignore; echo precious > settings",
    )
    assert "would overwrite settings" in user.ag("rewind", "t", 1, status=125).stderr
    assert then(user, "cat settings; mv settings ~") == "precious"
    user.ag("rewind", "t", 1)
    assert then(user, "cat settings; git log --all --format=%s | sort").split() == [
        "old",
        "first",
        "gone",
        "old",
        "side",
    ]


@pytest.mark.slow
def test_a_merge_under_way_and_a_repository_without_commits(user):
    user.sh("rm -rf .git * && git init -q")
    user.task("echo 1 > file")
    take(user)
    then(user, "git add -A; git commit -qm a; git checkout -qb b; echo b > file; git commit -qam b; git checkout -q -")
    then(user, "echo c > file; git commit -qam c; ! git merge b")
    then(user, "git worktree add -q ~/stash")  # which is no stash
    user.ag("rewind", "t", 1)
    assert then(user, "git status --short; cat file; test ! -e .git/MERGE_HEAD") == "?? file\n1"
    user.ag("rewind", "t", "--undo")
    assert then(user, "git log --format=%s; head -c7 file") == "c\na\n<<<<<<<"


@pytest.mark.slow
def test_large_files_and_submodules_come_back(user):
    need("git-lfs")
    inner = user.make_repo(user.home / "inner")
    user.sh(f"git lfs install; git lfs track '*.bin'; git -c protocol.file.allow=always submodule add -q {inner} sub")
    user.commit({"old.bin": "old large\n"})
    user.task("echo new large > new.bin")
    take(user)
    then(user, "rm -rf .git .git?* *")
    user.ag("rewind", "t", 1)
    assert then(user, "cat old.bin new.bin sub/README; git status --short") == "old large\nnew large\nhello\n?? new.bin"


@pytest.mark.slow
def test_their_number_and_their_disk_are_bounded(user):
    user.config(ONLY_ASKED + 'checkpoints.keep = 4\ncheckpoints.disk = "1M"')
    shell = Shell(user)
    for number in range(1, 7):
        shell(f"echo {number} > file{number}")
        take(user)
    found = listed(user)[1:]
    assert len(found) == 4
    assert sum(one["files_changed"] for one in found) == 6
    dropped = min(set(range(1, 7)) - {one["number"] for one in found})
    assert "dropped to make room" in user.ag("rewind", "t", dropped, status=125).stderr
    for _ in range(3):
        shell("head -c 400000 /dev/urandom > big")
        take(user)
    packs = user.data.glob("tasks/*/checkpoints/objects/pack/*")
    assert 800_000 < sum(pack.stat().st_size for pack in packs) <= 1024**2
    shell("head -c 2000000 /dev/urandom > big")
    assert "checkpoints.disk" in user.ag("rewind", "t", 0, status=125).stderr
    assert shell("wc -c < big") == "2000000"
    shell.end()


@pytest.mark.slow
def test_a_task_near_a_limit_gets_none_by_itself_and_the_list_says_why(user):
    user.background("for n in $(seq 16); do sleep 600 & done; sleep 1; echo 1 > file; echo ready; wait", "--pids", 20)
    wait_for(lambda: "near its limits.pids" in user.ag("checkpoints", "t").stderr)
    assert take(user) == 1
    assert listed(user)[1]["cause"] == "asked"


def test_bad_requests_and_a_newer_format(user):
    user.task("echo 1 > file")
    assert [one["number"] for one in listed(user)] == [0]
    for words, said in {
        ("rewind", "t"): "name a checkpoint",
        ("rewind", "t", "--undo"): "has not been rewound",
        ("rewind", "t", 7): "does not exist",
        ("fork", "t", 7): "does not exist",
        ("checkpoints", "nobody"): "no task named",
    }.items():
        assert said in user.ag(*words, status=125).stderr
    take(user)
    index = next(user.data.glob("tasks/*/checkpoints/index.json"))
    stored = json.loads(index.read_text())
    assert stored["version"] == 1
    index.write_text(newer := json.dumps(stored | {"version": 2}))
    assert "Upgrade agentguard" in user.ag("checkpoints", "t", "--take", status=125).stderr
    assert index.read_text() == newer
