"""Remembers which engine has the volumes of each sandbox's storage, in `containers/` of the data directory.

A record outlives its task until the engine has removed the volumes, so an engine that is out of reach is asked again.
"""

import contextlib
import glob
import hashlib
import json
import os
from typing import TypeVar

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.sandbox.container.arguments import OWNER_LABEL, STORAGE_LABEL, ContainerSpec
from agentguard.sandbox.container.engine import Engine
from agentguard.sandbox.container.environment import OF_SESSION
from agentguard.util import atomic

FORMAT = 1


class _Versioned(msgspec.Struct):
    version: int


class StorageRecord(msgspec.Struct, kw_only=True):
    """Where the volumes of one storage directory are."""

    version: int = FORMAT
    storage: str  # relative to the data directory
    id: str  # in the names and labels of its volumes and containers
    owner: str
    engine: Engine
    has_volumes: bool = False  # they may hold work, so they are never made anew
    loader: ContainerSpec | None = None  # of its last start
    copied: dict[str, str] = {}  # the host paths of which it has copies, by each copy's name

    @property
    def labels(self) -> dict[str, str]:
        return {OWNER_LABEL: self.owner, STORAGE_LABEL: self.id}

    def volume(self, name: str) -> str:
        return f"agentguard-{self.id}-{name}"


class EngineRecord(msgspec.Struct, kw_only=True):
    """An engine on which `gc` looks for leftovers."""

    version: int = FORMAT
    engine: Engine


_T = TypeVar("_T", StorageRecord, EngineRecord)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def engine_key(engine: Engine) -> str:
    """Return what tells one engine from another, whichever session it is reached from."""
    lasting = sorted(one for one in engine.client.env.items() if one[0] not in ("PATH", *OF_SESSION))
    return _digest(engine.client.program, lasting)


class ContainerRecords:
    """The records of one data directory."""

    def __init__(self, data_dir: str) -> None:
        self._data_dir = data_dir
        self._directory = os.path.join(data_dir, "containers")
        os.makedirs(self._directory, 0o700, exist_ok=True)
        if not os.path.exists(seed := os.path.join(self._directory, "seed")):
            atomic.replace(seed, os.urandom(16).hex().encode(), durable=True)
        with open(seed, "rb") as file:
            # A copy of the data directory must not take the original's volumes on a shared engine for leftovers.
            self.owner = _digest(file.read(), os.uname().nodename, data_dir)

    def _relative(self, storage: str) -> str:
        return os.path.relpath(storage, self._data_dir)

    def _file(self, relative: str) -> str:
        return os.path.join(self._directory, f"storage.{_digest(relative)}.json")

    def _engine_file(self, engine: Engine) -> str:
        return os.path.join(self._directory, f"engine.{engine_key(engine)}.json")

    def new(self, storage: str, engine: Engine) -> StorageRecord:
        relative = self._relative(storage)
        return StorageRecord(storage=relative, id=_digest(self.owner, relative), owner=self.owner, engine=engine)

    def find(self, storage: str) -> StorageRecord | None:
        return _read(self._file(self._relative(storage)), StorageRecord)

    def save(self, record: StorageRecord) -> None:
        _write(self._file(record.storage), record)
        _write(self._engine_file(record.engine), EngineRecord(engine=record.engine))

    def delete(self, record: StorageRecord) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._file(record.storage))

    def forget_engine(self, engine: Engine) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._engine_file(engine))

    def _all(self, prefix: str, kind: type[_T]) -> list[_T]:
        found: list[_T] = []
        for path in glob.glob(f"{glob.escape(self._directory)}/{prefix}.*.json"):
            with contextlib.suppress(AgentGuardError):  # its own task's next start says so
                found += filter(None, [_read(path, kind)])
        return found

    def all(self) -> list[StorageRecord]:
        return self._all("storage", StorageRecord)

    def engines(self) -> list[Engine]:
        return [one.engine for one in self._all("engine", EngineRecord)]

    def is_abandoned(self, record: StorageRecord) -> bool:
        return not os.path.lexists(os.path.join(self._data_dir, record.storage))

    def ids_in_use(self) -> set[str]:
        """Return the ids of all records, and those that the tasks' would have if they were lost."""
        of_tasks = glob.glob(f"{glob.escape(self._data_dir)}/tasks/*/*")
        return {one.id for one in self.all()} | {_digest(self.owner, self._relative(path)) for path in of_tasks}


def _write(path: str, record: StorageRecord | EngineRecord) -> None:
    atomic.replace(path, json.dumps(msgspec.to_builtins(record)).encode(), durable=isinstance(record, StorageRecord))


def _read(path: str, kind: type[_T]) -> _T | None:
    try:
        with open(path, "rb") as file:
            fields = json.load(file)
        if msgspec.convert(fields, _Versioned).version > FORMAT:
            raise AgentGuardError(f"{path} was made by a later release of agentguard.", "Upgrade.")
        return msgspec.convert(fields, kind)
    except FileNotFoundError:
        return None
    except (ValueError, msgspec.ValidationError) as error:
        fix = "Delete it, and resume the task with the engine that it began on: its volumes are found again."
        raise AgentGuardError(f"{path}, which names a task's engine, is damaged: {error}.", fix) from None
