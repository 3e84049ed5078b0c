"""`run` on pipes, and the commands around a task."""

import json
import random
import signal

import pytest

from support.requirements import without_kernel_notices
from support.user import processes_with, secret, wait_for, write


def test_streams_stay_apart_and_our_words_go_to_stderr(user):
    done = user.ag("run", "--name=t", "sh", "-c", "echo out; echo err >&2; echo x > new; exit 3", status=3)
    assert done.stdout == "out\n"
    assert without_kernel_notices(done.stderr.splitlines()) == [
        "err",
        "agentguard: t exited with status 3. 1 commit, 1 file changed (+1 -0), on agentguard/t.",
        "  review: agentguard diff t",
        "  merge:  agentguard merge t",
    ]
    logs = user.ag("logs", "t")
    assert (logs.stdout, logs.stderr) == ("out\n", "err\n")


def test_joined_streams_keep_their_order(user):
    script = "for n in $(seq 200); do echo $n >&$((n % 2 + 1)); done"
    lines = user.sh(f"{user.program} run sh -c '{script}' 2>&1").splitlines()
    assert without_kernel_notices(lines)[:200] == [str(n) for n in range(1, 201)]


def test_megabytes_pass_both_ways_unchanged(user):
    data = random.Random(1).randbytes(20 << 20)
    assert user.ag("run", "cat", input=data).stdout == data


def test_arguments_arrive_as_they_are(user):
    words = ["--name", "-d", "--", "", "a b", "$HOME", "*", "\n"]
    assert user.ag("run", "printf", "<%s>", *words).stdout == "".join(f"<{word}>" for word in words)


def test_a_reader_that_leaves_ends_the_writer(user):
    assert user.sh(f"{user.program} run --name=t yes | head -n1") == "y"
    assert user.show("t")["exit_code"] == 128 + signal.SIGPIPE


def test_input_that_is_never_read_or_is_closed_holds_nothing_up(user):
    assert user.sh(f"yes | {user.program} run echo one; {user.program} run cat <&-") == "one"


def test_a_signal_is_passed_on_even_while_the_pipes_are_full(user):
    marker = secret()
    with open("/dev/zero") as endless, user.start("run", "--name=t", "yes", marker, stdin=endless) as client:
        client.stdout.read(1)
        client.terminate()
        wait_for(lambda: processes_with(marker) == [client.pid])
        client.stdout.read()
    assert client.returncode == user.show("t")["exit_code"] == 128 + signal.SIGTERM


def test_a_killed_client_on_pipes_stops_its_task_and_the_work_is_kept(user):
    with user.start("run", "--name=t", "sh", "-c", "touch work; echo ready; sleep 600") as client:
        client.stdout.readline()
        assert "pipes" in user.ag("attach", "t", status=125).stderr
        client.kill()
    assert user.wait("t")["ended_by"] == "stop"
    assert "work" in user.files_on("agentguard/t")


def test_nothing_outlives_the_task(user):
    marker = secret()
    user.inside(
        f"setsid sh -c 'trap \"\" TERM HUP; touch /tmp/up; sleep 600; : {marker}' & until test -e /tmp/up; do :; done"
    )
    assert processes_with(marker) == []


def test_the_command_cannot_end_its_init(user):
    assert user.task("kill -INT 1; kill -TERM 1; kill -STOP 1; kill -KILL 1; touch work")["ended_by"] == "exit"


def test_the_time_limit(user):
    done = user.ag("run", "--name=t", "--timeout=2s", "sh", "-c", "echo > work; sleep 600", status=124)
    assert "timed out" in done.stderr
    assert "work" in user.files_on("agentguard/t")


def test_a_detached_task_from_start_to_removal(user):
    script = "trap 'echo last > last; exit 7' TERM; echo ready; while :; do sleep 0.05; done"
    name = user.ag("run", "-d", "sh", "-c", script).stdout.strip()
    with user.start("logs", "--follow", name) as follower:
        assert follower.stdout.readline() == b"ready\n"
        (task,) = user.tasks()
        assert (task["name"], task["state"], task["exit_code"], task["backend"]) == (
            name,
            "running",
            None,
            "jail",
        )
        assert task["base"] == user.git("rev-parse", "main")
        assert {"namespaces", "mounts", "network", "seccomp"} <= set(task["enforced"])
        assert "running" in user.ag("rm", name, status=125).stderr
        stopped = json.loads(user.ag("stop", name, "--json").stdout)
        assert follower.wait() == 0
    assert (stopped["state"], stopped["exit_code"], stopped["branch"]) == (
        "finished",
        7,
        f"agentguard/{name}",
    )
    assert user.ag("ls").stdout.splitlines()[1].split()[:2] == [name, "stopped"]
    assert "1 commit, 1 file changed" in user.ag("show", name).stdout
    assert "not running" in user.ag("attach", name, status=125).stderr
    assert "branch stays" in user.ag("rm", name).stderr
    assert user.git("show", f"agentguard/{name}:last") == "last"
    assert user.tasks() == []


@pytest.mark.slow
def test_stop_ends_a_task_that_ignores_signals(user):
    user.background("trap '' TERM HUP; touch work; echo ready; while :; do sleep 1; done")
    user.ag("stop", "t")
    assert user.show("t")["exit_code"] == 137
    assert "work" in user.files_on("agentguard/t")


def test_rm_deletes_a_merged_branch(user):
    user.task("touch work")
    user.git("merge", "agentguard/t")
    user.ag("rm", "t")
    user.assert_nothing_left()


@pytest.mark.parametrize(
    ("script", "then", "word"),
    [("touch .envrc", "", "held .envrc"), ("touch a", "git branch -D agentguard/t", "commits")],
)
@pytest.mark.sample(1)
def test_only_rm_force_discards_work_that_is_nowhere_else(user, script, then, word):
    user.task(script)
    user.sh(then)
    assert word in user.ag("rm", "t", status=125).stderr
    assert user.show("t")
    user.ag("rm", "--force", "t")
    assert user.tasks() == []


def test_run_rm_keeps_a_task_with_held_work(user):
    user.inside("touch a", "--rm", "--name=plain")
    user.inside("touch .envrc", "--rm", "--name=held")
    assert [task["name"] for task in user.tasks()] == ["held"]
    assert "a" in user.files_on("agentguard/plain")


def test_rm_follows_no_link_and_copes_with_any_mode_and_depth(user):
    canary = write(user.home / "precious/file", "kept", 0o400)
    deep = "import os\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')"
    user.background(
        f"cd; ln -s {canary.parent} dir; ln -s {canary} f; mkdir -p a/b; chmod 0 a/b a;"
        f'python3 -c "{deep}"; echo ready; sleep 600'
    )
    user.ag("rm", "--force", "t")
    user.assert_nothing_left()
    assert (canary.read_text(), canary.stat().st_mode & 0o777) == ("kept", 0o400)


def test_old_output_is_dropped_and_logs_says_so(user):
    user.call("sh", "-c", f"{user.program} run --name=t sh -c 'head -c 70000000 /dev/zero; echo end' >/dev/null")
    logs = user.ag("logs", "t", input=b"")
    assert logs.stdout.endswith(b"\0end\n")
    assert 32_000_000 < len(logs.stdout) < 68_000_000
    assert b"earlier output was dropped" in logs.stderr


def test_the_command_line_imports_nothing_heavy(user):
    user.tasks()
    done = user.ag("run", "true", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "agentguard.cli.stdio" in imported
    assert not imported & {
        "asyncio",
        "subprocess",
        "typing",
        "dataclasses",
        "socket",
        "msgspec",
        "shutil",
        "pathlib",
    }
