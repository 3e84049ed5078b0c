"""What the control socket answers to requests that are wrong."""

import json
import socket

from agentguard.daemon.api import dispatch  # noqa: F401 (it loads every kind of request)
from agentguard.protocol import control, daemon_requests, frames, policy_requests


def send(user, data):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(user.data / "control.sock"))
        connection.sendall(data)
        return json.loads(frames.BlockingChannel(connection.fileno()).receive()[1])


def request(op, **fields):
    return frames.message({"op": op, "protocol": frames.PROTOCOL, **fields})


def kinds(base=control.Request):
    for kind in base.__subclasses__():
        yield from [kind] if kind is not control.TaskRequest else []
        yield from kinds(kind)


def test_a_bad_request_is_told_what_is_wrong_and_every_kind_has_a_handler(user):
    user.ag("ls")
    for data, words in [
        (frames.frame(frames.MESSAGE, b"{"), "not JSON"),
        (frames.frame(frames.MESSAGE, b"[]"), "not an object"),
        (frames.frame(frames.STDIN, b""), "where a message was due"),
        (frames.HEADER.pack(frames.MESSAGE, 2**31), "over the limit"),
        (frames.message({}), "missing required field `op`"),
        (request(["list"]), "Expected `str`, got `array` - at `$.op`"),
        (request("lst\udcff"), "does not understand"),
        (frames.message({"op": "list", "protocol": 2}), "does not understand"),
        (request("show"), "missing required field `name`"),
        (request("remove", name="t", force="no"), "Expected `bool`, got `str` - at `$.force`"),
        (request("run", request={"cwd": "/", "env": {}, "argv": []}), "no command to run"),
        (request("show", name="caf\udce9", a_later_key=1), "no task named caf\udce9"),
    ]:
        assert words in send(user, data)["message"]
    for kind in kinds():
        if kind not in (daemon_requests.Shutdown, policy_requests.FollowAlerts):  # the second has nothing to say yet
            assert "does not understand" not in send(user, request(kind.__struct_config__.tag)).get("message", "")
