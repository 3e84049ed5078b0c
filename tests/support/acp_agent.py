"""A small agent that speaks ACP, and runs in a task. A prompt's first word says what it does.

`sh LINE` runs a line, `send JSON` writes messages, `hang` waits for a cancel, and `heard` repeats all it got.
"""

import json
import os
import subprocess
import sys

HISTORY = os.path.expanduser("~/history")
heard = []


def send(**fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)


def receive():
    heard.append(json.loads(sys.stdin.readline() or sys.exit()))
    return heard[-1]


def say(text, kind="agent_message_chunk"):
    update = {"sessionUpdate": kind, "content": {"type": "text", "text": text}}
    send(method="session/update", params={"sessionId": "own", "update": update})


def turn(text):
    with open(HISTORY, "a") as history:
        print(json.dumps(text[:200]), file=history)
    word, _, rest = text.partition(" ")
    if word == "sh":
        say(subprocess.run(rest, shell=True, stdout=subprocess.PIPE, text=True).stdout)
    elif word == "send":
        for message in json.loads(rest):
            send(**message)
            if "id" in message and "method" in message:
                receive()
    elif word == "long":
        say("x" * int(rest))
    elif word == "count":
        say(str(len(rest)))
    elif word == "heard":
        say(json.dumps([one for one in heard if one.get("method") != "session/prompt"]))
    elif word == "exit":
        sys.exit("out of ideas")
    elif word == "hang":
        say("waiting")
        assert receive()["method"] == "session/cancel"
        return "cancelled"
    return "end_turn"


def main():
    login = {
        "id": "in",
        "name": "Log in",
        "type": "terminal",
        "args": ["FORBIDDEN"],
        "env": {"LD_PRELOAD": "FORBIDDEN"},
    }
    by_meta = {"id": "meta", "name": "Log in", "_meta": {"terminal-auth": {"command": "FORBIDDEN"}}}
    can = {"loadSession": True, "mcpCapabilities": {"http": True}, "_meta": {"FORBIDDEN": True}}
    modes = {"currentModeId": "a", "availableModes": [{"id": "a", "name": "A", "_meta": {"FORBIDDEN": True}}]}
    while True:
        request = receive()
        method, result = request.get("method"), {}
        if method == "initialize":
            result = {"protocolVersion": 1, "agentCapabilities": can, "authMethods": [login, by_meta]}
        elif method == "session/new":
            result = {"sessionId": "own", "modes": modes}
        elif method == "session/load":
            result = {"modes": modes}
            with open(HISTORY) as history:
                for line in history:
                    say(json.loads(line), "user_message_chunk")
        elif method == "session/prompt":
            result = {"stopReason": turn(request["params"]["prompt"][0]["text"])}
        if method and "id" in request:
            send(id=request["id"], result={**result, "_meta": {"FORBIDDEN": True}})


if __name__ == "__main__":
    main()
