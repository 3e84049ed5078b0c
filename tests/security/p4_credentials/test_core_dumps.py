"""A process that holds keys dumps no core, and its children keep the limit that the user had."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.user import wait_for, write

SOFT = 4 << 20


@pytest.fixture
def limit(user):
    """Turn core dumps on for what the test starts."""
    before = resource.getrlimit(resource.RLIMIT_CORE)
    if 0 <= before[1] < SOFT:
        pytest.skip("core dumps are forbidden here")
    resource.setrlimit(resource.RLIMIT_CORE, (SOFT, before[1]))
    yield SOFT, before[1]
    resource.setrlimit(resource.RLIMIT_CORE, before)


def is_caught(pid, number):
    mask = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(mask, 16) >> (number - 1) & 1


def limit_of(pid):
    return resource.prlimit(pid, resource.RLIMIT_CORE)


def test_the_daemon_and_the_waiting_command_have_no_limit_to_dump_in_but_tasks_and_git_do(user, limit):
    seen = user.place / "seen"
    # The daemon sets a child's limit just after its start.
    wait = "for n in $(seq 200); do grep -q '^Max core file size  *0 ' /proc/$$/limits || break; sleep 0.05; done"
    probe = "import resource, os; print(resource.prlimit(os.getppid(), resource.RLIMIT_CORE))"
    show = f"{{ {wait}; {sys.executable} -c '{probe}'; }}"
    git = f'#!/bin/sh\n[ ! -w {seen} ] || {show} >> {seen}\nexec {user.sh("command -v git")} "$@"\n'
    user.add_to_path(write(user.home / "bin/git", git, 0o755).parent)
    write(seen, "")
    with user.start("run", "sh", "-c", "ulimit -Sc; ulimit -Hc; cat", text=True) as command:
        inside = [command.stdout.readline().strip() for _ in range(2)]
        assert limit_of(user.daemon_pid()) == limit_of(command.pid) == (0, limit[1])
    assert inside == user.sh("ulimit -Sc; ulimit -Hc").split()
    assert set(seen.read_text().splitlines()) == {str(limit)}


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGABRT, signal.SIGQUIT], ids=lambda one: one.name)
def test_a_fatal_signal_never_reaches_the_kernels_dumper_which_may_ignore_the_limit(user, limit, number):
    def default_action():
        signal.signal(number, signal.SIG_DFL)

    with user.start("daemon", "run", preexec_fn=default_action, stderr=subprocess.DEVNULL) as daemon:
        wait_for((user.data / "control.sock").exists)
        assert user.daemon_pid() == daemon.pid and os.listdir(f"/proc/{daemon.pid}/fd")
        daemon.send_signal(number)
    assert daemon.returncode == number  # an exit status; a death by the signal would be negative


def test_secret_set_dumps_no_core_while_it_has_the_key(user, limit):
    with user.start("secret", "set", "KEY") as command:
        try:
            wait_for(lambda: limit_of(command.pid)[0] == 0, seconds=10)
            wait_for(lambda: is_caught(command.pid, signal.SIGABRT))
        finally:
            command.send_signal(signal.SIGABRT)
    assert command.returncode == signal.SIGABRT
