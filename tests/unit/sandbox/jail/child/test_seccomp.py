"""The compiled seccomp filter against its data."""

import errno
import os

import pyseccomp

from agentguard.sandbox import syscalls
from agentguard.sandbox.jail.child import seccomp
from agentguard.sandbox.spec import Watch

from support.seccomp_rules import NUMBERS, RULES, named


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
