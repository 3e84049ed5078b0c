"""The units, `daemon install`, and what the daemon owes to whoever starts it."""

import contextlib
import json
import shutil
import socket
import sys
from pathlib import Path

from agentguard import __version__, paths
from agentguard.cli import systemd

from support.bus import own_bus
from support.user import need, processes_with, wait_for, write

bus = own_bus


def test_the_units_pass_systemd_analyze_as_shipped_and_as_installed(user):
    def verify(folder):
        files = [folder / systemd.SERVICE, folder / systemd.SOCKET]
        done = user.call(need("systemd-analyze"), "--user", "verify", *files, env=env, status=None)
        return done.returncode, [line for line in (done.stdout + done.stderr).splitlines() if "agentguard" in line]

    env = {"XDG_RUNTIME_DIR": str(user.place)}
    shutil.copytree(paths.shipped("systemd"), user.place / "shipped")
    program = write(user.place / "a 100% odd/agentguard", "", 0o755)
    for name in (systemd.SERVICE, systemd.SOCKET):
        write(user.place / "installed" / name, systemd.text_of(name, [str(program)], "/my 100% data"))
    assert verify(user.place / "shipped") == verify(user.place / "installed") == (0, [])
    program.unlink()
    assert f"{program} is not executable" in verify(user.place / "installed")[1][0]


def test_without_systemd_the_bus_starts_the_daemon_or_brings_a_running_one_to_it(user, bus):
    activation = write(user.data.parent / "dbus-1/services" / systemd.ACTIVATION, "# Ada's own\n")
    assert "not written by agentguard" in user.ag("daemon", "install", status=125).stderr
    assert "nothing was installed" in user.ag("daemon", "uninstall").stderr
    assert activation.read_text() == "# Ada's own\n"
    activation.unlink()
    done = user.ag("daemon", "install", "--json")
    assert json.loads(done.stdout) == {"files": [str(activation)], "listening": False}
    assert "only D-Bus activation" in done.stderr
    client = bus.peer()
    assert client.GetStatus()["pid"] == user.daemon_pid()

    user.ag("daemon", "stop")
    del user.env["DBUS_SESSION_BUS_ADDRESS"]
    user.background("echo ready; sleep 600")
    assert not client.do("owner")
    assert client.GetTask("t")["state"] == "running"
    user.ag("daemon", "uninstall")
    assert (activation.exists(), user.show("t")["state"]) == (False, "running")


@contextlib.contextmanager
def activating(user, path, **env):
    """systemd's own tool for trying socket activation."""
    settings = [f"--setenv={name}={value}" for name, value in (user.env | env).items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with user.start_program(
        need("systemd-socket-activate"), "-l", path, *settings, user.program, "daemon", "run"
    ) as process:
        try:
            assert b"Listening" in process.stderr.readline()
            yield process
        finally:
            process.terminate()


def test_it_takes_a_passed_socket_says_when_it_is_ready_and_keeps_no_variable(user):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address := str(user.place / "notify"))
        with activating(user, path := user.data / "control.sock", NOTIFY_SOCKET=address) as daemon:
            made = path.stat().st_ino
            user.ag("daemon", "status", status=1)
            user.ag("daemon", "stop")
            assert not (user.data / "daemon.lock").exists()
            assert user.inside("ls /proc/$$/fd; echo $NOTIFY_SOCKET$LISTEN_FDS").split() == ["0", "1", "2"]
            assert (manager.recv(100), user.daemon_pid()) == (b"READY=1", daemon.pid)
            assert Path(f"/proc/{daemon.pid}/environ").read_bytes() == b""
            user.ag("daemon", "stop")
            assert (manager.recv(100), daemon.wait(), path.stat().st_ino) == (b"STOPPING=1", 0, made)


def test_a_socket_of_another_data_directory_is_refused(user):
    with activating(user, path := user.place / "other.sock") as daemon, socket.socket(socket.AF_UNIX) as client:
        client.connect(str(path))
        assert b"daemon install" in daemon.stderr.read()
        assert daemon.wait() == 125


def test_a_newer_command_line_says_so_and_ends_no_task(user):
    def newer(*words):
        code = "import agentguard; agentguard.__version__ = '99.0'; from agentguard.cli.main import main; exit(main())"
        return user.call(sys.executable, "-c", code, *words)

    user.background("echo ready; sleep 600")
    pid = user.daemon_pid()
    assert user.ag("ls").stderr == ""
    done = newer("run", "echo", "works")
    assert (done.stdout, f"release 99.0, but the running daemon is {__version__}" in done.stderr) == ("works\n", True)
    assert (user.show("t")["state"], user.daemon_pid()) == ("running", pid)
    user.ag("daemon", "stop")
    assert "release" not in newer("ls").stderr


def test_a_daemon_that_makes_way_only_if_idle_keeps_a_task_that_has_just_started(user):
    code = "from agentguard.client import connection; connection.ask_if_running('shutdown', if_idle=True)"
    user.background("echo ready; sleep 600")
    pid = user.daemon_pid()
    user.call(sys.executable, "-c", code)
    assert (user.show("t")["state"], user.daemon_pid()) == ("running", pid)
    user.ag("stop", "t")
    user.call(sys.executable, "-c", code)
    wait_for(lambda: not processes_with(f"\0{user.data}\0"))
