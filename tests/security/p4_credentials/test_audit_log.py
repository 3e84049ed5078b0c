"""The audit log: what it has, what it never has, and what `verify` finds."""

import json
import socket

import pytest

from support.runners import kill_all, kill_daemon
from support.servers import API, BEARER, OTHER
from support.shell import Shell
from support.user import QUIET_DEFAULTS, secret, wait_for


def test_a_tasks_whole_story_is_there_without_secrets_and_outlives_it(user, network):
    network(more=f'rules = [{{ host = "{API}", methods = ["DELETE"], action = "ask" }}]\n[env.set]\nOWN = "unmanaged"')
    query = secret()
    user.defaults(f'setup = ": https://u:{query}@a.test/"\n{QUIET_DEFAULTS}')
    shell = Shell(user)
    shell.begin(f"curl -fsS {BEARER} -X DELETE https://{API}/thing?k={query} && curl -fsS https://u:{query}@{OTHER}/")
    user.ag("approve", user.asked()["id"])
    assert shell.result()[0] == 0
    shell.run("curl -s http://unknown.test/; echo x > .envrc")
    shell.end()
    user.ag("release", "t", ".envrc", "--yes")
    user.ag("merge", "t")
    user.ag("rm", "t")
    records = user.audit()
    last = {record["event"]: record for record in records}
    events = [record["event"] for record in records]
    assert (events[0], events[-4:]) == ("start", ["exit", "release", "merge", "removed"])
    assert (last["start"]["command"], last["start"]["base"]) == (["sh"], user.git("rev-parse", "HEAD~"))
    assert (last["start"]["policy"]["network"]["allow"], len(last["start"]["policy_hash"])) == (["*.example.test"], 64)
    assert (last["credential"]["name"], last["credential"]["request"]) == ("API_KEY", f"DELETE https://{API}/thing")
    assert (last["answered"]["allowed"], last["answered"]["by"].partition(",")[0]) == (True, "the command line")
    decided = [(one["host"], one["port"], one["action"]) for one in records if one["event"] == "connection"]
    assert decided == [(API, 443, "allow"), (OTHER, 443, "allow"), ("unknown.test", 80, "deny")]
    for way in ("sent", "received"):
        assert sum(one[way] for one in records if one["event"] == "traffic") == last["exit"][way] > 0
    assert (last["exit"]["held"], list(last["release"]["content"])) == ([".envrc"], [".envrc"])
    (log,) = user.data.glob("audit/*")
    for hidden in (query, user.env["API_KEY"], "unmanaged"):
        assert hidden not in log.read_text()
    timeline = user.ag("audit", "show", "t").stdout
    assert ("unreadable" in timeline, len(timeline.splitlines()) > len(records)) == (False, True)
    assert "  connection  unknown.test:80  REFUSED: it is not an allowed host\n" in timeline
    assert f"ok  t  {len(records)} records" in user.ag("audit", "verify").stdout


def test_no_value_of_env_set_is_in_any_record(user, network):
    values = {
        "TOKEN": "plain-CANARY",
        "WORDS": "CANARY with 'spaces' & more",
        "HOOK": "https://u:p@hook.test/CANARY/path?k=v",
        "PIN": "CANARY",
        "LONG": "xCANARY" + "x" * 600,
        "CI": "1",
    }
    settings = "".join(f'{name} = "{value}"\n' for name, value in values.items())
    rules = f'rules = [{{ host = "{API}", action = "allow" }}]'
    network(more=f'{rules}\n[commands]\ndeny = ["id *"]\n[env.set]\n{settings}')
    user.background(f"""
        /bin/echo plain-CANARY --key=$TOKEN $WORDS "$WORDS" "$HOOK" $PIN $CI
        /bin/echo $(printf %8170s | tr ' ' a) $LONG; id $TOKEN || true
        curl -s https://{API}/$TOKEN https://{API}/$LONG "https://{API}/CANARY%20with%20%27spaces%27%20%26%20more"
        mkdir $TOKEN; touch $TOKEN/.envrc; echo ready; sleep 600
    """)
    user.ag("exec", "t", "--", "echo", values["TOKEN"], values["HOOK"])
    user.ag("stop", "t")
    user.ag("daemon", "stop")
    user.ag("release", "t", values["TOKEN"], "--yes")
    (log,) = user.data.glob("audit/*")
    assert [line[-300:] for line in log.read_text().splitlines() if "CANARY" in line] == []
    echoed = next(one["argv"] for one in user.audit(event="command") if one["argv"][0] == "/bin/echo")
    assert echoed[1:] == ["${TOKEN}", "--key=${TOKEN}", "${WORDS}", "${WORDS}", "${HOOK}", "${PIN}", "1"]
    assert {"alert", "request", "exec", "exit", "release"} <= {one["event"] for one in user.audit()}
    user.ag("audit", "verify")


def test_verify_uses_the_head_in_the_database_also_after_the_task_went_on(user):
    user.task("/bin/true")
    (log,) = user.data.glob("audit/*")
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:-1]))
    assert "record 4 is missing at the end" in user.ag("audit", "verify", status=1).stdout
    user.ag("resume", "t")
    assert "record 4 is missing" in user.ag("audit", "verify", "t", status=1).stdout
    log.rename(log.with_name("other.0.jsonl"))
    logs = json.loads(user.ag("audit", "verify", "--json", status=1).stdout)["logs"]
    assert [(one["task"], one["findings"][-1]["kind"]) for one in logs] == [("t", "missing"), ("other", "unknown")]


@pytest.mark.slow
def test_a_killed_daemon_leaves_a_log_that_holds(user):
    user.background("echo ready; while :; do /bin/true; done")
    for _ in range(3):
        kill_daemon(user)
        user.ag("ls")
    kill_all(user, "t")
    user.wait("t")
    assert wait_for(lambda: user.audit("t", "exit"))[0]["ended_by"] == "crash"
    user.ag("audit", "verify")


def test_a_name_that_is_used_again_has_a_log_of_its_own_until_that_is_deleted(user):
    for _ in range(2):
        user.task("true", name="t")
        user.ag("rm", "t")
    user.task("true", name="t")
    assert len(user.audit("t", "start")) == 1
    assert user.ag("audit", "show", "--all", "t").stdout.count("  start  ") == 3
    assert "deleted 2 logs" in user.ag("audit", "rm", "t").stderr
    assert "still exists" in user.ag("audit", "rm", "t", status=125).stderr
    assert "1 log checked, none changed" in user.ag("audit", "verify").stdout


@pytest.mark.parametrize(("kind", "before"), [("journald", b"\nMESSAGE="), ("syslog", b"<14>agentguard: ")])
def test_each_record_is_copied_as_it_is_written_also_to_a_slow_receiver(user, kind, before):
    user.config(f'audit = {{ copy = "{kind}", socket = "{user.place}/log" }}')
    assert f"cannot copy the audit log to {kind}" in user.ag("run", "true", status=125).stderr
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind(f"{user.place}/log")
        receiver.settimeout(30)
        user.task("for n in $(seq 50); do /bin/true; done")
        records = user.audit()
        assert [json.loads(receiver.recv(1 << 20).partition(before)[2]) for _ in records] == records
        user.background("echo ready; while :; do sleep 0.1; done", name="later")
    wait_for(lambda: ("audit", kind) in user.alerts("later"))
