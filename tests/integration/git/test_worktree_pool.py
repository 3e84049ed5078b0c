"""A worktree that was made ahead of time is just what a fresh one would be."""

import os
import random
from pathlib import Path

import pytest

from agentguard.guest.copy_ignored import IgnoredFileCopier
from agentguard.guest.fsutil import remove

from support.user import wait_for, write

STATE = (
    "git status --porcelain; git fsck; "
    "find . -path ./.git -prune -o -type d -printf '%p %m\\n' -o -printf '%p %m %s\\n' | sort | sha1sum"
)
INODE = "stat -c %i many/0-" + "x" * 200


def wait_for_spare(user):
    wait_for(lambda: list(user.data.glob("spares/*/sandbox")) and not list(user.data.glob("spares/*/history")))


@pytest.fixture
def spare(user):
    """The number of a file's inode in the spare, once that is whole."""
    user.commit({f"many/{number}-{'x' * 200}": "one\ntwo\n" for number in range(400)} | {"secret": "token"})
    user.inside("echo mine > README; echo x > new")
    wait_for_spare(user)
    (path,) = user.data.glob("spares/*/sandbox/worktree/many/0-*")
    with path.open() as held:  # so that no other file can get its number
        yield str(path.stat().st_ino), held


@pytest.mark.parametrize(
    ("change", "used"),
    [
        (":", True),
        ("git rm -q secret; git mv src lib; chmod +x README; git commit -qa --amend -m other", True),
        ("echo '* text eol=crlf' > .gitattributes; git add -A; git commit -qm ends", False),
        ("git config core.autocrlf true", False),
    ],
)
def test_the_next_task_gets_the_spare_at_the_commit_that_it_wants(user, spare, change, used):
    user.sh(change)
    inode, *state = user.inside(f"{INODE}; {STATE}").splitlines()
    assert (inode == spare[0]) == used
    user.ag("gc")
    assert list(user.data.glob("spares/*")) == []
    assert state == user.inside(STATE).splitlines()


def test_uncommitted_changes_come_into_a_spare_and_work_comes_out_of_it(user, spare):
    write(user.repo / "README", "edited\n")
    task = user.task(f"test $({INODE}) = {spare[0]}; cp README copy", "--dirty")
    assert (task["files_changed"], user.git("show", "agentguard/t:copy")) == (1, "edited")


def test_a_spare_has_the_carried_directories_as_they_are_now(user):
    user.commit({".gitignore": "node_modules\n.venv\n"})
    user.sh("mkdir -p node_modules/a node_modules/b .venv; cd node_modules; echo old | tee a/same a/edited b/key")
    user.inside("echo mine > node_modules/a/same")
    wait_for_spare(user)
    (same,) = user.data.glob("spares/*/sandbox/worktree/.git/carried/*/a/same")
    user.sh("rmdir .venv; echo new > node_modules/a/edited")
    user.config(f'credentials.KEY = {{ hosts = ["a.test"], source = "file:{user.repo}/node_modules/b/key" }}')
    with same.open():
        script = (
            "stat -c %i node_modules/a/same; cat node_modules/*/*; find . -name key -o -name carried -o -name .venv"
        )
        assert str(same.stat().st_ino) + "\nnew\nold" == user.inside(script)


def disturb(chance, top):
    """Any change to any path, or to a new one. Times are set back, as `tar` and `npm` do."""
    folders = sorted(folder for folder, _, _ in os.walk(top))
    path, other = (os.path.join(chance.choice(folders), chance.choice("abc")) for _ in range(2))
    how = chance.choice(("write", "write", "folder", "folder", "folder", "link", "remove", "chmod", "swap", "swap"))
    if how == "swap":
        apart = not path.startswith(other) and not other.startswith(path)
        if apart and os.path.lexists(path) and os.path.lexists(other):
            for old, new in ((path, f"{top}.aside"), (other, path), (f"{top}.aside", other)):
                os.rename(old, new)
    elif how == "chmod":
        if os.path.exists(path) and not os.path.islink(path):
            os.chmod(path, chance.choice((0o700, 0o755)))
    else:
        if how != "write" or os.path.isdir(path):
            remove(path)
        if how == "folder":
            os.mkdir(path)
        elif how == "link":
            os.symlink("..", path)
        elif how == "write":
            os.utime(write(Path(path), str(chance.randrange(10))), (1, 1))


def test_a_shelved_copy_that_has_caught_up_is_the_same_as_its_source(user):
    look = "find . -printf '%y %m %T@ %l %p\\n' | sort; grep -r . | sort"
    cases = []
    for seed in range(40):
        chance, source, worktree = random.Random(seed), user.place / f"source{seed}", user.place / f"tree{seed}"
        write(source / "untouched", "x")
        for _ in range(25):
            disturb(chance, source)
        workspace = {"worktree": str(worktree), "git_dir": f"{worktree}/.git", "env": user.env}
        carrier = IgnoredFileCopier(workspace, {"copy": ["copy", str(source)]})
        carrier.shelve(carrier.listings(), 0)
        cases.append((chance, source, worktree, carrier))
    newest = write(user.place / "clock", "").stat().st_ctime_ns
    wait_for(lambda: write(user.place / "clock", "").stat().st_ctime_ns > newest)
    for chance, source, worktree, carrier in cases:
        for _ in range(10):
            disturb(chance, source)
        with next(worktree.glob(".git/carried/*/untouched")).open() as held:
            carrier.carry()
            assert user.sh(look, cwd=worktree / "copy") == user.sh(look, cwd=source)
            assert os.fstat(held.fileno()).st_nlink == 1


def test_a_small_repository_gets_one_from_its_second_task_on(user):
    user.inside("true")
    user.inside("echo mine > README")
    wait_for_spare(user)
    with next(user.data.glob("spares/*/sandbox/worktree/README")).open() as held:
        assert user.inside("stat -c %i README; cat README") == f"{os.fstat(held.fileno()).st_ino}\nhello"


def test_a_copy_that_would_take_the_room_that_is_kept_free_is_not_shelved(user):
    workspace = {"git_dir": str(user.place / "git"), "env": user.env}
    carrier = IgnoredFileCopier(workspace, {"copy": ["copy", str(user.repo / "src")]})
    for keep_free, copies in ((1 << 60, 0), (0, 1)):
        carrier.shelve(carrier.listings(), keep_free)
        assert len(list(user.place.glob("git/carried/*/app.py"))) == copies


def test_what_the_user_has_built_since_is_older_than_the_tasks_files_as_in_a_fresh_worktree(user):
    user.commit({".gitignore": "build\n"})
    user.config('filesystem.carry = ["build"]')
    write(user.repo / "build/out", "old")
    user.inside("true")
    wait_for_spare(user)
    write(user.repo / "build/out", "from uncommitted sources")
    assert user.inside("find build -newer README; cat build/out; git status --short") == "from uncommitted sources"
