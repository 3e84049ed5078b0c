"""Request rules, the presets and levels made of them, and the decisions on addresses."""

import json

import msgspec
import pytest

from agentguard.policy.hosts import Target, parse_target
from agentguard.policy.network import NetworkRules, is_public
from agentguard.policy.requests import RequestFacts
from agentguard.policy.schema import NetworkPolicy

from support.servers import OTHER
from support.shell import Shell
from support.user import secret, write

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


@pytest.mark.parametrize("address", ["93.184.215.14", "2606:2800:21f:cb07::1", "::ffff:93.184.215.14"])
def test_public_addresses(address):
    assert is_public(address)


@pytest.mark.parametrize(
    "host", ["2130706433", "0x7f000001", "0177.0.0.1", "127.1", "0x7f.0.0.1", "127.0.0.0x1", "\uff11.0.0.1", "[::1%lo]"]
)
def test_other_spellings_of_an_address_are_no_host(host):
    with pytest.raises(ValueError):
        parse_target(f"{host}:80")


def test_rules_hold_for_a_real_client_also_when_it_disguises_its_method(user, network):
    server = network(more=f'rules = [{{ host = "{OTHER}", methods = ["DELETE"], path = "/r/**", action = "deny" }}]')
    shell = Shell(user)
    for status, flags, path in (
        (0, "-X DELETE", "other"),
        (0, "", "r/a"),
        (22, "-X DELETE", "r/a"),
        (22, "-X DELETE --noproxy '*'", "other/../r/a"),
        (22, "-H 'X-HTTP-Method-Override: DELETE'", "r/a"),
        (22, "-d x", "r/a?_method=delete"),
    ):
        for scheme in ("https", "http"):
            assert shell.run(f"curl -fsS --path-as-is {flags} '{scheme}://{OTHER}/{path}'")[0] == status
    assert f"DELETE https://{OTHER}/r/a" in shell.end()
    assert [request.path for request in server.requests] == ["/other"] * 2 + ["/r/a"] * 2


def test_explain_names_the_rule_and_its_file(user):
    user.config('[network]\nallow = ["b.test"]\nrules = [{ host = "b.test", path = "/admin/**", action = "deny" }]')
    explained = json.loads(user.ag("policy", "explain", "https://B.test./x/../admin/y?k=1", "--json").stdout)
    assert (explained["request"], explained["action"]) == ("GET https://b.test/admin/y", "deny")
    assert '"/admin/**"' in explained["reason"]
    assert explained["origin"].endswith("config.toml")
    assert "network.allow has b.test" in user.ag("policy", "explain", "b.test/x").stdout
    assert "--allow c.test" in user.ag("policy", "explain", "c.test").stdout
    assert "not a URL" in user.ag("policy", "explain", "https://a b/", status=125).stderr


def test_the_github_preset_reads_freely_and_asks_for_writes(user, serve, certificates):
    server = serve(tls=certificates)
    write(user.home / "bin/gh", f"#!/bin/sh\necho {(token := secret())}\n", 0o755)
    user.env["PATH"] += f":{user.home}/bin"
    user.add_to_path(user.home / "bin")
    user.config(f'network.extra_ca = ["{certificates.ca}"]\nnetwork.resolve."api.github.com:443" = "{server.address}"')
    api = 'curl -fsS -H "Authorization: token $GH_TOKEN" https://api.github.com'
    shell = Shell(user, "--preset=github")
    assert shell.run(f"{api}/user")[0] == shell.run(f"""{api}/graphql --json '{{"query": "{{ a }}"}}'""")[0] == 0
    for writing in ("/gists -d x", """/graphql --json '{"query": "mutation { a }"}'"""):
        shell.begin(api + writing)
        user.ag("deny", user.asked()["id"])
        assert shell.result()[0] == 22
    shell.end()
    assert [request.headers["Authorization"] for request in server.requests] == [f"token {token}"] * 2


def test_readonly_keeps_no_write_and_has_no_network(user, network):
    server = network()
    script = f"echo x > new; git add new; git commit -qm new; curl -fs https://{OTHER}/ || echo refused"
    assert user.inside(script, "--profile=readonly", "--name=looked", f"--allow={OTHER}") == "refused"
    assert (server.connections, user.branches()) == (0, [])
    assert "nothing of looked was kept" in user.ag("resume", "looked", status=125).stderr
    assert user.inside(script, "--name=t") == "hello from the server"
    assert user.branches() == ["agentguard/t"]
