"""`agentguard exec`: a further command in a running task, and like the task's own."""

import signal

import pytest

from support.backends import choose
from support.sdk import marker
from support.user import processes_with, wait_for

PORTRAIT = "env | grep -v '^_=' | sort; pwd; umask; id; nice; ulimit -n; cat /proc/self/oom_score_adj; "
PORTRAIT += "grep -E '^(Sig[BI]|Cap|NoNew|Seccomp)' /proc/self/status; grep -E 'processes|locks' /proc/self/limits"


def test_it_has_the_commands_files_variables_and_bounds_and_its_own_streams_and_status(user):
    user.config('limits = { pids = 50, open_files = 100 }\nenv.set.COLOUR = "red"')
    user.background(f"({PORTRAIT}) > /tmp/portrait; echo ready; cat")
    user.ag("exec", "t", "--", "sh", "-ec", f"({PORTRAIT}) | diff /tmp/portrait -", env={"COLOUR": "blue"})
    script = "cat; echo $A $PWD >&2; touch new; exit 7"
    done = user.ag(
        "exec", "-e", "A=a=b", "t", "--cwd", "src", "--", "sh", "-c", script, input=b"\xff" * 10**6, status=7
    )
    assert (done.stdout, done.stderr) == (b"\xff" * 10**6, f"a=b {user.repo}/src\n".encode())
    assert user.sh(f"{user.program} exec t -- yes | head -1") == "y"
    assert user.sh(f"{user.program} exec t -- sh -c 'echo 1; echo 2 >&2; echo 3' 2>&1") == "1\n2\n3"
    for words, status, said in (
        ("t -- nonesuch", 127, "command not found"),
        ("t -- ./README", 126, "cannot be run"),
        ("t", 125, "no command"),
        ("t --cwd absent -- true", 125, "absent: No such file"),
        ("t --timeout soon -- true", 125, "--timeout cannot be soon"),
        ("t -e A -- true", 125, "NAME=VALUE"),
        ("u -- true", 125, "no task named u"),
    ):
        assert said in user.ag("exec", *words.split(), status=status).stderr
    assert "a=b" not in user.ag("logs", "t").stdout
    user.ag("stop", "t")
    assert "src/new" in user.files_on("agentguard/t")
    assert "agentguard resume t" in user.ag("exec", "t", "--", "true", status=125).stderr


def test_its_programs_are_recorded_and_face_the_rules(user):
    user.config('commands = { deny = ["touch denied"], ask = ["touch asked*"] }')
    user.background("echo ready; cat")
    user.ag("exec", "t", "--", "touch", "allowed")
    assert "rules for commands refuse" in user.ag("exec", "t", "--", "touch", "denied", status=126).stderr
    user.ag("exec", "t", "--", "sh", "-c", "touch denied", status=126)
    with user.start("exec", "t", "--", "touch", "asked") as asking:
        user.ag("approve", user.asked()["id"])
        assert asking.wait() == 0
    user.ag("exec", "t", "--timeout=0.2", "--", "touch", "asked-in-vain", status=124)
    wait_for(lambda: not [one for one in user.approvals() if one["waiting"]])
    assert user.ag("exec", "t", "--", "ls").stdout.split() == ["README", "allowed", "asked", "src"]
    assert ["touch", "allowed"] in [record["argv"] for record in user.audit("t", "command")]
    assert ["touch", "denied"] in [record["argv"] for record in user.audit("t", "exec")]


def test_it_ends_at_its_timeout_with_its_caller_and_with_the_task_and_takes_signals(user):
    user.background("echo ready; cat")
    script = f"trap 'exit 5' INT; setsid sleep {(mark := marker())} & echo begun; wait"
    assert (
        "killed after its 0.3s" in user.ag("exec", "t", "--timeout=0.3s", "--", "sh", "-c", script, status=124).stderr
    )
    for end, status in (
        (lambda caller: caller.kill(), [-signal.SIGKILL]),
        (lambda caller: (caller.send_signal(signal.SIGINT), caller.wait(), user.ag("stop", "t")), [5]),
        (lambda _: user.ag("stop", "t"), [125, 128 + signal.SIGTERM]),
    ):
        wait_for(lambda: not processes_with(f"sleep\0{mark}"))
        if user.show("t")["state"] != "running":
            user.ag("resume", "-d", "t")
        with user.start("exec", "t", "--", "sh", "-c", script) as caller:
            wait_for(lambda: processes_with(f"sleep\0{mark}"))
            end(caller)
            assert caller.wait() in status


@pytest.mark.parametrize("kind", ["jail", pytest.param("gvisor", marks=pytest.mark.slow)])
def test_on_a_terminal_it_has_one_of_its_own(user, terminal, kind):
    choose(user, kind)
    user.background("echo ready; cat")
    window = terminal(rows=30, columns=100)
    window.type("agentguard exec t -e PS1='inside$ ' -- bash --norc; echo status $?")
    window.expect("\ninside$")
    window.type("test -t 0 -a -t 1 -a -t 2 && echo size $(stty size)")
    window.expect("size 30 100")
    window.resize(25, 90)
    window.type("sh -c 'until stty size | grep 25; do sleep 0.05; done; exec sleep 100'")
    window.expect("25 90")
    window.press("C-c")
    window.type("exit 3")
    window.expect("status 3")
    window.type("agentguard exec t -- sh -c 'test -t 1 || test -t 2 && echo $PAGER' </dev/null | sed s/^/pager=/")
    window.expect("pager=cat")
    assert user.show("t")["state"] == "running"


@pytest.mark.parametrize("allowed", [True, False])
def test_it_sets_the_clipboard_only_if_the_user_allows_it(user, terminal, allowed):
    user.config(f"terminal.clipboard = {str(allowed).lower()}")
    user.background("echo ready; cat")
    tmux = terminal()
    tmux("set-option", "-s", "set-clipboard", "on")
    tmux.type(r"""agentguard exec t -- printf '\033]52;c;c3RvbGVu\007do''ne\n'""")
    tmux.expect("done")
    assert ("stolen" in tmux("list-buffers")) == allowed
