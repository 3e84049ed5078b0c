"""What the daemon tells those who follow it, and its watch on a worktree."""

import contextlib
import os
import sqlite3
from pathlib import Path
from unittest import mock

import pytest

from agentguard.client import connection
from agentguard.daemon.api.subscriptions import MAX_BACKLOG
from agentguard.daemon.watchers.file_changes import MAX_KEPT
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames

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
        with contextlib.closing(link):
            yield events(link)

    return follow


def shell(user, name="t"):
    process = user.start("run", "--name", name, "sh", text=True, bufsize=1)

    def run(line):
        process.stdin.write(f"{line}\necho done\n")
        assert process.stdout.readline() == "done\n"

    run("sleep 0.05")  # a file's times come from a clock that ticks more slowly than a task starts
    return run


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
    user.ag("resume", "-d", "t", "--", "printf", r"\033[Hre")
    user.wait("t")
    with follow("watch-screen", name="t", columns=80) as events:
        assert [text_of(event["lines"]) for event in events] == [["re"]]  # not drawn over the first run's
