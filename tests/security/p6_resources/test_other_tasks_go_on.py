"""What one task or client does to its own output, files or connection keeps nothing else from working."""

import json
import os
import signal
import socket
from pathlib import Path

from agentguard.protocol import frames

from support import hosts
from support.checkouts import InterruptedGit
from support.user import wait_for


def test_a_task_whose_output_nobody_reads_still_answers_and_loses_none_of_it(user):
    with user.start("run", "--name=t", "sh", "-c", "touch work; seq 3000000; touch /tmp/all") as client:
        assert client.stdout.readline() == b"1\n"
        wait_for(lambda: len(user.ag("logs", "t").stdout) > 200_000)
        assert "b/work" in user.ag("diff", "t", timeout=60).stdout
        user.ag("checkpoints", "t", "--take", timeout=60)
        user.commit({"newer": ""})
        user.ag("sync", "t", timeout=60)
        user.ag("exec", "t", "--", "test", "!", "-e", "/tmp/all", timeout=60)  # the command is held up
        assert client.stdout.read().split() == [b"%d" % number for number in range(2, 3000001)]


def test_a_client_that_stalls_before_the_start_keeps_no_stop_waiting(user):
    user.ag("ls")
    request = {"argv": ["touch", "ran"], "name": "t", "cwd": str(user.repo), "env": user.env}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(user.data / "control.sock"))
        daemon = frames.BlockingChannel(connection.fileno())
        daemon.send_message(op="run", protocol=frames.PROTOCOL, request=request)
        assert json.loads(daemon.receive()[1])["event"] == "ready"
        user.ag("stop", "t", timeout=60)
        assert "stopped before it started" in json.loads(daemon.receive()[1])["message"]
    user.assert_nothing_left()


def test_a_suspended_daemon_is_named(user):
    user.ag("ls")
    os.kill(daemon := user.daemon_pid(), signal.SIGSTOP)
    try:
        wait_for(lambda: ") T " in Path(f"/proc/{daemon}/stat").read_text())
        for command in ("ls", "doctor", "daemon status", "daemon stop"):
            assert f"kill -CONT {daemon}" in user.ag(*command.split(), status=125, timeout=60).stderr
    finally:
        os.kill(daemon, signal.SIGCONT)
    assert user.daemon_pid() == daemon


def test_empty_files_without_end_stop_the_task_and_its_work_comes_out(user):
    with hosts.own_disk(user, 200, inodes=5000):
        fill = "n=0; while test $n -lt 10000 && true > /tmp/$n; do n=$((n + 1)); done 2> /dev/null; sleep 60"
        task = user.task(f"echo work > work; sleep 0.3; {fill}", "--disk=20M", status=137)
        assert (task["state"], user.git("show", "agentguard/t:work")) == ("finished", "work")
        assert "it was filling the disk" in user.alerts()["limit", "disk"]["detail"]


def test_counting_a_file_of_many_lines_takes_little_memory(user):
    """Its lines would take git 400 MB."""
    InterruptedGit(user).on("*--shortstat*", "ulimit -v 300000")
    task = user.task("yes '' | head -c 10M > many; echo one > one")
    assert (task["state"], task["files_changed"], task["insertions"]) == ("finished", 2, 1)


def test_gc_lists_a_repositorys_refs_once_for_all_its_tasks(user):
    log = user.place / "listings"
    git = InterruptedGit(user)
    for number in range(3):
        user.task("touch work", name=f"t{number}")
    git.on("*for-each-ref*", f"echo >> {log}")
    assert len(json.loads(user.ag("gc", "--dry-run", "--json").stdout)["kept"]) == 3
    assert log.read_text() == "\n"
