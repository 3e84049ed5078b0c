"""Which of a name's addresses are tried, and in which way. No private address is connected to."""

import socket

import msgspec
import pytest

from agentguard.policy.hosts import Target
from agentguard.policy.network import NetworkRules, is_public, private_address_refusal
from agentguard.policy.schema import NetworkPolicy
from agentguard.proxy import dial, limits

from support.servers import API

EVERYTHING = ("0.0.0.0/0", "::/0")


def answering(*addresses):
    async def resolver(host):
        return list(addresses)

    return resolver


def test_a_silent_address_does_not_keep_the_others_waiting(proxy_to, serve, certificates, closing, monkeypatch):
    monkeypatch.setattr(limits, "CONNECT_SECONDS", 3600)
    monkeypatch.setattr(limits, "CONNECTION_ATTEMPT_DELAY", 0.01)
    port, silent = serve(tls=certificates).port, [f"127.0.0.{last}" for last in range(2, 10)]
    for address in silent:  # with its backlog full, a listener drops each SYN
        closing(socket.create_server((address, port), backlog=0))
        closing(socket.create_connection((address, port)))
    proxy = proxy_to(f"named.test:{port}", resolver=answering(*silent, "127.0.0.1"))
    assert proxy.sh(f"curl -sS https://{API}/") == "hello from the server\n"
    monkeypatch.setattr(limits, "CONNECT_SECONDS", 0.05)
    assert "no answer in time" in proxy_to(f"named.test:{port}", resolver=answering(*silent)).sh(f"curl https://{API}/")


@pytest.mark.parametrize(
    ("address", "offered"),
    [
        ("198.19.0.5", "198.18.0.0/15"),
        ("100.96.3.4", "100.64.0.0/10"),
        ("10.1.2.3", "10.1.2.0/24"),
        ("64:ff9b::a01:203", "10.1.2.0/24"),
        ("fc00::5", "fc00::/64"),
    ],
)
def test_the_refusal_offers_a_range_that_admits_names_and_not_addresses(address, offered, monkeypatch):
    monkeypatch.setattr(dial, "is_own_address", lambda one: one == "10.1.2.1")
    name, rules = Target("index.test", 443), NetworkRules(NetworkPolicy(allow=("*",)), {})
    with pytest.raises(dial.PrivateAddressError) as refused:
        dial._public([address], rules.route(name))
    line = private_address_refusal(name, refused.value.addresses).fix.partition(": ")[2]
    assert line == f'network.public_ranges = ["{offered}"]'
    rules = NetworkRules(msgspec.toml.decode(line.removeprefix("network."), type=NetworkPolicy), {})
    assert dial._public(["10.1.2.1", "10.9.9.9", address], rules.route(name)) == [address]
    with pytest.raises(dial.PrivateAddressError):
        dial._public([address], rules.route(Target(address, 443)))


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "169.254.169.254", "100.100.100.200", "168.63.129.16", "192.0.0.192", "224.0.0.1"),
        *("::", "::1", "fe80::1", "fd00:ec2::254", "fd20:ce::254", "::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe"),
        *("64:ff9b:1::a9fe:a9fe", "2002:a9fe:a9fe::"),
    ],
)
def test_no_range_admits_this_machine_or_a_metadata_service(address):
    assert not is_public(address, EVERYTHING)
    assert "public_ranges" not in private_address_refusal(Target("index.test", 443), [address]).fix
