"""Tokens are counted, and a budget holds, whatever the task sends."""

import json
import re
import sys
from pathlib import Path

import pytest

from support.metered_model import PRICES, TOKENS, MeteredModel
from support.servers import API
from support.user import wait_for

# `ask PATH JSON [OPTIONS OF curl]`
SHELL = f"""
ask() {{
    path=$1 body=$2; shift 2
    curl -sN -H "Authorization: Bearer $API_KEY" -H Content-Type:application/json --data-binary "$body" "$@" "https://{API}$path"
}}
chat() {{ ask /v1/messages '{{"model": "mock", "max_tokens": 2000, "stream": true'"$1"'}}' -w ' %{{http_code}}\\n'; }}
"""
WEBSOCKET = f"""
import json, os, sys
from websockets.sync.client import connect
key = {{"Authorization": "Bearer " + os.environ["API_KEY"]}}
with connect("wss://{API}/v1/responses", additional_headers=key) as ws:
    for word in sys.argv[1:]:
        ws.send(json.dumps({{"type": "response.create", "model": "mock", "hold": word == "cut"}}))
        while (event := json.loads(ws.recv()))["type"] not in ("response.completed", "error"):
            if word == "cut":
                print("cut", flush=True)
                os._exit(0)
        print(event["type"], event.get("status"), flush=True)
"""


@pytest.fixture
def model(user, network):
    network(model := MeteredModel())
    user.defaults(f'{PRICES}\n[network]\nunknown = "deny"\npresets = []\n')
    yield model
    model.release.set()


def times(count):
    return {kind: count * number for kind, number in TOKENS.items()}


def websocket_client(user):
    user.add_to_path(Path(sys.executable).parent)
    user.commit({"ws.py": WEBSOCKET})


def shell(user, name, script, **options):
    return user.ag("exec", name, "--", "sh", "-c", SHELL + script, **options).stdout


def start_shell(user, name, script):
    return user.start("exec", name, "--", "sh", "-c", SHELL + script)


def test_the_counts_are_the_servers_for_each_api_and_each_version_of_http(user, model):
    websocket_client(user)
    plain, stream = '{"model": "mock"}', '{"model": "mock", "stream": true}'
    gemini = ("generateContent", "streamGenerateContent", "streamGenerateContent?alt=sse")
    bedrock = ("invoke", "invoke-with-response-stream", "converse", "converse-stream")
    asked = [
        *((f"/v1/{api}", body) for api in ("messages", "responses", "chat/completions") for body in (plain, stream)),
        ("/v1/chat/completions", '{"model": "mock", "stream": true, "stream_options": {"include_usage": true}}'),
        *((f"/v1beta/models/mock:{verb}", "{}") for verb in gemini),
        *((f"/model/mock%3A0/{verb}", "{}") for verb in bedrock),
        ("/v1/projects/p/locations/l/publishers/anthropic/models/mock@1:streamRawPredict", '{"stream": true}'),
        ("/gateway//Messages/../messages", plain),
    ]
    lines = [f"ask '{path}' '{body}' --path-as-is $version >> out" for path, body in asked]
    lines.append(f"echo '{stream}' | gzip | ask /v1/chat/completions @- $version -H Content-Encoding:gzip >> out")
    lines.append(f"ask /v1/messages '{plain}' --http1.1 -H Upgrade:websocket >> out")
    script = "\n".join([SHELL, "for version in --http1.1 --http2; do", *lines, "done", "python ws.py 1 2"])

    done = user.ag("run", "--name", "t", "--", "sh", "-ec", script + "; grep -ac '\"choices\": \\[\\]' out; rm out")

    task, count = user.show("t"), 2 * len(lines) + 2
    assert len(model.requests) == count
    assert (task["tokens"], task["cost"]) == (times(count), count)
    assert done.stdout.split()[-1] == "2", "only a client that asks for the chunk with the usage gets it"
    assert f"cost: ${count}.00; {count},000 input, {5 * count},000 cache read" in " ".join(done.stderr.split())
    assert f"${count}.00" in user.ag("ls").stdout
    assert "mock: $34.00; 34 requests; 34,000 input" in user.ag("show", "t").stdout
    assert [one["cost"] for one in user.audit(event="usage")] == [1] * count


def test_a_budget_holds_against_parallel_requests_and_cut_streams_and_outlasts_a_restart_and_a_resume(user, model):
    user.background("echo ready; exec sleep 600", "--budget", "2.5")
    for number, version in enumerate(("--http1.1", "--http2"), 1):
        model.release.clear()
        body = '{"model": "mock", "stream": true, "hold": true}'
        first = shell(
            user,
            "t",
            f"mkfifo /tmp/{number}; (ask /v1/messages '{body}' {version} > /tmp/{number}) & head -1 /tmp/{number}; "
            "kill $(grep -l '^curl' /proc/[0-9]*/comm | cut -d/ -f3); wait",
        )
        assert first == "event: message_start\n", "the stream's start comes before its end exists"
        model.release.set()
        wait_for(lambda number=number: user.show("t")["tokens"] == times(number))
    user.ag("daemon", "restart")

    flood = start_shell(user, "t", "for i in 1 2 3 4 5 6; do chat | tail -c 4 & done; wait")
    asked = user.asked()
    assert (asked["kind"], asked["subject"]) == ("budget", "raise the budget from $2.50 to $5.50")
    assert len(model.requests) == 3
    user.ag("approve", asked["id"])
    asked = wait_for(lambda: next((one for one in user.approvals() if "from $5.50" in one["subject"]), None))
    user.ag("deny", asked["id"])
    assert sorted(flood.communicate()[0].split()) == [b"200"] * 4 + [b"400"] * 2
    refusal = shell(user, "t", 'ask /v1/messages \'{"model": "mock"}\' -i')
    assert "x-should-retry: false" in refusal.lower()
    message = json.loads(refusal.splitlines()[-1])["error"]["message"]
    assert message.startswith("agentguard: this task has spent $6.00 of its budget of $5.50, and the user said no.")
    assert "has spent $6.00" in user.ag("stop", "t").stderr

    resumed = user.start("resume", "t", "--", "sh", "-c", SHELL + "chat")
    user.ag("deny", user.asked()["id"])
    assert resumed.communicate()[0].endswith(b" 400\n")
    assert user.ag("resume", "--budget", "7", "t", "--", "sh", "-c", SHELL + "chat").stdout.endswith(" 200\n")
    task = user.show("t")
    assert (len(model.requests), task["cost"], task["budget"], task["tokens"]) == (7, 7, 7, times(7))


def test_a_group_shares_its_budget_and_remembers_a_removed_task(user, model):
    for name, flags in (("a", ["--group-budget", "3"]), ("b", [])):
        user.background("echo ready; exec sleep 600", "--group", "g", *flags, name=name)
    user.task(SHELL + "chat", "--group", "g", name="gone")
    user.ag("rm", "gone")
    refused = user.ag("run", "--group", "g", "--group-budget", "9", "true", status=125)
    assert "the group g has a budget of $3.00" in refused.stderr

    floods = [start_shell(user, name, "for i in 1 2 3; do chat | tail -c 4 & done; wait") for name in "ab"]
    wait_for(lambda: len(user.approvals()) == 2)
    assert len(model.requests) == 3
    assert {one["subject"] for one in user.approvals()} == {"raise the budget of the group g from $3.00 to $6.00"}
    user.ag("approve", user.approvals()[0]["id"])
    user.ag("deny", wait_for(lambda: [one for one in user.approvals() if "from $6.00" in one["subject"]])[0]["id"])

    assert sorted(b"".join(one.communicate()[0] for one in floods).split()) == [b"200"] * 5 + [b"400"]
    assert "The group g: 2 tasks, $6.00 of $6.00" in user.ag("ls", "--group", "g").stdout
    assert user.ag("ls", "--group", "other", "--json").stdout.strip() == "[]"


@pytest.mark.slow
def test_a_websocket_is_held_at_each_request_and_cannot_be_cut(user, model):
    websocket_client(user)
    user.background("echo ready; exec sleep 600", "--budget", "2")
    assert shell(user, "t", "python ws.py cut") == "cut\n"
    model.release.set()
    wait_for(lambda: user.show("t")["tokens"] == times(1))

    client = start_shell(user, "t", "python ws.py 1 2")
    user.ag("deny", user.asked()["id"])

    assert client.communicate()[0] == b"response.completed None\nerror 400\n"
    assert (len(model.requests), user.show("t")["cost"]) == (2, 2)


def test_the_table_prices_a_model_and_a_budget_asks_about_what_has_no_price(user, model):
    user.background("echo ready; exec sleep 600", "--budget", "50")
    shell(user, "t", """ask /v1/responses '{"model": "gpt-4o-2024-08-06"}'""")
    assert wait_for(lambda: user.show("t")["cost"]) == pytest.approx((1000 * 2.5 + 5000 * 1.25 + 200 * 10) / 1e6)

    batch = start_shell(user, "t", "ask /v1/messages/batches {}")
    asked = user.asked()
    assert asked["subject"] == f"the API messages/batches of {API}, which has no price"
    user.ag("deny", asked["id"])
    assert b"has no price that the budget could count" in batch.communicate()[0]
    assert len(model.requests) == 1

    model.rejects_stream_options = True
    local = start_shell(user, "t", """ask /v1/chat/completions '{"model": "my-own", "stream": true}'""")
    asked = user.asked()
    assert asked["subject"] == "the model my-own, which has no price"
    user.ag("approve", asked["id"])
    assert b"[DONE]" in local.communicate()[0]
    task = json.loads(user.ag("stop", "t", "--json").stdout)
    assert task["cost"] is None
    assert [(one["model"], one["cost"], one["estimated"]) for one in task["models"]][1] == ("my-own", None, 1)
    assert re.search(r"~\$0.010\d\+ of \$50.00", user.ag("ls").stdout)
