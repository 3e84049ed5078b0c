"""Makes the database agree with the task directories when the daemon starts. It deletes nothing.

A task that the database lacks comes back from the copies in its directory, or else from its audit log.
"""

import contextlib
import json
import logging
import os
import sqlite3

import msgspec

from agentguard.audit import chain
from agentguard.audit.syslog import SOCKETS
from agentguard.daemon.state import records
from agentguard.daemon.state.database import AuditRow, Database
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import NAME, GateState, Task, now
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.guest.remote_urls import clean_config
from agentguard.protocol import frames
from agentguard.runner import output_log
from agentguard.util import atomic

LOG = "recovery.log"

_SHOWN_LINES = 50

_log = logging.getLogger(__name__)


def recover(data_dir: str, database: Database) -> None:
    """Bring back what the database has lost, and write down what was done. A full disk only postpones it."""
    report: list[str] = []
    try:
        _reconcile_rows(database, report)
        for directory in orphans(database):
            _adopt(data_dir, database, directory, report)
        if database.damage or report:
            _adopt_audit_logs(os.path.join(data_dir, "audit"), database, report)
    except (OSError, sqlite3.OperationalError) as error:
        _log.warning("cannot check the tasks' records: %s", error)
    if (damage := database.damage) and (damage.kept or report):
        kept = f" The damaged file is {damage.kept}." if damage.kept else ""
        report.insert(0, f"state.db was rebuilt: {damage.cause}.{kept} A repository may need `agentguard trust` again.")
    for line in report:
        _log.warning("%s", line)
        with contextlib.suppress(OSError), open(os.path.join(data_dir, LOG), "ab") as file:
            file.write(os.fsencode(f"{now():%Y-%m-%d}: {' '.join(line.split())}\n"))


def read_log(data_dir: str) -> list[str]:
    """Return the last lines of the report, which stays until the user deletes it."""
    try:
        with open(os.path.join(data_dir, LOG), encoding="utf-8", errors="replace") as file:
            lines = file.read().splitlines()
    except OSError:
        return []
    return lines if len(lines) <= _SHOWN_LINES else [lines[0], "...", *lines[-_SHOWN_LINES:]]


def orphans(database: Database) -> list[str]:
    """List the task directories that no record names, oldest first."""
    known = {task.directory for task in database.all()}
    try:
        found = [entry for entry in os.scandir(database.tasks_dir) if entry.path not in known and entry.is_dir()]
        return [entry.path for entry in sorted(found, key=lambda entry: entry.stat().st_mtime)]
    except OSError:
        return []


def _reconcile_rows(database: Database, report: list[str]) -> None:
    """Prefer a copy that is newer than its row, as after a lost journal or a restored backup. Write missing ones."""
    has_old_rows = False
    for stored, record, frozen in database.rows():
        task, directory = stored, stored.directory
        copies = records.read_copy(directory, Task), records.read_copy(directory, TaskConfig)
        if copies == (record, frozen):
            continue
        newer = records.decode_if_sound(_if_newer(copies[0], record), Task)
        if newer:
            task = msgspec.structs.replace(newer, name=task.name, directory=directory)
            report.append(f"{task.name}: state.db had an outdated record; the one in its directory is used.")
        elif task.state == State.STARTING and _has_run(directory):
            task.state = State.RUNNING  # a starting task would be deleted
            report.append(f"{task.name}: state.db did not know that it had run; its work is exported.")
        elif task.state == State.STARTING:
            continue
        settled = records.decode_if_sound(_if_newer(copies[1], frozen), TaskConfig) or records.decode(
            frozen, TaskConfig
        )
        if not records.saved_at(frozen):
            settled, has_old_rows = _without_passwords(directory, settled), True
        database.put(task, settled)
    if has_old_rows:
        database.erase_deleted()


def _if_newer(copy: str | None, row: str) -> str | None:
    return copy if copy and 0 < records.saved_at(row) < records.saved_at(copy) else None


def _has_run(directory: str) -> bool:
    return os.path.isdir(directory) and output_log.exists_in(directory)


def _without_passwords(directory: str, frozen: TaskConfig) -> TaskConfig:
    """Remove the passwords of remotes that an earlier release stored. The guest does so in the worktree."""
    path = os.path.join(directory, "history", frames.SUBMODULES)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), open(path, "rb") as file:
        submodules = json.load(file)
        for one in submodules:
            one["git_files"]["config"] = clean_config(one["git_files"]["config"])
        atomic.replace(path, json.dumps(submodules).encode())
    files = {name: clean_config(text) if name == "config" else text for name, text in frozen.git_files.items()}
    return msgspec.structs.replace(frozen, git_files=files)


def _adopt(data_dir: str, database: Database, directory: str, report: list[str]) -> None:
    name, _, suffix = os.path.basename(directory).rpartition(".")
    if not NAME.fullmatch(name):
        return
    task = records.decode_if_sound(records.read_copy(directory, Task), Task)
    frozen = records.decode_if_sound(records.read_copy(directory, TaskConfig), TaskConfig)
    half = database.damage.halves.get(name) if database.damage else None
    if isinstance(half, Task) and os.path.basename(half.directory) == os.path.basename(directory):
        task = half
    elif isinstance(half, TaskConfig) and not frozen:
        frozen = _without_passwords(directory, half)
    source = "its directory" if task and frozen else "its audit log"
    try:
        if not task or not frozen:
            from agentguard.daemon.planning import from_audit

            story = from_audit.read(os.path.join(data_dir, "audit", f"{name}.{suffix}.jsonl"))
            known, task = task, task or from_audit.task_of(story, name, directory)
            frozen = frozen or from_audit.frozen_of(story, task, data_dir)
            if not known:
                from_audit.find_gate_state(task, frozen)
    except (AgentGuardError, OSError, ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        _log.warning("cannot recover the task in %s: %s", directory, error)
        return
    task.directory = directory
    if task.state == State.STARTING:
        task.state = State.RUNNING
    if (other := database.find(task.name)) and os.path.isdir(other.directory):
        _rename(task, f"{name[:55]}-{suffix[:8]}")
    task.notices = [*task.notices, f"Its record was lost from state.db, and was recovered from {source}."]
    database.put(task, frozen)
    report.append(f"{task.name} was recovered from {source}.")


def _rename(task: Task, name: str) -> None:
    """Give up a name that a later task has taken, and export the work again to a branch of the new name."""
    task.name, task.state, task.branch, task.tip = name, State.EXPORTING, None, None
    kept = ("trusted", "released", "released_list", "released_selections")
    task.gate_state = GateState(**{name: getattr(task.gate_state, name) for name in kept})


def _adopt_audit_logs(directory: str, database: Database, report: list[str]) -> None:
    """Give each log that has lost its head the one that its file ends with."""
    known = {row.log for row in database.audit_rows()}
    names = set(os.listdir(directory)) - known if os.path.isdir(directory) else set()
    paths = sorted((os.path.join(directory, name) for name in names if name.endswith(".jsonl")), key=os.path.getmtime)
    names_by_log = {f"{os.path.basename(task.directory)}.jsonl": task.name for task in database.all()}
    for path in paths:
        log, head, socket, copy = os.path.basename(path), chain.ChainHead.of_empty(path), "", "none"
        for record, end in chain.records(path):
            head = chain.ChainHead(record["seq"], record["hash"], end)
            if record.get("event") == "start" and (wanted := record.get("policy", {}).get("audit")):
                copy = wanted["copy"]
                socket = (wanted["socket"] or SOCKETS[copy]) if copy in SOCKETS else ""
        database.save_audit_row(AuditRow(log, names_by_log.get(log, log.rsplit(".", 2)[0]), copy, socket, head))
    if paths:
        report.append(f"The heads of {len(paths)} audit logs were read from the files: an earlier cut would not show.")
