"""What each release stored opens whole. tests/freeze.py shows how the release came to store it."""

import asyncio
import contextlib
import json

import pytest
from dbus_fast import Variant

from support import releases, tui
from support.bus import Bus
from support.interface import dbus_call, dbus_members, differences
from support.releases import changed_lines, each_release, load
from support.user import wait_for

pytestmark = each_release


@pytest.fixture
def ada(place, release):
    """The user of that release, just upgraded."""
    with releases.user_at_location(place, release / "home.tar.xz") as user:
        user.env["API_KEY"] = releases.KEY
        yield user


def resume(user, name, script):
    return user.ag("resume", name, "--", "sh", "-ec", script).stdout


def test_each_task_is_shown_logged_and_diffed_as_the_release_did(ada, release):
    ada.wait("crashed")
    assert differences(load(release, "tasks"), releases.reports(ada)) == []
    assert "other.example.test" in ada.ag("show", "held").stdout


def test_the_audit_logs_verify_and_go_on(ada):
    ada.ag("audit", "verify")
    assert [record["event"] for record in ada.audit("recorded")].count("request") == 4
    resume(ada, "held", "true")
    ada.ag("audit", "verify", "held")
    (log,) = ada.data.glob("audit/steps.*")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    ada.ag("audit", "verify", "steps", status=1)


def test_a_task_is_resumed_synced_released_and_merged(ada):
    script = 'cat ~/note; test "$(cat ~/placeholder)" = $API_KEY; echo $TRUSTED; git show main:later.txt; touch more'
    assert resume(ada, "held", script) == "remembered\nby the release\nlater\n"
    assert ada.show("held")["held"] == [".envrc"]
    assert {".vscode/tasks.json", "more"} <= ada.files_on("agentguard/held")
    ada.commit({"latest.txt": "latest\n"})
    ada.ag("sync", "held")
    assert resume(ada, "held", "git show main:latest.txt") == "latest\n"
    ada.ag("rm", "held", status=125)
    ada.ag("release", "--yes", "held", ".envrc")
    ada.ag("merge", "held")
    merged = [(ada.repo / name).read_text() for name in ("work.txt", ".envrc", ".vscode/tasks.json", "more")]
    assert merged == ["work\n", "export A=1\n", "{}\n", ""]
    ada.ag("rm", "held")
    ada.git("fsck")


def test_checkpoints_are_diffed_rewound_to_and_forked(ada):
    assert changed_lines(ada.ag("checkpoints", "steps", 2).stdout)[-2:] == ["-one", "+two"]
    ada.ag("rewind", "steps", "--undo")
    assert ada.git("show", "agentguard/steps:step.txt") == "two"
    ada.ag("rewind", "steps", 1)
    assert resume(ada, "steps", "cat step.txt") == "one\n"
    assert ada.ag("fork", "steps", 2, "--", "cat", "step.txt").stdout == "two\n"
    ada.ag("merge", "--squash", "forked")
    assert {"step.txt", "fork.txt"} <= ada.files_on("main")


def test_the_task_of_a_killed_daemon_is_exported_through_the_gate(ada):
    task = ada.wait("crashed")
    assert (task["state"], task["ended_by"], task["held"]) == ("finished", "crash", [".envrc"])
    assert ada.ag("logs", "crashed").stdout.strip() == "ready"
    ada.ag("apply", "crashed")
    assert ((ada.repo / "crashed.txt").read_text(), (ada.repo / ".envrc").exists()) == ("unexported\n", False)


def test_gc_takes_the_merged_and_the_squashed_and_no_work(ada):
    ada.wait("crashed")
    ada.ag("gc")
    kept = ["crashed", "dirty", "forked", "held", "opened", "steps"]
    assert sorted(task["name"] for task in ada.tasks()) == kept
    assert ada.branches() == [f"agentguard/{name}" for name in kept]
    ada.ag("rm", "opened", status=125)
    assert (ada.data / "open/opened/mine.txt").read_text() == "the user's edit\n"
    assert ada.git("show", "agentguard/dirty:README") == "edited"
    ada.ag("resume", "dirty")


def test_the_trusted_file_the_login_and_the_theme_are_remembered(ada):
    script = "echo $TRUSTED; cat ~/.claude/.credentials.json"
    trusted, login = ada.inside(script, "--profile=claude").splitlines()
    tokens = json.loads(login)["claudeAiOauth"]
    assert (trusted, tokens["accessToken"]) == ("by the release", releases.TOKENS["accessToken"])

    async def theme():
        async with tui.opened(ada) as viewer:
            await viewer.see("held", "steps")
            return viewer.app.theme

    assert asyncio.run(theme()) == "agentguard-light"


def test_a_task_is_read_released_and_merged_over_dbus(ada):
    with contextlib.closing(Bus(ada)):
        ada.tasks()
        wait_for(lambda: dbus_members(ada))
        assert dbus_call(ada, "GetTask", "s", "absent").error_name == "org.agentguard.Daemon1.Error.NoSuchTask"
        assert dbus_call(ada, "GetTask", "s", "held").body[0]["held"].value == [".envrc"]
        assert dbus_call(ada, "ReadOutput", "ss", "held", "").body[0] == b"to stdout\nto stderr\n"
        patch, _, token = dbus_call(ada, "ShowRelease", "sas", "held", ["."]).body
        assert "+export A=1" in patch
        assert dbus_call(ada, "Release", "ss", "held", token).body[0]["held"].value == []
        options = {"env": Variant("a{ss}", ada.env)}
        assert dbus_call(ada, "MergeTask", "ssa{sv}", "held", "merge", options).error_name is None
    assert (ada.repo / ".envrc").read_text() == "export A=1\n"


def test_the_recording_replays_with_no_server_and_no_key(ada, release):
    del ada.env["API_KEY"]
    done = ada.ag("run", "--name=t", "--replay", release / "recording.jsonl", "--", "python3", "-c", releases.CLIENT)
    assert done.stdout == (release / "recording.out").read_text()
    (replayed,) = ada.audit("t", "replayed")
    assert [replayed[key] for key in ("served", "missed", "unused")] == [4, 0, 0]
