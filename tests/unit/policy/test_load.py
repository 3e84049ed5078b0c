"""Loading policy, and its pure decisions."""

import pytest

from agentguard.errors import AgentGuardError
from agentguard.policy.load import load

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
