"""The D-Bus service, on a real dbus-daemon and through pydbus."""

import asyncio
import contextlib
import os
import re
import signal
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from dbus_fast import Message

from agentguard import __version__, paths
from agentguard.daemon.api.dbus.connection import DRIVER, BusConnection

from support import approvals, isolation
from support.approvals import GET, HELLO
from support.bus import NAME, SYSTEM_PYTHON, Bus, BusError, own_bus
from support.servers import OTHER
from support.shell import Shell
from support.user import need, secret, wait_for, write

bus, server = own_bus, approvals.server
SEND = f"dbus-send --session --print-reply --dest={NAME} /org/agentguard/Daemon1"


def refused(kind, words=""):
    return pytest.raises(BusError, match=rf"(?s){NAME}\.Error\.{kind}: .*{re.escape(words)}")


def start(client, user, script, **options):
    return client.StartTask(user.repo, ["sh", "-ec", script], options)


def output(client, name, until=None):
    said, cursor, ended = b"", "", False
    while not ended and not (until and until.encode() in said):
        data, cursor, ended = client.ReadOutput(name, cursor)
        said += bytes(data)
    return said.decode().replace("\r\n", "\n")


def members(xml):
    (interface,) = [one for one in ElementTree.fromstring(xml) if one.get("name") == NAME]
    return {
        (member.tag, member.get("name")): [
            (arg.get("name"), arg.get("type"), arg.get("direction", "out")) for arg in member
        ]
        for member in interface
    }


def test_the_shipped_interface_is_the_live_one_and_is_documented(user, bus):
    client = bus.client()
    live = members(client.Introspect())
    assert live == members(Path(paths.shipped("systemd"), f"{NAME}.xml").read_text())
    assert [kind for _, kind, _ in live["method", "StartTask"]] == ["s", "as", "a{sv}", "s"]
    manual = (isolation.CHECKOUT / "docs/dbus.md").read_text()
    assert [name for _, name in live if f"`{name}(" not in manual] == []
    status = client.GetStatus()
    assert user.call(*status.pop("command"), "--version").stdout == f"agentguard {__version__}\n"
    assert status == {
        "pid": user.daemon_pid(),
        "version": __version__,
        "active_tasks": 0,
        "data_dir": str(user.data),
    }


def test_a_task_from_its_start_to_its_removal(user, bus):
    client = bus.client()
    script = "echo new > work; curl -s http://a.test/ >/dev/null; stty size; echo ready; sleep 600"
    assert start(client, user, script, name="t", rows=30, columns=90, timeout="1h") == "t"
    assert output(client, "t", until="ready\r\n") == "30 90\nready\n"
    assert client.heard("NetworkActivity") == ["t", *client.ListNetworkActivity("t")]
    assert "+new" in client.GetDiff("t")
    assert [port["port"] for port in client.PublishPort("t", "0:3000", False)["published"]] == [3000]
    for method, *args in (("MergeTask", "t", "merge", {}), ("RemoveTask", "t", False), ("ResumeTask", "t", [], {})):
        with refused("WrongState", "t is running"):
            client.do("call", method, *args)
    client.StopTask("t")
    as_json = {key: value for key, value in user.show("t").items() if value is not None}
    assert client.ListTasks() == [client.GetTask("t")] == [as_json]
    assert client.heard("TaskChanged", lambda task: task["state"] == "finished") == [as_json]

    user.commit({"later": ""})
    assert client.SyncTask("t", {})["updated"] == ["refs/heads/main"]
    client.ResumeTask("t", ["sh", "-c", "echo a > .envrc; echo b > .mcp.json; echo again"], {})
    assert output(client, "t").endswith("again\n")
    assert list(client.GetChanges("t")["held"]) == [".envrc", ".mcp.json"]
    diff, held, token = client.ShowRelease("t", [".envrc"])
    assert ("+a" in diff, "+b" in diff, list(held)) == (True, False, [".envrc"])
    stale = client.ShowRelease("t", [".mcp.json"])[2]
    assert client.Release("t", token)["held"] == [".mcp.json"]
    client.ResumeTask("t", ["sh", "-c", "echo worse > .mcp.json"], {})
    output(client, "t")
    with refused("WrongState", "changed since"):
        client.Release("t", stale)
    assert Path(client.OpenTask("t"), "work").read_text() == "new\n"
    assert client.CheckTask("t", ["test", "-e", "work"], {})["passed"]
    assert client.PreviewMerge("t", {})["conflicts"] == []
    assert "work" in client.CompareTasks(["t"])[0]["files"]
    assert client.MergeTask("t", "squash", {"cwd": str(user.repo / "src")})["files"] == 2
    assert user.files_on("main") == {"README", "src/app.py", "later", "work", ".envrc"}
    with refused("Failed", "exists nowhere else"):
        client.RemoveTask("t", False)
    client.RemoveTask("t", True)
    assert client.heard("TaskRemoved", lambda name: not name.startswith("check-")) == ["t"]
    user.assert_nothing_left()


def test_a_task_gets_the_variables_of_whoever_calls_and_not_of_the_daemons_starter(user, bus):
    user.config('env.pass = ["WHO", "STARTER"]')
    user.ag("ls", env={"STARTER": "leaked"})
    tool = write(user.home / "tools/bin/greet", "#!/bin/sh\necho $WHO$STARTER $(umask)\n", 0o755)
    previous = os.umask(0o027)
    client = bus.client(WHO="editor", PATH=f"{tool.parent}:{user.env['PATH']}")
    os.umask(previous)
    assert output(client, client.StartTask(user.repo, ["greet"], {})) == "editor 0027\n"
    name = client.StartTask(user.repo, ["greet"], {"env": {"WHO": "named"}, "umask": 0o077})
    assert output(client, name) == "named 0077\n"
    with refused("CommandNotFound"):
        bus.peer().StartTask(user.repo, ["greet"], {})
    with refused("InvalidArgument", "HOME and PATH"):
        del user.env["PATH"]
        bus.peer().StartTask(user.repo, ["true"], {})


def test_options_reach_the_policy_and_the_start(user, bus, server):
    client, first = bus.client(), user.git("rev-parse", "HEAD")
    user.commit({"later": ""})
    options = {"from": first, "allow": [OTHER], "policy": {"env": {"set": {"SAID": "hi"}}}}
    assert output(client, start(client, user, f"echo $SAID *; {GET}", **options)).strip() == f"hi README src\n{HELLO}"
    name = start(client, user, "sleep 600", timeout="0.1s", rm=True)
    client.heard("TaskChanged", lambda task: (task["name"], task.get("ended_by")) == (name, "timeout"))
    assert client.heard("TaskRemoved") == [name]


def test_limits_are_options_and_an_alert_is_a_signal(user, bus):
    client = bus.client()
    name = start(client, user, "unshare -U true", memory="512M", pids=200, cpus=1)
    task, alert = client.heard("Alert", lambda _, alert: alert["kind"] == "syscall")
    assert (task, alert["subject"]) == (name, "unshare")
    assert alert.keys() == {"id", "time", "kind", "subject", "detail", "count"}
    limits = client.GetTask(name)["limits"]
    assert [limits[key]["value"] for key in ("memory", "pids", "cpus")] == [512 << 20, 200, 1]


def test_a_checkpoint_is_taken_listed_and_gone_back_from(user, bus):
    client = bus.client()
    user.config("checkpoints.auto = false")
    user.task("echo new > work")
    taken = client.TakeCheckpoint("t", "good")
    assert (taken.pop("new"), taken["number"], taken["label"]) == (True, 1, "good")
    listed, problem = client.ListCheckpoints("t")
    assert (listed[1:], problem) == ([taken], "")
    outcome = client.RewindTask("t", 0)
    assert (outcome["to"], outcome["saved"], outcome["task"]["files_changed"]) == (0, 1, 0)


def test_errors_have_names_and_leave_nothing_behind(user, bus):
    client, repo = bus.client(), user.repo
    user.task("true")
    for kind, words, *call in [
        ("NoSuchTask", "Did you mean t?", "GetDiff", "tt"),
        ("NoSuchApproval", "abc", "Resolve", "abc", True, "once"),
        ("TaskExists", "named t", "StartTask", repo, ["true"], {"name": "t"}),
        ("WrongState", "t is finished", "PublishPort", "t", "3000", False),
        ("CommandNotFound", "nothing-such", "StartTask", repo, ["nothing-such"], {}),
        ("NotRunnable", "README", "StartTask", repo, ["./README"], {}),
        ("InvalidArgument", "no command", "StartTask", repo, [], {}),
        ("InvalidArgument", "absolute", "StartTask", ".", ["true"], {}),
        ("InvalidArgument", "not a directory", "StartTask", repo / "gone", ["true"], {}),
        ("InvalidArgument", "Did you mean timeout?", "StartTask", repo, ["true"], {"timeuot": "1s"}),
        ("InvalidArgument", "dirty", "StartTask", repo, ["true"], {"dirty": "yes"}),
        ("InvalidArgument", "rows", "StartTask", repo, ["true"], {"rows": 0}),
        ("InvalidArgument", "=", "StartTask", repo, ["true"], {"env": {"A=B": ""}}),
        ("InvalidArgument", "branch", "StartTask", repo, ["true"], {"name": "a b"}),
        ("InvalidArgument", "no option dirty", "ResumeTask", "t", [], {"dirty": True}),
        ("InvalidArgument", "squash", "MergeTask", "t", "rebase", {}),
        ("InvalidArgument", "token", "Release", "t", "[1"),
        ("InvalidArgument", "cursor", "ReadOutput", "t", "x"),
        ("NoSuchTask", "tt", "TakeCheckpoint", "tt", ""),
        ("Failed", "checkpoint 7 of t does not exist", "RewindTask", "t", 7),
        ("Failed", "git", "StartTask", user.home, ["true"], {}),
        ("Failed", "timeout", "StartTask", repo, ["true"], {"timeout": "soon"}),
    ]:
        with refused(kind, words):
            client.do("call", *call)
    assert "InvalidArgs: StopTask takes (s)" in user.sh(f"! {SEND} {NAME}.StopTask int32:1 2>&1")
    assert [task["name"] for task in client.ListTasks()] == ["t"]


def test_what_d_bus_cannot_carry_is_spelled_out_or_refused_and_the_service_goes_on(user, bus):
    client = bus.client()
    user.task(r"""mkdir .husky; printf 'a\377b\0c\n' > "$(printf '.husky/\376')" """)
    assert client.heard("TaskChanged", lambda task: task["held"])[0]["held"] == [r".husky/\udcfe"]
    diff, _, token = client.ShowRelease("t", ["."])
    assert client.Release("t", token)["held"] == []
    assert ".husky/" in diff
    user.task(r"yes $(printf %0999d) | head -c 17000000 > big; printf 'a\377b\n' > small", name="big")
    with refused("TooLarge", "agentguard diff big"):
        client.GetDiff("big")
    user.ag("resume", "big", "--", "rm", "big")
    assert r"+a\xffb" in client.GetDiff("big")


def test_a_bus_that_falls_behind_is_waited_for(bus):
    async def flood():
        await (link := BusConnection(bus.address)).open()
        bus.process.send_signal(signal.SIGSTOP)
        calls = [asyncio.create_task(link.call(DRIVER, "NameHasOwner", "s", "a." + "b" * 200)) for _ in range(100)]
        for _ in range(2000):
            link.send(Message.new_signal("/a", "a.b", "C", "s", ["x" * 1000]))
        await asyncio.sleep(0)
        bus.process.send_signal(signal.SIGCONT)
        assert [reply.body for reply in await asyncio.gather(*calls)] == [[False]] * 100
        link.close()

    asyncio.run(flood())


@pytest.mark.parametrize("allow", [True, False])
def test_a_blocked_curl_gets_its_answer_from_a_pydbus_client(user, bus, server, allow):
    client, shell = bus.client(), Shell(user)
    shell.begin(GET)
    (asked,) = client.heard("ApprovalRequested")
    assert client.ListApprovals() == user.approvals() == [asked]
    with refused("InvalidArgument", "once or task or always"):
        client.Resolve(asked["id"], True, "forever")
    assert server.connections == 0
    client.Resolve(asked["id"], allow, "once")
    assert (shell.result() == (0, HELLO), server.connections) == (allow, allow)
    assert client.heard("ApprovalResolved") == [asked["id"], allow]
    shell.end()


def test_a_question_that_nobody_answers_stops_waiting(user, bus, server):
    client = bus.client()
    name = start(client, user, f"{GET} || echo failed; sleep 600", policy={"approvals": {"timeout": "0.1s"}})
    assert "failed" in output(client, name, until="failed")
    assert not client.heard("ApprovalChanged")[0]["waiting"]


def test_the_example_client_starts_answers_releases_and_merges(user, bus, server):
    bus.client()
    example = isolation.CHECKOUT / "examples/dbus_client.py"
    script = f"{GET} | tee fetched; printf '\\033[2J' > .envrc"
    said = user.call(
        SYSTEM_PYTHON, example, "sh", "-c", script, input="y\ny\ny\n", env={"TMPDIR": str(user.place)}
    ).stdout
    assert (f"host {OTHER}:443" in said, "Merged into" in said, "\x1b" in said) == (True, True, False)
    assert user.git("show", "main:fetched") == HELLO
    assert ".envrc" in user.files_on("main")
    assert HELLO in next(user.place.glob("agentguard-*/output")).read_text()


@pytest.mark.parametrize("kind", ["path", "abstract"])
def test_no_process_in_a_sandbox_reaches_the_bus_or_the_control_socket(user, server, kind):
    need("dbus-send")
    address = f"unix:path={user.home}/shown/bus" if kind == "path" else f"unix:abstract={secret()}"
    write(user.home / "shown/file", "seen")
    with contextlib.closing(Bus(user, address)) as bus:
        bus.client()
        config = user.home / ".config/agentguard/config.toml"
        # Even with both of their directories shown, and the address passed.
        config.write_text('filesystem.read = ["~/shown", "~/.local"]\nenv.pass = ["DBUS_*"]\n' + config.read_text())
        shell = Shell(user)
        assert shell.run(f"cat ~/shown/file; {GET} > /tmp/got 2>&1 &") == (0, "seen")
        asked = user.asked()
        answer = (
            f"DBUS_SESSION_BUS_ADDRESS={address} {SEND} {NAME}.Resolve string:{asked['id']} boolean:true string:once"
        )
        reach = f"python3 -c \"import socket; socket.socket(socket.AF_UNIX).connect('{user.data}/control.sock')\""
        assert "Failed to connect to socket" in shell.run(answer)[1]
        assert "FileNotFoundError" in shell.run(reach)[1]
        assert (user.approvals(), server.connections) == ([asked], 0)
        user.sh(f"{reach}; {answer}")
        assert shell.run("until test -s /tmp/got; do sleep 0.02; done; cat /tmp/got") == (0, HELLO)
        shell.end()


@pytest.mark.parametrize("started_by", ["root"])
def test_another_user_on_the_bus_is_turned_away(user, bus):
    assert bus.client().ListTasks() == []
    user.place.chmod(0o755)
    stranger = {"user": isolation.TESTER, "group": isolation.TESTER, "cwd": "/"}
    assert "Error.AccessDenied" in user.sh(f"! {SEND} {NAME}.ListTasks 2>&1", **stranger)


@pytest.mark.parametrize("started_by", ["root"])
def test_it_stays_off_another_users_bus(user):
    user.sh(f"chmod -R a+rwX {user.place}")
    with isolation.unprivileged():
        bus = Bus(user)
    with contextlib.closing(bus):
        user.tasks()
        wait_for(lambda: "belongs to another user" in (user.data / "daemon.log").read_text())
        assert not bus.peer().do("owner")


@pytest.mark.slow
def test_it_learns_of_a_bus_from_any_later_command_and_outlives_each(user):
    def has_loaded_it():
        return "dbus_fast" in Path(f"/proc/{user.daemon_pid()}/maps").read_text()

    user.background("echo ready; sleep 600")
    assert not has_loaded_it()
    for address in (f"unix:path={user.place}/none", "nonsense", "tcp:host=localhost"):
        assert user.inside("echo works", env={"DBUS_SESSION_BUS_ADDRESS": address}) == "works"
        wait_for(lambda: f"bus at {address}:" in (user.data / "daemon.log").read_text())  # noqa: B023
    assert has_loaded_it()
    for _ in range(2):
        with contextlib.closing(Bus(user)) as bus:
            client = bus.peer()
            del user.env["DBUS_SESSION_BUS_ADDRESS"]
            wait_for(lambda: user.ag("ls", env={"XDG_RUNTIME_DIR": str(bus.path.parent)}) and client.do("owner"))  # noqa: B023
            assert client.GetTask("t")["state"] == "running"


def test_a_first_task_is_not_kept_waiting_for_d_bus(user, bus):
    gate = user.place / "gate"
    os.mkfifo(gate)
    user.config(f'credentials.KEY = {{ hosts = ["a.test"], source = "command:cat {gate}" }}')
    with user.start("run", "--name=t", "true") as run:
        with open(gate, "w") as source:
            client = bus.peer()
            time.sleep(0.6)  # longer than any other request's bus is put off
            assert "dbus_fast" not in Path(f"/proc/{user.daemon_pid()}/maps").read_text()
            source.write(secret())
        run.communicate()
    assert run.returncode == 0
    wait_for(lambda: client.do("owner"))


def test_a_first_task_that_fails_to_start_brings_its_bus_all_the_same(user, bus):
    user.ag("run", "nothing-such", status=127)
    client = bus.peer()
    wait_for(lambda: client.do("owner"))
