"""One daemon, for one user, that keeps nothing of its starter and loses no work."""

import json
import os
import signal
import socket
import sqlite3
import time
from pathlib import Path

import pytest

from agentguard.protocol import frames

from support import isolation
from support.runners import kill, kill_all
from support.user import descendants, processes_with, secret, wait_for


def test_ten_commands_that_race_start_one_daemon_and_do_not_meet(user):
    script = "echo $0 > mine; python3 -c \"import socket; socket.create_server(('', 3000))\"; cat mine"
    clients = [user.start("run", f"--name=t{n}", "sh", "-ec", script, str(n)) for n in range(10)]
    assert [client.communicate()[0] for client in clients] == [b"%d\n" % n for n in range(10)]
    assert [user.git("show", f"agentguard/t{n}:mine") for n in range(10)] == [str(n) for n in range(10)]
    wait_for(lambda: processes_with(f"\0{user.data}\0") == [user.daemon_pid()])  # a loser may still be ending


def test_of_two_tasks_that_race_for_a_name_one_gets_it(user):
    clients = [user.start("run", "--name=same", "true") for _ in range(4)]
    for client in clients:
        client.communicate()
    assert sorted(client.returncode for client in clients) == [0, 125, 125, 125]


def test_status_and_stop_start_nothing(user):
    assert json.loads(user.ag("daemon", "status", "--json", status=1).stdout) == {
        "running": False,
        "pid": None,
    }
    user.ag("daemon", "stop")
    assert not user.data.exists()


@pytest.mark.slow
def test_a_daemon_whose_client_was_killed_as_it_started_serves_the_next(user):
    lock = user.data / "daemon.lock"
    with user.start("ls") as first:
        wait_for(lambda: lock.exists() and lock.read_text())
        daemon = next(descendants(first.pid))
        os.kill(daemon, signal.SIGSTOP)
        first.kill()
    with user.start("ls") as second:
        try:
            wait_for(lambda: list(descendants(second.pid)))
        finally:
            os.kill(daemon, signal.SIGCONT)
        assert second.wait(40) == 0
    assert user.daemon_pid() == daemon


def test_run_in_the_foreground_and_only_once(user):
    with user.start("daemon", "run") as daemon:
        wait_for(lambda: user.ag("daemon", "status", status=None).returncode == 0)
        assert user.daemon_pid() == daemon.pid
        assert "another daemon" in user.ag("daemon", "run", status=125).stderr
        assert user.inside("echo works") == "works"
        daemon.terminate()
    assert daemon.returncode == 0


def test_it_is_found_with_or_without_a_runtime_directory_and_under_a_long_path(user):
    user.env["XDG_DATA_HOME"] = str(user.place / ("long" * 40))
    user.ag("run", "--name=t", "true", env={"XDG_RUNTIME_DIR": str(user.place)})
    assert user.show("t")["state"] == "finished"


def test_it_keeps_nothing_of_its_starter(user):
    value = secret()
    user.config('env.pass = ["FIRST"]')
    assert user.inside("echo $FIRST", env={"FIRST": value}, umask=0o077) == value
    assert user.inside("echo x$FIRST; umask", umask=0o022) == "x\n0022"
    daemon = Path(f"/proc/{user.daemon_pid()}")
    assert (daemon / "environ").read_bytes() == b""
    assert os.readlink(daemon / "cwd") == "/"


def test_a_repositorys_python_files_are_not_imported_by_the_daemon(user):
    user.commit({"uvloop.py": "raise SystemExit('planted')", "agentguard/__init__.py": "raise SystemExit('planted')"})
    assert user.inside("echo works") == "works"


@pytest.mark.parametrize("started_by", ["root"])
def test_another_user_is_turned_away_even_if_the_modes_let_them_in(user):
    user.tasks()
    path = user.data / "control.sock"
    assert (user.data.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    user.sh(f"chmod a+x {user.place} {user.home}/.local {user.home}/.local/share {user.data}; chmod a+rw {path}")

    def status():
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(path))
            try:
                client.sendall(frames.message({"op": "status"}))
                return client.recv(1000)
            except ConnectionError:
                return b""

    assert b"pid" in status()
    with isolation.unprivileged():
        assert status() == b""


def test_stopping_the_daemon_exports_its_tasks(user):
    user.background("touch work; echo ready; sleep 600")
    pid = user.daemon_pid()
    assert "1 task" in user.ag("daemon", "stop").stderr
    assert "work" in user.files_on("agentguard/t")
    assert user.show("t")["ended_by"] == "stop"
    assert user.daemon_pid() != pid


def test_a_sandbox_dies_with_its_runner_and_the_next_daemon_exports_it(user):
    marker = secret()
    user.background(f"git commit -q --allow-empty -m one; touch work; echo ready; read line; : {marker}")
    (shell,) = processes_with(marker)
    # An init that does not cooperate changes nothing.
    os.kill(int(Path(f"/proc/{shell}/stat").read_text().split()[3]), signal.SIGSTOP)
    kill_all(user, "t")
    wait_for(lambda: not processes_with(marker))
    task = user.wait("t")
    assert (task["state"], task["ended_by"], task["commits"]) == ("finished", "crash", 2)
    assert user.ag("logs", "t").stdout == "ready\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.sample(1)
def test_a_fresh_sandbox_exports_the_work_of_one_whose_init_is_lost(user, number):
    marker = secret()
    write_link = "mv ~/.local ~/moved; ln -s {} ~/.local".format(user.home / "target")
    (user.home / "target").mkdir()
    (user.home / ".local/bin").mkdir(parents=True)
    user.add_to_path(user.home / ".local/bin")
    user.background(f"{write_link}; touch work; echo ready; read line; : {marker}")
    (shell,) = processes_with(marker)
    os.kill(int(Path(f"/proc/{shell}/stat").read_text().split()[3]), number)
    user.ag("stop", "t")
    assert "work" in user.files_on("agentguard/t")
    assert processes_with(marker) == []
    # The new sandbox needed a mount point where the old one had left a link.
    assert list((user.home / "target").iterdir()) == []


def test_a_killed_launcher_and_fork_server_are_replaced_and_end_no_task(user):
    user.background("echo ready; sleep 600")
    pid = user.daemon_pid()
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        kill(int(child))
    for _ in range(2):  # the first takes the spares
        assert user.inside("touch work; echo works") == "works"
    assert user.ag("exec", "t", "--", "echo", "alive").stdout == "alive\n"


@pytest.mark.slow
def test_an_export_that_is_repeated_after_a_crash_gives_the_same_branch(user):
    tip = user.task("touch work")["tip"]
    user.ag("daemon", "stop")
    with sqlite3.connect(user.data / "state.db") as database:
        database.execute("UPDATE tasks SET record = json_set(record, '$.state', 'exporting')")
    database.close()
    time.sleep(1.1)  # so that a commit made now would have another date
    task = user.wait("t")
    assert (task["state"], task["tip"]) == ("finished", tip)


def test_state_from_a_later_release_is_refused_and_left_alone(user):
    user.task("true")
    user.ag("daemon", "stop")
    user.call(
        "python3",
        "-c",
        f"import sqlite3; sqlite3.connect('{user.data}/state.db').execute('PRAGMA user_version = 99')",
    )
    before = (user.data / "state.db").read_bytes()
    assert "Upgrade agentguard" in user.ag("ls", status=125).stderr
    assert (user.data / "state.db").read_bytes() == before


@pytest.mark.parametrize("how", ["interrupt", "stop"])
def test_a_start_that_hangs_can_be_given_up(user, how):
    marker = secret()
    user.git("config", "uploadpack.allowFilter", "true")
    user.git("clone", "--filter=blob:none", "--sparse", f"file://{user.repo}", "../sparse")
    user.repo = user.home / "sparse"
    user.git("config", "remote.origin.uploadpack", f"sleep 600; : {marker}")
    with user.start("run", "--name=t", "true") as client:
        wait_for(lambda: processes_with(marker))
        if how == "stop":
            user.ag("stop", "t")
        else:
            client.send_signal(signal.SIGINT)
    assert client.returncode == (125 if how == "stop" else 130)
    wait_for(lambda: not processes_with(marker) and not user.tasks())
    user.assert_nothing_left()


@pytest.mark.slow
def test_tasks_and_followers_leave_no_descriptor_in_the_daemon(user):
    user.background("echo ready; sleep 600", name="quiet")
    descriptors = Path(f"/proc/{user.daemon_pid()}/fd")

    def round_of_work():
        user.inside("touch work; curl -s http://a.test/", "--rm")
        with user.start("logs", "-f", "quiet") as follower:
            follower.stdout.readline()
            follower.kill()

    round_of_work()
    before = len(list(descriptors.iterdir())) + 4  # for the spare jail and the reserve, which may be yet to come
    for _ in range(6):
        round_of_work()
    wait_for(lambda: len(list(descriptors.iterdir())) <= before)
    wait_for(lambda: ".pack" not in user.sh(f"ls -l {descriptors}", status=None))


def test_a_resume_is_refused_if_the_output_cannot_be_added_to(user):
    user.task("echo said")
    (log,) = user.data.glob("tasks/*/output/output.0")
    log.write_bytes(b"agentguard-output 2\n")
    assert "Upgrade agentguard" in user.ag("resume", "t", "--", "touch", "ran", status=125).stderr
    assert (user.show("t")["state"], log.read_bytes()) == ("finished", b"agentguard-output 2\n")
