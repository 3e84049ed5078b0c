"""Tasks go on while the daemon is restarted, upgraded or killed, and a killed runner takes only its own."""

import json
import sys
import threading

import pytest

from agentguard import __version__

from support import approvals
from support.agents import CLAUDE, COMMIT, install
from support.model import DONE, Model
from support.patched import use_patched
from support.runners import is_alive, kill, kill_daemon, runner_pid
from support.servers import API, BEARER
from support.shell import Shell
from support.user import processes_with, secret, wait_for, write

server = approvals.server


def assert_verifies(user, name="t"):
    assert "torn" not in user.ag("audit", "verify", name).stdout  # anything worse fails the command


def test_claude_code_lives_through_a_restart_and_a_kill_in_the_middle_of_a_turn(user, serve, certificates):
    model, reached, go_on = Model(COMMIT), threading.Semaphore(0), threading.Semaphore(0)

    def respond(exchange):
        stream = exchange.stream

        def interrupted(pieces):
            for piece in pieces:
                yield piece
                for _ in range(2 * (b'"type": "tool_use"' in piece)):
                    reached.release()
                    assert go_on.acquire(timeout=60)

        exchange.stream = lambda pieces: stream(interrupted(pieces))
        model(exchange)

    model_server, _ = install(user, CLAUDE, serve(respond, certificates), certificates)
    with user.start("run", "--name", "t", "claude", "-p", "Do the work", text=True) as client:
        client.stdin.close()
        for interruption in (lambda: user.ag("daemon", "restart"), lambda: kill_daemon(user)):
            assert reached.acquire(timeout=60)
            interruption()
            go_on.release()
        assert (DONE in client.stdout.read(), "agentguard merge t" in client.stderr.read()) == (True, True)
    assert client.returncode == 0
    assert user.git("show", "agentguard/t:work.txt") == "by the agent"
    assert len(user.audit(event="credential")) == len(model_server.requests)
    assert_verifies(user)


def test_with_no_daemon_allowed_work_goes_on_and_each_record_is_kept_once(user, network):
    token = write(user.home / "token", "first-token")
    upstream = network(source="command:cat $TOKEN_FILE", respond=lambda exchange: exchange.reply(
        "ok", 200 if exchange.headers["Authorization"] == f"Bearer {token.read_text()}" else 401
    ))  # fmt: skip
    user.env["TOKEN_FILE"] = str(token)
    shell, get = Shell(user), f"curl -fsS {BEARER} https://{API}"
    del user.env["TOKEN_FILE"]  # so that only the runner can bring it to a later daemon
    assert shell.run(f"{get}/before") == (0, "ok")
    kill_daemon(user)
    assert shell.run(f"{get}/meanwhile; echo work > file") == (0, "ok")
    assert shell.run("curl -sS https://refused.test")[0] != 0
    assert [alert["subject"] for alert in wait_for(lambda: user.show("t")["alerts"])] == ["refused.test:443"]
    token.write_text("second-token")
    assert shell.run(f"{get}/after") == (0, "ok")
    assert user.ag("exec", "t", "--", "cat", "file").stdout == "work\n"
    kill_daemon(user)
    assert "1 file changed" in shell.end()
    used = [record["request"].rpartition("/")[2] for record in user.audit(event="credential")]
    assert list(dict.fromkeys(used)) == ["before", "meanwhile", "after"]
    assert (used.count("before"), used.count("meanwhile"), len(upstream.requests)) == (1, 1, 4)
    assert [record["ended_by"] for record in user.audit(event="exit")] == ["exit"]
    assert_verifies(user)


def test_with_no_daemon_a_question_gets_a_no_and_the_next_daemon_asks_again(user, server):
    shell = Shell(user)
    shell.begin(approvals.GET)
    user.asked()
    kill_daemon(user)
    assert shell.result()[0] == shell.run(approvals.GET)[0] != 0
    assert server.requests == []
    assert "daemon was not running" in wait_for(lambda: user.show("t")["refused"])[0]["reason"]
    shell.begin(approvals.GET)
    user.ag("approve", user.asked()["id"], "--scope=always")
    assert shell.result() == shell.run(approvals.GET) == (0, approvals.HELLO)
    shell.end()


@pytest.mark.slow
def test_with_no_daemon_limits_hold(user):
    marker = secret()
    go = "echo ready; while test ! -e go; do sleep 0.05; done"
    user.background(f"{go}; sleep 1; head -c 30M /dev/zero > ~/large; sleep 600; : {marker}", "--disk=10M", name="disk")
    user.background(f"echo ready; touch work; sleep 600; : {marker}", "--timeout=3s", "--rm", name="time")
    kill_daemon(user)
    write(next(user.data.glob("tasks/disk.*/sandbox/worktree")) / "go", "")
    wait_for(lambda: not processes_with(marker))
    assert (user.wait("disk")["ended_by"], ("limit", "disk") in user.alerts("disk")) == ("limit", True)
    wait_for(lambda: [task["name"] for task in user.tasks()] == ["disk"])
    assert user.files_on("agentguard/time") >= {"work"}
    assert [(record["ended_by"], record["exit_code"]) for record in user.audit("time", "exit")] == [("timeout", 124)]


def test_a_terminal_an_exec_and_a_follower_of_the_log_carry_on_through_an_upgrade(user, terminal):
    copy = use_patched(user, [])
    user.add_to_path(user.place / "bin")
    window = terminal()
    window.type(f"{user.program} run --name t sh")
    wait_for(lambda: user.ag("exec", "t", "--", "true", status=None).returncode == 0)
    with user.start("exec", "t", "--", "cat", bufsize=0) as cat, user.start("logs", "-f", "t") as follower:
        for number in (1, 2):
            window.type(f"echo line-$((10 + {number}))")
            window.expect(f"line-1{number}")
            cat.stdin.write(b"x\n")
            assert cat.stdout.readline() == b"x\n"
            if number == 1:
                runner, init = runner_pid(user), copy / "agentguard/__init__.py"
                init.write_text(init.read_text().replace(__version__, "99.0.0"))
                assert "agentguard daemon restart" in user.ag("ls").stderr
                user.ag("daemon", "restart")
        assert json.loads(user.ag("daemon", "status", "--json").stdout)["version"] == "99.0.0"
        assert (runner_pid(user), cat.communicate()[0], cat.returncode) == (runner, b"", 0)
        window.type("touch work; exit")
        window.expect("agentguard merge t")
        assert [word for word in follower.stdout.read().split() if word[:6] == b"line-1"] == [b"line-11", b"line-12"]


@pytest.mark.slow
def test_an_sdk_sandbox_keeps_its_variables_and_delivers_its_work(user):
    program = """if True:
        import json, os, subprocess, sys
        from agentguard import Sandbox
        def kill_daemon():
            os.kill(json.loads(subprocess.check_output([sys.argv[1], "daemon", "status", "--json"]))["pid"], 9)
        with Sandbox(".", name="t") as box:
            box.run_python("x = 41")
            kill_daemon()
            box.write("work", box.run_python("x + 1").value)
            subprocess.run([sys.argv[1], "daemon", "restart"], capture_output=True)
            kill_daemon()
        print(box.outcome.branch)"""
    assert user.call(sys.executable, "-c", program, user.program).stdout == "agentguard/t\n"
    assert user.git("show", "agentguard/t:work") == "42"


def test_a_killed_runner_takes_only_its_own_task_whose_work_is_exported(user):
    marker, other = secret(), Shell(user, name="other")
    assert other.run("true")[0] == 0
    with user.start("run", "--name=t", "sh", "-c", f"echo work > file; echo ready; sleep 600; : {marker}") as client:
        assert client.stdout.readline() == b"ready\n"
        kill(runner_pid(user))
        assert b"agentguard merge t" in client.stderr.read()
    assert (client.returncode, user.show("t")["ended_by"], processes_with(marker)) == (137, "crash", [])
    assert user.git("show", "agentguard/t:file") == "work"
    assert other.run("echo alive") == (0, "alive")
    other.end()


@pytest.mark.parametrize("daemon", ["restarted", "killed"])
@pytest.mark.sample(1)
def test_daemon_stop_stops_the_tasks_of_earlier_daemons_too(user, daemon):
    user.background("touch work; echo ready; sleep 600")
    runner = runner_pid(user)
    user.ag("daemon", "restart") if daemon == "restarted" else kill_daemon(user)
    assert is_alive(runner)
    user.ag("daemon", "stop")
    assert user.files_on("agentguard/t") >= {"work"}
    wait_for(lambda: not is_alive(runner))
    assert user.show("t")["ended_by"] == "stop"
