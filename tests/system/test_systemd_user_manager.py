"""The units under a real user manager, in an emulated machine."""

import json

import pytest

from support.bus import NAME
from support.machine import HOME, REPO, UID, booted
from support.user import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CALL = f"busctl --user --timeout=300 --json=short call {NAME} /org/agentguard/Daemon1 {NAME}"
WORK = "sh -c 'touch work; echo ready; sleep 6000'"


@pytest.fixture(scope="module")
def booted_machine():
    with booted() as machine:
        yield machine


@pytest.fixture
def machine(booted_machine):
    yield booted_machine
    booted_machine.sh("agentguard daemon stop; agentguard daemon uninstall")


def service(machine, key):
    return machine.sh(f"systemctl --user show --value -p {key} agentguard.service")


def task(machine, name):
    return json.loads(machine.sh(f"agentguard show --json {name}"))


def leave_running(machine, name):
    machine.sh(f"agentguard run -d --name {name} {WORK}; until agentguard logs {name} | grep ready; do sleep 1; done")


def test_the_socket_starts_the_daemon_and_a_task_works(machine):
    assert json.loads(machine.sh("agentguard daemon install --json"))["listening"]
    machine.sh("cd ~/.config/systemd/user; systemd-analyze --user verify agentguard.service agentguard.socket")
    machine.call("agentguard daemon status", status=1)
    assert service(machine, "ActiveState") == "inactive"
    # As from cron, which knows no bus.
    assert machine.sh("env -i HOME=$HOME PATH=$PATH agentguard run --name one sh -c 'echo hi | tee work'") == "hi"
    assert machine.sh("git show agentguard/one:work") == "hi"
    pid = str(json.loads(machine.sh("agentguard daemon status --json"))["pid"])
    assert [service(machine, key) for key in ("ActiveState", "MainPID")] == ["active", pid]
    group = "/sys/fs/cgroup" + service(machine, "ControlGroup")
    assert {"cpu", "memory", "pids"} <= set(machine.sh(f"cat {group}/cgroup.controllers").split())
    journal = machine.sh("journalctl -t agentguard -o json", root=True)
    (serving,) = [line for line in map(json.loads, journal.splitlines()) if f"as process {pid}" in line["MESSAGE"]]
    assert (serving["PRIORITY"], serving["MESSAGE"].split()[0]) == ("6", "agentguard")
    machine.sh("agentguard daemon stop; agentguard ls")
    assert service(machine, "MainPID") not in (pid, "0")


def test_the_bus_starts_the_daemon_and_a_task_works(machine):
    assert "not provided" in machine.call(f"{CALL} ListTasks", status=1).stderr
    machine.sh("agentguard daemon install")
    assert service(machine, "ActiveState") == "inactive"
    started = machine.sh(f"{CALL} -- StartTask 'sasa{{sv}}' {REPO} 3 sh -c 'echo hi > work' 1 name s two")
    assert (json.loads(started)["data"], service(machine, "ActiveState")) == (["two"], "active")
    machine.sh("agentguard logs -f two")
    assert machine.sh("git show agentguard/two:work") == "hi"


def test_a_task_lives_through_a_crash_and_restarts_and_a_stop_exports_its_work(machine):
    machine.sh("agentguard daemon install")
    leave_running(machine, "three")
    machine.sh("agentguard exec three -- touch /tmp/same-sandbox")
    for end in ("kill -KILL {}", "agentguard daemon restart", "systemctl --user restart agentguard.service"):
        machine.sh(end.format(old := service(machine, "MainPID")))
        wait_for(lambda old=old: service(machine, "MainPID") not in (old, "0"), 300)
        assert (task(machine, "three")["state"], "cgroup" in task(machine, "three")["enforced"]) == ("running", True)
        machine.sh("agentguard exec three -- test -e /tmp/same-sandbox")
    machine.sh("systemctl --user stop agentguard.service; git show agentguard/three:work")
    assert service(machine, "Result") == "success"
    wait_for(lambda: machine.sh("systemctl --user list-units --all --no-legend 'agentguard-tasks-*'") == "", 60)
    assert task(machine, "three")["ended_by"] == "stop"


def test_the_end_of_the_user_manager_exports_the_work(machine):
    machine.sh("agentguard daemon install")
    leave_running(machine, "four")
    machine.sh(f"systemctl restart user@{UID}.service", root=True)
    machine.sh("git show agentguard/four:work")
    assert task(machine, "four")["ended_by"] == "stop"


def test_installing_and_uninstalling_end_no_task(machine):
    leave_running(machine, "five")
    assert "1 active task and goes on" in machine.call("agentguard daemon install").stderr
    machine.call("systemctl --user start agentguard.socket", status=1)  # as the next login would
    assert task(machine, "five")["state"] == "running"
    machine.sh("agentguard stop five; agentguard daemon install")
    leave_running(machine, "six")
    assert service(machine, "ActiveState") == "active"
    assert json.loads(machine.sh("agentguard daemon install --json"))["listening"]
    assert "1 active task" in machine.call("agentguard daemon uninstall", status=125).stderr
    assert task(machine, "six")["state"] == "running"
    machine.sh("agentguard stop six; agentguard daemon uninstall")
    assert machine.sh(f"find {HOME}/.config/systemd {HOME}/.local/share/dbus-1 ! -type d") == ""
    assert (service(machine, "LoadState"), task(machine, "six")["state"]) == ("not-found", "finished")
