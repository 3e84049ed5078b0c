"""A daemon adopts the runners of earlier releases, so what they exchange after the start may only grow.

Each line is a message as version 1 of the protocol has it. Never edit one to make the test pass.
"""

import msgspec
import pytest

from agentguard.protocol import runner

TIME = "2026-01-01T00:00:00Z"
ALERT = {"id": 1, "time": TIME, "kind": "limit", "subject": "s", "detail": "d", "count": 1}
ACTIVITY = {"time": TIME, "host": "a.test", "port": 443, "action": "allow", "request": "", "reason": "r"}
STATE = {
    "alerts": [ALERT],
    "refused": [{"host": "a.test", "port": 443, "reason": "r", "fix": "f", "count": 1, "request": ""}],
    "suggested": {"network": {"allow": ["a.test"]}},
    "published": [{"host_port": 1, "port": 2}],
    "lost_records": 0,
    "used": {"cpu_seconds": 1.0, "memory": 1, "pids": 1, "disk": 1},
}
END = {"time": TIME, "ended_by": "exit", "exit_code": 0, "sent": 1, "received": 1, "guest_answers": True}
FROM_RUNNER = {
    "Hello": {"version": 1, "release": "0.2.0", "pid": 2, "activity": [ACTIVITY], "sealed": "x"},
    "Ended": {"state": STATE, **END},
    "Destroyed": {},
    "Progress": {"state": STATE, "alerts": [ALERT]},
    "NetworkDecided": {"activity": ACTIVITY},
    "Ask": {"question": ["host", "a.test:443", "", "why", "covers", {"allow": ["a.test"]}, "network"]},
    "ReadSecret": {"name": "KEY", "refused": None},
    "FindDefaultIndex": {"tool": "pip"},
    "LookUp": {"host": "a.test"},
    "InspectPush": {"push": 1, "start": 0, "commands": [["refs/heads/a", "0" * 40, "1" * 40]]},
    "KeepReserve": {},
}
FROM_DAEMON = {
    "Export": {},
    "Finish": {"result": {"name": "t"}},
    "Stop": {"why": "stop"},
    "Grant": {"table": "network", "entries": {"allow": ["a.test"]}},
    "RaiseAlert": {"kind": "protected", "subject": "s", "detail": "d"},
    "Waiting": {"waiting": True, "ring": False},
    "Attach": {"terminal": {"streams": [0], "raw": True, "rows": 1, "columns": 1}, "unread": "eA=="},
    "ServeExec": {"watching": True, "unread": ""},
    "WatchScreen": {"unread": ""},
    "GuestRequest": {"request": {"op": "export"}, "changed": None},
    "Publish": {"ports": "1:2", "remove": False},
    "TakeSample": {"fresh": False},
    "ListRemoteTips": {"push": 1},
    "FetchFromRemote": {"push": 1, "wants": [], "haves": []},
}


def has_all_of(old, new):
    if isinstance(old, dict):
        return all(key in new and has_all_of(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) <= len(new) and all(map(has_all_of, old, new))
    return old == new


@pytest.mark.parametrize(("kinds", "lines"), [(runner.FromRunner, FROM_RUNNER), (runner.FromDaemon, FROM_DAEMON)])
def test_each_message_of_version_1_is_read_and_written_as_it_was(kinds, lines):
    for name, fields in lines.items():
        old = {"type": name, **fields}
        assert has_all_of(old, msgspec.to_builtins(msgspec.convert(old, kinds))), name
