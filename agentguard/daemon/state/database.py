"""Tasks in SQLite. A task's state changes only here, and only as the lifecycle's table allows."""

import json
import logging
import os
import sqlite3
from typing import NamedTuple

import msgspec

from agentguard.audit.chain import Head
from agentguard.daemon.state.events import Events
from agentguard.daemon.state.frozen import Frozen
from agentguard.daemon.state.lifecycle import TRANSITIONS, Event, State
from agentguard.daemon.state.task import NAME, Task
from agentguard.errors import Failure

# Each takes the database from one format to the next.
_MIGRATIONS = (
    "CREATE TABLE tasks (name TEXT PRIMARY KEY, record TEXT NOT NULL, frozen TEXT NOT NULL);"
    "CREATE TABLE trusted (repository BLOB PRIMARY KEY, digest TEXT NOT NULL)",
    "CREATE TABLE audit (log TEXT PRIMARY KEY, task TEXT NOT NULL, copy TEXT NOT NULL, socket BLOB NOT NULL,"
    " records INTEGER NOT NULL, hash TEXT NOT NULL, size INTEGER NOT NULL);"
    "CREATE INDEX audit_by_task ON audit (task)",
)
SCHEMA = len(_MIGRATIONS)

_log = logging.getLogger(__name__)


def _encode(value: msgspec.Struct) -> str:
    # The standard library's JSON, since a path need not be UTF-8 and only this one can carry it.
    return json.dumps(msgspec.to_builtins(value))


class AuditRow(NamedTuple):
    log: str  # the file's name
    task: str
    copy: str  # where its records go too, if anywhere
    socket: str
    head: Head


class Database:
    def __init__(self, data_dir: str, events: Events) -> None:
        self.events = events
        path = os.path.join(data_dir, "state.db")
        # Records that a full disk has kept from being saved. They stand in for what is on it.
        self._unsaved: dict[str, str] = {}
        self._tasks_dir = os.path.join(data_dir, "tasks")
        try:
            self._db = sqlite3.connect(path, isolation_level=None)
            # Before the first read, so that SQLite needs no shared memory file.
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > SCHEMA:
                raise Failure(f"{path} has format {version}; this release reads {SCHEMA}.", "Upgrade agentguard.")
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            if steps := ";".join(_MIGRATIONS[version:]):
                self._db.executescript(f"BEGIN; {steps}; PRAGMA user_version = {SCHEMA}; COMMIT")
        except sqlite3.Error as error:
            raise Failure(
                f"cannot open {path}: {error}.",
                f"Free some disk, or move it away. Worktrees stay in {self._tasks_dir}.",
            ) from None

    def close(self) -> None:
        self._db.close()

    def _task(self, name: str, record: str) -> Task:
        task = msgspec.convert(json.loads(self._unsaved.get(name, record)), Task)
        # The data directory may have been moved since.
        task.directory = os.path.join(self._tasks_dir, os.path.basename(task.directory))
        return task

    def all(self) -> list[Task]:
        return [self._task(*row) for row in self._db.execute("SELECT name, record FROM tasks ORDER BY rowid")]

    def find(self, name: str) -> Task | None:
        if not NAME.fullmatch(name):
            return None
        row = self._db.execute("SELECT record FROM tasks WHERE name = ?", (name,)).fetchone()
        return self._task(name, row[0]) if row else None

    def frozen(self, task: Task) -> Frozen:
        (text,) = self._db.execute("SELECT frozen FROM tasks WHERE name = ?", (task.name,)).fetchone()
        return msgspec.convert(json.loads(text), Frozen)

    def add(self, task: Task, frozen: Frozen) -> None:
        self._db.execute("INSERT INTO tasks VALUES (?, ?, ?)", (task.name, _encode(task), _encode(frozen)))
        self.events.tell("task", task=task.public())

    def save(self, task: Task) -> None:
        self._write(task)
        self.events.tell("task", task=task.public())

    def _write(self, task: Task) -> None:
        self._db.execute("UPDATE tasks SET record = ? WHERE name = ?", (_encode(task), task.name))
        self._unsaved.pop(task.name, None)

    def refreeze(self, task: Task, frozen: Frozen) -> None:
        self._db.execute("UPDATE tasks SET frozen = ? WHERE name = ?", (_encode(frozen), task.name))

    def trusted(self) -> set[tuple[str, str]]:
        """Each checkout whose policy file the user has accepted, with that file's hash."""
        return {(os.fsdecode(path), digest) for path, digest in self._db.execute("SELECT * FROM trusted")}

    def trust(self, repository: str, digest: str) -> None:
        self._db.execute("INSERT OR REPLACE INTO trusted VALUES (?, ?)", (os.fsencode(repository), digest))

    def audit_rows(self, **equal: str) -> list[AuditRow]:
        """Oldest first; all, or those of one `log` or `task`."""
        condition = " AND ".join(f"{column} = ?" for column in equal) or "1"
        rows = self._db.execute(f"SELECT * FROM audit WHERE {condition} ORDER BY rowid", tuple(equal.values()))
        return [AuditRow(log, task, copy, os.fsdecode(socket), Head(*head)) for log, task, copy, socket, *head in rows]

    def save_audit_row(self, row: AuditRow) -> None:
        self._db.execute(
            "INSERT INTO audit VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (log)"
            " DO UPDATE SET records = excluded.records, hash = excluded.hash, size = excluded.size",
            (row.log, row.task, row.copy, os.fsencode(row.socket), *row.head),
        )

    def drop_audit_row(self, log: str) -> None:
        self._db.execute("DELETE FROM audit WHERE log = ?", (log,))

    def advance(self, task: Task, event: Event) -> None:
        """Apply the event, and save the task's other changes with it."""
        if (state := TRANSITIONS[task.state, event]) is None:
            self._db.execute("DELETE FROM tasks WHERE name = ?", (task.name,))
            self._unsaved.pop(task.name, None)
            self.events.tell("removed", name=task.name)
            return
        try:
            self._write(msgspec.structs.replace(task, state=state))
        except sqlite3.OperationalError as error:
            # On a full disk the task must still end. The older state only makes a later daemon export again.
            if state == State.RUNNING:
                raise
            _log.warning("cannot save task %s: %s", task.name, error)
            self._unsaved[task.name] = _encode(msgspec.structs.replace(task, state=state))
        task.state = state
        self.events.tell("task", task=task.public())
