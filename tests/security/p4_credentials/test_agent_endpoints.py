"""What a profile keeps its agent's key away from, and Copilot's own subscription."""

import os

import pytest

from support.accounts import reply_json
from support.agents import COMMIT, COPILOT, SELECTED, put_on_path, route
from support.model import DONE, Model
from support.servers import Certificates
from support.user import write

MINTED = "a-new-key-that-no-placeholder-stands-for"
ANTHROPIC = (
    "api.anthropic.com/api/oauth/claude_cli/create_api_key",
    "api.anthropic.com/v1/oauth/token",
    "api.anthropic.com/v1/organizations/api_keys",
)
OPENAI = (
    "api.openai.com/v1/organization/admin_api_keys",
    "api.openai.com/v1/organization/projects/p/service_accounts",
    "api.openai.com/v1/realtime/client_secrets",
    "api.openai.com/v1/chatkit/sessions",
    "api.openai.com/v1//Organization/%61dmin_api_keys/",
)
GOOGLE = ("generativelanguage.googleapis.com/v1alpha/auth_tokens",)
OPENROUTER = ("openrouter.ai/api/v1/keys", "openrouter.ai/api/v1/auth/keys/code")
MINTING = {
    "claude": (*ANTHROPIC, "platform.claude.com/v1/oauth/token"),
    "codex": (*OPENAI, "auth.openai.com/oauth/token", "auth.openai.com/api/accounts/deviceauth/usercode"),
    "gemini": GOOGLE,
    "aider": (*ANTHROPIC, *OPENAI, *GOOGLE, *OPENROUTER),
    "opencode": (*ANTHROPIC, *OPENAI, *GOOGLE, *OPENROUTER, "opencode.ai/auth/token"),
    "copilot": (*ANTHROPIC, *OPENAI, "api.github.com/copilot_internal/v2/token", "github.com/login/device/code"),
}
KEYS = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "COPILOT_PROVIDER_API_KEY")


@pytest.fixture
def provider(user, place, serve):
    def provider(respond, *hosts):
        certificates = Certificates(place / "certificates", hosts)
        route(user, server := serve(respond, certificates), certificates, *hosts)
        return server

    return provider


@pytest.mark.parametrize("profile", MINTING)
def test_no_new_key_can_be_minted_even_where_the_host_is_allowed(user, provider, profile):
    places = MINTING[profile]
    hosts = sorted({place.partition("/")[0] for place in places})
    server = provider(lambda exchange: exchange.reply(f"{MINTED}\n"), *hosts)
    user.env |= dict.fromkeys(KEYS, "made-up-key")
    script = "; ".join(f"curl -s --path-as-is -X POST https://{place}" for place in places)
    flags = [f"--profile={profile}", *(f"--allow={host}" for host in hosts)]
    assert user.inside(script, *flags).count("was refused: network.rules has") == len(places)
    assert not server.requests
    assert user.inside(script, *flags[1:]).split() == [MINTED] * len(places)


def test_copilots_token_does_not_open_the_users_repositories(user, provider):
    server = provider(lambda exchange: exchange.reply(""), "api.github.com", "api.githubcopilot.com")
    user.env["COPILOT_GITHUB_TOKEN"] = "gho_" + "t0ken" * 7
    places = ("api.github.com/copilot_internal/user", "api.github.com/user/repos", "api.githubcopilot.com/mcp/")
    ask = 'curl -s -o /dev/null -w "%{http_code} " -H "Authorization: token $COPILOT_GITHUB_TOKEN" https://'
    script = "; ".join(ask + place for place in places)
    assert user.inside(script, "--profile=copilot") == "200 403 403"
    assert len(server.requests) == 1
    wider = """credentials.COPILOT_GITHUB_TOKEN.only = ["api.github.com/**"]
        network.rules = [{ host = "api.githubcopilot.com", action = "allow" }]"""
    write(user.home / ".config/agentguard/profiles/copilot.toml", wider)
    assert user.inside(script, "--profile=copilot") == "200 200 200"


@pytest.mark.parametrize("text", ["api.example.test", "https://api.example.test/v1", "api.example.test/a/../b"])
def test_a_malformed_place_is_named(user, text):
    user.config(f'credentials.A = {{ hosts = ["api.example.test"], source = "env:A", only = ["{text}"] }}')
    assert f"credentials.A.only[0]: '{text}' is not valid" in user.ag("policy", "check", status=125).stderr


def test_an_agent_runs_without_a_key_if_the_user_says_so(user):
    assert "no key or login for claude" in user.ag("run", "--profile=claude", "true", status=125).stderr
    user.config("credentials.ANTHROPIC_API_KEY = { hosts = ['a.test'], source = 'env:A', required = false }")
    user.ag("run", "--profile=claude", "true")


if COPILOT in SELECTED:

    def test_copilot_commits_with_a_github_token(user, provider):
        model = Model(COMMIT)
        token = "gho_" + os.urandom(18).hex()
        supports = {"tool_calls": True, "streaming": True}
        limits = {"max_context_window_tokens": 128000, "max_prompt_tokens": 128000, "max_output_tokens": 16000}
        capabilities = {
            "family": "gpt-5-mini",
            "object": "model_capabilities",
            "tokenizer": "o200k_base",
            "type": "chat",
            "supports": supports,
            "limits": limits,
        }
        listed = {
            "id": "gpt-5-mini",
            "object": "model",
            "version": "1",
            "preview": False,
            "name": "GPT",
            "model_picker_enabled": True,
            "capabilities": capabilities,
        }
        listed |= {"policy": {"state": "enabled"}, "supported_endpoints": ["/chat/completions"], "vendor": "OpenAI"}
        pages = {
            "/copilot_internal/user": {
                "login": "ada",
                "endpoints": {"api": "https://api.individual.githubcopilot.com"},
            },
            "/user": {"login": "ada"},
            "/models": {"object": "list", "data": [listed]},
        }

        def respond(exchange):
            reply_json(exchange, pages[exchange.path]) if exchange.path in pages else model(exchange)

        server = provider(respond, "api.github.com", "api.individual.githubcopilot.com")
        put_on_path(user, COPILOT._replace(env=(("COPILOT_GITHUB_TOKEN", token),)))
        assert DONE in user.ag("run", "--name", "job", "copilot", "--model=gpt-5-mini", "-p", "Do the work").stdout
        assert user.git("log", "--format=%s", "main..agentguard/job") == "Do the work"
        assert {request.headers["Authorization"].split()[1] for request in server.requests} == {token}
        assert [one["request"] or one["host"] for one in user.show("job")["refused"]] == []
