"""Reach a canary from the host, and check that the same attempt fails in a sandbox."""

import contextlib
import re
import shlex
import socket

ABSENT, DENIED, READ_ONLY = "No such file or directory", "Permission denied", "Read-only file system"
NO_MATCH = r"\Astatus 1\Z"  # grep and `git cat-file -e` say nothing, and have another status for an error


def only_outside(user, script, why, outside=None):
    """Check that the script succeeds on the host, and that in a sandbox it fails with output that matches `why`."""
    user.sh(outside or script)
    said = user.inside(f"( {script} ) 2>&1 && echo status 0 || echo status $?")
    assert said.split()[-1] not in ("0", "126", "127"), said
    assert re.search(why, said), said


def connects(family, address):
    return shlex.join(["python3", "-c", f"import socket; socket.socket(socket.{family}).connect({address!r})"])


@contextlib.contextmanager
def listening(family, address):
    with socket.socket(family) as server:
        server.bind(address)
        server.listen()
        yield server
