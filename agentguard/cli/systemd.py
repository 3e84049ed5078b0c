"""The `daemon install` and `daemon uninstall` commands, for systemd's user units and D-Bus activation.

Neither ends a task. The service's first step is here too.
"""

import argparse
import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

from agentguard import paths
from agentguard.cli import output
from agentguard.client import connection, daemon_control
from agentguard.errors import AgentGuardError
from agentguard.util import apparmor
from agentguard.util.search_path import SearchPath

SERVICE, SOCKET, ACTIVATION = "agentguard.service", "agentguard.socket", "org.agentguard.Daemon1.service"

_SLICE = "app-agentguard.slice"
_MARK = "# Written by `agentguard daemon install`"
_HEADING = f"{_MARK}, which overwrites it.\n"
# The values in the shipped files, which `text_of` replaces.
_PROGRAM, _DATA_HOME = "/usr/bin/env agentguard", "%h/.local/share"
_LONGEST_ADDRESS = 107


def _data_home() -> str:
    return os.path.dirname(paths.data_dir(os.environ))


def _places() -> dict[str, Path]:
    units = Path(paths.config_dir(os.environ)).parent / "systemd/user"
    return {
        SERVICE: units / SERVICE,
        SOCKET: units / SOCKET,
        ACTIVATION: Path(_data_home(), "dbus-1/services", ACTIVATION),
    }


def _program() -> list[str]:
    if os.path.basename(sys.argv[0]) == "agentguard":
        return [os.path.abspath(sys.argv[0])]
    if apparmor.restricts_namespaces() and (program := apparmor.installed_command()):
        return [program]  # to which AppArmor's profile is tied
    return [sys.executable, "-P", "-m", "agentguard"]


def text_of(name: str, program: list[str], data_home: str) -> str:
    """Return a shipped unit or activation file, with this installation's program and data directory filled in."""
    for path in (program[0], data_home):
        if not path.isprintable() or set(path) & set("\"'\\$"):
            raise AgentGuardError(
                f"a unit cannot name {path}.", "Use a path without quotes, backslashes and dollar signs."
            )
    text = _HEADING + Path(paths.shipped("systemd"), name).read_text()
    if name == ACTIVATION:
        return text.replace(_PROGRAM, shlex.join(["/usr/bin/env", f"XDG_DATA_HOME={data_home}", *program]))
    if len(os.fsencode(f"{data_home}/agentguard/control.sock")) > _LONGEST_ADDRESS:
        raise AgentGuardError(
            f"{data_home} is too long for a socket of systemd's.", "Set XDG_DATA_HOME to a shorter path."
        )
    for tool in ("mkdir", "flock"):  # on NixOS systemd finds no program by its bare name
        text = text.replace(f"Pre={tool} ", f"Pre={SearchPath.of_process().which(tool) or tool} ")
    text = text.replace(_DATA_HOME, data_home.replace("%", "%%"))
    return text.replace(_PROGRAM, " ".join(f'"{word}"' for word in program).replace("%", "%%"))


def _attempt(name: str, *arguments: str | Path) -> str | None:
    """Run a program. Return why it failed, or None if it succeeded."""
    if not (program := SearchPath.of_process().which(name, fallback="")):
        return f"there is no {name}"
    command = [program, *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    return (done.stderr.strip().rstrip(".") or f"status {done.returncode}") if done.returncode else None


def _systemctl(*words: str | Path) -> None:
    if why := _attempt("systemctl", "--user", *words):
        raise AgentGuardError(f"systemctl --user {words[0]} failed: {why}.", f"See `systemctl --user status {SOCKET}`.")


def _why_no_manager() -> str | None:
    return _attempt("systemctl", "--user", "show", "--property=Version")


def _is_active(unit: str) -> bool:
    return _attempt("systemctl", "--user", "is-active", unit) is None


def _reload() -> None:
    _systemctl("daemon-reload")
    # dbus-daemon notices new files by itself, but dbus-broker must be told.
    bus = "org.freedesktop.DBus"
    _attempt("busctl", "--user", "call", bus, "/org/freedesktop/DBus", bus, "ReloadConfig")


def start_scope() -> dict[str, int]:
    """If this process is the service, start the scope for its tasks. Return the fields of `Activation` that name it.

    A scope lasts while it has a process. Its first is `cat`, which reads a pipe until the daemon ends.
    """
    unit = Path("/proc/self/cgroup").read_text().rstrip().rpartition("/")[2]
    if not (unit.startswith("agentguard") and unit.endswith(".service")):
        return {}
    reader, writer = os.pipe()
    os.write(writer, b"\n")
    options = [f"--unit=agentguard-tasks-{os.urandom(4).hex()}", f"--slice={_SLICE}", "--property=Delegate=yes"]
    # At logout the service stops first, and so can export the tasks' work.
    options += [f"--property=Before={unit}", "--description=agentguard's tasks"]
    command = ["systemd-run", "--user", "--scope", "--quiet", "--collect", *options, "cat"]
    with contextlib.suppress(OSError):
        process = subprocess.Popen(command, stdin=reader, stdout=subprocess.PIPE)
        if process.stdout and process.stdout.read(1):
            os.set_inheritable(writer, True)
            return {"scope_process": process.pid, "scope_pipe": writer}
    output.note("agentguard: systemd-run could not start a scope, so tasks will end with this daemon.")
    return {}


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_MARK.encode())


def _stop_if_idle() -> int:
    """Stop the daemon if it is idle. Return the number of active tasks that prevent it."""
    status = connection.ask_if_running("status")
    if status and status["active_tasks"]:
        return int(status["active_tasks"])
    return daemon_control.stop(if_idle=True)


def install(args: argparse.Namespace) -> int:
    no_manager = _why_no_manager()
    places = {name: path for name, path in _places().items() if name == ACTIVATION or not no_manager}
    texts = {path: text_of(name, _program(), _data_home()) for name, path in places.items()}
    for path in texts:
        if os.path.lexists(path) and not _is_ours(path):
            raise AgentGuardError(f"{path} was not written by agentguard.", "Move it away, and install again.")
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    listening = False
    if no_manager:
        notice = f"no user manager of systemd's answers ({no_manager}), so only D-Bus activation is set up."
    else:
        # By their paths, in case the manager has another XDG_CONFIG_HOME than we.
        _systemctl("enable", "--no-reload", places[SERVICE], places[SOCKET])
        _reload()
        if busy := _stop_if_idle():
            listening = _is_active(SOCKET)
            tasks = output.count(busy, "active task")
            notice = f"the daemon has {tasks} and goes on as it is. Install again when it has none."
        else:
            _attempt("systemctl", "--user", "reset-failed", SERVICE, SOCKET)
            _systemctl("stop", SERVICE, SOCKET)
            _systemctl("start", SOCKET)
            listening, notice = True, "systemd starts the daemon from now on, when it is needed."
    if args.json:
        output.as_json({"files": list(map(str, texts)), "listening": listening})
    output.note(*(f"agentguard: wrote {output.short(str(path))}" for path in texts), f"agentguard: {notice}")
    return 0


def uninstall(args: argparse.Namespace) -> int:
    ours = {name: path for name, path in _places().items() if _is_ours(path)}
    units = [name for name in ours if name != ACTIVATION]
    if managed := units and not _why_no_manager():
        if _is_active(SERVICE) and (busy := _stop_if_idle()):
            raise AgentGuardError(
                f"the daemon has {output.count(busy, 'active task')}, which would end with its unit.",
                "Wait for that, or: agentguard daemon stop",
            )
        _systemctl("disable", "--now", *units)
    for path in ours.values():
        path.unlink()
    if SOCKET in ours:
        (ours[SOCKET].parent / "sockets.target.wants" / SOCKET).unlink(missing_ok=True)
    if managed:
        _reload()
    if args.json:
        output.as_json({"files": list(map(str, ours.values())), "listening": False})
    removed = [f"agentguard: removed {output.short(str(path))}" for path in ours.values()]
    output.note(*removed or ["agentguard: nothing was installed."])
    return 0
