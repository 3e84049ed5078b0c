"""Every kind of checkout is a place to start from, and is left as it was."""

import os
import tempfile
from pathlib import Path

import pytest

from support.user import User, write

WORK = "pwd; echo new > new.txt; git add new.txt; git commit -qm work"


def assert_works(user, cwd, root=None):
    assert user.inside(WORK, "--name=t", cwd=cwd) == str(cwd)
    added = os.path.relpath(cwd / "new.txt", root or cwd)
    assert user.git("diff", "--name-only", "HEAD", "agentguard/t", cwd=root or cwd) == added
    assert user.git("rev-parse", "agentguard/t^", cwd=cwd) == user.git("rev-parse", "HEAD", cwd=cwd)
    user.git("fsck", "--full", cwd=cwd)


def test_a_plain_clone_feels_like_the_users(user):
    user.sh("git tag -am one v1; git branch side; git clone -q . ../clone")
    clone = user.home / "clone"
    write(clone / ".git/info/exclude", "*.tmp\n")
    write(user.home / ".config/git/ignore", "*.swp")
    look = "git for-each-ref | grep -v agentguard; git remote -v; git describe; git rev-parse origin/HEAD main@{u}"
    look += "; git check-ignore a.tmp b.swp"
    assert user.inside(look, cwd=clone) == user.sh(look, cwd=clone)
    assert_works(user, clone)


def test_a_subdirectory(user):
    assert_works(user, user.repo / "src", user.repo)


def test_a_subdirectory_that_git_does_not_track(user):
    (user.repo / "empty/deep").mkdir(parents=True)
    assert_works(user, user.repo / "empty/deep", user.repo)


def test_a_linked_worktree(user):
    user.sh("git worktree add -qb side ../linked; cd ../linked; git commit -q --allow-empty -m side")
    assert_works(user, user.home / "linked")


def test_a_submodules_directory(user):
    library = user.make_repo(user.home / "library")
    user.sh(f"git -c protocol.file.allow=always submodule add -q {library} lib; git commit -qm lib")
    assert_works(user, user.repo / "lib")
    assert user.branches() == []


def test_a_detached_head_that_no_ref_reaches(user):
    user.sh("git checkout -q --detach; git commit -q --allow-empty -m adrift")
    assert_works(user, user.repo)


def test_no_commits_yet(user):
    fresh = user.home / "fresh"
    user.git("init", fresh)
    assert user.task("true", name="idle", cwd=fresh)["branch"] is None
    task = user.task(f"{WORK}; echo more > more.txt; echo x > .envrc", cwd=fresh)
    assert (task["base"], task["commits"], task["held"]) == (None, 2, [".envrc"])
    assert user.files_on("agentguard/t", cwd=fresh) == {"new.txt", "more.txt"}


def test_a_shallow_clone_before_and_after_it_is_deepened(user):
    user.commit({"README": "second"})
    user.git("clone", "--depth=1", f"file://{user.repo}", "../shallow")
    shallow = user.home / "shallow"
    assert user.inside("git rev-list --count HEAD", cwd=shallow) == "1"
    assert_works(user, shallow)
    user.git("fetch", "--unshallow", cwd=shallow)
    assert user.inside("git rev-list --count HEAD; git fsck", cwd=shallow) == "2"


@pytest.mark.parametrize("omitted", ["blob:none", "tree:0"])
@pytest.mark.sample(1)
def test_a_partial_clone_whose_remote_is_out_of_reach(user, omitted):
    user.commit({"README": "second"})
    user.git("config", "uploadpack.allowFilter", "true")
    user.git("clone", f"--filter={omitted}", f"file://{user.repo}", "../partial")
    user.repo.rename(user.home / "gone")
    user.repo = user.home / "partial"
    assert "?" in user.git("rev-list", "--objects", "--missing=print", "HEAD")
    assert user.inside("cat README; git rev-list --count HEAD") == "second2"
    assert_works(user, user.repo)


@pytest.mark.parametrize("name", ["with space", "naïve 项目", "quote\"'$x:y,z\\", os.fsdecode(b"latin-\xe9")])
@pytest.mark.sample(1)
def test_odd_letters_in_the_path_and_in_file_names(user, name):
    repo = user.make_repo(user.home / name)
    assert_works(user, repo)
    user.ag("run", "--name=u", "sh", "-c", 'mkdir "$0"; touch "$0/$0" "$0/.envrc"', name, cwd=repo)
    assert f"{name}/{name}" in user.files_on("agentguard/u", cwd=repo)
    assert user.show("u")["held"] == [f"{name}/.envrc"]
    user.ag("ls")


def test_a_home_and_a_repository_in_tmp(place):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        user = User(Path(folder).resolve())
        try:
            write(user.place / "beside", "")
            assert user.inside("touch ~/x /tmp/y; ls ~/..") == "home"
            assert_works(user, user.repo)
        finally:
            user.finish()


def test_a_home_that_is_a_link(user):
    (user.place / "link").symlink_to("home")
    user.env["HOME"] = str(user.place / "link")
    assert user.inside("touch ~/x; cd ~/project; cat README") == "hello"


def test_a_home_that_is_the_repository(user):
    user.sh("git init -q; git add .gitconfig; git commit -qm dotfiles", cwd=user.home)
    assert_works(user, user.home)
    assert user.inside("touch ~/cache; git status --porcelain", cwd=user.home) == ""


def test_from_another_commit(user):
    user.commit({"README": "second"})
    assert user.inside("cat README", "--from", "HEAD~") == "hello"
    assert "no such commit" in user.ag("run", "--from", "nowhere", "true", status=125).stderr


def test_the_users_checkout_index_config_and_refs_do_not_change(user):
    write(user.repo / "README", "staged")
    user.git("add", "README")
    write(user.repo / "README", "unstaged")
    write(user.repo / "untracked", "")
    write(user.repo / ".git/hooks/reference-transaction", f"#!/bin/sh\ntouch {user.repo}/hook-ran\n", 0o755)

    def snapshot():
        files = (path for path in user.repo.rglob("*") if path.is_file())
        return {str(path.relative_to(user.repo)): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}

    before = snapshot()
    done = user.ag(
        "run",
        "--name=t",
        "sh",
        "-ec",
        f"cat README; git config a.b c; git tag v9; git branch -D main; {WORK}",
    )
    assert done.stdout.startswith("hello\n")
    assert "uncommitted changes are not in the task" in done.stderr
    after = snapshot()
    assert {name: after[name] for name in before} == before
    added = {name for name in after.keys() - before.keys() if not name.startswith(".git/objects/")}
    assert added == {".git/refs/heads/agentguard/t", ".git/logs/refs/heads/agentguard/t"}


def test_history_survives_a_rewrite_and_gc_in_the_users_repository(user):
    user.commit({"old": "rewritten later"})
    user.background("echo ready; trap 'git log -p | grep -c rewritten > count; exit' TERM; sleep 600 & wait")
    user.sh("git reset -q --hard HEAD~; git reflog expire --expire=now --all; git gc -q --prune=now")
    user.inside("true")  # the mirror drops that history too
    user.ag("stop", "t")
    assert user.git("show", "agentguard/t:count") == "1"
    user.git("fsck", "--full")


def test_the_mirror_grows_by_the_difference(user):
    user.commit({"big": os.urandom(1 << 20)})
    user.inside("true")
    (first,) = user.data.glob("mirrors/*/*.pack")
    user.commit({"small": "x"})
    assert user.inside("cat small; git fsck") == "x"
    (second,) = set(user.data.glob("mirrors/*/*.pack")) - {first}
    assert first.exists()
    assert second.stat().st_size < 1000


def test_a_damaged_mirror_is_made_again(user):
    user.inside("true")
    next(user.data.glob("mirrors/*/*.pack")).unlink()
    assert user.inside("cat README") == "hello"
