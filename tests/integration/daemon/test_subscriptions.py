"""What the daemon tells those who follow it, and its watch on a worktree."""

import contextlib
import os
import random
import socket
import sqlite3
import time
from pathlib import Path
from unittest import mock

import pytest

from agentguard.client import connection
from agentguard.daemon.api.subscriptions import MAX_BACKLOG
from agentguard.daemon.watchers import inotify
from agentguard.daemon.watchers.file_changes import MAX_KEPT
from agentguard.daemon.watchers.inotify import TreeWatch
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.runner.terminal_emulator import Screen, ScreenFollower

from support.user import wait_for, write


@pytest.fixture
def follow(user):
    """Begins a request, and gives its events."""

    def events(link):
        while (event := connection.answer(link))["event"] != "result":
            yield event

    @contextlib.contextmanager
    def follow(operation, **fields):
        with mock.patch.dict(os.environ, user.env, clear=True):
            link = connection.begin(operation, **fields)
        with socket.socket(fileno=link.fd):
            yield events(link)

    return follow


def shell(user, name="t"):
    process = user.start("run", "--name", name, "sh", text=True, bufsize=1)

    def run(line):
        process.stdin.write(f"{line}\necho done\n")
        assert process.stdout.readline() == "done\n"

    run("sleep 0.05")  # a file's times come from a clock that ticks more slowly than a task starts
    return run


def watched(pid="self"):
    """The inodes on which a process has an inotify watch."""
    lines = []
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            lines += info.read_text().splitlines()
    return {int(line.split("ino:")[1].split()[0], 16) for line in lines if line.startswith("inotify")}


def until_file(events, last, known):
    while last not in known:
        known |= {change["path"]: change for change in next(events).get("files", ())}
    return {path: change["kind"] for path, change in known.items() if change["kind"] != "gone"}


def test_a_snapshot_comes_first_and_then_what_happens(user, follow):
    user.task("true", name="before")
    with follow("watch") as events:
        snapshot = next(events)
        assert ([task["name"] for task in snapshot["tasks"]], snapshot["approvals"]) == (["before"], [])
        user.task("touch .envrc")
        user.ag("rm", "before")
        states, kinds = [], set()
        while not {"removed", "approval"} <= kinds:
            kinds.add((event := next(events))["event"])
            states += [event["task"]["state"]] if event["event"] == "task" else []
    assert list(dict.fromkeys(states)) == ["starting", "running", "exporting", "finished"]
    with follow("watch-task", name="nothing") as events, pytest.raises(AgentGuardError, match="no task named nothing"):
        next(events)


def test_files_are_told_as_they_change_without_gits_own_or_carried_ones(user, follow):
    user.commit({".gitignore": "node_modules\n"})
    write(user.repo / "node_modules/pkg/index.js", "")
    run, known = shell(user), {}
    run("echo early > early")
    with follow("watch-task", name="t") as events:
        assert [*until_file(events, "early", known)] == ["early"]
        del known["early"]
        run("echo x >> README; rm src/app.py; mkdir -p a/b .github/workflows; touch a/b/c .github/workflows/ci.yml")
        run("touch scratch; rm scratch; touch node_modules/pkg/.envrc; git add -A; git commit -qm work")
        until_file(events, "a/b/c", known)
        until_file(events, ".github/workflows/ci.yml", known)
        run("mv a moved; touch moved/b/last")
        until_file(events, "moved/b/last", known)
        run("touch end")
        assert until_file(events, "end", known) == {
            "README": "changed",
            "src/app.py": "deleted",
            ".github/workflows/ci.yml": "created",
            "moved/b/c": "created",
            "moved/b/last": "created",
            "end": "created",
        }
    assert [path for path, change in known.items() if change["protected"]] == [".github/workflows/ci.yml"]


def test_one_observer_serves_all_and_ends_with_its_task(user, follow):
    run, daemon = shell(user), user.daemon_pid()

    def observers():
        return sum("inotify" in os.path.realpath(fd) for fd in Path(f"/proc/{daemon}/fd").iterdir())

    with follow("watch-task", name="t") as one, follow("watch-task", name="t") as two, follow("watch") as three:
        run("touch .envrc")
        assert until_file(one, ".envrc", {}) and until_file(two, ".envrc", {})
        next(event for event in three if event["event"] == "usage" and event["tasks"]["t"]["protected"])
        assert observers() == 1
        user.ag("stop", "t")
        wait_for(lambda: observers() == 0)


def test_a_later_subscriber_is_told_what_the_observer_has_seen_already(user, follow):
    """Alerts subscribe only once a task has run for a while."""
    with follow("watch") as events:
        next(events)
        user.background("sleep 0.05; touch .envrc; echo ready; sleep 600")
        assert next(event for event in events if event["event"] == "alert")["alert"]["subject"] == ".envrc"


def test_a_flood_of_files_is_bounded_and_a_protected_one_stays_listed(user, follow):
    run = shell(user)
    with follow("watch-task", name="t") as events:
        next(events)
        run(f"touch .envrc; seq {MAX_KEPT + 500} | xargs touch")
        next(event for event in events if f"last {MAX_KEPT}" in event["note"])
        with follow("watch-task", name="t") as later:
            files = next(later)["files"]
    assert len(files) == MAX_KEPT
    assert ".envrc" in [change["path"] for change in files]
    run("git clean -qf")


@pytest.mark.slow
def test_a_client_that_does_not_read_costs_little_and_then_gets_a_new_snapshot(user, follow):
    run, rounds = shell(user), 10
    deep = "/".join(["d" * 200] * 5)
    run(f"mkdir -p {deep}; cd {deep}")
    with follow("watch-task", name="t") as slow, follow("watch-task", name="t") as quick:
        next(slow)
        for number in range(rounds):
            run(f"for n in $(seq 400); do echo > f$n; done; touch end{number}")
            until_file(quick, f"{deep}/end{number}", {})
        queued = 0
        while (event := next(slow))["event"] != "snapshot":
            queued += len(frames.message(event))
        assert f"{deep}/end{rounds - 1}" in [change["path"] for change in event["files"]]
    run("rm ./*")
    assert MAX_BACKLOG < queued < 3 * MAX_BACKLOG < rounds * 400 * len(deep)


def test_a_back_end_without_a_worktree_on_the_host_says_so(user, follow):
    user.task("true")
    user.ag("daemon", "stop")
    with contextlib.closing(sqlite3.connect(user.data / "state.db", isolation_level=None)) as database:
        database.execute("UPDATE tasks SET record = json_set(record, '$.backend', 'microvm')")
    with follow("watch-task", name="t") as events:
        assert "microvm back end keeps no worktree on the host" in next(events)["note"]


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


def text_of(lines):
    return ["".join(text for text, _ in line) for line in lines]


def test_a_terminal_is_shown_as_it_is_now_and_after_the_end(user, follow):
    draw = r"printf 'main\n\033[?1049h\033[2J\033[3;5Hold\033[3;5H\033[31mnew ready'"
    user.background(rf"""trap "printf '\033[?1049l\033[0mback'; exit" TERM; {draw}; sleep 600 & wait""")
    with follow("watch-screen", name="t", columns=80) as events:
        assert next(events)["lines"] == [[], [], [["    ", "\x1b[0m"], ["new ready", "\x1b[0;31m"]]]
        user.ag("stop", "t")
        assert text_of([*events][-1]["lines"]) == ["main", "back"]
    with follow("watch-screen", name="t", columns=80) as events:
        assert [text_of(event["lines"]) for event in events] == [["main", "back"]]


@pytest.mark.parametrize("seed", range(20))
def test_keeping_up_in_pieces_gives_the_screen_that_all_at_once_does(seed):
    pieces = ["text ", "漢", "é", "\r\n", "\x1b[31m", "\x1b[0m", "\x1b[2;3H", "\x1b[K", "\x1b[S", "\x1b[2J", "\x1b[L"]
    pieces += ["\x1b[?1049h", "\x1b[?1049l", "\x1b]0;title\x07", "\u202e", "\u200d", "\x1b[2P", "\x1b[A"]
    chance = random.Random(seed)
    data = "".join(chance.choices(pieces, k=200)).encode() + b"the end of it"
    screen = Screen(6, 20)
    keeping_up, late = ScreenFollower(screen), ScreenFollower(screen)
    while data:
        screen.feed(data[: (cut := chance.randint(1, 12))])
        data = data[cut:]
        assert keeping_up.catch_up()
        lines = keeping_up.lines()
    assert not keeping_up.catch_up()
    assert late.catch_up()
    assert lines == late.lines() != []
