"""A sandbox's servers on the host's loopback, and the host's inside a sandbox."""

import json
import socket
from urllib.request import ProxyHandler, build_opener

import pytest

from support.backends import on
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


@on(["jail", "gvisor"])
@pytest.mark.sample(1)
def test_a_server_inside_is_reached_by_every_name_for_this_machine(user, backend, serve):
    outside = serve()  # on the same port of the host
    port = outside.port
    hosts = ("0.0.0.0", "[::]", "127.0.0.2", "app.localhost", "A.B.localhost.", "$(cat /etc/hostname)", "localhost")
    urls = " ".join(f'"http://{host}:{port}/README"' for host in hosts)
    said = user.task(f"""
        python3 -m http.server --bind 0.0.0.0 {port} >/dev/null 2>&1 &
        python3 -m http.server --bind 127.0.0.9 3000 >/dev/null 2>&1 &
        for at in localhost:{port} 127.0.0.9:3000; do
            until curl -so /dev/null --noproxy '*' $at; do sleep 0.1; done
        done
        for way in '' --proxytunnel; do curl -gfsS --noproxy '' $way {urls} http://127.0.0.9:3000/README; done
        python3 -c "from urllib.request import urlopen; print(urlopen('http://0.0.0.0:{port}/README').read().decode())"
    """)
    assert user.ag("logs", "t").stdout.split() == ["hello"] * (2 * len(hosts) + 3)
    assert (said["refused"], outside.connections) == ([], 0)


def test_with_no_server_inside_nobody_is_asked_or_advised_to_open_the_hosts_port_unawares(user, serve):
    user.defaults("network.presets = []\napprovals.timeout = '1s'")
    outside = serve()
    hosts = ("0.0.0.0", "[::]", "127.0.0.2", "app.localhost", "agentguard", "localhost")
    task = user.task("; ".join(f"curl -gs --noproxy '' http://{host}:{outside.port}/" for host in hosts))
    *others, named = (one["fix"] for one in task["refused"])
    assert len(others) == len(hosts) - 1 and not any("allow" in fix or "resolve" in fix for fix in others)
    assert f"--allow localhost:{outside.port}, which opens that port of the machine outside" in named
    assert (task["suggested"], user.audit(event="asked"), outside.connections) == ({}, [], 0)
