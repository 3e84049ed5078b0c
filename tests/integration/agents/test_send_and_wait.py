"""`send`, `wait` and a task's activity, with a stand-in for an agent."""

import json

import pytest

from support import stand_in
from support.bus import BusError, own_bus  # noqa: F401  a fixture
from support.user import wait_for


@pytest.fixture(autouse=True)
def fake(user):
    stand_in.install(user)


def send(user, text, **options):
    return json.loads(user.ag("send", "job", text, "--json", **options).stdout)["delivery"]


def wait(user, *flags):
    [task] = json.loads(user.ag("wait", "--json", "--timeout", "60s", *flags, "job").stdout)
    return task


def open_gate(user, name):
    user.ag("exec", "job", "--", "touch", f"/tmp/{name}")


def test_prompts_wait_out_a_dialog_and_a_restart_and_continue_an_ended_agent(user):
    user.ag("run", "-d", "--name", "job", "fake")
    assert wait(user)["reason"] == "idle"
    assert send(user, "ask one") == "sent"
    asking = wait(user)
    assert (asking["state"], asking["activity"], asking["title"]) == ("running", "asking", "ask one")
    assert "job asks: Delete <b>everything</b>?" in user.ag("ls", "--needs-me", "--here").stdout
    assert json.loads(user.ag("ls", "--state", "idle", "--json").stdout) == []
    assert send(user, "-", input="\ufeffsecond \x1b[31mred\x03\r\n") == "queued"

    user.ag("daemon", "restart")
    again = wait(user)
    assert (again["activity_since"], again["queued"]) == (asking["activity_since"], 1)
    open_gate(user, "one")
    wait_for(lambda: not user.show("jo")["queued"])
    assert wait(user)["last_message"] == "did second red\\x03"
    assert user.ag("wait", "--end", "--timeout", "0.1s", "job", status=124).stdout.split()[:2] == ["job", "idle"]

    user.ag("stop", "j")
    assert (wait(user)["reason"], user.show("job")["activity"]) == ("ended", None)
    assert send(user, "third") == "resumed"
    assert wait(user)["last_message"] == "did third"
    user.ag("stop", "job")
    assert user.git("show", "agentguard/job:prompts.txt").split("\n") == ["ask one", "second red\\x03", "third"]
    assert user.git("log", "--format=%s", "main..agentguard/job") == "ask one"


@pytest.mark.slow
def test_an_unattended_agent_is_resumed_with_its_queue_and_gc_keeps_its_conversation(user):
    user.ag("run", "-d", "--name", "job", "--title", "The work", "fake", "-p", "hold one")
    assert [send(user, "a"), send(user, "b"), user.show("job")["activity"]] == ["queued", "queued", "working"]
    open_gate(user, "one")
    assert wait(user, "--end")["last_message"].endswith("answered a\n\nb")
    assert user.git("show", "agentguard/job:prompts.txt") == "hold one\na\n\nb"
    assert user.git("log", "--format=%s", "main..agentguard/job") == "The work"
    user.ag("merge", "job")
    user.config('[agent]\nkeep_conversation = ""\ncommit_under_title = false\n')
    user.ag("run", "--name", "other", "fake", "-p", "hello")
    assert user.git("log", "--format=%s", "main..agentguard/other") == "Save work left uncommitted"
    user.ag("merge", "other")
    assert "its conversation is kept until" in user.ag("gc").stdout
    assert [task["name"] for task in user.tasks()] == ["job"]


@pytest.mark.slow
def test_several_tasks_and_the_starts_of_their_names(user):
    for name in ("ab", "abc", "xy"):
        user.ag("run", "-d", "--name", name, "sleep", "600")
    assert "begins the names of 2 tasks: ab, abc" in user.ag("show", "a", status=125).stderr
    assert "runs no agent" in user.ag("send", "x", "rm -r .", status=125).stderr
    assert "no task named x" in user.ag("rm", "--force", "x", status=125).stderr
    stopped = user.ag("stop", "--json", "ab", "gone", "x", status=125)
    assert [task["name"] for task in json.loads(stopped.stdout)] == ["ab", "xy"]
    assert user.ag("wait", "--any", "abc", "xy").stdout.split() == ["xy", "stopped"]
    assert "--detach" in user.ag("resume", "ab", "xy", status=125).stderr
    assert user.ag("resume", "-d", "ab", "xy").stdout.split() == ["ab", "xy"]


def test_a_task_that_forges_its_activity_and_a_flood_of_prompts_gain_nothing(user, own_bus):  # noqa: F811
    desktop, client = own_bus.desktop(), own_bus.client()
    client.StartTask(str(user.repo), ["fake"], {"name": "job", "title": "A title", "budget": 2, "group": "g"})
    assert [client.GetTask("job")[key] for key in ("budget", "group", "cost")] == [2, "g", 0]
    assert client.WaitForTasks(["job"], {})[0][0]["reason"] == "idle"
    assert client.SendPrompt("job", "ask one", {}) == "sent"
    [shown] = desktop.shown()
    assert (shown["summary"], shown["buttons"]) == ("job is asking", {})
    assert shown["body"] == "A title\n| Delete &lt;b&gt;everything&lt;/b&gt;?\nagentguard attach job"

    assert client.GetTranscript("job").endswith("1. Yes\n[dialog]\n")
    assert {client.SendPrompt("job", "more", {}) for _ in range(16)} == {"queued"}
    with pytest.raises(BusError, match=r"WrongState.*16 prompts queued"):
        client.SendPrompt("job", "more", {})
    with pytest.raises(BusError, match=r"InvalidArgument.*over 64 KiB"):
        client.SendPrompt("job", "x" * 70_000, {})
    client.ClearPrompts("job")

    client.SendPrompt("job", "flicker", {})
    open_gate(user, "one")
    client.heard("TaskChanged", lambda task: task.get("question", "").startswith("[dialog]Approve"))
    assert (client.ListApprovals(), client.GetTask("job")["queued"]) == ([], 0)
    # The daemon's socket, through which a prompt is sent, is not in the sandbox.
    assert (user.data / "control.sock").exists()
    user.ag("exec", "job", "--", "test", "-e", user.data / "control.sock", status=1)
    assert client.CollectTasks(True)["kept"][0]["reason"] == "it is running"
    client.StopTask("job")
    desktop.shown(0)
