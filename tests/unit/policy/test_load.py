"""Loading policy, and its pure decisions."""

import base64
import random

import pytest

from agentguard.credentials.redaction import ResponseRedactor
from agentguard.errors import AgentGuardError
from agentguard.policy.hosts import Target, parse_target
from agentguard.policy.load import load
from agentguard.policy.network import NetworkRules, is_public
from agentguard.policy.schema import NetworkPolicy

from support.user import secret, write


@pytest.fixture
def policy(place):
    def policy(config="", command="true", profile=None, flags=None, repository=""):
        write(place / ".config/agentguard/config.toml", config)
        write(place / "repo/.agentguard.toml", repository)
        return load({"HOME": str(place)}, str(place / "repo"), command, profile, flags or {})

    return policy


@pytest.mark.parametrize(
    ("config", "message", "fix"),
    [
        ("[netwrok]", "unknown key netwrok", "key is network."),
        ("[network]\nAllow = []", "unknown key network.Allow", "key is network.allow."),
        ("allow = []", "unknown key allow", "key is network.allow."),
        ("[credentials.K]\nhost = []", "unknown key credentials.K.host", "key is credentials.K.hosts."),
        ("[limits]\nzzz = 1", "unknown key limits.zzz", "key is limits.timeout"),
        ('network.allow = "a.test"', "network.allow cannot be a string", "a list of strings"),
        ('network.allow = ["a.test", 1]', "network.allow[1] cannot be a number", "a string"),
        ("env.set.CI = true", "env.set.CI cannot be true or false", "in quotes"),
        ("network = 1", "network cannot be a number", "a table"),
        ('network.unknown = "allow"', 'network.unknown cannot be "allow"', '"ask" or "deny"'),
        ('network.deny = ["a.test/x"]', "network.deny[0]: 'a.test/x' is not valid", "no path"),
        ('network.allow = ["a.*.test"]', "'a.*.test' is not valid", "not a host name"),
        ('network.resolve = { "a.test" = "127.0.0.1:1" }', "network.resolve: 'a.test'", "needs a port"),
        ('filesystem.read = ["data"]', "filesystem.read[0]", "~/"),
        ('credentials.K = { hosts = ["a.test"] }', "credentials.K has no source", "env:K"),
        ('credentials.K = { hosts = ["*"] }', "credentials.K.hosts[0]", "Name the hosts"),
        ('agent.home."../x" = ""', "agent.home", "relative path"),
        ('filesystem.protect = ["*.{a,b}"]', "filesystem.protect[0]", "list each form"),
        ("version = 2", "format 2", "Upgrade"),
        ("\n[network\n", "line 2", "Correct"),
        (b"# ok\n# \xe9\n", "line 2 is not UTF-8", "UTF-8"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_fix(policy, place, config, message, fix):
    with pytest.raises(AgentGuardError) as caught:
        policy(config)
    assert caught.value.message.startswith(f"{place}/.config/agentguard/config.toml")
    assert message in caught.value.message
    assert fix in caught.value.fix


def test_a_secret_written_in_place_of_its_source_is_not_repeated(policy):
    key = secret()
    with pytest.raises(AgentGuardError, match=r"credentials\.K\.source") as caught:
        policy(f'credentials.K.source = "{key}"')
    assert key not in caught.value.message + caught.value.fix


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_bom_or_crlf_is_fine(policy, encoding, newline):
    text = '[env]\nset = { NAME = "Zoë" }\n'.replace("\n", newline)
    assert policy(text.encode(encoding)).policy.env.set == {"NAME": "Zoë"}


def test_layers_merge_in_order_and_the_result_is_frozen(policy, place):
    write(
        place / ".config/agentguard/profiles/work.toml",
        'network.allow = ["profile.test"]\nlimits.timeout = "1h"',
    )
    config = 'network.allow = ["user.test"]\nlimits.timeout = "2h"\ncredentials.OPENAI_API_KEY.source = "file:~/key"'
    loaded = policy(config, "/some/bin/codex", "work", {"network": {"allow": ["flag.test", "user.test"]}}).policy
    assert loaded.network.allow == ("profile.test", "user.test", "flag.test")
    assert loaded.limits.timeout == "2h"
    credential = loaded.credentials["OPENAI_API_KEY"]
    assert (credential.hosts, credential.sources) == (("api.openai.com",), ("file:~/key",))
    with pytest.raises(AttributeError):
        loaded.network.allow = ()


def test_a_profile_is_chosen_by_the_commands_name_or_by_the_flag(policy):
    assert policy(command="claude").profile == "claude"
    assert policy(command="claude-like").policy.credentials == {}
    assert list(policy(command="bash", profile="claude").policy.credentials) == ["ANTHROPIC_API_KEY", "CLAUDE_LOGIN"]


def test_a_repository_may_tighten_and_not_widen(policy):
    loaded = policy(
        'limits.timeout = "1h"\nnetwork.unknown = "deny"',
        repository="""
            limits.timeout = "2h"
            env.pass = ["AWS_*"]
            filesystem = { protect = ["deploy"], read = ["~"] }
            network = { deny = ["a.test"], allow = ["b.test"], unknown = "ask" }
        """,
    )
    expected = policy(
        'limits.timeout = "1h"\nfilesystem.protect = ["deploy"]\nnetwork = { deny = ["a.test"], unknown = "deny" }'
    )
    assert loaded.policy == expected.policy
    assert "limits.timeout, env.pass, filesystem.read, network.allow, network.unknown" in loaded.notices[0]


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
    "host",
    ["", "a..test", "a.test..", "-a.test", "a\0.test", "a.test\n", "a b", "é.test", "\uff45.test", "u@a.test",
     "a" * 64 + ".test", "2130706433", "0x7f.1", "127.1", "0177.0.0.1", "a.0x1", "[::1%lo]", "[a.test]", "::1"],
)  # fmt: skip
def test_a_name_that_a_resolver_might_read_differently_is_refused(host):
    with pytest.raises(ValueError, match=r"."):
        parse_target(f"{host}:443")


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


def test_scrubbing_does_not_depend_on_where_a_stream_is_cut():
    generator = random.Random(7)
    for _ in range(500):
        key = b"k" + bytes(generator.choices(b"ab", k=generator.randint(1, 6)))
        stream = b"".join(generator.choices([key, key[:-1], b"a", b"k", b"\n"], k=12))
        scrubber = ResponseRedactor({key: base64.b16encode(key)})
        cuts = sorted(generator.choices(range(len(stream) + 1), k=6))
        pieces = (stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
        result = b"".join(map(scrubber.feed, pieces)) + scrubber.flush()
        assert result == stream.replace(key, base64.b16encode(key)[: len(key)])
