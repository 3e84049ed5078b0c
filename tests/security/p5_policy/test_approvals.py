"""The approval queue, with real clients that wait in a real jail."""

import json

import pytest

from agentguard.daemon.state.approvals import MAX_OPEN

from support import approvals
from support.approvals import ASKING, GET, HELLO
from support.servers import API, OTHER
from support.shell import Shell
from support.user import wait_for

server = approvals.server


@pytest.mark.parametrize("curl", [GET, f"{GET} --noproxy '*'"])
def test_a_connection_waits_for_a_yes_which_holds_once_and_fails_after_a_no(user, server, curl):
    shell = Shell(user)
    shell.begin(curl)
    asked = user.asked()
    assert (asked["task"], asked["kind"], asked["subject"]) == ("t", "host", f"{OTHER}:443")
    assert f"{asked['id']}  t  host  {OTHER}:443  (waits, " in user.ag("approvals").stdout
    assert server.connections == 0
    assert "waiting for you" in user.ag("ls").stdout
    assert f"Its own is {asked['id']}" in user.ag("approve", "t", status=125).stderr
    user.ag("approve", asked["id"])
    assert shell.result() == (0, HELLO)
    assert "no open approval" in user.ag("approve", asked["id"], status=125).stderr
    shell.begin(curl)
    user.ag("deny", user.asked()["id"])
    assert shell.result()[0] != 0
    assert shell.run(curl)[0] != 0  # its retry asks nobody
    assert (user.approvals(), server.connections) == ([], 1)
    said = shell.end()
    assert ("the user said no" in said, "t waits for your answer" in said, "add to your config" in said) == (1, 1, 0)


def test_a_yes_for_the_task_covers_that_port_of_that_task_also_after_a_resume(user, server):
    shell = Shell(user)
    shell.begin(GET)
    user.ag("approve", user.asked()["id"], "--scope", "task")
    assert shell.result() == shell.run(GET) == (0, HELLO)
    shell.begin(f"curl -fsS http://{OTHER}/")
    assert user.asked()["subject"] == f"{OTHER}:80"
    user.ag("stop", "t")
    shell.end()
    assert user.approvals() == []
    assert user.ag("resume", "t", "--", *GET.split()).stdout.strip() == HELLO
    other = Shell(user, name="other")
    other.begin(GET)
    user.ag("deny", user.asked()["id"])
    assert other.result()[0] != 0
    other.end()


def test_a_yes_for_always_is_written_to_the_config_with_its_comments_kept(user, server):
    config = user.home / ".config/agentguard/config.toml"
    before = config.read_text()
    shell = Shell(user)
    shell.begin(GET)
    asked = user.asked()
    config.write_text(before + "oops")
    assert "not valid TOML" in user.ag("approve", asked["id"], "--scope=always", status=125).stderr
    config.write_text(before)
    user.ag("approve", asked["id"], "--scope=always")
    assert shell.result() == (0, HELLO)
    shell.end()
    assert config.read_text() == f'{before}allow = ["{OTHER}:443"]\n'
    assert user.inside(GET) == HELLO


def test_after_the_timeout_tries_fail_at_once_and_a_late_yes_is_for_the_next_try(user, server):
    user.defaults(f'{ASKING}\napprovals.timeout = "0.3s"')
    shell = Shell(user)
    assert "nobody answered in time" in shell.run(f"curl -si https://{OTHER}/")[1]
    (asked,) = user.approvals()
    assert shell.run(GET)[0] != 0
    assert user.approvals() == [asked]
    assert not asked["waiting"]
    assert "for its next try" in user.ag("approve", asked["id"]).stderr
    assert shell.run(GET) == (0, HELLO)
    assert shell.run(GET)[0] != 0
    assert server.connections == 1
    shell.end()


def test_a_yes_that_comes_after_the_client_has_left_is_for_its_next_try(user, server):
    shell = Shell(user)
    assert shell.run(f"{GET} -m 0.5")[0] == 28
    wait_for(lambda: [one["waiting"] for one in user.approvals()] == [False])
    user.ag("approve", user.approvals()[0]["id"])
    assert shell.run(GET) == (0, HELLO)
    shell.end()


def test_equal_requests_share_a_prompt_and_one_task_cannot_fill_the_queue(user, server):
    flood, calm = Shell(user, name="flood"), Shell(user, name="calm")
    flood.begin(f"for n in $(seq {MAX_OPEN}); do curl -s https://h$n.test/ >/dev/null 2>&1 & done")
    flood.result()
    wait_for(lambda: len(user.approvals()) == MAX_OPEN)
    assert "questions open already" in flood.run("curl -si https://more.test/")[1]
    calm.begin(f"{GET} & {GET} & {GET}; wait")
    (asked,) = wait_for(lambda: [one for one in user.approvals() if one["task"] == "calm"])
    user.ag("approve", asked["id"], "--scope=task")
    assert calm.result() == (0, " ".join([HELLO] * 3))
    flood.end(), calm.end()


def test_nobody_is_asked_about_what_is_denied_quiet_or_on_this_machine(user, server):
    user.defaults(f'{ASKING}\nnetwork.deny = ["a.test"]\nnetwork.quiet = ["b.test"]')
    shell = Shell(user)
    for place in ("a.test", "b.test", f"localhost:{server.port}", server.address):
        assert "403" in shell.run(f"curl -si --noproxy '' https://{place}/")[1]
    assert (user.approvals(), server.connections) == ([], 0)
    shell.end()


def test_a_rule_that_asks_shows_the_request_and_a_yes_covers_no_other(user, network):
    server = network(more=f'rules = [{{ host = "{API}", methods = ["DELETE"], action = "ask" }}]')
    shell = Shell(user)
    shell.begin(f"curl -fsS -X DELETE 'https://{API}/repos/a?force=1'")
    asked = user.asked()
    assert [asked[key] for key in ("kind", "subject", "detail")] == [
        "request",
        f"DELETE https://{API}/repos/a",
        "query: force=1",
    ]
    assert server.requests == []
    user.ag("approve", asked["id"], "--scope=always")
    assert shell.result() == shell.run(f"curl -fsS -X DELETE https://{API}/repos/a") == (0, HELLO)
    shell.begin(f"curl -fsS -X DELETE 'https://{API}/repos/*'")
    asked = user.asked()
    assert "Use the scope once" in user.ag("approve", asked["id"], "--scope=task", status=125).stderr
    user.ag("deny", asked["id"])
    assert shell.result()[0] == 22
    shell.end()
    for path, action in (("a", "allow"), ("a/b", "ask")):
        said = user.ag("policy", "explain", "--json", "-XDELETE", f"https://{API}/repos/{path}").stdout
        assert json.loads(said)["action"] == action


def test_held_files_wait_in_the_queue_with_their_change_also_for_a_later_daemon(user):
    user.task(r"printf 'run \033[2Jme\n' > .envrc; mkdir .husky; echo hook > .husky/pre-commit")
    assert "  | +run \\x1b[2Jme" in user.ag("approvals").stdout
    user.ag("daemon", "stop")
    envrc, hook = user.approvals()
    assert [(one["kind"], one["subject"]) for one in (envrc, hook)] == [
        ("release", ".envrc"),
        ("release", ".husky/pre-commit"),
    ]
    user.ag("deny", envrc["id"])
    assert user.approvals() == [hook]
    user.ag("resume", "t", "--", "sh", "-c", "echo worse > .husky/pre-commit")
    user.ag("approve", hook["id"], status=125)
    (hook,) = user.approvals()
    assert "+worse" in hook["detail"]
    user.ag("approve", hook["id"])
    assert user.git("show", "agentguard/t:.husky/pre-commit") == "worse"
    assert (user.show("t")["held"], user.approvals()) == ([".envrc"], [])


def test_a_task_cannot_answer_its_own_question(user, server):
    user.config((user.home / ".config/agentguard/config.toml").read_text() + '[filesystem]\nread = ["~/.local"]')
    reach = f"python3 -c \"import socket; socket.socket(socket.AF_UNIX).connect('{user.data}/control.sock')\""
    shell = Shell(user)
    assert shell.run(f"{GET} >/dev/null 2>&1 &")[0] == 0
    asked = user.asked()
    user.sh(reach)
    assert "FileNotFoundError" in shell.run(reach)[1]
    assert user.approvals() == [asked]
    shell.end()
