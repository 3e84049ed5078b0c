"""A cgroup for each jail, below the one that systemd has delegated to the daemon. No other is ever touched.

systemd kills all that is in a service when its daemon ends. So under the service, tasks run in a scope beside it.
"""

import contextlib
import functools
import glob
import logging
import os
import re

from agentguard.sandbox.jail.child.rlimits import SPARE_PROCESSES
from agentguard.sandbox.spec import ResourceLimits

_ROOT = "/sys/fs/cgroup"
_UNIT = re.compile(r"0::(/.*/agentguard[^/]*\.(?:service|scope))(?:/daemon)?")
_CONTROLLERS = {"memory": "memory", "cpu": "cpus", "pids": "pids"}  # each controller, and the limit that it enforces
_PERIOD = 100_000  # microseconds


def _read(path: str) -> str:
    with open(path) as file:
        return file.read()


def _write(path: str, value: object) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(str(value).encode())


def _unit_of(process: int | str) -> str | None:
    """Return the directory of a process's cgroup, if that is a unit of agentguard's."""
    try:
        unit = _UNIT.fullmatch(_read(f"/proc/{process}/cgroup").splitlines()[-1])
    except (OSError, IndexError):
        return None
    return unit and _ROOT + unit[1]


class _TaskScope:
    """The systemd scope in which this daemon's tasks run."""

    directory: str | None = None

    def open(self, pid: int) -> None:
        """Use the scope that the process `pid` is in."""
        self.directory = _unit_of(pid)

    def add(self, pid: int) -> None:
        """Move a process that tasks are forked from into the scope, if there is one."""
        if not self.directory:
            return
        try:
            os.makedirs(f"{self.directory}/daemon", exist_ok=True)
            _write(f"{self.directory}/daemon/cgroup.procs", pid)
        except OSError as error:
            logging.getLogger(__name__).warning(
                "tasks will end with this daemon: cannot use %s: %s", self.directory, error.strerror
            )
            self.directory = None
            delegated.cache_clear()


scope = _TaskScope()


def tasks_outlive_daemon() -> bool:
    """Tell whether systemd leaves the tasks alone when the daemon ends."""
    return bool(scope.directory) or not (_unit_of("self") or "").endswith(".service")


@functools.cache
def delegated() -> tuple[str, frozenset[str]] | None:
    """Prepare the delegated cgroup for children. Return its directory and controllers, or None if there is none."""
    if not (directory := scope.directory or _unit_of("self")):
        return None
    try:
        if not (controllers := _CONTROLLERS.keys() & _read(f"{directory}/cgroup.controllers").split()):
            return None
        # A cgroup with controllers for its children can have no process of its own.
        os.makedirs(f"{directory}/daemon", exist_ok=True)
        for _ in range(10):
            for pid in _read(f"{directory}/cgroup.procs").split():
                with contextlib.suppress(ProcessLookupError):
                    _write(f"{directory}/daemon/cgroup.procs", pid)
        _write(f"{directory}/cgroup.subtree_control", " ".join(f"+{name}" for name in controllers))
    except OSError:
        return None
    return directory, frozenset(controllers)


class Cgroup:
    """One jail's cgroup."""

    def __init__(self, parent: str, controllers: frozenset[str]) -> None:
        self.directory = f"{parent}/task-{os.urandom(6).hex()}"
        self._controllers = controllers
        self.holds = frozenset(_CONTROLLERS[name] for name in controllers)

    def confine(self, pidfd: int, limits: ResourceLimits) -> None:
        """Create the cgroup with `limits`, and move the process into it."""
        os.mkdir(self.directory)
        settings: dict[str, object] = {}
        if limits.memory:
            settings["memory.max"] = limits.memory
            if os.path.exists(f"{self.directory}/memory.swap.max"):
                settings["memory.swap.max"] = 0
        if limits.pids:
            # The jail's RLIMIT_NPROC is exact, but does not apply to a jail that root started.
            settings["pids.max"] = limits.pids + SPARE_PROCESSES
        if limits.cpus:
            settings["cpu.max"] = f"{round(limits.cpus * _PERIOD)} {_PERIOD}"
        for name, value in settings.items():
            if name.partition(".")[0] in self._controllers:
                _write(f"{self.directory}/{name}", value)
        pid = _read(f"/proc/self/fdinfo/{pidfd}").partition("Pid:")[2].split()[0]
        if int(pid) <= 0:
            raise ProcessLookupError
        _write(f"{self.directory}/cgroup.procs", pid)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.directory)


def remove_unused() -> None:
    """Remove the cgroups of jails that have ended in a runner, which may not. The kernel keeps any that is in use."""
    for path in glob.glob(f"{glob.escape(found[0])}/task-*") if (found := delegated()) else ():
        with contextlib.suppress(OSError):
            os.rmdir(path)
