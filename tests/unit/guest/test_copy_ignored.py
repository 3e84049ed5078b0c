"""Copy ignored directories ahead of a task, and bring the copies up to date."""

import os
import random
from pathlib import Path

from agentguard.guest.copy_ignored import IgnoredFileCopier
from agentguard.guest.fsutil import remove

from support.user import wait_for, write


def disturb(chance, top):
    """Any change to any path, or to a new one. Times are set back, as `tar` and `npm` do."""
    folders = sorted(folder for folder, _, _ in os.walk(top))
    path, other = (os.path.join(chance.choice(folders), chance.choice("abc")) for _ in range(2))
    how = chance.choice(("write", "write", "folder", "folder", "folder", "link", "remove", "chmod", "swap", "swap"))
    if how == "swap":
        apart = not path.startswith(other) and not other.startswith(path)
        if apart and os.path.lexists(path) and os.path.lexists(other):
            for old, new in ((path, f"{top}.swapped"), (other, path), (f"{top}.swapped", other)):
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


def test_a_copy_made_ahead_that_has_caught_up_is_the_same_as_its_source(user):
    look = "find . -printf '%y %m %T@ %l %p\\n' | sort; grep -r . | sort"
    cases = []
    for seed in range(40):
        chance, source, worktree = random.Random(seed), user.place / f"source{seed}", user.place / f"tree{seed}"
        write(source / "untouched", "x")
        for _ in range(25):
            disturb(chance, source)
        workspace = {"worktree": str(worktree), "git_dir": f"{worktree}/.git", "env": user.env}
        copier = IgnoredFileCopier(workspace, {"copy": ["copy", str(source)]})
        copier.cache(copier.listings(), 0)
        cases.append((chance, source, worktree, copier))
    newest = write(user.place / "clock", "").stat().st_ctime_ns
    wait_for(lambda: write(user.place / "clock", "").stat().st_ctime_ns > newest)
    for chance, source, worktree, copier in cases:
        for _ in range(10):
            disturb(chance, source)
        with next(worktree.glob(".git/carried/*/untouched")).open() as held:
            copier.carry()
            assert user.sh(look, cwd=worktree / "copy") == user.sh(look, cwd=source)
            assert os.fstat(held.fileno()).st_nlink == 1


def test_a_copy_that_would_take_the_room_that_is_kept_free_is_not_made_ahead(user):
    workspace = {"git_dir": str(user.place / "git"), "env": user.env}
    copier = IgnoredFileCopier(workspace, {"copy": ["copy", str(user.repo / "src")]})
    for keep_free, copies in ((1 << 60, 0), (0, 1)):
        copier.cache(copier.listings(), keep_free)
        assert len(list(user.place.glob("git/carried/*/app.py"))) == copies


def test_new_hard_links_to_its_files_do_not_outdate_a_copy_and_a_write_through_one_does(user):
    source, worktree = user.place / "source", user.place / "tree"
    for number in range(310):
        os.utime(write(source / str(number), "old"), (1, 1))
    workspace = {"worktree": str(worktree), "git_dir": f"{worktree}/.git", "env": user.env}
    copier = IgnoredFileCopier(workspace, {"copy": ["copy", str(source)]})
    copier.cache(copier.listings(), 0)
    newest = write(user.place / "clock", "").stat().st_ctime_ns
    wait_for(lambda: write(user.place / "clock", "").stat().st_ctime_ns > newest)
    user.sh("cp -al source linked; printf new > linked/1; touch -r source/0 linked/1", cwd=user.place)
    with next(worktree.glob(".git/carried/*/0")).open() as held:
        copier.carry()
        assert (os.fstat(held.fileno()).st_nlink, (worktree / "copy/1").read_text()) == (1, "new")
