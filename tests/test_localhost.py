"""A sandbox's servers on the host's loopback, and the host's inside a sandbox."""

import json
import socket
from urllib.request import ProxyHandler, build_opener

import pytest

from support.user import wait_for

SERVE = """
echo $AGENTGUARD_TASK > who
python3 -m http.server --bind {} 3000 >/dev/null 2>&1 &
until curl -fs localhost:3000/who; do sleep 0.05; done; echo ready; wait
"""


def who(port):
    return build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/who").read().decode().strip()


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_two_tasks_serve_on_the_same_port_and_both_are_published(user):
    for name, address in (("one", "127.0.0.1"), ("two", "0.0.0.0")):
        user.background(SERVE.format(address), "--publish=3000", name=name)
    (one,), (two,) = (user.show(name)["published"] for name in ("one", "two"))
    assert one == {"host_port": 3000, "port": 3000}
    assert (who(3000), who(two["host_port"])) == ("one", "two")
    assert "it is in use" in user.ag("run", "--publish=3000:3000", "true", status=125).stderr
    user.ag("stop", "one")
    assert (is_closed(3000), user.show("one")["published"]) == (True, [])


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_port_is_published_and_taken_off_while_the_task_runs(user, address):
    user.background(SERVE.format(address))
    assert is_closed(3000)
    user.ag("publish", "t", "0:3000")
    port = json.loads(user.ag("show", "t", "--json").stdout)["published"][0]["host_port"]
    assert who(port) == "t"
    user.ag("publish", "t", "3000", "--remove")
    wait_for(lambda: is_closed(port))
    assert "names no port" in user.ag("publish", "t", "web", status=125).stderr


def test_one_service_of_the_host_is_granted_and_no_other(user, serve):
    granted, other = serve(), serve()
    get = "curl -fs {0} localhost:{1} || echo refused; curl -fs {0} 127.0.0.1:{1} || echo refused"
    assert user.inside(get.format("", granted.port)).split() == ["refused"] * 2
    allow = f"--allow=localhost:{granted.port}"
    assert user.inside(get.format("", granted.port), allow).splitlines() == ["hello from the server"] * 2
    for flags in ("", "--noproxy ''"):
        assert user.inside(get.format(flags, other.port), allow).split() == ["refused"] * 2
    assert (granted.connections, other.connections) == (2, 0)
