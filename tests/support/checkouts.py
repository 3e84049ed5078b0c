"""Helpers for tests of what reaches the user's checkout."""

from pathlib import Path

import pytest

from support.user import need, write

TAKES = [["merge"], ["merge", "--squash"], ["apply"]]
each_way = pytest.mark.parametrize("take", TAKES, ids=" ".join)


def state_of(user):
    files = {path: path.read_bytes() for path in user.repo.rglob("*") if path.is_file() and ".git" not in path.parts}
    return files, user.git("for-each-ref"), user.git("ls-files", "--stage"), user.git("count-objects")


def refused(user, *args):
    """Run a command that must refuse and change nothing, and return its message."""
    before = state_of(user)
    said = user.ag(*args, status=125).stderr
    assert state_of(user) == before
    return said


def then(user, script, name="t", **options):
    return user.ag("resume", name, "--", "sh", "-ec", script, **options).stdout.strip()


def subjects(user, revision="main"):
    return user.git("log", "--topo-order", "--format=%s", revision).split("\n")


def opened(user, name="t"):
    return Path(user.ag("open", name).stdout.strip())


class InterruptedGit:
    """Puts a git on the user's PATH that runs a script in place of the real one, for matching arguments.

    Tasks see it too. The script has the real git as `real`; on the host, `$PPID` is the daemon.
    """

    def __init__(self, user):
        self._script = user.home / "tools/bin/git-script"
        text = f'#!/bin/sh\nreal() {{ {need("git")} "$@"; }}\n. {self._script}\nexec {need("git")} "$@"\n'
        user.add_to_path(write(user.home / "tools/bin/git", text, 0o755).parent)
        self.reset()

    def on(self, pattern, script):
        self._script.write_text(f'case "$*" in {pattern}) {script};; esac\n')

    def reset(self):
        self._script.write_text("")
