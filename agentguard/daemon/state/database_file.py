"""Opens state.db. A damaged file is kept under another name, and its sound rows go into a new one."""

import contextlib
import datetime
import os
import sqlite3
from collections.abc import Iterator
from typing import Any, NamedTuple

from agentguard.daemon.state import records
from agentguard.daemon.state.task import NAME, Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError

# Each takes the database from one format to the next.
MIGRATIONS = (
    "CREATE TABLE tasks (name TEXT PRIMARY KEY, record TEXT NOT NULL, frozen TEXT NOT NULL);"
    "CREATE TABLE trusted (repository BLOB PRIMARY KEY, digest TEXT NOT NULL)",
    "CREATE TABLE audit (log TEXT PRIMARY KEY, task TEXT NOT NULL, copy TEXT NOT NULL, socket BLOB NOT NULL,"
    " records INTEGER NOT NULL, hash TEXT NOT NULL, size INTEGER NOT NULL);"
    "CREATE INDEX audit_by_task ON audit (task)",
)
_COLUMNS: dict[str, dict[str, type]] = {
    "tasks": {"name": str, "record": str, "frozen": str},
    "trusted": {"repository": bytes, "digest": str},
    "audit": {"log": str, "task": str, "copy": str, "socket": bytes, "records": int, "hash": str, "size": int},
}
# These say that the file cannot be used here and now, and nothing about its content.
_ENVIRONMENT_ERRORS = tuple(
    f"SQLITE_{name}" for name in ("FULL", "IOERR", "CANTOPEN", "BUSY", "LOCKED", "READONLY", "PERM", "NOMEM")
)
_MAX_UNREADABLE_ROWS = 20_000  # in a row; then the rest of the table is given up


class Damage(NamedTuple):
    """Why the database was rebuilt, and what could be saved of its damaged rows."""

    cause: str
    kept: str | None  # the damaged file's new path; None if there was no file
    halves: dict[str, Task | TaskConfig]  # by name, the sound half of each row whose other half is not


class _DamagedError(Exception):
    pass


def open_or_rebuild(path: str) -> tuple[sqlite3.Connection, Damage | None]:
    """Open the database. A new file counts as damage, since an earlier one may have been lost."""
    try:
        if not os.path.exists(path) or not os.path.getsize(path):
            cause = "it was empty" if os.path.exists(path) else "it was missing"
            if os.path.exists(journal := f"{path}-wal") and os.path.getsize(journal):
                os.rename(journal, f"{_name_for_damaged(path)}-wal")  # SQLite would delete it
            return _open(path), Damage(cause, None, {})
        try:
            return _open(path), None
        except _DamagedError as error:
            damage = _rebuild(path, str(error))
            return _open(path), damage
    except (sqlite3.Error, OSError, _DamagedError) as error:
        fix = "Free some disk, and check that you can write to that file and its directory."
        raise AgentGuardError(f"cannot open {path}: {error}.", fix) from None


def _connect(path: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None)
    # Before the first read, so that SQLite needs no shared memory file.
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection


def _open(path: str) -> sqlite3.Connection:
    with contextlib.ExitStack() as on_error:
        try:
            connection = on_error.enter_context(contextlib.closing(_connect(path)))
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > len(MIGRATIONS):
                message = f"{path} has format {version}; this release reads {len(MIGRATIONS)}."
                raise AgentGuardError(message, "Upgrade agentguard.")
            if (verdict := connection.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise _DamagedError(verdict.rpartition("\n")[2])
            connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            if steps := ";".join(MIGRATIONS[max(version, 0) :]):
                connection.executescript(f"BEGIN; {steps}; PRAGMA user_version = {len(MIGRATIONS)}; COMMIT")
            _check_rows(connection)
        except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:
            if getattr(error, "sqlite_errorname", "").startswith(_ENVIRONMENT_ERRORS):
                raise
            # A decoding error's message would quote the record.
            raise _DamagedError("a text is not UTF-8" if "decode" in str(error) else str(error)) from None
        on_error.pop_all()
    return connection


def _check_rows(connection: sqlite3.Connection) -> None:
    for table, columns in _COLUMNS.items():
        for row in connection.execute(f"SELECT {', '.join(columns)} FROM {table}").fetchall():
            if not _is_sound(table, row):
                raise _DamagedError(f"a row of the table {table} cannot be read")


def _task_of(name: object, record: object) -> Task | None:
    task = records.decode_if_sound(record, Task) if isinstance(record, str) else None
    return task if task and task.name == name and NAME.fullmatch(task.name) else None


def _is_sound(table: str, row: tuple[Any, ...]) -> bool:
    if not all(map(isinstance, row, _COLUMNS[table].values())):
        return False
    return table != "tasks" or bool(_task_of(*row[:2]) and records.decode_if_sound(row[2], TaskConfig))


def _name_for_damaged(path: str) -> str:
    return f"{path}.damaged-{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S.%f}"


def _rebuild(path: str, cause: str) -> Damage:
    """Replace the file in one rename, so that a daemon killed meanwhile leaves the next one the same job."""
    draft, kept = f"{path}.new", _name_for_damaged(path)
    halves: dict[str, Task | TaskConfig] = {}
    for leftover in (draft, f"{draft}-wal"):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(leftover)
    with contextlib.closing(_open(draft)) as new, contextlib.closing(sqlite3.connect(path)) as old:
        old.text_factory = _text_if_utf8
        with contextlib.suppress(sqlite3.Error, UnicodeDecodeError):
            # The second lets SQLite read a file that is shorter than its header says, or has a damaged schema.
            old.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA writable_schema = ON")
        for table in _COLUMNS:
            for row in _readable_rows(old, table):
                if _is_sound(table, row):
                    new.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(row))})", row)
                elif table == "tasks":
                    frozen = records.decode_if_sound(row[2], TaskConfig) if isinstance(row[2], str) else None
                    if half := _task_of(*row[:2]) or frozen:
                        halves[row[0]] = half
    try:
        os.link(path, kept)
    except PermissionError:  # the file system has no hard links
        os.rename(path, kept)
    with contextlib.suppress(FileNotFoundError):
        os.rename(f"{path}-wal", f"{kept}-wal")
    os.replace(draft, path)
    return Damage(cause, kept, halves)


def _text_if_utf8(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def _readable_rows(connection: sqlite3.Connection, table: str) -> Iterator[tuple[Any, ...]]:
    """Yield the rows by rowid, stepping over damaged pages. A value that cannot be read is None."""

    def value(column: str, rowid: int) -> Any:
        with contextlib.suppress(sqlite3.Error, MemoryError, TypeError):
            return connection.execute(f"SELECT {column} FROM {table} WHERE rowid = ?", (rowid,)).fetchone()[0]
        return None

    rowid = failures = 0
    while failures < _MAX_UNREADABLE_ROWS:
        try:
            found = connection.execute(f"SELECT min(rowid) FROM {table} WHERE rowid > ?", (rowid,)).fetchone()[0]
        except (sqlite3.Error, UnicodeDecodeError, MemoryError):
            found = rowid
        if found is None:
            return
        rowid, failures = (found, 0) if found > rowid else (rowid + 1, failures + 1)
        if any(row := tuple(value(column, rowid) for column in _COLUMNS[table])):
            yield row
