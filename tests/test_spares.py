"""A worktree that was made ahead of time is just what a fresh one would be."""

import pytest

from support.user import wait_for, write

STATE = (
    "git status --porcelain; git fsck; "
    "find . -path ./.git -prune -o -type d -printf '%p %m\\n' -o -printf '%p %m %s\\n' | sort | sha1sum"
)
INODE = "stat -c %i many/0-" + "x" * 200


@pytest.fixture
def spare(user):
    """The number of a file's inode in the spare, once that is whole."""
    user.commit({f"many/{number}-{'x' * 200}": "one\ntwo\n" for number in range(400)} | {"secret": "token"})
    user.inside("echo mine > README; echo x > new")
    wait_for(lambda: list(user.data.glob("spares/*/sandbox")) and not list(user.data.glob("spares/*/history")))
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
