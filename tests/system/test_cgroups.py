"""Limits under systemd's delegation, and the copy in a real journal, in an emulated machine."""

import json
import shlex

import pytest

from support import runaways
from support.machine import HOME, booted
from support.runaways import WORK
from support.user import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

CONFIG = f"{HOME}/.config/agentguard/config.toml"


@pytest.fixture(scope="module")
def guest():
    with booted() as machine:
        machine.sh("agentguard daemon install")
        machine.sh("agentguard run -d --name bystander sh -c 'while :; do echo here; sleep 2; done'")
        yield machine


@pytest.fixture
def machine(guest):
    """Afterwards the second task must still be heard from."""
    yield guest
    guest.write(CONFIG, "")
    lines = guest.sh("agentguard logs bystander | wc -l")
    wait_for(lambda: guest.sh("agentguard logs bystander | wc -l") != lines, 120)
    assert show(guest, "bystander")["alerts"] == []


def show(machine, name):
    return json.loads(machine.sh(f"agentguard show --json {name}"))


def run(machine, name, script, flags=""):
    """The task's record, with its alerts by subject, once its work is known to be on its branch."""
    done = machine.call(f"agentguard run --name {name} {flags} sh -ec {shlex.quote(script)}", status=None, seconds=600)
    assert machine.sh(f"git show agentguard/{name}:work") == "work", done.stderr
    task = show(machine, name)
    return task | {"said": done.stdout, "alerts": {alert["subject"]: alert["detail"] for alert in task["alerts"]}}


def test_memory_is_the_kernels_to_hold(machine):
    assert run(machine, "fits", runaways.allocate(200, "pass"))["exit_code"] == 0
    task = run(machine, "memory", runaways.allocate(200, "pass"), "--memory 100M")
    assert (task["exit_code"], task["limits"]["memory"]["hard"], "cgroup" in task["enforced"]) == (137, True, True)
    assert "the kernel killed a process at the limit of 100M" in task["alerts"]["memory"]


def test_processes(machine):
    task = run(machine, "pids", f"{WORK}; for n in $(seq 100); do sleep 600 & done", "--pids 20")
    assert (task["exit_code"], task["used"]["pids"] <= 20) == (2, True)
    assert "pids" in task["alerts"]


def test_a_share_of_a_processor(machine):
    task = run(machine, "cpus", f"{WORK}; timeout 20 sh -c 'yes >/dev/null & yes >/dev/null'", "--cpus 0.1")
    assert (task["limits"]["cpus"]["hard"], "cpus" in task["alerts"]) == (True, True)
    assert task["used"]["cpu_seconds"] < 10


def test_disk_and_output(machine):
    task = run(machine, "disk", f"{WORK}; head -c 60M /dev/zero > /tmp/big; sleep 300", "--disk 40M")
    assert (task["ended_by"], "disk" in task["alerts"]) == ("limit", True)
    machine.write(CONFIG, 'limits.output = "200K"')
    assert "output" in run(machine, "output", f"{WORK}; seq 100000")["alerts"]


def test_no_cgroup_outlives_its_task(machine):
    run(machine, "brief", WORK)
    group = machine.sh("systemctl --user show --value -p ControlGroup app-agentguard.slice")
    # The bystander's, and that of the gate's spare worker.
    wait_for(lambda: len(machine.sh(f"ls -d /sys/fs/cgroup{group}/*.scope/task-*").split()) == 2, 120)


@pytest.mark.parametrize("kind", ["journald", "syslog"])
def test_the_journal_gets_each_record(machine, kind):
    machine.write(CONFIG, f'audit.copy = "{kind}"')
    run(machine, kind, f"{WORK}; /bin/true")
    records = machine.sh(f"agentguard audit show --json {kind}").splitlines()
    wait_for(lambda: set(records) <= set(machine.sh("journalctl -t agentguard -o cat", root=True).splitlines()), 60)
