"""Lists the files of the user's checkout that are as a commit has them, with their times."""

import contextlib
import os
import time
from typing import NamedTuple

from agentguard.git.command import Git


class UnchangedFiles(NamedTuple):
    """A build tool that compares times judges copies with these times as it judges the originals."""

    listed_at: float
    files: dict[str, tuple[int, int]]  # each one's size, and its mtime in nanoseconds


def unchanged_files(user: Git, commit: str) -> UnchangedFiles:
    """Go by the index's stat data, so a file that was only touched counts as changed."""
    found = UnchangedFiles(time.time(), {})
    # Any other tag is of a file that git does not look at, such as one that is assumed unchanged.
    for path in (entry[2:] for entry in user.fields("ls-files", "-v", "-z") if entry.startswith("H ")):
        with contextlib.suppress(OSError):
            status = os.lstat(os.path.join(user.directory, path))
            found.files[path] = status.st_size, status.st_mtime_ns
    # Only now, so that a file which was edited meanwhile is among these.
    for path in user.fields("diff-index", "--name-only", "--no-renames", "--ignore-submodules", "-z", commit, "--"):
        found.files.pop(path, None)
    return found
