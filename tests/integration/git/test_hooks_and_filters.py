"""The user's hooks, filters, settings and sparse patterns apply inside a task."""

import json
import os
import shlex

import pytest

from support.checkouts import subjects, then
from support.forge import Forge
from support.requirements import needs_git
from support.user import need, write

REJECT = '#!/bin/sh\ngrep -q "^ok" "$1" || { echo "hook: start with ok" >&2; exit 1; }\n'
TRY_BOTH = "touch a; git add a; if git commit -qm bad 2>&1; then exit 9; fi; git commit -qm 'ok then' 2>&1"


def left_out(task):
    return {item["what"]: item for item in task["left_out"]}


def test_a_tracked_hook_rejects_a_commit_unless_hooks_are_off(user):
    write(user.repo / ".githooks/commit-msg", REJECT, 0o755)
    user.commit({})
    user.git("config", "core.hooksPath", ".githooks")
    assert user.inside(TRY_BOTH, "--name=t") == "hook: start with ok"
    assert (subjects(user, "agentguard/t")[0], user.show("t")["left_out"]) == ("ok then", [])
    user.config("git.hooks = false")
    task = user.task("git commit -qm bad --allow-empty", name="off")
    assert left_out(task)["your git hooks"]["fix"] == "git.hooks = true"


def test_global_hooks_hand_over_to_the_repositorys_with_the_files_that_they_name(user):
    chain = '#!/bin/sh\n. "$(dirname "$0")/common.sh"; ~/scripts/say global\nexec .git/hooks/commit-msg "$@"\n'
    write(user.home / ".githooks/commit-msg", chain, 0o755)
    write(user.home / ".githooks/common.sh", "echo common\n")
    write(user.home / "scripts/say", '#!/bin/sh\necho "$1"\n', 0o755)
    write(user.repo / "tools/check", REJECT, 0o755)
    user.commit({})
    (user.repo / ".git/hooks/commit-msg").symlink_to("../../tools/check")
    user.git("config", "--global", "core.hooksPath", "~/.githooks")
    assert user.inside(TRY_BOTH, "--name=t").split("\n") == [
        "common",
        "global",
        "hook: start with ok",
        "common",
        "global",
    ]
    assert user.show("t")["left_out"] == []


def test_a_filter_smudges_and_cleans_commits_leftovers_and_rewinds(user):
    user.sh("git config filter.rot.clean 'tr a-z n-za-m'; git config filter.rot.smudge 'tr a-z n-za-m'")
    write(user.repo / ".git/info/attributes", "*.rot filter=rot\n")
    user.commit({"old.rot": "old\n", "same.rot": "same\n"})
    script = "cat old.rot; echo new > new.rot; git add .; git commit -qm one; echo more | tee -a old.rot staged.rot"
    assert user.inside(f"{script}; git add staged.rot; touch same.rot staged.rot", "--name=t") == "old\nmore"
    task = user.show("t")
    assert (task["held"], task["left"], task["files_changed"]) == ([], [], 3)
    assert user.sh("for f in new old staged; do git show agentguard/t:$f.rot; done") == "arj\nbyq\nzber\nzber"
    user.ag("rewind", "t", "0")
    assert then(user, "cat *.rot; git status --porcelain") == "old\nsame"


@pytest.mark.slow
def test_a_running_task_with_filtered_files_has_no_false_uncommitted_changes(user):
    user.sh("git config filter.up.clean 'tr a-z A-Z'")
    user.commit({".gitattributes": "*.up filter=up\n"})
    user.background("echo a > a.up; git add .; git commit -qm a; touch a.up; echo ready; sleep 600")
    assert "has not committed" not in user.ag("merge", "t").stderr
    user.ag("exec", "t", "--", "sh", "-c", "touch b; git add b; git commit -qm b; echo b > a.up")
    assert "has not committed" in user.ag("merge", "t").stderr


def test_a_filter_that_fails_inside_is_named_and_its_files_are_held(user):
    outside = write(user.place / "only-outside/file", "").parent
    user.sh(f"git config filter.x.clean 'tr a-z A-Z'; git config filter.x.smudge 'ls {outside} >/dev/null && cat'")
    user.commit({".gitattributes": "*.x filter=x\n", "a.x": "a\n"})
    task = user.task("echo b > b.x; git add .; git commit -qm b")
    assert task["held"] == ["b.x"]
    assert "it fails there" in left_out(task)["the git filter x"]["why"]


@needs_git(35)
def test_a_sparse_checkout_stays_sparse_and_loses_nothing(user):
    user.commit({"docs/a": "a\n", "lib/b": "b\n"})
    everything = user.files_on("HEAD")
    user.git("sparse-checkout", "set", "--cone", "src")
    assert user.inside("ls; git status --porcelain; touch src/new", "--name=t") == "README\nsrc"
    assert user.files_on("agentguard/t") == everything | {"src/new"}
    user.ag("rewind", "t", "0")
    assert then(user, "ls . src | xargs; git sparse-checkout add docs; echo 2 > docs/a; rm .git/index") == (
        ".: README src src: app.py"
    )
    assert user.git("diff", "--name-status", "main", "agentguard/t") == "M\tdocs/a"


def test_rewrites_and_preferences_come_along_and_a_rewritten_push_is_still_judged(user, serve, certificates):
    forge = Forge(user)
    forge.add("me/p.git")
    user.sh("""
        git config --global url.https://git.example.test/.insteadOf git@git.example.test:
        git config --global url.git@git.example.test:.insteadOf https://git.example.test/
        git config --global alias.last 'log -1 --format=%s'
        git remote add origin git@git.example.test:me/p.git
    """)
    user.config(f"""
        approvals.timeout = "1s"
        [network]
        allow = ["git.example.test"]
        extra_ca = ["{certificates.ca}"]
        resolve = {{ "git.example.test:443" = "{serve(forge, certificates).address}" }}
    """)
    said = user.inside("git last; git ls-remote origin main; ! git push -q origin HEAD:refs/heads/new 2>&1")
    assert said.startswith(f"first\n{user.git('rev-parse', 'HEAD')}\trefs/heads/main")
    assert "agentguard" in said
    assert list(forge.refs("me/p.git")) == ["refs/heads/main"]


def with_tool(user, name):
    path = need(name)
    user.add_to_path(os.path.dirname(path))
    return path


@pytest.mark.slow
def test_pre_commit_finds_its_installed_hooks_and_no_other_projects(user):
    with_tool(user, "pre-commit")
    manifest = "- {id: check, name: check, entry: check.sh, language: script, stages: [commit-msg]}"
    for name in ("other", "project"):
        source = user.make_repo(user.place / f"{name}-hooks")
        write(source / "check.sh", REJECT, 0o755)
        write(source / ".pre-commit-hooks.yaml", manifest)
        user.sh("git add -A; git commit -qm hooks; git tag v1", cwd=source)
        user.commit({".pre-commit-config.yaml": f"repos:\n- repo: {source}\n  rev: v1\n  hooks: [id: check]\n"})
        user.sh("pre-commit install-hooks")
    user.sh("pre-commit install -t commit-msg")
    said = user.inside(f"{TRY_BOTH}; ls -d ~/.cache/pre-commit/repo* | wc -l", "--name=t")
    assert "hook: start with ok" in said
    assert (said[-2:], subjects(user, "agentguard/t")[0], user.show("t")["left_out"]) == ("\n1", "ok then", [])
    assert len(list(user.home.glob(".cache/pre-commit/repo*"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("manager", ["husky", "lefthook"])
def test_a_hook_manager_works_as_it_was_installed_outside(user, manager):
    with_tool(user, manager)
    with_tool(user, "node")
    if manager == "husky":
        user.commit({".husky/commit-msg": REJECT.partition("\n")[2]})
        user.sh("husky")
    else:
        user.commit({"lefthook.yml": "", "check.sh": REJECT, ".gitignore": "lefthook-local.yml"})
        write(user.repo / "lefthook-local.yml", "commit-msg:\n  commands:\n    check:\n      run: sh check.sh {1}\n")
        user.sh("lefthook install")
    assert "hook: start with ok" in user.inside(TRY_BOTH, "--name=t")
    task = user.show("t")
    assert (task["commits"], task["files_changed"], task["held"], task["left_out"]) == (1, 1, [], [])


@pytest.mark.slow
def test_nbstripout_strips_committed_and_uncommitted_notebooks(user):
    user.call(need("nbstripout"), "--install")
    cell = {"cell_type": "code", "execution_count": 1, "metadata": {}, "source": ["1"]}
    cell["outputs"] = [{"name": "stdout", "output_type": "stream", "text": ["RESULT"]}]
    book = shlex.quote(json.dumps({"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 4}))
    task = user.task(f"echo {book} > a.ipynb; git add .; git commit -qm a; cp a.ipynb b.ipynb")
    assert (task["held"], task["left"], task["left_out"]) == ([], [], [])
    for name in ("a", "b"):
        assert json.loads(user.git("show", f"agentguard/t:{name}.ipynb"))["cells"][0]["outputs"] == []


@pytest.mark.slow
def test_a_sparse_checkout_with_large_files_stays_sparse(user):
    user.sh("git lfs install --local; git lfs track '*.bin'")
    user.commit({"src/a.bin": "a\n", "far/b.bin": "b\n"})
    user.git("sparse-checkout", "set", "src")
    assert user.inside("cat */*.bin; echo c > src/c.bin; git add .; git commit -qm c", "--name=t") == "a"
    assert user.git("diff", "--name-status", "main", "agentguard/t") == "A\tsrc/c.bin"


@pytest.mark.slow
def test_hooks_and_filters_work_under_gvisor_from_a_linked_worktree(user):
    need("runsc")
    write(user.repo / ".git/hooks/commit-msg", REJECT, 0o755)
    user.sh("git config filter.rot.clean 'tr a-z n-za-m'; git config filter.rot.smudge 'tr a-z n-za-m'")
    user.commit({"src/.gitattributes": "*.rot filter=rot\n", "src/old.rot": "old\n"}, "ok")
    user.commit({"far/file": ""}, "ok")
    user.sh("git worktree add ../linked; git -C ../linked sparse-checkout set src")
    script = f"test ! -e far; {TRY_BOTH}; cat src/old.rot; echo new > src/new.rot"
    said = user.inside(script, "--name=t", "--backend=gvisor", cwd=user.home / "linked")
    assert (said, user.git("show", "agentguard/t:src/new.rot")) == ("hook: start with ok\nold", "arj")
