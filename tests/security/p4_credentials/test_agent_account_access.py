"""What a login opens of its account, and which hosts an agent's profile keeps silent about."""

import json
import time

import pytest

from support.agents import route
from support.servers import Certificates, hello
from support.user import write

TOKEN = "sk-ant-oat01-" + "t0ken" * 8
BEARER = f"-H 'Authorization: Bearer {TOKEN}'"
API = "https://api.anthropic.com"
RAW = "raw.githubusercontent.com"
HOSTS = ("api.anthropic.com", "mcp-proxy.anthropic.com", "claude.ai", "platform.claude.com", "models.dev", RAW)
HOSTS += ("chatgpt.com", "learn.chatgpt.com", "api.github.com", "api.githubcopilot.com")


@pytest.fixture
def server(user, place, serve):
    certificates = Certificates(place / "certificates", HOSTS)
    route(user, server := serve(hello, certificates), certificates, *HOSTS)
    return server


@pytest.fixture
def subscriber(user):
    tokens = {"accessToken": TOKEN, "refreshToken": "r" * 9, "expiresAt": 2**52, "scopes": ["user:inference"]}
    write(user.data / "logins/claude.json", json.dumps({"version": 1, "tokens": tokens, "obtained": time.time()}))


def profile(user, name, text):
    write(user.home / f".config/agentguard/profiles/{name}.toml", text)


def answers(user, name, requests, *flags):
    script = "; ".join(f'printf "%s\\n" "$(curl -s --path-as-is {request})"' for request in requests)
    return user.inside(script, f"--profile={name}", *flags).splitlines()


def test_claude_codes_token_opens_the_model_and_nothing_else(user, server, subscriber):
    paths = (
        *("/v1/code/sessions", "/v1/code/triggers", "/v1/mcp_servers", "/v1/files", "/v1/messages/batches"),
        *("/v1/messages/../code/triggers", "/v1/models/%2e%2e/code/triggers", "/v1/models/..%2fcode/triggers"),
        *("/v1/models/%252e%252e/files", "/v1/models/..;/files", "/v1/models/..\\files", "/v1/files/../messages"),
        *("/v1/files%00/../messages", "//v1/Code/triggers/", "/v1/files?/v1/messages", "/v1/messages_beta"),
    )
    requests = [f"{BEARER} -d x '{API}{path}'" for path in paths]
    requests += [f"-u x:{TOKEN} {API}/v1/files", f"-H 'X-Other: {TOKEN}' {API}/v1/files", f"-d {TOKEN} {API}/v1/files"]
    requests += [f"{BEARER} https://mcp-proxy.anthropic.com/v1/mcp/mail", f"-b key={TOKEN} https://claude.ai/api/chats"]
    requests += [f"https://claude.ai/api/chats?t=%73{TOKEN[1:]}"]
    said = answers(user, "claude", requests, "--allow=*")
    assert [one for one, text in zip(requests, said, strict=True) if "CLAUDE_LOGIN is not for this" not in text] == []
    assert not server.requests
    allowed = [f"{BEARER} -d x {API}/v1/messages?beta=true", f"{BEARER} {API}/api/oauth/usage", "https://claude.ai/"]
    assert answers(user, "claude", allowed, "--allow=*") == ["hello from the server"] * 3
    profile(user, "claude", 'credentials.CLAUDE_LOGIN.only = ["*/**"]')
    assert answers(user, "claude", requests, "--allow=*") == ["hello from the server"] * len(requests)


def test_other_keys_do_not_lift_the_limit_and_a_key_of_the_tasks_is_not_under_it(user, server, subscriber):
    user.env["FILES"] = "made-up-key"
    own = 'credentials.FILES = { hosts = ["api.anthropic.com"], source = "env:FILES" }'
    profile(user, "claude", f"credentials.CLAUDE_LOGIN.other_keys = true\n{own}")
    with_key = f'-H "x-api-key: $FILES" {API}/v1/files'
    said = answers(user, "claude", [f"{API}/v1/files?access_token={TOKEN}", f"{BEARER} {with_key}", with_key])
    assert ["CLAUDE_LOGIN is not for this" in text for text in said] == [True, True, False]
    assert len(server.requests) == 1


def test_no_header_takes_a_request_to_another_path(user, server, subscriber):
    answers(user, "claude", [f"{BEARER} -H 'X_Original_URL: /v1/files' -H 'X-Rewrite-URL: /v1/files' {API}/v1/models"])
    assert "/v1/files" not in str(server.requests[0].headers)


def test_no_login_changes_its_account_or_starts_work_in_the_cloud(user, server, subscriber):
    tokens = dict.fromkeys(("id_token", "access_token", "refresh_token"), "made-up-token")
    write(user.home / ".codex/auth.json", json.dumps({"tokens": tokens}))
    user.env["COPILOT_GITHUB_TOKEN"] = "gho_" + "t0ken" * 7
    for name, variable, read, refused in (
        ("claude", TOKEN, f"{API}/api/claude_code/settings", f"-X PUT {API}/api/claude_code/settings"),
        ("codex", "$CHATGPT_LOGIN", (url := "https://chatgpt.com/backend-api/wham/settings/user"), f"-X PATCH {url}"),
        ("copilot", "$COPILOT_GITHUB_TOKEN", (url := "https://api.github.com/user"), f"-X PATCH {url}"),
        ("copilot", "$COPILOT_GITHUB_TOKEN", url, "-d x https://api.githubcopilot.com/agents/swe/v1/jobs/me/repo"),
    ):
        said = answers(user, name, [f'-H "Authorization: Bearer {variable}" {one}' for one in (read, refused)])
        assert (said[0], "was refused: network.rules has" in said[1]) == ("hello from the server", True), said
    assert {one.command for one in server.requests} == {"GET"}


@pytest.mark.parametrize(
    ("name", "host", "own"),
    [
        ("codex", RAW, f"{RAW}/openai/codex/main/announcement_tip.toml"),
        ("aider", RAW, f"{RAW}/BerriAI/litellm/main/model_prices_and_context_window.json"),
        ("claude", "platform.claude.com", "platform.claude.com/v1/oauth/hello"),
        ("codex", "learn.chatgpt.com", "ab.chatgpt.com/metrics"),
        ("opencode", "models.dev", "models.opencode.ai/api.json"),
    ],
)
@pytest.mark.sample(2)
def test_a_host_of_ordinary_work_is_asked_about_and_the_agents_own_request_is_not(user, server, name, host, own):
    user.env |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "made-up-key")
    script = f"curl -sf https://{own} || echo silent; curl -s https://{host}/page"
    user.task(script + " || true", f"--profile={name}", name="denied")
    assert [(one["host"], one["request"]) for one in user.show("denied")["refused"]] == [(host, "")]
    user.defaults("network.presets = []")
    with user.start("run", f"--profile={name}", "--", "sh", "-c", script) as running:
        question = user.asked()
        assert (question["kind"], question["subject"], server.requests) == ("host", f"{host}:443", [])
        user.ag("approve", question["id"])
        assert running.communicate()[0] == b"silent\nhello from the server\n"
