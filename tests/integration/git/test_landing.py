"""`check`, the merge queue, `rebase`, `compare` and the forecast of conflicts."""

import json

import pytest

from support.requirements import GIT_VERSION
from support.user import secret, write


def test_a_queue_checks_each_task_on_top_of_the_last_and_lands_nothing_of_a_failure(user):
    user.config("check = 'ls; ! { test -e a && test -e b; }'\n")
    user.task("touch a; echo a > README", "--title", "Add a", name="a")
    user.task("touch b", name="b")
    user.task("echo c > README", name="c")
    user.task("touch d", name="d")
    assert user.git("log", "-1", "--format=%s", "agentguard/a") == "Add a"
    forecast = {"a": {"c": ["README"]}, "c": {"a": ["README"]}} if GIT_VERSION >= (2, 38) else {}
    assert {task["name"]: task["conflicts"] for task in user.tasks()} == {name: {} for name in "abcd"} | forecast
    assert "README" in user.ag("check", "b").stdout
    assert user.files_on("main") == {"README", "src/app.py"}

    done = user.ag("merge", "--check", "-m", "Land it", "a", "b", "c", "d", status=1)
    assert "b fails `ls;" in done.stderr
    assert "c conflicts with main in README" in done.stderr
    assert user.files_on("main") == {"README", "src/app.py", "a", "d"}
    assert user.git("log", "--first-parent", "--format=%s").split("\n") == ["Land it", "Land it", "first"]
    tasks = {task["name"]: task for task in user.tasks()}
    assert {name: (task["merged"], task["check"]["passed"], task["conflicts"]) for name, task in tasks.items()} == {
        "a": (True, True, {}), "b": (False, False, {}), "c": (False, False, forecast and {"main": ["README"]}),
        "d": (True, True, {}),
    }  # fmt: skip
    assert tasks["b"]["check"]["commit"] == user.git("rev-parse", "agentguard/b")

    compared = json.loads(user.ag("compare", "--json", "b", "c").stdout)
    assert compared[1]["files"] == {"README": {"insertions": 1, "deletions": 1, "new": False}}
    assert "+1 -1" in user.ag("compare", "b", "c").stdout
    user.git("merge", "-q", "--no-edit", "agentguard/b")
    assert user.show("b")["merged"]


def test_a_check_has_no_credential_keeps_nothing_and_needs_trust(user):
    key = secret()
    user.env["API_KEY"] = user.env["ALIAS"] = key
    user.config('env.pass = ["ALIAS"]\n[credentials.API_KEY]\nhosts = ["api.test"]\nsource = "env:API_KEY"\n')
    user.task('test -n "$API_KEY"; touch work; echo "check = \'true\'" > .agentguard.toml')
    assert "no check to run" in user.ag("check", "t", status=125).stderr
    script = f"cat; env; ls -A; touch made {user.home}/made; exit 3"
    outcome = json.loads(user.ag("check", "--json", "t", "--", "sh", "-c", script, status=1).stdout)
    assert (outcome["status"], outcome["passed"]) == (3, False)
    assert "\nwork\n" in outcome["output"]
    assert not any(text in outcome["output"] for text in (key, "API_KEY=", ".agentguard.toml"))
    assert not (user.home / "made").exists()
    assert ([task["name"] for task in user.tasks()], user.branches()) == (["t"], ["agentguard/t"])
    assert "made" not in user.files_on("agentguard/t")
    write(user.repo / ".agentguard.toml", "check = 'test -e work'\n")
    assert "not trusted yet" in user.ag("check", "t", status=125).stderr
    user.ag("trust", "--yes")
    user.ag("check", "t")


@pytest.mark.slow
def test_a_merge_is_refused_if_the_target_moves_during_its_check(user):
    user.config("check = 'echo ready; until test -e go; do sleep 0.1; done'\n")
    user.task("touch work")
    merging = user.start("merge", "--check", "t")
    assert merging.stdout.readline() == b"ready\n"
    user.commit({"other": "x"})
    user.ag("exec", user.tasks()[-1]["name"], "--", "touch", "go", status=None)
    assert b"has moved since the check began" in merging.communicate()[1]
    assert "work" not in user.files_on("main")


def test_a_rebase_keeps_uncommitted_and_held_work_and_changes_nothing_on_a_conflict(user):
    user.task("echo 1 > one; git add .; git commit -qm one; echo mine > src/app.py; touch .envrc")
    moved = user.commit({"README": "newer\n"})
    user.ag("rebase", "t")
    assert user.git("rev-parse", "agentguard/t~2") == moved
    assert (user.git("show", "agentguard/t:src/app.py"), user.show("t")["held"]) == ("mine", [".envrc"])
    tip = user.git("rev-parse", "agentguard/t")
    for path in ("src/app.py", "one"):  # against an uncommitted change, and against a commit
        user.commit({path: "theirs\n"})
        assert f"conflicts with main in {path}" in user.ag("rebase", "t", status=1).stderr
        assert (user.git("rev-parse", "agentguard/t"), user.show("t")["left"]) == (tip, [])
    user.git("switch", "-qc", "other", moved)
    assert "began on main, not on other" in user.ag("merge", "--squash", "-m", "All of it", "t").stderr
    assert user.git("log", "-1", "--format=%s") == "All of it"


@pytest.mark.slow
def test_a_failure_goes_back_to_its_agent_a_bounded_number_of_times(user):
    write(user.home / "bin/mender", '#!/bin/sh\necho "$*" >> prompts; echo turn >> turns\n', 0o755)
    user.add_to_path(user.home / "bin")
    profile = "[agent]\ncommand = 'mender'\nunattended = ['-p']\nresume = ['-c']\nresume_unattended = ['-c', '-p']\n"
    write(user.home / ".config/agentguard/profiles/mender.toml", profile)
    user.config("check = 'echo too-few-$(wc -l < turns); test $(wc -l < turns) = 3'\n")
    user.ag("run", "--name", "t", "mender", "-p", "begin")
    assert "(1 of 1)" in user.ag("merge", "--check", "--fix", "1", "t", status=1).stderr
    assert user.git("show", "agentguard/t:turns").split() == ["turn", "turn"]
    assert "turns" not in user.files_on("main")
    assert "(2 of 5)" not in user.ag("merge", "--check", "--fix", "5", "t").stderr
    assert "too-few-2" in (user.repo / "prompts").read_text()
