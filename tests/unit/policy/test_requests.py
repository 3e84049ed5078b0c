"""Decide on a request by its method, path and address."""

import msgspec
import pytest

from agentguard.policy.hosts import Target, parse_target
from agentguard.policy.network import NetworkRules, is_public
from agentguard.policy.requests import RequestFacts
from agentguard.policy.schema import NetworkPolicy

RULES = [
    {"host": "a.test", "path": "/admin/**", "action": "deny"},
    {"host": "a.test", "methods": ["DELETE"], "action": "ask"},
    {"host": "a.test", "methods": ["GET"], "path": "/public/**", "action": "allow"},
]


def rules(**network):
    return NetworkRules(msgspec.convert({"unknown": "deny", **network}, NetworkPolicy), {})


def action(path, *methods, **network):
    return (
        rules(rules=RULES, **network)
        .request(RequestFacts(Target("a.test", 443), True, methods or ("GET",), path))
        .action
    )


@pytest.mark.parametrize(
    "path",
    [
        "/admin", "/admin/", "/admin/x", "//admin/x", "/./admin/x", "/public/../admin/x", "/%61dmin/x", "/ADMIN/x",
        "/public/%2e%2e/admin", "/public/..%2fadmin", "/public/%252e%252e/admin", "/admin;x=1/y", "/admin%00/x",
        "/public/..;/admin", "/public\\..\\admin", "/admin/../public/x",
    ],
)  # fmt: skip
def test_no_spelling_of_a_path_gets_past_a_rule(path):
    assert action(path, allow=["a.test"]) == action(path) == "deny"


def test_the_first_match_wins_and_the_rest_goes_by_the_host():
    assert [action("/public/a%20b"), action("/administrators"), action("/x", "DELETE")] == ["allow", "deny", "ask"]
    assert [action("/administrators", allow=["a.test"]), action("/admin", "DELETE")] == ["allow", "deny"]
    assert action("/public/x", "GET", "DELETE") == "ask"


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.169.254",
        "100.100.100.200", "168.63.129.16", "192.0.0.192", "224.0.0.1", "255.255.255.255",
        "::", "::1", "fe80::1", "fd00:ec2::254", "ff02::1",
        "::ffff:127.0.0.1", "::ffff:a9fe:a9fe", "::127.0.0.1", "64:ff9b::a9fe:a9fe", "2002:7f00:1::", "2001::1",
    ],
)  # fmt: skip
def test_private_addresses_need_to_be_named(address):
    target = parse_target(f"[{address}]:80" if ":" in address else f"{address}:80")
    assert not is_public(address)
    assert rules(unknown="ask").connection(target).action == "deny"
    assert not rules(allow=["*"]).route(target).named
    assert rules(allow=[str(target)]).route(target).named
