"""Writes the tasks' audit logs, keeps their chain heads in the database, and copies records to syslog or journald."""

import asyncio
import contextlib
import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from agentguard.audit import chain, spool, syslog
from agentguard.audit.redaction import Redactor
from agentguard.audit.redaction import without_queries as without_queries
from agentguard.daemon.state.database import AuditRow, Database
from agentguard.daemon.state.task import NAME, Task
from agentguard.errors import AgentGuardError
from agentguard.policy.schema import AuditPolicy, Policy
from agentguard.protocol.events import AuditCopyFailed

_SAVE_SECONDS = 0.25  # how long a saved head may lag behind frequent records
_BATCH, _BATCH_PAUSE_SECONDS = 100, 0.005  # so that a flood of records takes half of our time at most
_AT_THE_END = ("exit_code", "ended_by", "state", "error", "tip", "commits", "held", "used", "sent", "received")

_log = logging.getLogger(__name__)


def _log_name(task: Task) -> str:
    return f"{os.path.basename(task.directory)}.jsonl"


class Auditor:
    """Appends to, verifies and deletes the audit logs of all tasks."""

    def __init__(self, data_dir: str, database: Database) -> None:
        self._directory = os.path.join(data_dir, "audit")
        self._database = database
        self._open: dict[str, tuple[AuditRow, chain.Log]] = {}
        self._lost: Counter[str] = Counter()
        self._copiers: dict[str, syslog.SyslogForwarder] = {}
        self._redactors: dict[str, Redactor] = {}
        self._saving: asyncio.TimerHandle | None = None
        self._spools: dict[str, tuple[Task, spool.SpoolReader]] = {}
        self._behind: set[str] = set()

    def begin(self, task: Task, wanted: AuditPolicy, **fields: object) -> None:
        """Write a run's `start` record. Raise AgentGuardError if the run cannot be logged as the policy asks."""
        socket = "" if wanted.copy == "none" else wanted.socket or syslog.SOCKETS[wanted.copy]
        try:
            if socket:
                syslog.check(socket)
        except OSError as error:
            fix = "Name its socket in audit.socket, or take audit.copy out."
            raise AgentGuardError(
                f"cannot copy the audit log to {wanted.copy} at {socket}: {error.strerror}.", fix
            ) from None
        self._opened(task, wanted.copy, socket)
        if not self.write(task, "start", **fields):
            raise AgentGuardError(f"cannot write the audit log in {self._directory}.", "Free some disk.")

    def size(self, task: Task) -> int:
        """Return the size of a task's log."""
        with contextlib.suppress(FileNotFoundError):
            return os.path.getsize(os.path.join(self._directory, _log_name(task)))
        return 0

    def follow(self, task: Task, path: str, start: int) -> None:
        """Begin to move records from a runner's spool into the log, in which its run begins at the offset `start`."""
        logged = chain.records(os.path.join(self._directory, name := _log_name(task)), start)
        with contextlib.suppress(OSError, sqlite3.Error):
            self._opened(task)  # this completes a record that a killed daemon has left without its newline
        self._spools[name] = task, spool.SpoolReader(path, sum(one["event"] in spool.EVENTS for one, _ in logged))

    def unfollow(self, task: Task, lost: int) -> None:
        """Take the rest of a spool. `lost` is how many records its runner could not write."""
        if (name := _log_name(task)) in self._spools:
            self._take_spooled(name)
            self._lost[name] += lost + sum(1 for _ in self._spools.pop(name)[1].records())

    def spool_grew(self, task: Task) -> None:
        """Take a spool's new records, in batches between other work."""

        def take() -> None:
            if self._take_spooled(name, _BATCH) == _BATCH:
                asyncio.get_running_loop().call_later(_BATCH_PAUSE_SECONDS, take)
            else:
                self._behind.remove(name)

        if (name := _log_name(task)) not in self._behind:
            self._behind.add(name)
            take()

    def _take_spooled(self, name: str, most: int | None = None) -> int:
        """Append spooled records to their log, and return how many. Those that cannot be written stay spooled."""
        count = 0
        if name in self._spools:
            task, reader = self._spools[name]
            for record in reader.records():
                if count == most or not self._append(task, record.event, record.fields, record.time):
                    break
                count += 1
        return count

    def ended(self, task: Task) -> None:
        """Write a run's `exit` record."""
        public = task.public()
        alerts = [{key: one[key] for key in ("kind", "subject", "count")} for one in public["alerts"]]
        self.write(task, "exit", **{key: public[key] for key in _AT_THE_END}, alerts=alerts)

    def _opened(self, task: Task, copy: str = "none", socket: str = "") -> tuple[AuditRow, chain.Log]:
        if (name := _log_name(task)) not in self._open:
            os.makedirs(self._directory, exist_ok=True)
            path = os.path.join(self._directory, name)
            new = AuditRow(name, task.name, copy, socket, chain.ChainHead.of_empty(path))
            row = next(iter(self._database.audit_rows(log=name)), new)
            self._open[name] = row, chain.Log(path, task.name, row.head)
        return self._open[name]

    def write(self, task: Task, event: str, **fields: object) -> bool:
        """Append a record and save the log's head at once. Return whether it was written."""
        written = self.write_often(task, event, **fields)
        self.save()
        return written

    def write_often(self, task: Task, event: str, **fields: object) -> bool:
        """Append a record, and save the log's head a little later. Return whether it was written.

        Records that do not fit on the disk are counted, and a `lost` record later says how many.
        """
        self._take_spooled(name := _log_name(task))
        try:
            written = self._append(task, event, self._redactor(task).fields(fields))
        except sqlite3.Error:
            written = False
        self._lost[name] += not written
        if event == "removed":
            self._redactors.pop(name, None)
            self._lost.pop(name)
        return written

    def _append(self, task: Task, event: str, fields: dict[str, Any], time: str | None = None) -> bool:
        name = _log_name(task)
        try:
            row, log = self._opened(task)
            if self._lost[name]:
                self._copy(row, log.append("lost", {"records": self._lost[name]}))
                del self._lost[name]
            self._copy(row, log.append(event, fields, time))
        except (OSError, sqlite3.Error):
            return False
        self._saving = self._saving or asyncio.get_running_loop().call_later(_SAVE_SECONDS, self.save)
        return True

    def _redactor(self, task: Task) -> Redactor:
        if (name := _log_name(task)) not in self._redactors:
            is_stored = self._database.find(task.name)  # not so for the record of its removal
            self._redactors[name] = Redactor(self._database.frozen(task).policy.env.set if is_stored else {})
        return self._redactors[name]

    def _copy(self, row: AuditRow, line: bytes) -> None:
        if row.socket:
            if row.socket not in self._copiers:
                self._copiers[row.socket] = syslog.SyslogForwarder(row.socket)
            if not self._copiers[row.socket].send(syslog.message(row.copy, row.task, line)):
                self._database.events.emit(AuditCopyFailed(row.task, row.copy))

    def save(self) -> None:
        """Close the open logs and save their heads in the database."""
        if self._saving:
            self._saving.cancel()
        self._saving = None
        while self._open:
            row, log = self._open.popitem()[1]
            log.close()
            try:
                self._database.save_audit_row(row._replace(head=log.head))
            except sqlite3.OperationalError as error:
                _log.warning("cannot save the head of %s: %s", row.log, error)

    def close(self) -> None:
        self.save()
        for copier in self._copiers.values():
            copier.close()

    def _bring_up_to_date(self) -> None:
        for name in self._spools:
            self._take_spooled(name)
        self.save()

    def _rows(self, name: str) -> list[AuditRow]:
        self._bring_up_to_date()
        if NAME.fullmatch(name) and (rows := self._database.audit_rows(task=name)):
            return rows
        raise AgentGuardError(
            f"there is no audit log of a task named {name}.", "`agentguard audit verify` lists them all."
        )

    def files(self, name: str) -> list[str]:
        """List the logs of all tasks that have had this name, oldest first."""
        return [os.path.join(self._directory, row.log) for row in self._rows(name)]

    async def verify(self, name: str | None) -> list[dict[str, Any]]:
        """Verify the hash chains of one name's logs, or of all logs."""
        from agentguard.audit.verify import verify

        self._bring_up_to_date()
        rows = self._rows(name) if name else self._database.audit_rows()
        heads: dict[str, chain.ChainHead | None] = {row.log: row.head for row in rows}
        if not name and os.path.isdir(self._directory):
            heads |= dict.fromkeys(sorted(set(os.listdir(self._directory)) - heads.keys()))

        def one(log: str) -> dict[str, Any]:
            records, findings = verify(path := os.path.join(self._directory, log), heads[log])
            return {
                "task": log.rsplit(".", 2)[0],
                "file": path,
                "records": records,
                "ok": all(finding.kind == "torn" for finding in findings),
                "findings": [finding._asdict() for finding in findings],
            }

        return await asyncio.to_thread(list, map(one, heads))

    def discard(self, name: str, kept: Task | None) -> list[str]:
        """Delete the logs of that name, but for that of a task which still exists."""
        logs = [row.log for row in self._rows(name) if not (kept and row.log == _log_name(kept))]
        if not logs:
            raise AgentGuardError(f"{name} still exists, and so does its log.", f"First: agentguard rm {name}")
        for log in logs:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self._directory, log))
            self._database.drop_audit_row(log)
        return logs


def policy_for_the_log(policy: Policy, hide: Callable[[str], str]) -> dict[str, Any]:
    """Return the policy for the audit log, without the values that may hold secrets unknown to us."""
    values: dict[str, Any] = msgspec.to_builtins(policy)
    values["env"]["set"], values["agent"] = list(values["env"]["set"]), policy.agent.command
    for name, credential in policy.credentials.items():
        values["credentials"][name]["source"] = [source.partition(":")[0] for source in credential.sources]
    values["setup"] = policy.setup and hide(policy.setup)
    values["network"]["proxy_password"] = bool(policy.network.proxy_password)
    return values
