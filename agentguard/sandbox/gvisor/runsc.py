"""Finds runsc, and checks what its version supports."""

import functools
import os
import re
import subprocess
from collections.abc import Iterable
from typing import NamedTuple

from agentguard.errors import AgentGuardError
from agentguard.sandbox.transport import jailed_process
from agentguard.util import timeouts

INSTALL = "Install a current runsc on PATH: https://gvisor.dev/docs/user_guide/install/"
_NEEDED = frozenset({"rootless", "network", "ignore-cgroups", "overlay2", "host-uds"})


class Runsc(NamedTuple):
    """An installed runsc."""

    path: str
    version: str
    platform: str

    @property
    def warning(self) -> str | None:
        if self.platform == "systrap":
            return None
        return f"runsc {self.version} is too old for real work: it is slow, and even `ls -l` fails. {INSTALL}"

    def command(self, state: str) -> list[str]:
        return [
            self.path,
            "--rootless",
            f"--root={state}",
            f"--platform={self.platform}",
            "--network=none",
            "--ignore-cgroups",
            "--host-uds=none",
            "--overlay2=none",
        ]


def find(path: Iterable[str]) -> Runsc:
    """Find runsc on `path` and check its version. This blocks."""
    if not (found := jailed_process.find("runsc", path)):
        raise AgentGuardError("the gvisor back end needs runsc, which is not installed.", INSTALL)
    return _examine(found, os.stat(found).st_ctime_ns)


@functools.lru_cache(maxsize=4)
def _examine(path: str, _changed: int) -> Runsc:
    def ask(word: str) -> str:
        try:
            done = subprocess.run(
                [path, word], env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeouts.scaled(30)
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise AgentGuardError(f"cannot run {path}: {error}.", INSTALL) from None
        return (done.stdout + done.stderr).decode(errors="replace")

    version, flags = re.search(r"version (\S+)", ask("--version")), ask("flags")
    if not version or (_NEEDED - set(re.findall(r"^\s+--?([\w-]+)", flags, re.MULTILINE))):
        raise AgentGuardError(f"{path} is not a runsc from December 2022 or later.", INSTALL)
    return Runsc(path, version[1], "systrap" if "systrap" in flags else "ptrace")
