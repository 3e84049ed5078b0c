"""Watch a worktree with inotify."""

import contextlib
import time
from pathlib import Path

from agentguard.daemon.watchers import inotify
from agentguard.daemon.watchers.inotify import TreeWatch

from support.user import wait_for, write


def watched(pid="self"):
    """The inodes on which a process has an inotify watch."""
    lines = []
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            lines += info.read_text().splitlines()
    return {int(line.split("ino:")[1].split()[0], 16) for line in lines if line.startswith("inotify")}


def steps(watch):
    found = watch.step()
    while watch.busy:
        found += watch.step()
    return {path for path, _ in found}


def test_a_watch_that_begins_late_finds_what_was_written_since_the_start(place):
    since = write(place / "deep/old", "").stat().st_ctime_ns
    wait_for(lambda: write(place / "deep/new", "x").stat().st_ctime_ns > since)
    write(place / "skipped/new", "")
    with contextlib.closing(TreeWatch(str(place), lambda path: path == "skipped", since)) as watch:
        assert steps(watch) == {"deep/new"}
        assert watched() == {place.stat().st_ino, (place / "deep").stat().st_ino}


def test_no_link_leads_the_watch_out_of_the_tree(place):
    tree, outside = place / "tree", write(place / "outside/inner/secret", "").parents[1]
    tree.mkdir()
    (tree / "before").symlink_to(outside)
    with contextlib.closing(TreeWatch(str(tree), lambda path: False, 0)) as watch:
        assert steps(watch) == {"before"}
        # A directory that is a link by the time that its creation is heard of.
        (tree / "swapped").mkdir()
        (tree / "swapped").rmdir()
        (tree / "swapped").symlink_to(outside)
        write(tree / "real/inner/file", "")
        assert (tree / "swapped/inner/secret").exists()
        assert steps(watch) == {"swapped", "real/inner/file"}
        # And one whose parent is.
        (tree / "real/inner/deeper").mkdir()
        (outside / "inner/deeper").mkdir()
        write(outside / "inner/deeper/secret", "")
        (tree / "real").rename(place / "away")
        (tree / "real").symlink_to(outside)
        assert steps(watch) == {"real/", "real"}
        assert watched() == {tree.stat().st_ino}


def test_a_tree_too_large_is_watched_in_part_and_says_so(place, monkeypatch):
    monkeypatch.setattr(inotify, "MAX_DIRECTORIES", 10)
    with contextlib.closing(TreeWatch(str(place), lambda path: False, 0)) as watch:
        steps(watch)
        assert not watch.partial
        for number in range(20):
            (place / str(number)).mkdir()
            steps(watch)
        assert watch.partial
        assert len(watched()) == 10


def test_what_the_kernels_queue_has_dropped_is_found_again(place):
    queue = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    with contextlib.closing(TreeWatch(str(place), lambda path: False, time.time_ns() - 10**8)) as watch:
        steps(watch)
        with open(place / "a", "wb", 0) as one, open(place / "b", "wb", 0) as two:
            for _ in range(min(queue, 2**20) // 2 + 1):
                one.write(b"."), two.write(b".")
        write(place / "dropped", "")
        wait_for(lambda: "dropped" in steps(watch))
