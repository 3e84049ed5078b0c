"""The `daemon` command and its actions."""

import argparse
import json
import os
from typing import Any, NoReturn

from agentguard import __version__, paths
from agentguard.cli import output
from agentguard.client import connection, daemon_control
from agentguard.errors import AgentGuardError

_FIRST_PASSED = 3  # sd_listen_fds(3)


def _passed_socket(directory: int) -> int | None:
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return None
    import socket

    try:
        listener = socket.socket(fileno=_FIRST_PASSED)
        ours = os.path.samefile(listener.getsockname(), paths.socket_address(directory))
        listener.detach()
    except (OSError, TypeError, ValueError):
        ours = False
    if not ours:
        raise AgentGuardError(
            f"the socket that systemd has passed is not the one in {paths.data_dir(os.environ)}.",
            "Write the units again: agentguard daemon install",
        )
    return _FIRST_PASSED


def _run() -> NoReturn:
    """Exec the daemon with an empty environment, passing the little that it needs of ours as an argument."""
    from agentguard.cli import systemd

    connection.check_python()
    stderr = os.fstat(2)
    activation: dict[str, object] = {
        "listener": _passed_socket(connection.open_data_dir()),
        "notify": os.environ.get("NOTIFY_SOCKET"),
        "journal": os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}",
        "bus": paths.session_bus(os.environ),
        **systemd.start_scope(),
    }
    if starter := os.environ.get(connection.STARTER_VARIABLE):
        activation = {"starter": int(starter)}
    command = paths.python_command("agentguard.daemon.main", paths.data_dir(os.environ), json.dumps(activation))
    os.execve(command[0], command, {})


def _report_stopping(tasks: int) -> None:
    output.note(f"agentguard: stopping and exporting {output.count(tasks, 'task')}.")


def _stop(*, ask: bool) -> None:
    if ask and (link := daemon_control.begin_again("status")) and (tasks := link.result()["active_tasks"]):
        output.confirm(f"Stop {output.count(tasks, 'active task')} with the daemon?")
    daemon_control.stop(if_idle=False, on_tasks=_report_stopping)


def daemon(args: argparse.Namespace) -> int:
    status: dict[str, Any] | None = None
    if args.action == "run":
        _run()
    elif args.action in ("install", "uninstall"):
        from agentguard.cli import systemd

        return systemd.install(args) if args.action == "install" else systemd.uninstall(args)
    elif args.action == "stop":
        _stop(ask=output.can_ask() and not args.yes)
    elif args.action == "restart":
        status = daemon_control.restart()
    else:
        status = connection.ask("status") if args.action == "start" else connection.ask_if_running("status")
    if args.json:
        output.as_json(status or {"running": False, "pid": None})
    elif status:
        tasks = output.count(status["active_tasks"], "active task")
        output.out(f"The daemon is running: process {status['pid']}, release {status['version']}, {tasks}.")
        if status["version"] != __version__:
            output.note(f"agentguard: this is release {__version__}. To replace the daemon: agentguard daemon restart")
    else:
        state = "stopped" if args.action == "stop" else "not running"
        output.out(f"The daemon is {state}. The next command that needs it starts it.")
    return 0 if status or args.action == "stop" else 1
