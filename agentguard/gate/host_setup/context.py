"""What all parts of a trace share: the known places, the context of a command, and reading a script."""

import contextlib
import os
import stat
import tomllib
from dataclasses import dataclass, field

from agentguard.util import installation

with installation.open_file(os.path.join(os.path.dirname(__file__), "config_locations.toml")) as _file:
    PLACES = tomllib.load(_file)

MAX_SCRIPT_BYTES = 256 * 1024
MAX_MATCHES = 200  # of a glob


@dataclass(frozen=True)
class Context:
    """Where and why a command runs."""

    source: str  # for the user, as in "your filter.x.clean"
    cwd: str
    unattended: bool = True  # False if the user runs it by name, as they would a build
    any_argument: bool = False  # every file among its arguments may decide what it does, as in `sed -f FILE`
    depth: int = 0
    variables: dict[str, str] = field(default_factory=dict)


def read_text(path: str, limit: int = MAX_SCRIPT_BYTES) -> str:
    """Return the start of a regular file without a BOM, or nothing. A FIFO or a device is not opened."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb") as file:
                return os.fsdecode(file.read(limit)).removeprefix("\ufeff")
    return ""
