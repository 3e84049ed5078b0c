"""The compiled filter against its data, by real calls in a real jail."""

import errno
import json
import os
import signal
import subprocess
import termios
import tomllib
from pathlib import Path

import pyseccomp
import pytest

from agentguard.sandbox import syscalls
from agentguard.sandbox.jail.child import seccomp
from agentguard.sandbox.spec import Watch

from support.user import need

RULES = tomllib.loads(Path(seccomp.__file__).with_name("seccomp.toml").read_text())
NUMBERS = {
    name: number
    for group in RULES["allow"] + RULES["refuse"]
    for name in group["calls"].split()
    if (number := pyseccomp.resolve_syscall(pyseccomp.system_arch(), name)) >= 0
}
PROGRAM = """
import ctypes, json, sys
libc = ctypes.CDLL(None, use_errno=True)
def call(*words):
    return ctypes.get_errno() if libc.syscall(*map(ctypes.c_long, words)) < 0 else 0
print(json.dumps([call(*words) for words in json.load(sys.stdin)]))
"""


def named(kind, **equal):
    groups = (group for group in RULES[kind] if all(group.get(key, False) == value for key, value in equal.items()))
    return [name for group in groups for name in group["calls"].split() if name in NUMBERS]


def errors(user, calls, *prefix):
    return json.loads(user.call(*prefix, "python3", "-c", PROGRAM, input=json.dumps(calls)).stdout)


def test_each_rule_has_a_reason_and_no_call_has_two_rules():
    groups = [group for value in RULES.values() for group in (value if isinstance(value, list) else [value])]
    assert all(group["reason"].endswith(".") for group in groups)
    assert len(named("allow") + named("refuse")) == len(NUMBERS)


def interpret(program, architecture, number, arguments):
    """Classic BPF, as far as libseccomp writes it."""
    data = number.to_bytes(4, "little") + architecture.to_bytes(4, "little") + bytes(8)
    data += b"".join(word.to_bytes(8, "little") for word in arguments)
    at = value = 0
    while True:
        code, yes, no, k = (int.from_bytes(program[8 * at + a : 8 * at + b], "little") for a, b in SLICES)
        at += 1
        if code == 0x06:
            return k
        if code in (0x20, 0x54):
            value = int.from_bytes(data[k : k + 4], "little") if code == 0x20 else value & k
        elif code == 0x05:
            at += k
        else:
            at += yes if {0x15: value == k, 0x25: value > k, 0x35: value >= k}[code] else no


SLICES = ((0, 2), (2, 3), (3, 4), (4, 8))
ALLOW, REFUSE, KILL = 0x7FFF0000, 0x50000, 0x80000000


def test_every_number_gets_what_the_data_says():
    programs = seccomp.SeccompFilters().unwatched

    def answer(number, architecture=pyseccomp.system_arch()):  # noqa: B008
        answers = [interpret(program, architecture, number, [1, 0, 0, 0, 0, 0]) for program in programs]
        return KILL if KILL in answers else min(answers)

    expected = dict.fromkeys(range(1000), REFUSE | errno.ENOSYS)
    expected |= {NUMBERS[name]: ALLOW for name in named("allow")}
    expected |= {NUMBERS[name]: REFUSE | errno.EPERM for name in named("refuse")}
    assert {number: answer(number) for number in expected} == expected
    assert {answer(number, other) for number in range(500) for other in (0x40000003, 0x40000028)} == {KILL}


@pytest.mark.parametrize("record", [True, False])
def test_each_refused_call_is_refused_and_the_user_hears_of_just_those_that_alert(user, record):
    """With arguments that no call takes, so that none could do anything."""
    user.config(f"commands.record = {str(record).lower()}")
    calls = [[NUMBERS[name], -1, -1, -1, -1, -1] for name in named("refuse", alert=False)]
    assert set(errors(user, calls, user.program, "run", "--name=silent")) == {errno.EPERM}
    assert user.alerts("silent") == {}
    calls = [[NUMBERS[name], -1, -1, -1, -1, -1] for name in named("refuse", alert=True)]
    assert set(errors(user, calls, user.program, "run", "--name=t")) == {errno.EPERM}
    assert sum(alert["count"] for alert in user.alerts().values()) == len(calls)


def test_what_the_kernel_would_take_up_outside(user):
    calls = {
        "io_uring": [NUMBERS["io_uring_setup"], 0, 0],
        "bpf": [NUMBERS["bpf"], -1, 0, 0],
        "keyrings": [NUMBERS["keyctl"], -1],
        "user namespace": [NUMBERS["unshare"], syscalls.CLONE_NEWUSER],
        "user namespace by clone": [NUMBERS["clone"], syscalls.CLONE_NEWUSER | 0x200],  # with CLONE_FS: invalid
        "typing": [NUMBERS["ioctl"], 0, termios.TIOCSTI, 0],
        "typing, with high bits": [NUMBERS["ioctl"], 0, termios.TIOCSTI | 1 << 32, 0],
        "console": [NUMBERS["ioctl"], 0, termios.TIOCLINUX, 0],
    }
    assert errno.EPERM not in errors(user, list(calls.values())), calls
    assert errors(user, list(calls.values()), user.program, "run") == [errno.EPERM] * len(calls)
    others = [[435, 0, 0], [NUMBERS["seccomp"], 1, 8, 0]]  # clone3, and a listener of its own
    assert errors(user, others) == [errno.EINVAL, errno.EFAULT]
    assert errors(user, others, user.program, "run") == [errno.ENOSYS, errno.EBUSY]


def test_with_the_daemons_end_closed_a_watched_call_still_fails():
    filters = seccomp.SeccompFilters()
    if (child := os.fork()) == 0:
        try:
            syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
            os.close(filters.load(Watch.PROGRAMS, pinned=False))
            os.execv("/bin/true", ["true"])
        except OSError as error:
            os._exit(error.errno)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == errno.ENOSYS


if os.uname().machine == "x86_64":

    @pytest.mark.parametrize("call", ['"int $0x80" : : "a"(20)', '"syscall" : : "a"(0x40000027)'], ids=["i386", "x32"])
    def test_a_call_of_another_abi_ends_the_process(user, call):
        source = f"int main(void) {{ __asm__ volatile({call}); return 0; }}"
        subprocess.run([need("gcc"), "-xc", "-o", user.repo / "abi", "-"], input=source.encode(), check=True)
        user.commit({})
        if user.call("./abi", status=None).returncode:
            pytest.skip("this kernel takes no such calls")
        user.ag("run", "./abi", status=128 + signal.SIGSYS)
