"""Fixtures that make the test itself the user's program."""

import os
import sys

import pytest

from agentguard import Sandbox


@pytest.fixture
def program(user, monkeypatch):
    """The user, whose variables this process now has."""
    monkeypatch.setattr(os, "environ", user.env)
    return user


@pytest.fixture
def box(program):
    with Sandbox() as made:
        yield made


def activate_environment(user):
    """Activate the tests' virtual environment for the user, so that a sandbox has its matplotlib."""
    user.env.update(VIRTUAL_ENV=sys.prefix, PATH=f"{sys.prefix}/bin:{user.env['PATH']}")


def marker():
    """A number of seconds by which a `sleep` can be found."""
    return f"1{int.from_bytes(os.urandom(3)):08}"


def sleeping(box, mark):
    """How many such sleeps there are, as seen from inside."""
    return box.exec("cat /proc/[0-9]*/cmdline; true").stdout.count(f"sleep\0{mark}")


ESCAPING = "bash -c 'set -m; sleep {0} & sleep {0} &'; (trap '' TERM; sleep {0}) & echo begun; sleep {0}"
