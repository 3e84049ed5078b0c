"""Tasks in SQLite. A task's state changes only here, and only as the lifecycle's table allows."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from agentguard.audit.chain import ChainHead
from agentguard.daemon.state import database_file, records
from agentguard.daemon.state.events import Events
from agentguard.daemon.state.lifecycle import TRANSITIONS, Event, State
from agentguard.daemon.state.task import NAME, Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.protocol.events import TaskChanged, TaskRemoved

SCHEMA = len(database_file.MIGRATIONS)

_log = logging.getLogger(__name__)


class AuditRow(NamedTuple):
    """What the database keeps of one audit log."""

    log: str  # the file's name
    task: str
    copy: str  # where its records go too, if anywhere
    socket: str
    head: ChainHead


class Database:
    """Stores tasks, trusted policy files and audit heads, and emits an event when a task changes."""

    def __init__(self, data_dir: str, events: Events) -> None:
        self.events = events
        # Records that could not be saved on a full disk. They override the stored ones.
        self._unsaved: dict[str, str] = {}
        self.tasks_dir = os.path.join(data_dir, "tasks")
        self._db, self.damage = database_file.open_or_rebuild(os.path.join(data_dir, "state.db"))

    def close(self) -> None:
        self._db.close()

    def _task(self, name: str, record: str) -> Task:
        task = records.decode(self._unsaved.get(name, record), Task)
        # The data directory may have been moved since.
        task.directory = os.path.join(self.tasks_dir, os.path.basename(task.directory))
        return task

    def rows(self) -> Iterator[tuple[Task, str, str]]:
        """Yield each task with the stored text of its record and of its frozen part."""
        for name, record, frozen in self._db.execute("SELECT * FROM tasks ORDER BY rowid").fetchall():
            yield self._task(name, record), record, frozen

    def put(self, task: Task, frozen: TaskConfig) -> None:
        """Store a task in whatever state it is, in place of any other of its name."""
        record, settled = records.encode(task), records.encode(frozen)
        self._db.execute(
            "INSERT INTO tasks VALUES (?, ?, ?) ON CONFLICT (name)"
            " DO UPDATE SET record = excluded.record, frozen = excluded.frozen",
            (task.name, record, settled),
        )
        records.write_copy(task.directory, TaskConfig, settled)
        records.write_copy(task.directory, Task, record)

    def erase_deleted(self) -> None:
        """Rewrite the file, so that neither its free pages nor its journal keep earlier content."""
        self._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")

    def all(self) -> list[Task]:
        return [self._task(*row) for row in self._db.execute("SELECT name, record FROM tasks ORDER BY rowid")]

    def names(self) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT name FROM tasks ORDER BY rowid")]

    def find(self, name: str) -> Task | None:
        if not NAME.fullmatch(name):
            return None
        row = self._db.execute("SELECT record FROM tasks WHERE name = ?", (name,)).fetchone()
        return self._task(name, row[0]) if row else None

    def _frozen_text(self, task: Task) -> str:
        text: str = self._db.execute("SELECT frozen FROM tasks WHERE name = ?", (task.name,)).fetchone()[0]
        return text

    def frozen(self, task: Task) -> TaskConfig:
        """Return the config that was stored for a task."""
        return records.decode(self._frozen_text(task), TaskConfig)

    def add(self, task: Task, frozen: TaskConfig) -> None:
        row = task.name, records.encode(task), records.encode(frozen)
        self._db.execute("INSERT INTO tasks VALUES (?, ?, ?)", row)
        self.events.emit(TaskChanged(task.public()))

    def save(self, task: Task) -> None:
        self._write(task)
        self.events.emit(TaskChanged(task.public()))

    def _write(self, task: Task) -> None:
        text = records.encode(task)
        changed = self._db.execute("UPDATE tasks SET record = ? WHERE name = ?", (text, task.name)).rowcount
        self._unsaved.pop(task.name, None)
        # A starting task has no work yet, and one that is exporting is recovered as a running one is.
        if changed and task.state not in (State.STARTING, State.EXPORTING):
            records.write_copy(task.directory, Task, text)

    def refreeze(self, task: Task, frozen: TaskConfig) -> None:
        """Replace a task's stored config."""
        text = records.encode(frozen)
        if self._db.execute("UPDATE tasks SET frozen = ? WHERE name = ?", (text, task.name)).rowcount:
            records.write_copy(task.directory, TaskConfig, text)

    def trusted(self) -> set[tuple[str, str]]:
        """Return each checkout whose policy file the user has accepted, and each devcontainer.json, with the hash."""
        return {(os.fsdecode(path), digest) for path, digest in self._db.execute("SELECT * FROM trusted")}

    def trust(self, repository: str, digest: str) -> None:
        self._db.execute("INSERT OR REPLACE INTO trusted VALUES (?, ?)", (os.fsencode(repository), digest))

    def audit_rows(self, **equal: str) -> list[AuditRow]:
        """List the audit rows, oldest first: all, or those of one `log` or `task`."""
        condition = " AND ".join(f"{column} = ?" for column in equal) or "1"
        rows = self._db.execute(f"SELECT * FROM audit WHERE {condition} ORDER BY rowid", tuple(equal.values()))
        return [
            AuditRow(log, task, copy, os.fsdecode(socket), ChainHead(*head)) for log, task, copy, socket, *head in rows
        ]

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
            self.events.emit(TaskRemoved(task.name))
            return
        if event == Event.START:
            records.write_copy(task.directory, TaskConfig, self._frozen_text(task))
        try:
            self._write(msgspec.structs.replace(task, state=state))
        except sqlite3.OperationalError as error:
            # On a full disk the task must still end. The older state only makes a later daemon export again.
            if state == State.RUNNING:
                raise
            _log.warning("cannot save task %s: %s", task.name, error)
            self._unsaved[task.name] = records.encode(msgspec.structs.replace(task, state=state))
        task.state = state
        self.events.emit(TaskChanged(task.public()))
