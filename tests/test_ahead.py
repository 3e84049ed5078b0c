"""A jail that was built ahead of time is as good as a fresh one, or is not used."""

import contextlib
import os
import signal
from pathlib import Path

from support.requirements import needs_landlock_sockets
from support.servers import API
from support.user import descendants, wait_for, write

pytestmark = needs_landlock_sockets


def waiting(user):
    """The process of the jail that is ready, and the number of its HOME's inode."""
    for _ in range(2):
        user.inside("echo mine > ~/note; echo mine > /tmp/note", "--rm")

    def confined():
        for pid in descendants(user.daemon_pid()):
            with contextlib.suppress(OSError):
                if "Seccomp:\t2" in Path(f"/proc/{pid}/status").read_text():
                    return pid
        return None

    return wait_for(confined), str((user.data / "ahead/sandbox/home").stat().st_ino)


def test_the_third_task_gets_it_with_its_own_history_certificates_and_nothing_of_the_others(user, network):
    network()
    _, inode = waiting(user)
    tip = user.commit({"later": "x"})
    script = (
        f"stat -c %i ~; git rev-parse HEAD; curl -fsS https://{API}/; cat ~/note /tmp/note 2>&- || touch ~/kept work"
    )
    assert user.inside(script, "--name=t").splitlines() == [inode, tip, "hello from the server"]
    assert "work" in user.files_on("agentguard/t")
    user.ag("resume", "t", "--", "sh", "-c", "test -e ~/kept")


def test_a_file_that_the_host_has_replaced_is_seen_and_other_limits_get_another_jail(user):
    shown = write(user.home / "shown", "old")
    user.config('filesystem.read = ["~/shown"]')
    waiting(user)
    write(user.home / "new", "new").replace(shown)
    assert user.inside("cat ~/shown") == "new"
    waiting(user)
    write(user.data / "ahead/sandbox/home/mark", "")
    user.inside("test ! -e ~/mark", "--pids=9")


def test_one_that_was_killed_is_passed_over(user):
    pid, _ = waiting(user)
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not Path(f"/proc/{pid}").exists())
    assert user.inside("echo fine") == "fine"
