"""Compiles seccomp.toml, once for all jails, and loads the result."""

import contextlib
import ctypes.util
import errno
import os
import socket
import termios
import tomllib
from typing import Any

from agentguard.errors import AgentGuardError
from agentguard.sandbox import syscalls
from agentguard.sandbox.spec import Watch
from agentguard.util.fds import memory_file

_LOW_32_BITS = 0xFFFFFFFF
_NEW_LISTENER = 1 << 3
_BINARY_TREE = 2
_ARCH_SET_FS = 0x1002
_STARTS = ("execve", "execveat")
_LIBRARY_DIRECTORIES = (
    "",
    "~/.nix-profile/lib/",
    "~/.local/state/nix/profile/lib/",
    "/run/current-system/sw/lib/",
    "/run/current-system/sw/share/nix-ld/lib/",
)


def _find_library(name: str) -> str | None:
    """Find libseccomp by its soname or in a Nix profile. For libc return None, which means this process's."""
    for folder in _LIBRARY_DIRECTORIES if name == "seccomp" else ():
        with contextlib.suppress(OSError):
            ctypes.CDLL(path := os.path.expanduser(f"{folder}libseccomp.so.2"))
            return path
    return None


def load_library() -> Any:
    """Import pyseccomp. Its own search runs ldconfig or a compiler, which is slow, and finds nothing on NixOS."""
    search, ctypes.util.find_library = ctypes.util.find_library, _find_library
    try:
        import pyseccomp
    except (RuntimeError, OSError) as error:
        fix = "Install it: sudo apt install libseccomp2, nix profile install nixpkgs#libseccomp.lib, or the like."
        raise AgentGuardError(f"cannot load libseccomp: {error}.", fix) from None
    finally:
        ctypes.util.find_library = search
    return pyseccomp


class SeccompFilters:
    """The jail's compiled seccomp filters.

    There are several BPF programs, since within one libseccomp cannot allow a call except for some arguments. The calls
    that the daemon may watch have their own program, which either refuses them or notifies the daemon.
    """

    def __init__(self) -> None:
        pyseccomp = load_library()
        with open(os.path.join(os.path.dirname(__file__), "seccomp.toml"), "rb") as file:
            self._rules = rules = tomllib.load(file)
        self._library: Any = pyseccomp
        self._refuse = pyseccomp.ERRNO(errno.EPERM)
        self._alerting = [group for group in rules["refuse"] if group.get("alert")]
        # The name of each call that the daemon may be notified of, by its number.
        by_arguments = {"calls": " ".join((*_STARTS, "arch_prctl clone unshare ioctl"))}
        self.names = self._numbered([*self._alerting, by_arguments])
        self._watching = {watch: export_bpf(self._watched(watch)) for watch in Watch}
        self._rest = [export_bpf(self._by_arguments()), export_bpf(self._by_name())]
        self.unwatched = [self._watching[Watch.NOTHING], *self._rest]
        pinning = self._new(pyseccomp.ALLOW)
        pinning.add_rule(self._refuse, "sched_setaffinity")
        self.pinning = export_bpf(pinning)

    def load(self, watch: Watch, *, pinned: bool) -> int | None:
        """Load the filters into this process. With `pinned`, also forbid sched_setaffinity.

        Return the notification descriptor for the daemon, or None if nothing is watched or another supervisor already
        has the only listener.
        """
        listener = None
        if watch != Watch.NOTHING:
            with contextlib.suppress(OSError):
                listener = syscalls.seccomp_listener(self._watching[watch])
        programs = self.unwatched if listener is None else self._rest
        if pinned:
            programs = [self.pinning, *programs]
        try:
            for program in programs:
                syscalls.set_seccomp_filter(program)
        except OSError as error:
            raise AgentGuardError(
                f"cannot load the jail's seccomp filter: {error.strerror}.",
                "Use a kernel built with CONFIG_SECCOMP_FILTER.",
            ) from None
        return listener

    def load_for_build(self) -> None:
        """Load a filter by which the calls that need a second user succeed, and do nothing."""
        program = self._new(self._library.ALLOW)
        for number in self._numbered([self._rules["build"]]):
            program.add_rule(self._library.ERRNO(0), number)
        syscalls.set_seccomp_filter(export_bpf(program))

    def _new(self, default: int) -> Any:
        program = self._library.SyscallFilter(default)
        # Another ABI numbers its calls differently, and would slip past every rule.
        program.set_attr(self._library.Attr.ACT_BADARCH, self._library.KILL_PROCESS)
        return program

    def _numbered(self, groups: list[dict[str, Any]]) -> dict[int, str]:
        native = self._library.system_arch()
        names = (name for group in groups for name in group["calls"].split())
        return {number: name for name in names if (number := self._library.resolve_syscall(native, name)) >= 0}

    def _by_name(self) -> Any:
        program = self._new(self._library.ERRNO(errno.ENOSYS))
        # As it loads a filter, the kernel runs it once for each call. A binary tree makes that four times as fast.
        program.set_attr(self._library.Attr.CTL_OPTIMIZE, _BINARY_TREE)
        silent = [group for group in self._rules["refuse"] if group not in self._alerting]
        for action, groups in ((self._library.ALLOW, self._rules["allow"] + self._alerting), (self._refuse, silent)):
            for number in self._numbered(groups):
                program.add_rule(action, number)
        return program

    def _watched(self, watch: Watch) -> Any:
        library = self._library
        program = self._new(library.ALLOW)
        action = self._refuse if watch == Watch.NOTHING else library.NOTIFY
        exec_calls = _STARTS if watch in (Watch.PROGRAMS, Watch.RULES) else ()
        for call in (*self._numbered(self._alerting), *exec_calls):
            program.add_rule(action, call)
        if watch == Watch.STARTS:
            program.add_rule(action, "arch_prctl", library.Arg(0, library.MASKED_EQ, _LOW_32_BITS, _ARCH_SET_FS))
        for name in self._rules["namespaces"]["flags"]:
            flag = getattr(syscalls, f"CLONE_{name}")
            for call in ("clone", "unshare"):
                program.add_rule(action, call, library.Arg(0, library.MASKED_EQ, flag, flag))
        for name in self._rules["ioctls"]["refused"]:
            # The kernel reads 32 bits of the request, so the rule must ignore the others too.
            program.add_rule(action, "ioctl", library.Arg(1, library.MASKED_EQ, _LOW_32_BITS, getattr(termios, name)))
        return program

    def _by_arguments(self) -> Any:
        library = self._library
        program = self._new(library.ALLOW)
        families = {int(getattr(socket, name)) for name in self._rules["sockets"]["families"]}
        unsupported = library.ERRNO(errno.EAFNOSUPPORT)
        for call in ("socket", "socketpair"):
            program.add_rule(unsupported, call, library.Arg(0, library.GT, max(families)))
            for family in set(range(max(families))) - families:
                program.add_rule(unsupported, call, library.Arg(0, library.EQ, family))
        for request in self._rules["subvolumes"]["refused"].values():
            program.add_rule(self._refuse, "ioctl", library.Arg(1, library.MASKED_EQ, _LOW_32_BITS, request))
        # Once the daemon's listener had closed, one made inside could answer in its place.
        listening = library.Arg(1, library.MASKED_EQ, _NEW_LISTENER, _NEW_LISTENER)
        program.add_rule(library.ERRNO(errno.EBUSY), "seccomp", listening)
        return program


def export_bpf(program: Any) -> bytes:
    with memory_file() as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()
