"""P5: a task cannot change policy. Each canary is first reached from outside."""

import json
import os
import sys

import pytest

from support import isolation
from support.canaries import ABSENT, connects, only_outside
from support.user import wait_for, write

pytestmark = pytest.mark.parametrize("started_by", ["user", "root"])


def test_p5_the_control_socket_and_the_config_are_out_of_reach(user):
    config = user.config('filesystem.read = ["~/.local", "~/.config", "~/.local/share/agentguard"]')
    user.tasks()
    only_outside(user, f"env -C {user.data} {connects('AF_UNIX', 'control.sock')}", ABSENT)
    only_outside(user, f"cat {config}", ABSENT)


def test_p5_agentguard_run_inside_reaches_no_daemon(user):
    user.add_to_path(os.path.dirname(sys.executable))
    user.config(f"filesystem.read = {json.dumps([str(isolation.CHECKOUT)])}")
    user.inside("agentguard --version")
    only_outside(user, "agentguard daemon status", "The daemon is not running")


def test_p5_it_cannot_widen_its_own_policy_or_a_later_tasks(user, serve):
    server = serve()
    resolve = f'network.resolve = {{ "other.example.test:80" = "{server.address}" }}\n'
    allow, fetch = 'network.allow = ["other.example.test"]\n', "curl -fsS http://other.example.test/"
    user.config(resolve)
    plant = f"mkdir -p ~/.config/agentguard; echo '{allow}' | tee .agentguard.toml ~/.config/agentguard/config.toml"
    task = user.task(f"{plant}; {fetch} || test $? = 22")
    assert task["held"] == [".agentguard.toml"]
    # Even merged by hand, a repository's file cannot widen.
    user.commit({".agentguard.toml": allow})
    assert "Ignored: network.allow." in user.ag("run", "sh", "-c", fetch, status=22).stderr
    assert server.requests == []
    user.config(resolve + allow)
    assert user.inside(fetch) == "hello from the server"


def test_p5_a_running_task_keeps_the_policy_that_it_started_with(user, serve):
    server = serve()
    flag = write(user.home / "shared/file", "").with_name("go")
    start = f'filesystem.read = ["~/shared"]\nnetwork.resolve = {{ "a.test:80" = "{server.address}" }}\n'
    user.config(start)
    user.background(f"echo ready; until test -e {flag}; do sleep 0.05; done; curl -fsS http://a.test/")
    user.config(start + 'network.allow = ["a.test"]')
    assert user.inside("curl -fsS http://a.test/")
    flag.touch()
    wait_for(lambda: user.show("t")["exit_code"] == 22)
