"""Finding and killing the processes that serve a task."""

import json
import os
import signal
from pathlib import Path

from support.user import wait_for


def runner_pid(user, name="t"):
    (registration,) = user.data.glob(f"tasks/{name}.*/runner.json")
    return json.loads(registration.read_text())["process"]["pid"]


def is_alive(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not is_alive(pid))


def kill_daemon(user):
    kill(user.daemon_pid())


def kill_all(user, *names):
    """End the daemon and these tasks' runners at once, as a crash of the machine would."""
    for pid in (user.daemon_pid(), *(runner_pid(user, name) for name in names)):
        kill(pid)
