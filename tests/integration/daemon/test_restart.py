"""`daemon restart`, and what clients do when their daemon ends."""

import contextlib
import fcntl
import json
import os
import select
import shlex
import signal
import socket
import sys

from agentguard import __version__
from agentguard.protocol import frames

from support.user import wait_for, write

NEWER = "import agentguard; agentguard.__version__ = '99.0'; from agentguard.cli.main import main; exit(main())"


def leave_a_runners_socket(user):
    write(user.data / "tasks/gone.0/runner.sock", "")


def kill_daemon(user):
    os.kill(user.daemon_pid(), signal.SIGKILL)
    with open(user.data / "daemon.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)


def test_a_follower_of_a_log_gets_each_byte_once_across_a_restart_and_a_kill(user):
    user.ag("run", "-d", "--name=t", "seq", "400000")
    user.wait("t")
    whole = user.ag("logs", "t", input=b"").stdout
    with user.start("logs", "--follow", "t") as follower:  # it stalls, since its pipe is far smaller than the log
        got, old = follower.stdout.read(1000), user.daemon_pid()
        assert json.loads(user.ag("daemon", "restart", "--json").stdout)["pid"] == user.daemon_pid() != old
        got += follower.stdout.read(1_000_000)
        kill_daemon(user)
        leave_a_runners_socket(user)
        assert (got + follower.stdout.read() == whole, follower.wait(), len(whole) > 2_600_000) == (True, 0, True)
    assert user.daemon_pid()

    (user.data / "tasks/gone.0/runner.sock").unlink(missing_ok=True)
    with user.start("logs", "--follow", "t") as follower:
        follower.stdout.read(1000)
        kill_daemon(user)
        assert (b"the daemon ended unexpectedly" in follower.communicate()[1], follower.returncode) == (True, 125)
    user.ag("daemon", "status", status=1)


def test_a_restart_leaves_the_start_to_whoever_holds_the_socket(user):
    """This test does what systemd does: it keeps the socket, and starts a daemon when a client calls."""
    user.data.mkdir(parents=True)
    command = "sh", "-c", 'exec 3<&0 </dev/null; LISTEN_PID=$$ exec "$0" daemon run', user.program
    with socket.create_server(str(user.data / "control.sock"), family=socket.AF_UNIX) as listener:
        with user.start_program(*command, stdin=listener) as old:
            user.ag("ls")
            restart = user.start("daemon", "restart", "--json")
            assert old.wait() == 0
        assert select.select([listener], [], [], 30)[0]
        with user.start_program(*command, stdin=listener) as new:
            assert json.loads(restart.communicate()[0])["pid"] == new.pid
            user.ag("daemon", "stop")


def test_a_stop_starts_a_daemon_only_if_there_may_be_a_runner(user):
    user.ag("daemon", "stop")
    assert not user.data.exists()
    leave_a_runners_socket(user)
    user.ag("daemon", "stop")
    assert "is serving" in (user.data / "daemon.log").read_text()
    user.ag("daemon", "status", status=1)


def test_a_daemon_that_cannot_keep_its_tasks_is_not_restarted_under_them(user):
    """The daemon is played by this test, which answers as release 0.1.0 does."""
    status = {"running": True, "pid": 1, "version": "0.1.0", "active_tasks": 2, "data_dir": str(user.data)}
    with contextlib.ExitStack() as stack:
        fcntl.flock(stack.enter_context(write(user.data / "daemon.lock", "0.1.0").open()), fcntl.LOCK_EX)
        listener = stack.enter_context(socket.create_server(str(user.data / "control.sock"), family=socket.AF_UNIX))
        restart, requests = stack.enter_context(user.start("daemon", "restart")), []
        for _ in range(2):
            with listener.accept()[0] as connection:
                requests.append((client := frames.BlockingChannel(connection.fileno())).receive_message())
                client.send_message(event="result", value=status)
        assert b"0.1.0 it cannot hand its tasks over, and 2 are active" in restart.communicate()[1]
    assert (restart.returncode, requests[1]["op"], requests[1]["if_idle"]) == (125, "shutdown", True)


def test_on_a_terminal_a_newer_release_offers_the_restart_and_a_stop_asks_first(user, terminal):
    user.ag("ls")
    old, window = user.daemon_pid(), terminal(columns=200)
    assert "To replace it: agentguard daemon restart" in user.call(sys.executable, "-c", NEWER, "ls").stderr
    window.type(f"{shlex.join([sys.executable, '-c', NEWER])} ls; echo listed $?")
    assert f"the running daemon is {__version__}" in window.expect("Restart it now?")
    assert user.daemon_pid() == old
    window.type("y")
    window.expect("listed 0")
    assert user.daemon_pid() != old

    user.background("echo ready; sleep 600")
    window.type("agentguard daemon stop; echo declined $?")
    window.expect("Stop 1 active task with the daemon?")
    window.type("n")
    window.expect("declined 1")
    assert user.show("t")["state"] == "running"
    window.type("agentguard daemon stop --yes; echo stopped $?")
    window.expect("stopped 0")
    wait_for(lambda: user.show("t")["ended_by"] == "stop")
