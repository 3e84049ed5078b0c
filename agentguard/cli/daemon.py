"""`daemon run`, `daemon stop` and `daemon status`."""

import argparse
import fcntl
import os

from agentguard import paths
from agentguard.cli import say
from agentguard.client import connection


def daemon(args: argparse.Namespace) -> int:
    if args.action == "run":
        os.close(connection.open_data_dir())
        command = paths.python_command("agentguard.daemon.main", paths.data_dir(os.environ))
        os.execve(command[0], command, {})
    status = connection.ask_if_running("shutdown" if args.action == "stop" else "status")
    if status and args.action == "stop":
        if status["active_tasks"]:
            say.note(f"agentguard: stopping and exporting {say.count(status['active_tasks'], 'task')}.")
        with open(os.path.join(status["data_dir"], "daemon.lock")) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)  # free when the daemon has ended
        status = None
    if args.json:
        say.as_json(status or {"running": False, "pid": None})
    elif status:
        tasks = say.count(status["active_tasks"], "active task")
        say.out(f"The daemon is running: process {status['pid']}, release {status['version']}, {tasks}.")
    else:
        say.out("The daemon is not running. The next command that needs it starts it.")
    return 0 if status or args.action == "stop" else 1
