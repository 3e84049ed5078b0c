"""Compiling seccomp.toml, once for all jails."""

import errno
import os
import socket
import termios
import tomllib
from typing import Any

from agentguard.backends.jail import syscalls
from agentguard.descriptors import memory_file
from agentguard.errors import Failure

_LOW_32_BITS = 0xFFFFFFFF


def compile_filters() -> list[bytes]:
    """Two programs, since libseccomp cannot allow a call except for some arguments in one."""
    try:
        import pyseccomp
    except (RuntimeError, OSError) as error:
        raise Failure(
            f"cannot load libseccomp: {error}.", "Install it: sudo apt install libseccomp2, or the like."
        ) from None
    with open(os.path.join(os.path.dirname(__file__), "seccomp.toml"), "rb") as file:
        rules = tomllib.load(file)
    return [_export(_by_arguments(pyseccomp, rules["arguments"])), _export(_by_name(pyseccomp, rules))]


def _new_filter(library: Any, default: int) -> Any:
    program = library.SyscallFilter(default)
    # Another ABI numbers its calls differently, and would slip past every rule.
    program.set_attr(library.Attr.ACT_BADARCH, library.KILL_PROCESS)
    return program


def _by_name(library: Any, rules: dict[str, Any]) -> Any:
    program = _new_filter(library, library.ERRNO(errno.ENOSYS))
    native = library.system_arch()
    for action, groups in ((library.ALLOW, rules["allow"]), (library.ERRNO(errno.EPERM), rules["refuse"])):
        for name in (name for group in groups for name in group["calls"].split()):
            if (number := library.resolve_syscall(native, name)) >= 0:
                program.add_rule(action, number)
    return program


def _by_arguments(library: Any, rules: dict[str, list[str]]) -> Any:
    program = _new_filter(library, library.ALLOW)
    refuse = library.ERRNO(errno.EPERM)
    for name in rules["namespace_flags"]:
        flag = getattr(syscalls, f"CLONE_{name}")
        for call in ("clone", "unshare"):
            program.add_rule(refuse, call, library.Arg(0, library.MASKED_EQ, flag, flag))
    for name in rules["refused_ioctls"]:
        # The kernel reads 32 bits of the request, so the rule must ignore the others too.
        program.add_rule(refuse, "ioctl", library.Arg(1, library.MASKED_EQ, _LOW_32_BITS, getattr(termios, name)))
    families = {int(getattr(socket, name)) for name in rules["socket_families"]}
    unsupported = library.ERRNO(errno.EAFNOSUPPORT)
    for call in ("socket", "socketpair"):
        program.add_rule(unsupported, call, library.Arg(0, library.GT, max(families)))
        for family in set(range(max(families))) - families:
            program.add_rule(unsupported, call, library.Arg(0, library.EQ, family))
    return program


def _export(program: Any) -> bytes:
    with memory_file() as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()
