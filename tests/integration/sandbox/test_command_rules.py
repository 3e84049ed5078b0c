"""The programs that a task starts: their record, and the rules for them."""

import tomllib

import pytest

from support.shell import Shell
from support.user import need, wait_for


def started(user, name="t"):
    return [record["argv"] for record in user.audit(name, "command")]


@pytest.mark.parametrize("at_exec", ["false", pytest.param("true", marks=pytest.mark.slow)])
def test_each_program_is_recorded_once_with_its_arguments_and_our_own_git_is_not(user, at_exec):
    user.config(f"commands.record_at_exec = {at_exec}")
    user.commit({"bin/tool": "#!/bin/sh -e\n"})
    by_descriptor = "import os; os.execve(os.open('/bin/true', os.O_RDONLY), ['true', 'by descriptor'], {})"
    script = f'env PATH=/none:/bin ls "two words" é || :; python3 -c "{by_descriptor}"; echo x > new; echo ready; cat'
    script = f"chmod +x bin/tool; bin/tool ''; PATH=$PWD/bin tool bin/tool; /bin/ls /bin/ls >/dev/null; {script}"
    user.background(script)
    user.ag("diff", "t")
    user.ag("stop", "t")
    assert started(user) == [
        ["sh", "-ec", script],
        ["chmod", "+x", "bin/tool"],
        ["bin/tool", ""],
        ["tool", "bin/tool"],
        ["/bin/ls", "/bin/ls"],
        ["env", "PATH=/none:/bin", "ls", "two words", "é"],
        ["ls", "two words", "é"],
        ["python3", "-c", by_descriptor],
        ["true", "by descriptor"],
        ["cat"],
    ]
    assert "commands" in user.show("t")["enforced"]


def test_a_process_that_cannot_be_traced_and_an_endless_line_are_recorded_too(user):
    hide = "import ctypes, os; ctypes.CDLL(None).prctl(4, 0); os.execvp('true', ['true', 'hidden'])"
    user.inside(f'python3 -c "{hide}"; /bin/true $(seq 20000)', "--name=t")
    records = user.audit("t", "command")
    assert ["true", "hidden"] in started(user)
    assert (records[-1]["argv"][:3], records[-1]["whole"]) == (["/bin/true", "1", "2"], False)


def test_recording_can_be_switched_off(user):
    user.config("commands.record = false")
    assert "commands" not in user.task("/bin/true")["enforced"]
    assert started(user) == []


def test_debuggers_and_many_starts_at_once_work_as_ever(user):
    need("strace")
    assert user.inside("ln -s /proc/self/exe again; $PWD/again -c 'echo linked'") == "linked"
    assert "execve(" in user.inside("strace -f -e trace=execve sh -c /bin/true 2>&1")
    assert user.inside("seq 300 | xargs -P 30 -n 1 /bin/echo | wc -l", "--name=t") == "300"
    assert len(started(user)) == 304


def test_deny_refuses_and_spares_the_export(user):
    script = "touch made; rm -rf src || echo refused; /bin/rm -rf src || echo refused; rm README; git log || echo no"
    assert "refused" not in user.inside(script)
    user.config('commands.deny = ["rm -rf *", "git *"]')
    done = user.ag("run", "--name=t", "sh", "-c", script)
    assert done.stdout.split() == ["refused", "refused", "no"]
    assert "alert:  rm -rf src: it was refused: commands.deny has rm -rf *" in done.stderr
    assert user.files_on("agentguard/t") == {"made", "src/app.py"}
    assert "commands.deny has git *" in user.ag("run", "git", "status", status=126).stderr


def test_ask_waits_for_a_person_and_a_yes_covers_that_command_alone(user):
    config = user.config('[commands]\nask = ["touch *"] # careful\n')
    shell = Shell(user)
    shell.begin("touch 'a b'; ls a*")
    asked = user.asked()
    assert (asked["kind"], asked["subject"]) == ("command", "touch 'a b'")
    user.ag("approve", asked["id"], "--scope=always")
    assert shell.result() == (0, "a b")
    assert shell.run("touch 'a b'")[0] == 0
    assert tomllib.loads(config.read_text())["commands"] == {"ask": ["touch *"], "allow": ["touch 'a b'"]}
    shell.begin("touch a b")
    user.ag("deny", user.asked()["id"])
    assert shell.result()[0] == 126
    shell.run("sh -c 'exec touch left' >/dev/null 2>&1 & echo $! > /tmp/pid")
    user.asked()
    shell.run("kill -9 $(cat /tmp/pid)")
    wait_for(lambda: [one["waiting"] for one in user.approvals()] == [False])
    shell.end()
    assert user.files_on("agentguard/t") == {"README", "src/app.py", "a b"}


def test_an_allowlist_refuses_the_rest_and_says_what_would_allow_it(user):
    user.config('[commands]\nunknown = "deny"\nallow = ["cat *"]')
    done = user.ag("run", "sh", "-c", "cat README; uname -s", status=126)
    assert done.stdout == "hello\n"
    assert done.stderr.endswith('    [commands]\n    allow = ["uname -s"]\n')


def test_no_exec_fails_or_goes_unrecorded_while_signals_arrive_whose_handler_does_not_restart_calls(user):
    program = """
import os, signal
signal.signal(signal.SIGWINCH, lambda *_: None)
for number in range(60):
    ready, told = os.pipe()
    if not (pid := os.fork()):
        os.read(ready, 1)
        os.execv("/bin/true", ["true", str(number)])
    os.write(told, b"!")
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        os.kill(pid, signal.SIGWINCH)
    assert ended[1] == 0
"""
    user.ag("run", "--name=t", "python3", "-c", program)
    assert {argv[1] for argv in started(user)[1:]} == set(map(str, range(60)))


def test_no_signal_fails_an_exec_that_the_monitor_has_received(user):
    """dash's handler of SIGCHLD does not restart calls."""
    user.config('commands.ask = ["touch *"]')
    shell = Shell(user)
    shell.run("sh -c 'echo $$ > /tmp/pid; exec touch made' >/tmp/said 2>&1 &")
    asked = user.asked()
    shell.run("for n in 1 2 3 4 5; do kill -CHLD $(cat /tmp/pid); done")
    user.ag("approve", asked["id"])
    assert shell.run("wait; cat /tmp/said; ls made") == (0, "made")
    shell.end()


def test_a_burst_of_programs_is_recorded_before_the_connection_that_follows_it(user):
    script = (
        "for n in {1..9}; do /bin/true; done; echo $'CONNECT a.test:443 HTTP/1.1\\r\\nHost: a\\r\\n\\r' >&3; read <&3"
    )
    user.ag("run", "--name=t", "bash", "-c", f"exec 3<>/dev/tcp/127.0.0.1/${{https_proxy##*:}}; {script}")
    assert [record["event"] for record in user.audit()][1:11] == ["command"] * 10
    assert user.audit("t", "connection")
