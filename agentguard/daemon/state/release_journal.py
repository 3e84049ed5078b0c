"""A release that has begun. It is stored before the branch moves, so that a later daemon can finish it."""

import contextlib
import glob
import json
import os

import msgspec

from agentguard.daemon.state.task import Task
from agentguard.util import atomic

VERSION = 1
_NAME = "release.json"


class PendingRelease(msgspec.Struct, frozen=True, kw_only=True):
    """The journal entry of a release that is not yet finished."""

    version: int = VERSION
    exported: str
    released: dict[str, list[str]]  # each chosen path, with all of its releases
    path_list: str | None = None  # has the paths for which the record has no room
    selections: list[str] = []  # hold those paths
    audit_size: int  # the record of this release comes after so many bytes of the log


def write(task: Task, pending: PendingRelease) -> None:
    # The standard library's JSON, since a path need not be UTF-8.
    atomic.replace(os.path.join(task.directory, _NAME), json.dumps(msgspec.to_builtins(pending)).encode())


def read(task: Task) -> PendingRelease:
    """Read a task's pending release. Raise OSError, or ValueError if the file is damaged or of a newer format."""
    with open(os.path.join(task.directory, _NAME), "rb") as file:
        fields = json.load(file)
    try:
        pending = msgspec.convert(fields, PendingRelease)
    except msgspec.ValidationError as error:
        raise ValueError(f"{_NAME}: {error}") from None
    if pending.version != VERSION:
        raise ValueError(f"{_NAME} has format {pending.version}, and this release reads {VERSION}")
    return pending


def remove(task: Task) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(os.path.join(task.directory, _NAME))


def task_names(data_dir: str) -> list[str]:
    """Return the tasks that have a pending release."""
    return [os.path.dirname(path).rpartition(".")[0] for path in glob.glob(f"*/{_NAME}", root_dir=f"{data_dir}/tasks")]
