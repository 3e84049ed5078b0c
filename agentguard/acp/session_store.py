"""Stores what is needed to load a session again. The file is in its task's directory, and is removed with that."""

import glob
import os
import re

import msgspec

from agentguard import paths
from agentguard.acp import jsonrpc
from agentguard.acp.jsonrpc import RpcError
from agentguard.errors import AgentGuardError
from agentguard.util import atomic

VERSION = 1
_FILE = "acp.json"
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}\.[0-9a-f]{8}")


class StoredSession(msgspec.Struct, kw_only=True):
    """A session. Its id is the name of its task's directory, so a later task of the same name is not taken for it."""

    version: int = VERSION
    id: str
    agent: str  # the program's name
    worktree: str
    cwd: str
    agent_session: str = ""  # the agent's own id for it

    @property
    def task(self) -> str:
        return self.id.rpartition(".")[0]


def _tasks() -> str:
    return os.path.join(paths.data_dir(os.environ), "tasks")


def save(session: StoredSession) -> None:
    try:
        atomic.replace(os.path.join(_tasks(), session.id, _FILE), msgspec.json.encode(session))
    except OSError as error:
        raise AgentGuardError(
            f"cannot store the session of {session.task}: {error.strerror}.", "Free some space, and try again."
        ) from None


def load(id: str) -> StoredSession:
    """Return a session, or raise AgentGuardError."""
    path = os.path.join(_tasks(), id, _FILE)
    if not _ID.fullmatch(id) or not os.path.exists(path):
        raise RpcError(
            jsonrpc.RESOURCE_NOT_FOUND,
            f"there is no session {id[:100]}: its task has been removed, or it began outside agentguard.",
            "Start a new one.",
        )
    try:
        with open(path, "rb") as file:
            fields = msgspec.json.decode(file.read(), type=dict)
        if fields.get("version") != VERSION:
            raise AgentGuardError(f"{path} is of a later release.", "Upgrade agentguard.")
        return msgspec.convert(fields | {"id": id}, StoredSession)
    except (OSError, ValueError) as error:
        raise AgentGuardError(
            f"cannot read {path}: {error}.", f"Go on in a terminal: agentguard resume {id.rpartition('.')[0]}"
        ) from None


def ids() -> list[str]:
    return [os.path.dirname(path) for path in glob.glob(f"*/{_FILE}", root_dir=_tasks())]
