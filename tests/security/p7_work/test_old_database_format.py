"""What an earlier release stored opens whole."""

import contextlib
import json
import shutil
import sqlite3

from agentguard.daemon.state.database import SCHEMA

# All that format 1 had.
RECORD = """name state exit_code ended_by command repository profile backend enforced base from_edits branch tip commits
files_changed insertions deletions held held_reasons flagged left notices error terminal created ended directory"""
STANDING = "trusted unsynced released exported vetted start taken squashed"
FROZEN = "command cwd env umask common_dir base_ref protected programs hidden git_files"
REFUSED = {"host": "c.test", "port": 80, "reason": "it is not an allowed host", "fix": "allow it", "count": 1}
POLICY = {
    "version": 1,
    "backend": "jail",
    "setup": None,
    "filesystem": {"read": [], "carry": ["node_modules", ".venv"], "protect": []},
    "env": {"pass": ["TERM"], "set": {"FROM": "format 1"}},
    "network": {"allow": ["a.test"], "deny": [], "quiet": [], "unknown": "ask", "extra_ca": [], "resolve": {}},
    "credentials": {"K": {"hosts": ["b.test"], "source": "env:K", "required": False}},
    "limits": {"timeout": "1h"},
    "agent": {"command": None, "home": {}}
    | {key: [] for key in ("args", "exclude", "resume", "unattended", "resume_unattended")},
}


def only(keys, values):
    return {key: values[key] for key in keys.split()}


def as_format_1(user):
    user.ag("daemon", "stop")
    with contextlib.closing(sqlite3.connect(path := user.data / "state.db")) as new:
        record, frozen = map(json.loads, new.execute("SELECT record, frozen FROM tasks").fetchone())
    path.unlink()
    shutil.rmtree(user.data / "audit")
    record = only(RECORD, record) | {"refused": [REFUSED], "standing": only(STANDING, record["standing"])}
    frozen = only(FROZEN, frozen) | {"policy": POLICY, "placeholders": {"K": "agentguard2795a1835288e3be8d48"}}
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as old:
        old.executescript("""
            CREATE TABLE tasks (name TEXT PRIMARY KEY, record TEXT NOT NULL, frozen TEXT NOT NULL);
            CREATE TABLE trusted (repository BLOB PRIMARY KEY, digest TEXT NOT NULL);
            PRAGMA user_version = 1
        """)
        old.execute("INSERT INTO tasks VALUES ('t', ?, ?)", (json.dumps(record), json.dumps(frozen)))
    return record


def test_a_task_of_format_1_is_shown_resumed_released_and_merged(user):
    user.task("echo one > work; echo x > .envrc; echo said")
    old = as_format_1(user)
    assert only(RECORD, user.show("t")) == only(RECORD, old)
    assert "c.test:80" in user.ag("show", "t").stdout
    assert user.ag("logs", "t").stdout == "said\n"
    resumed = user.ag("resume", "t", "--", "sh", "-c", "echo two >> work; echo $FROM $K", env={"K": "made-up-key"})
    assert resumed.stdout == "format 1 agentguard2795a1835288e3be8d48\n"
    user.ag("release", "t", ".envrc", "--yes")
    user.ag("merge", "t")
    assert [(user.repo / name).read_text() for name in ("work", ".envrc")] == ["one\ntwo\n", "x\n"]
    user.ag("audit", "verify", "t")
    user.ag("daemon", "stop")
    with contextlib.closing(sqlite3.connect(user.data / "state.db")) as migrated:
        assert migrated.execute("PRAGMA user_version").fetchone() == (SCHEMA,)
