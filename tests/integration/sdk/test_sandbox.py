"""The Python SDK: commands, files, and a sandbox's life."""

import asyncio
import errno
import gc
import os
import random
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentguard import AsyncSandbox, ExecResult, Outcome, Sandbox, SandboxError
from agentguard.protocol import frames

from support import isolation
from support.runners import kill, runner_pid
from support.sdk import ESCAPING, activate_environment, box, marker, program, sleeping  # noqa: F401  fixtures
from support.servers import API, BEARER, OTHER
from support.user import SYSTEM_PATH, need, processes_with, secret, wait_for, write

# ruff: noqa: F811


def test_threads_share_a_sandbox(box):
    box.exec(["mkfifo", "fifo"])
    with ThreadPoolExecutor(8) as pool:
        assert [one.stdout for one in pool.map(box.exec, ["cat fifo", "echo met > fifo"])] == ["met\n", ""]
        box.run_python("import itertools; count = itertools.count()")
        assert {int(one.value) for one in pool.map(box.run_python, ["next(count)"] * 40)} == set(range(40))


def test_a_command_gets_its_arguments_variables_directory_and_status(box):
    box.write("sub/tool", '#!/bin/sh\necho "$1|$A|$PWD"; kill -TERM $$', mode=0o755)
    done = box.exec(["./tool", "two wörds"], env={"A": "$b"}, cwd="sub")
    assert (done.stdout, done.exit_code) == ("two wörds|$b|/run/agentguard/work/sub\n", 128 + signal.SIGTERM)
    assert box.exec("echo ${A-unset}; cat; printf '\\377'").stdout == "unset\n\ufffd"
    assert box.exec("yes | head -1") == ExecResult(0, "y\n", "", False, False)
    assert box.exec(["true"], input=bytes(5_000_000)).exit_code == 0
    assert box.exec("kill -STOP $$; echo on").stdout == "on\n"
    assert box.exec(["nonesuch"]) == ExecResult(127, "", "agentguard: nonesuch: command not found.\n", False, False)
    assert box.exec(["/etc/hosts"]).exit_code == box.exec(["true", "x" * 200_000]).exit_code == 126
    with pytest.raises(FileNotFoundError, match="absent"):
        box.exec(["true"], cwd="absent")
    for bad in ({"command": []}, {"command": "a\0"}, {"env": {"A=": ""}}, {"timeout": 0}, {"max_output": -1}):
        with pytest.raises(ValueError):
            box.exec(**{"command": "true", **bad})


def test_output_is_capped_with_a_mark_and_streamed_whole(box):
    whole, heard = "".join(f"{number}\n" for number in range(1, 500_001)), []
    done = box.exec("seq 500000", on_stdout=heard.append)
    mark = f"\n[agentguard: output truncated, {len(whole) - 1_000_000} bytes left out]\n"
    assert (done.stdout == whole[:500_000] + mark + whole[-500_000:], done.truncated) == (True, True)
    assert "".join(heard) == whole
    assert [box.exec("printf 12345 >&2", max_output=most).truncated for most in (5, 4, 0)] == [False, True, True]
    assert len(box.exec(["yes"], timeout=0.3, max_output=10).stdout) < 100

    # The command goes on only once its first byte, half of a character, has been followed by the listener's file.
    heard.clear()
    script = r"printf 'a\303'; until test -e seen; do sleep 0.01; done; printf '\251'"
    box.exec(script, on_stdout=lambda text: (heard.append(text), box.write("seen", b"")))
    assert heard == ["a", "é"]


def test_a_listener_that_stalls_holds_up_only_its_own_command(box):
    class Enough(Exception):
        pass

    def stall(_):
        sizes = [-1, 0]
        while sizes[-1] != sizes[-2]:
            sizes.append(int(box.exec("sleep 0.1; wc -c < copy").stdout))
        raise Enough(sizes[-1])

    mark = marker()
    with pytest.raises(Enough) as stopped:
        box.exec(f"sleep {mark} & head -c 50000000 /dev/zero | tee copy", on_stdout=stall)
    assert stopped.value.args[0] < 10_000_000
    wait_for(lambda: not sleeping(box, mark))


def test_a_process_in_the_background_lives_on_and_may_print(box):
    box.exec("(until test -e go; do sleep 0.01; done; seq 100000 && touch printed) &")
    assert box.exec("touch go; until test -e printed; do sleep 0.01; done").stdout == ""


def test_a_command_that_kills_what_serves_it_leaves_the_sandbox_usable(box):
    mark = marker()
    with pytest.raises(SandboxError, match="was killed"):
        box.exec(f"kill -KILL $PPID; sleep {mark}")
    assert box.exec(f"ulimit -m 1000; sleep {mark}", timeout=0.2).timed_out
    wait_for(lambda: not sleeping(box, mark))
    assert box.exec("trap '' TERM; kill -TERM -1; echo on").stdout == "on\n"


@pytest.mark.slow
def test_a_timeout_holds_when_the_command_has_stopped_what_serves_it(box):
    mark = marker()
    assert box.exec(f"kill -STOP $PPID; sleep {mark}", timeout=1).timed_out
    wait_for(lambda: not sleeping(box, mark))


def test_at_its_limit_of_processes_a_call_fails_clearly_and_the_sandbox_recovers(program):
    fill = "import os, time\ntry:\n while os.fork(): pass\nexcept OSError: print('full', flush=True)\ntime.sleep(100)"

    def when_full(_):
        refused.append(box.exec(["sh", "-c", "true & wait"]))
        raise InterruptedError

    with Sandbox(pids=10) as box:
        refused = []
        with pytest.raises(InterruptedError):
            box.exec(["python3", "-c", fill], on_stdout=when_full)
        assert refused[0].exit_code and "fork" in refused[0].stderr
        wait_for(lambda: box.exec(["sh", "-c", "true & wait"]).exit_code == 0)


def test_what_serves_a_command_is_as_closed_to_it_as_init(box):
    script = "for p in $$ $PPID 1; do readlink /proc/$p/fd/0 >/dev/null && echo open || echo closed; done"
    assert box.exec(script).stdout.split() == ["open", "closed", "closed"]


def test_paths_and_links_never_reach_the_host(box, program):
    private = write(program.home / "private", canary := secret())
    box.exec(["ln", "-s", private, "link"])
    for path in (private, "link", "../" * 9 + str(private)):
        with pytest.raises(FileNotFoundError):
            box.read(path)
    assert "private" not in [one.name for one in box.listdir(program.home)]
    box.write("link", "inside")
    assert (box.read(private), private.read_text()) == (b"inside", canary)
    assert [(one.name, one.kind) for one in box.listdir()] == [("link", "link")]


def test_files_fail_as_they_would_inside_and_a_failed_write_changes_nothing(box):
    box.write("script", "old", mode=0o750)
    box.write("script", "né")
    box.write(odd := os.fsdecode(b"\xff\n"), b"")
    box.exec(f"mkfifo fifo; truncate -s {frames.MAX_FILE_BYTES + 1} huge; echo old > locked; chmod 444 locked")
    for call, number in (
        (lambda: box.read("."), errno.EISDIR),
        (lambda: box.read("fifo"), errno.EINVAL),
        (lambda: box.read("/dev/zero"), errno.EINVAL),
        (lambda: box.read("huge"), errno.EFBIG),
        (lambda: box.listdir("script"), errno.ENOTDIR),
        (lambda: box.write("fifo", b""), errno.EINVAL),
        (lambda: box.write("locked", bytes(2_000_000)), errno.EACCES),
        (lambda: box.write("/usr/bin/new", b""), errno.EROFS),
        (lambda: box.write("script", bytes(frames.MAX_FILE_BYTES + 1)), errno.EFBIG),
    ):
        with pytest.raises(OSError) as raised:
            call()
        assert raised.value.errno == number
    assert (box.read("script"), box.read("locked"), box.read(odd)) == ("né".encode(), b"old\n", b"")
    listed = {one.name: one for one in box.listdir()}
    assert (list(listed), listed["script"].mode) == (["fifo", "huge", "locked", "script", odd], 0o750)
    box.exec("mkdir many; cd many; seq 1000 | xargs touch")
    assert len(box.listdir("many")) == 1000


def test_the_policy_and_the_proxy_apply_and_no_key_gets_in(program, network):
    server, key = network(), program.env["API_KEY"]
    with Sandbox() as box:
        assert box.exec(f"curl -fsS {BEARER} https://{API}/").exit_code == 0
        assert key not in box.exec(["env"], env={"COPY": key}).stdout
        box.exec(["true", key, "https://a.test/?token=1"])
    assert server.requests[0].headers["Authorization"] == f"Bearer {key}"
    assert not re.search(f"{key}|token=1", str(program.audit(box.name)))

    program.config(f'network.resolve = {{ "{OTHER}:443" = "{server.address}" }}')
    for allow in ([], [OTHER]):
        with Sandbox(allow=allow) as box:
            assert (box.exec(["curl", "-fk", f"https://{OTHER}/"]).exit_code == 0) == bool(allow)


def test_a_scratch_sandbox_needs_no_git_and_leaves_only_its_audit_log(program):
    write(program.place / "bin/git", f"#!/bin/sh\ntouch {program.place}/ran", 0o755)
    path = program.env["PATH"]
    program.add_to_path(program.place / "bin")
    with Sandbox(name="t") as box:
        box.write("file", canary := secret())
        box.exec(["true"])
    program.env["PATH"] = path
    assert not (program.place / "ran").exists()
    assert box.outcome == Outcome(None, [], "exit")
    program.assert_nothing_left()
    assert program.call("grep", "-r", canary, program.data, status=1)
    assert [one["event"] for one in program.audit()] == ["start", "file", "exec", "command", "exit", "removed"]
    assert "write file" in program.ag("audit", "show", "t").stdout
    program.ag("audit", "verify")
    with pytest.raises(SandboxError, match="has been closed"):
        box.exec(["true"])
    box.close()


def test_with_a_repository_it_is_a_task_like_any_other(program):
    program.config('setup = "echo built > /tmp/built"')
    with Sandbox(program.repo / "src", name="t") as box:
        assert box.read("/tmp/built") == b"built\n"
        box.write("app.py", "changed\n")
        box.write("../.envrc", "run me\n")
        assert "+changed" in program.ag("diff", "t").stdout
        assert program.ag("exec", "t", "--", "cat", "app.py").stdout == "changed\n"
    assert box.outcome == Outcome("agentguard/t", [".envrc"], "exit")
    assert program.files_on("agentguard/t") == {"README", "src/app.py"}
    assert program.ag("resume", "t", input="cat app.py").stdout == "changed\n"

    program.config('setup = "echo no compiler; false"')
    with pytest.raises(SandboxError, match="no compiler"):
        Sandbox(program.repo, name="u")
    program.wait("u")


def test_bad_options_name_the_cause_and_leave_nothing(program):
    for options, error, words in (
        ({"repo": program.home}, SandboxError, "not in a git repository"),
        ({"repo": program.home / "absent"}, SandboxError, "not a directory"),
        ({"memory": "much"}, SandboxError, "limits.memory"),
        ({"backend": "docker"}, SandboxError, "gvisor"),
        ({"allow": "example.com"}, TypeError, "takes a list"),
        ({"alow": []}, TypeError, "no option 'alow'"),
        ({"dirty": True}, ValueError, "give repo"),
    ):
        with pytest.raises(error, match=words):
            Sandbox(**options)
    program.assert_nothing_left()


OWNER = """
import os, socket, sys, time
from agentguard import Sandbox
socket.setdefaulttimeout(0.001)
box = Sandbox(sys.argv[1] or None, name="t")
box.exec(f"echo work > new; sleep {os.environ['MARK']} &")
if (child := os.fork()) == 0:
    with box:
        box.exec("true")
    os._exit(0)
os.waitpid(child, 0)
box.exec("true")
if os.fork() == 0:
    sys.stdin.read()  # with every connection still open
    os._exit(0)
print("ready", flush=True)
time.sleep(100)
"""


@pytest.mark.parametrize("has_repo", [False, True])
def test_it_ends_when_its_owner_is_killed_whatever_the_owners_forks_do(user, has_repo):
    user.env["MARK"] = mark = marker()
    with user.start_program(sys.executable, "-c", OWNER, str(user.repo) * has_repo) as owner:
        assert owner.stdout.readline() == b"ready\n", owner.stderr.read()
        wait_for(lambda: processes_with(f"sleep\0{mark}"))
        owner.kill()
        wait_for(lambda: not processes_with(f"sleep\0{mark}"))
        if has_repo:
            assert (user.wait("t")["ended_by"], user.git("show", "agentguard/t:new")) == ("stop", "work")
        else:
            wait_for(lambda: not user.tasks())
            user.assert_nothing_left()


def test_it_ends_when_dropped_stopped_or_out_of_time_and_with_its_runner(program):
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    Sandbox().exec(["true"])
    wait_for(lambda: not program.tasks())
    assert len(os.listdir("/proc/self/fd")) == descriptors

    with Sandbox(name="t") as box:
        assert "no repository" in program.ag("diff", "t", status=125).stderr
        assert "agentguard exec t" in program.ag("attach", "t", status=125).stderr
        with pytest.raises(SandboxError, match="t has ended"):
            box.exec("echo; sleep 100", on_stdout=lambda _: program.ag("rm", "--force", "t"))
        with pytest.raises(SandboxError, match="t was stopped"):
            box.read("file")
    with Sandbox(timeout=0.2) as box:
        wait_for(lambda: not program.tasks())
    assert box.outcome.ended_by == "timeout"

    box = Sandbox()
    with pytest.raises(SandboxError, match="ended unexpectedly"):
        box.exec("echo; sleep 100", on_stdout=lambda _: kill(runner_pid(program, box.name)))
    wait_for(lambda: not program.tasks())
    program.assert_nothing_left()


def test_asynchronous_calls_run_side_by_side_and_cancelling_one_ends_it(program):
    mark, data = marker(), random.Random(2).randbytes(2_000_000)

    async def count(box):
        return (await box.exec("cat /proc/[0-9]*/cmdline")).stdout.count(f"sleep\0{mark}")

    async def main():
        async with AsyncSandbox() as box:
            await box.exec(["mkfifo", "fifo"])
            assert (await asyncio.gather(box.exec("cat fifo"), box.exec("echo met > fifo")))[0].stdout == "met\n"
            many = await asyncio.gather(*(box.exec(["echo", str(number)]) for number in range(100)))
            assert [int(one.stdout) for one in many] == list(range(100))
            await box.write("data", data)
            assert (await box.read("data"), len(await box.listdir())) == (data, 2)

            await box.run_python("kept = 1")
            code = f"import subprocess; subprocess.run(['sleep', '{mark}'])"
            jobs = [asyncio.create_task(one) for one in (box.exec(f"sleep {mark}"), box.run_python(code))]
            while await count(box) < 2:
                await asyncio.sleep(0.01)
            for job in jobs:
                job.cancel()
            assert (await box.run_python("kept")).value == "1"
            while await count(box):
                await asyncio.sleep(0.01)
        with pytest.raises(SandboxError, match="not been started"):
            await AsyncSandbox().read("file")

    asyncio.run(main())
    program.assert_nothing_left()


def test_the_import_is_cheap_and_the_blocking_sdk_needs_no_asyncio(user):
    script = "import sys; old = set(sys.modules); import agentguard; {}; print(*set(sys.modules) - old)"
    assert user.call(sys.executable, "-c", script.format("pass")).stdout.split() == ["agentguard"]
    loaded = user.call(sys.executable, "-c", script.format("agentguard.Sandbox")).stdout.split()
    assert not {"asyncio", "msgspec", "agentguard.daemon"} & set(loaded)


@pytest.mark.slow
def test_a_type_checker_knows_the_sdk(user):
    code = "import agentguard\nreveal_type(agentguard.Sandbox(alow=[]).exec('true').stdout)\nagentguard.Sandbx"
    said = user.call(sys.executable, "-m", "mypy", "-c", code, env={"MYPYPATH": str(isolation.CHECKOUT)}, status=1)
    assert re.search(r'(?s)(?=.*type is "(builtins\.)?str")(?=.*"alow")(?=.*"Sandbx")', said.stdout), said.stdout


def test_every_example_in_the_manual_runs(user):
    pages = ((isolation.CHECKOUT / f"docs/{name}.md").read_text() for name in ("sdk", "running-code", "task-client"))
    examples = re.findall(r"(?s)```python\n(.*?)```", "".join(pages))
    assert len(examples) >= 10
    need("node", SYSTEM_PATH)
    activate_environment(user)
    for example in examples:
        assert "assert " in example
        user.call(sys.executable, "-W", "error", "-c", example)
