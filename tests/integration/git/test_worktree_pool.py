"""A worktree that was made ahead of time is just what a fresh one would be."""

import contextlib
import os

import pytest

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
@pytest.mark.sample(1)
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


def test_what_the_user_has_built_since_is_older_than_the_tasks_files_as_in_a_fresh_worktree(user):
    user.commit({".gitignore": "build\n"})
    user.config('filesystem.carry = ["build"]')
    write(user.repo / "build/out", "old")
    user.inside("true")
    wait_for_spare(user)
    write(user.repo / "README", "other\n")
    write(user.repo / "build/out", "from uncommitted sources")
    assert user.inside("find build -newer README; cat build/out; git status --short") == "from uncommitted sources"


@pytest.mark.slow
def test_tasks_that_start_together_each_get_a_spare_of_their_own_the_next_time(user):
    def together(script):
        tasks = [user.start("run", "sh", "-ec", script) for _ in range(3)]
        return [task.communicate()[0].decode().splitlines() for task in tasks]

    def spares():
        return [] if list(user.data.glob("spares/*/history")) else list(user.data.glob("spares/*/sandbox/*/many/0-*"))

    user.commit({f"many/{number}-{'x' * 200}": "one\ntwo\n" for number in range(400)})
    fresh, *_ = together(STATE)
    wait_for(lambda: len(spares()) == 3)
    with contextlib.ExitStack() as held:
        inodes = {str(os.fstat(held.enter_context(path.open()).fileno()).st_ino) for path in spares()}
        said = together(f"{INODE}; {STATE}; echo mine > new")
    assert ({inode for inode, *_ in said}, [state for _, *state in said]) == (inodes, [fresh] * 3)
