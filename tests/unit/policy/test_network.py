"""Decide on a host and an address."""

import pytest

from agentguard.policy.hosts import Target, parse_target
from agentguard.policy.network import NetworkRules, is_public
from agentguard.policy.schema import NetworkPolicy


@pytest.mark.parametrize("address", ["93.184.215.14", "2606:2800:21f:cb07::1", "::ffff:93.184.215.14"])
def test_public_addresses(address):
    assert is_public(address)


RULES = NetworkRules(
    NetworkPolicy(
        allow=("example.test", "*.wild.test", "db.test:5432", "[::1]:81"),
        deny=("bad.wild.test", "odd.wild.test:80"),
    ),
    {},
)


@pytest.mark.parametrize(
    ("target", "allowed"),
    [
        ("example.test:443", True),
        ("EXAMPLE.test.:80", True),
        ("example.test:22", False),
        ("sub.example.test:443", False),
        ("notexample.test:443", False),
        ("a.b.wild.test:443", True),
        ("wild.test:443", False),
        ("notwild.test:443", False),
        ("BAD.wild.test.:443", False),
        ("odd.wild.test:80", False),
        ("odd.wild.test:443", True),
        ("db.test:5432", True),
        ("db.test:443", False),
        ("[0:0::1]:81", True),
    ],
)
def test_decisions(target, allowed):
    assert (RULES.connection(parse_target(target)).action == "allow") == allowed


def test_an_empty_policy_allows_nothing():
    assert NetworkRules(NetworkPolicy(), {}).connection(Target("example.test", 443)).action == "ask"


@pytest.mark.parametrize(
    "address",
    ["127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.169.254", "100.100.100.200",
     "168.63.129.16", "192.0.0.192", "224.0.0.1", "255.255.255.255", "::", "::1", "fe80::1", "fd00:ec2::254",
     "ff02::1", "::ffff:127.0.0.1", "::10.0.0.1", "64:ff9b::a9fe:a9fe", "2002:7f00:1::"],
)  # fmt: skip
def test_private_and_metadata_addresses_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize(
    "address", ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]
)
def test_public_addresses_are(address):
    assert is_public(address)


def test_a_metadata_services_name_is_neither_asked_about_nor_offered():
    rules = NetworkRules(NetworkPolicy(unknown="ask"), {})
    assert rules.connection(Target("other.google.internal", 80)).action == "ask"
    verdict = rules.connection(parse_target("Metadata.Google.Internal.:80"))
    assert (verdict.action, verdict.fix) == ("deny", "")
