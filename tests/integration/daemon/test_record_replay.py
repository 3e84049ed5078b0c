"""`--record` and `--replay`."""

import gzip
import json
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import wsproto

from support.accounts import ChatGpt, Claude, reply_json
from support.agents import CLAUDE, CODEX, COMMIT, each_of, install, put_on_path, route
from support.model import DONE, Model
from support.servers import API, BEARER, OTHER
from support.user import secret, write

RECORD, REPLAY = ("--record", "../run.jsonl"), ("--replay", "../run.jsonl")
LOUD_COMMIT = f"{COMMIT.replace('-qm', '-m')} && date && ls -l && git log"


def lines(user):
    return [json.loads(line) for line in (user.home / "run.jsonl").read_text().splitlines()]


def go_offline(user, server, *variables):
    server.close()
    for name in variables:
        del user.env[name]


def websocket(exchange, answer):
    """Serve one. `answer` gives the messages that follow each of the client's."""
    server = wsproto.WSConnection(wsproto.ConnectionType.SERVER)
    server.initiate_upgrade_connection([(k.encode(), v.encode()) for k, v in exchange.headers.items()], exchange.path)
    exchange.close_connection, parts = True, []
    while True:
        for event in server.events():
            replies = []
            if isinstance(event, wsproto.events.Request):
                replies = [wsproto.events.AcceptConnection()]
            elif isinstance(event, wsproto.events.Message):
                parts.append(event.data)
                if event.message_finished:
                    replies, parts = map(wsproto.events.Message, answer(parts[0][:0].join(parts))), []
            elif isinstance(event, wsproto.events.Ping | wsproto.events.CloseConnection):
                replies = [event.response()]
            exchange.wfile.write(b"".join(map(server.send, replies)))
        if server.state == wsproto.connection.ConnectionState.CLOSED or not (data := exchange.rfile.read1()):
            return
        server.receive_data(data)


def record_and_replay(user, agent, server, forget):
    command = (*agent.start, *agent.one_shot, "Do the work")
    assert DONE in user.ag("run", "--name", "live", *RECORD, *command).stdout
    server.close()
    forget()
    time.sleep(1)  # so that the commit has another id
    done = user.ag("run", "--name", "played-again", *REPLAY, *command)
    assert DONE in done.stdout
    assert user.show("played-again")["refused"] == []
    live, again = (user.git("rev-parse", f"agentguard/{name}^{{tree}}") for name in ("live", "played-again"))
    assert live == again
    assert user.git("show", f"{again}:work.txt") == "by the agent"
    return (user.home / "run.jsonl").read_text()


@each_of([CLAUDE, CODEX])
@pytest.mark.sample(1)
def test_a_real_agents_run_is_replayed_to_the_same_tree_with_no_server_and_no_key(user, serve, certificates, agent):
    server, key = install(user, agent, serve(Model(LOUD_COMMIT), certificates), certificates)
    text = record_and_replay(user, agent, server, lambda: user.env.pop(agent.variable))
    assert key[-20:] not in text
    said = user.ag("run", *REPLAY, *agent.start, *agent.one_shot, "Do other work", status=1).stderr
    assert 'was "Do the work" and is now "Do other work"' in said


@pytest.mark.slow
def test_codex_with_a_subscription_is_replayed_over_its_websocket(user, serve, certificates):
    account = ChatGpt(model := Model(LOUD_COMMIT))

    def answer(text):
        events = model._responses(request := json.loads(text))
        return map(json.dumps, events[::2] if request.get("generate") is False else events)

    server = serve(lambda one: websocket(one, answer) if one.headers["Upgrade"] else account(one), certificates)
    put_on_path(user, CODEX)
    route(user, server, certificates, "chatgpt.com")
    tokens = account.issue()
    auth = {"tokens": {**tokens, "account_id": "account-1"}, "last_refresh": "2026-01-01T00:00:00Z"}
    file = write(user.home / ".codex/auth.json", json.dumps(auth))
    text = record_and_replay(user, CODEX, server, file.unlink)
    assert not any(token in text for token in tokens.values())
    assert "MESSAGE" in {line.get("method") for line in lines(user)}
    assert not [one for one in server.requests if one.command == "POST" and "responses" in one.path]


@pytest.mark.slow
def test_claude_with_a_subscription_is_replayed(user, serve, certificates):
    account = Claude(Model(LOUD_COMMIT))
    server, issued = serve(account, certificates), account.issue()
    put_on_path(user, CLAUDE)
    route(user, server, certificates, CLAUDE.host)
    tokens = {"accessToken": account.access, "refreshToken": account.refresh, "scopes": issued["scope"].split()}
    login = {"version": 1, "tokens": tokens | {"expiresAt": 2**42}, "obtained": 0}
    file = write(user.data / "logins/claude.json", json.dumps(login))
    assert account.access not in record_and_replay(user, CLAUDE, server, file.unlink)


def test_no_secret_is_in_the_file(user, network):
    cookie, bearer, issued, signature, password, own = (secret() for _ in range(6))

    def respond(exchange):
        echo = f"{exchange.headers} {exchange.read().decode()}"
        if exchange.path == "/token":
            headers = [("Set-Cookie", f"id={cookie}; Path=/"), ("Location", f"/a?X-Amz-Signature={signature}")]
            body = json.dumps({"access_token": issued, "cookie": cookie})
            exchange.reply(body, 200, [*headers, ("X-Auth-Token", issued), ("Content-Type", "application/json")])
        elif "gzip" in exchange.headers["Accept-Encoding"]:
            exchange.reply(gzip.compress(echo.encode()), 200, [("Content-Encoding", "gzip")])
        else:
            exchange.stream(bytes([byte]) for byte in echo.encode())

    server = network(respond)
    script = f"""
        curl -s {BEARER} -d "my key is $API_KEY" https://{API}/echo | grep -c "my key is $API_KEY"
        curl -s -d "user=ada&password={password}" https://{OTHER}/token; echo
        curl -s --compressed -H "Authorization: Bearer {bearer}" -H "X-Service-Secret: {own}" -b id={cookie} \\
            "https://{OTHER}/echo?api_key={signature}&page=2"
        echo "$API_KEY"
    """
    live = user.inside(script, *RECORD)
    assert all(value in live for value in (cookie, bearer, issued, own))
    recorded = lines(user)
    text = json.dumps(recorded) + "".join(line.get("text", "") for line in recorded)
    assert not any("base64" in line for line in recorded)
    assert "canary" not in text
    assert live.split()[-1] not in text
    assert [line.get("credentials") for line in recorded if line.get("is") == "request"] == [["API_KEY"], None, None]
    (start,) = user.audit(user.tasks()[0]["name"], "start")
    wanted = {"version": 1, "base": user.git("rev-parse", "HEAD"), "policy_hash": start["policy_hash"]}
    assert recorded[0].items() >= wanted.items()
    assert (user.home / "run.jsonl").stat().st_mode & 0o777 == 0o600
    go_offline(user, server, "API_KEY")
    assert user.inside(script, *REPLAY).startswith('1\n{"access_token": "~agentguard-hidden~"')


@pytest.mark.slow
def test_bodies_streams_and_repeats_come_back_and_nothing_reaches_a_server(user, network, serve):
    blob, seen, counter = os.urandom(300_000), threading.Event(), iter(range(100))

    def events():
        yield b"data: first\n\n"
        seen.wait(30)  # so a recording that held the first piece back would never end
        yield b"data: second\n\n" * seen.is_set()

    def respond(exchange):
        body = exchange.read()
        if exchange.path == "/events":
            return exchange.stream(events())
        if exchange.path == "/seen":
            seen.set()
        return exchange.reply({"/blob": blob, "/count": str(next(counter))}.get(exchange.path, body))

    server, local = network(respond), serve()
    script = f"""
        curl -sN https://{OTHER}/events | {{ read first; curl -s https://{OTHER}/seen; echo $first; cat; }}
        curl -s --noproxy '*' https://{OTHER}/blob > blob; cksum blob; curl -sI https://{OTHER}/blob | grep -i length
        curl -s --data-binary @blob -H Expect:100-continue http://{OTHER}/echo | cksum
        curl -s https://{OTHER}/count https://{OTHER}/count; curl -s -F file=@README https://{OTHER}/count
        curl -s http://localhost:{local.port}/
    """
    live = user.inside(script, *RECORD, "--allow", f"localhost:{local.port}")
    assert "data: second" in live
    before = (server.connections, len(server.requests), local.connections)
    user.config("")  # what was recorded needs no grant
    assert user.inside(script, *REPLAY, "--name", "t") == live
    assert (server.connections, len(server.requests), local.connections) == before
    (end,) = user.audit(event="replayed")
    assert (end["served"], end["missed"], end["unused"]) == (9, 0, 0)
    assert "another policy" in " ".join(user.show("t")["notices"])
    user.config(f'network.deny = ["{OTHER}"]')
    assert "network.deny" in user.inside(f"curl -s http://{OTHER}/echo", *REPLAY)


def test_a_request_that_was_not_recorded_fails_and_shows_how_it_differs(user, network):
    server = network(lambda exchange: reply_json(exchange, {"id": json.loads(exchange.read())["id"]}))

    def ask(text, path="/v1/ask"):
        body = f'{{\\"id\\": \\"$id\\", \\"at\\": $(date +%s%N), \\"items\\": [{{\\"text\\": \\"{text}\\"}}]}}'
        post = f'curl -s -w " %{{http_code}}\\n" -d "{body}" "https://{OTHER}{path}?t=$(date +%s%N)"'
        return f"id=$(cat /proc/sys/kernel/random/uuid); {post} | sed s/$id/own/;"

    user.inside(ask("one apple") + ask("two pears"), *RECORD)
    server.requests.clear()
    script = ask("two plums") + ask("two pears") + ask("two pears") + ask("one apple", "/v2/ask")
    done = user.ag("run", "--name", "t", *REPLAY, "sh", "-c", script)
    differs, served, again, elsewhere = done.stdout.replace("\n ", " ").splitlines()
    assert served == '{"id": "own"} 200'
    assert differs.endswith('body.items[0].text was "two pears" and is now "two plums". 400')
    assert "recorded only once" in again
    assert f'url was "https://{OTHER}/v1/ask" and is now "https://{OTHER}/v2/ask"' in elsewhere
    assert 'is now "two plums"' in done.stderr
    assert "plums" not in json.dumps(user.audit(event="request"))
    assert not server.requests


def test_a_websocket(user, network):
    server = network(lambda one: websocket(one, lambda said: [said, one.headers["Authorization"]]))
    user.add_to_path(Path(sys.executable).parent)
    source = f"""if True:
        import os, sys
        from websockets.sync.client import connect
        header = "Bearer " + os.environ["API_KEY"]
        with connect("wss://{API}/", additional_headers={{"Authorization": header}}) as socket:
            for message in ("é" * 100000, bytes(range(256)), sys.argv[1]):
                socket.send(message)
                assert (socket.recv(), socket.recv()) == (message, header)
            assert socket.ping().wait(20)
        print(socket.close_code)
    """
    assert user.ag("run", *RECORD, "python", "-c", source, "last").stdout == "1000\n"
    go_offline(user, server, "API_KEY")
    assert user.ag("run", *REPLAY, "python", "-c", source, "last").stdout == "1000\n"
    said = user.ag("run", *REPLAY, "python", "-c", source, "other", status=1).stderr
    assert "1008 (policy violation)" in said
    assert 'body was "last" and is now "other"' in said


def test_what_is_not_http_passes_unrecorded_and_both_runs_say_so(user, serve):
    server = serve()
    script = f"bash -c 'exec 3<>/dev/tcp/127.0.0.1/{server.port}; printf \"HELLO there you\\r\\n\\r\\n\" >&3; cat <&3'"
    flags = ("--allow", f"localhost:{server.port}", "--", "sh", "-c", script + " || true")
    done = user.ag("run", *RECORD, *flags)
    assert "400" in done.stdout
    assert f"localhost:{server.port}: it is not in the recording" in done.stderr
    done = user.ag("run", *REPLAY, *flags)
    assert (done.stdout, server.connections) == ("", 1)
    assert "lacks what was not HTTP" in done.stderr
    assert "only HTTP can be replayed" in done.stderr


def test_a_cut_file_replays_as_far_as_it_goes_and_a_bad_one_is_refused(user, network):
    network()
    script = f"curl -s https://{OTHER}/one https://{OTHER}/two"
    user.ag("run", *RECORD, "./missing", status=127)
    user.inside(script, *RECORD, "--rm")
    file = user.home / "run.jsonl"
    whole = file.read_text()
    assert "exists already" in user.ag("run", *RECORD, "true", status=125).stderr
    assert file.read_text() == whole
    file.write_text(whole[: whole.rindex("hello from")])
    user.commit({"later": ""})
    done = user.ag("run", "--rm", *REPLAY, "sh", "-c", script)
    assert done.stdout.startswith(f"hello from the server\nagentguard: GET https://{OTHER}/two is not in the recording")
    assert "is cut short" in done.stdout
    assert f"--from {user.git('rev-parse', 'HEAD~')}" in done.stderr
    for content, said in {
        whole[:30]: "cut within its first line",
        whole.replace('"version":1', '"version":2'): "Upgrade agentguard",
        whole.replace('"status":200', '"status":7', 1): "line 3 of",
        whole.replace(f"https://{OTHER}", "https://*", 1): "line 2 of",
    }.items():
        file.write_text(content)
        assert said in user.ag("run", *REPLAY, "true", status=125).stderr
    assert "no recording at" in user.ag("run", "--replay", "nowhere", "true", status=125).stderr
    assert "cannot record to" in user.ag("run", "--record", "no/where", "true", status=125).stderr
    assert "both" in user.ag("run", "--record", "new", *REPLAY, "true", status=125).stderr
    user.assert_nothing_left()


def test_tokens_in_a_fragment_a_form_and_any_json_are_hidden_and_an_id_in_a_path_counts(user, network):
    def respond(exchange):
        exchange.read()
        headers = [("Location", "/#access_token=hidden-in-a-fragment"), ("Content-Type", "application/vnd.api+json")]
        exchange.reply('{"access_token": "hidden-in-json"}', headers=headers)

    network(respond)
    post = f"curl -s -F password=hidden-in-a-form https://{OTHER}/comments/"
    assert "hidden-in-json" in user.inside(post + "1234567890", *RECORD)
    assert "hidden-in" not in (user.home / "run.jsonl").read_text()
    assert "access_token" in user.inside(post + "1234567890", *REPLAY)
    assert "not in the recording" in user.inside(post + "2999999999", *REPLAY)
