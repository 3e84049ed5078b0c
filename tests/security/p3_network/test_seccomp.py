"""The compiled filter against its data, by real calls in a real jail."""

import errno
import json
import os
import signal
import subprocess
import termios

import pytest

from agentguard.sandbox import syscalls

from support.seccomp_rules import NUMBERS, RULES, named
from support.user import need

PROGRAM = """
import ctypes, json, sys
libc = ctypes.CDLL(None, use_errno=True)
def call(*words):
    return ctypes.get_errno() if libc.syscall(*map(ctypes.c_long, words)) < 0 else 0
print(json.dumps([call(*words) for words in json.load(sys.stdin)]))
"""


def errors(user, calls, *prefix):
    return json.loads(user.call(*prefix, "python3", "-c", PROGRAM, input=json.dumps(calls)).stdout)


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
        **{name: [NUMBERS["ioctl"], 0, request, 0] for name, request in RULES["subvolumes"]["refused"].items()},
    }
    assert errno.EPERM not in errors(user, list(calls.values())), calls
    assert errors(user, list(calls.values()), user.program, "run") == [errno.EPERM] * len(calls)
    others = [[435, 0, 0], [NUMBERS["seccomp"], 1, 8, 0]]  # clone3, and a listener of its own
    assert errors(user, others) == [errno.EINVAL, errno.EFAULT]
    assert errors(user, others, user.program, "run") == [errno.ENOSYS, errno.EBUSY]


if os.uname().machine == "x86_64":

    @pytest.mark.parametrize("call", ['"int $0x80" : : "a"(20)', '"syscall" : : "a"(0x40000027)'], ids=["i386", "x32"])
    def test_a_call_of_another_abi_ends_the_process(user, call):
        source = f"int main(void) {{ __asm__ volatile({call}); return 0; }}"
        subprocess.run([need("gcc"), "-xc", "-o", user.repo / "abi", "-"], input=source.encode(), check=True)
        user.commit({})
        if user.call("./abi", status=None).returncode:
            pytest.skip("this kernel takes no such calls")
        user.ag("run", "./abi", status=128 + signal.SIGSYS)
