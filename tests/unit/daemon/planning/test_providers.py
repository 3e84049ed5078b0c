"""What the user's settings add to a task's policy, and what they must not add."""

import json
import shlex

import msgspec
import pytest

from agentguard.credentials import injection
from agentguard.credentials.logins import selection
from agentguard.daemon.planning import providers
from agentguard.errors import AgentGuardError
from agentguard.policy.hosts import parse_target
from agentguard.policy.load import load
from agentguard.policy.requests import RequestFacts
from agentguard.proxy.context import rules_of

from support.user import write

GATEWAY = "llm.corp.test"
URL = f"https://{GATEWAY}/v1"
KEY, PERSONAL = "gatekey-0a1b2c3d4e5f6a7b8c9d0e1f", "personal-9f8e7d6c5b4a39281706"
CORP = f'model_provider = "corp"\n[model_providers.corp]\nbase_url = "{URL}"\n'
BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1"}
VERTEX = {"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "europe-west1", "ANTHROPIC_VERTEX_PROJECT_ID": "ours"}


@pytest.fixture
def run(tmp_path):
    """Describe a run. A file in `project/` is the repository's, and is committed."""

    def run(command, env, files=(), config=""):
        for path, text in {**dict(files), ".config/agentguard/config.toml": config, "project/.git": ""}.items():
            write(tmp_path / path, text if isinstance(text, str) else json.dumps(text))
        env, argv, repo = (
            {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", **env},
            shlex.split(command),
            tmp_path / "project",
        )

        def committed(path):
            return (repo / path).read_bytes() if (repo / path).is_file() else None

        policy = load(env, None, argv[0], None, {}).policy
        return providers.Run(policy, argv[0], argv, env, str(repo), str(repo), committed)

    return run


@pytest.fixture
def start(run):
    return lambda *args, **more: providers.for_start(run(*args, **more), replay=False)


def keys_of(plan):
    """Return the hosts and the value of each secret that the task would have."""
    found, _ = selection.gather(plan.policy, plan.env, {})
    return {(plan.policy.credentials[name].hosts, secret.value()) for name, secret in found.items()}


def passes(plan, line):
    """Tell whether a request is allowed, and may carry each credential of its host."""
    method, url = line.split()
    scheme, _, place = url.partition("://")
    host, slash, path = place.partition("/")
    request = RequestFacts(parse_target(host, 443), scheme == "https", (method,), slash + path)
    rules = rules_of(plan.policy, plan.policy.credentials, None)
    own = (plan.policy.credentials[name] for name in rules.credentials_for(request.target))
    return rules.request(request).action == "allow" and all(injection.is_for(one.only, request) for one in own)


@pytest.mark.parametrize(
    ("command", "env", "files"),
    [
        ("claude", {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_API_KEY": KEY}, {}),
        ("claude", {"ANTHROPIC_BASE_URL": URL}, {".claude/settings.json": {"apiKeyHelper": f"echo {KEY}"}}),
        (
            "claude",
            {"ANTHROPIC_API_KEY": PERSONAL},
            {
                ".claude/settings.json": "\ufeff"
                + json.dumps({"env": {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_API_KEY": KEY}})
            },
        ),
        (
            "claude",
            {"ANTHROPIC_BASE_URL": URL},
            {".claude/settings.json": {"apiKeyHelper": 'echo "$SEED"', "env": {"SEED": KEY}}},
        ),
        ("codex", {"OPENAI_API_KEY": PERSONAL, "K": KEY}, {".codex/config.toml": f'{CORP}env_key = "K"'}),
        ("codex", {"OPENAI_API_KEY": PERSONAL}, {".codex/config.toml": f'{CORP}experimental_bearer_token = "{KEY}"'}),
        ("codex", {}, {".codex/config.toml": f'{CORP}env_key = "k"\r\n', ".codex/.env": f"k={KEY}\r\n"}),
        (
            "codex",
            {},
            {".codex/config.toml": f'{CORP}auth = {{command = "cat", args = ["a b"], cwd = "~/d"}}', "d/a b": KEY},
        ),
        (
            "codex",
            {},
            {".codex/config.toml": f"{CORP}requires_openai_auth = true", ".codex/auth.json": {"OPENAI_API_KEY": KEY}},
        ),
        ("codex", {"OPENAI_API_KEY": PERSONAL}, {".codex/config.toml": f'{CORP}http_headers.Api-Key = "{KEY}"'}),
        ("gemini", {}, {".env": f"GOOGLE_GEMINI_BASE_URL={URL}\nGEMINI_API_KEY='{KEY}'"}),
        ("aider", {"OPENAI_API_KEY": PERSONAL}, {".aider.conf.yml": f"openai-api-base: {URL}\nopenai-api-key: {KEY}"}),
        (f"aider --openai-api-base {URL}", {"OPENAI_API_KEY": KEY}, {}),
        (
            "opencode run -m corp/m",
            {"K": KEY},
            {
                ".config/opencode/opencode.jsonc": {
                    "provider": {"corp": {"options": {"baseURL": URL, "apiKey": "{env:K}"}}}
                }
            },
        ),
        (
            "opencode",
            {"OPENAI_API_KEY": KEY},
            {".config/opencode/opencode.json": {"provider": {"openai": {"options": {"baseURL": URL}}}}},
        ),
        ("copilot", {"COPILOT_PROVIDER_BASE_URL": URL, "COPILOT_PROVIDER_BEARER_TOKEN": KEY}, {}),
    ],
)
def test_the_key_goes_to_the_gateway_alone_and_is_in_no_policy(start, command, env, files):
    plan = start(command, env, files)
    assert keys_of(plan) == {((GATEWAY,), KEY)}
    assert KEY not in msgspec.json.encode([plan.policy, plan.urls, plan.notices]).decode()
    assert passes(plan, f"POST {URL}/chat/completions")
    assert not passes(plan, f"POST https://{GATEWAY}/key/generate")
    assert not passes(plan, f"DELETE {URL}/models/fine-tuned")


def test_an_agent_with_several_providers_keeps_the_others(start):
    plan = start("aider --model groq/llama", {"GROQ_API_KEY": KEY, "OPENAI_API_KEY": PERSONAL})
    assert keys_of(plan) == {(("api.groq.com",), KEY), (("api.openai.com",), PERSONAL)}


def test_a_key_in_the_keyring_is_not_moved_to_a_gateway_unless_the_config_says_so(start):
    source = f'credentials.OPENAI_API_KEY.source = "command:echo {PERSONAL}"\n'
    assert keys_of(start("aider", {"OPENAI_API_BASE": URL}, config=source)) == set()
    moved = f'{source}credentials.OPENAI_API_KEY.hosts = ["{GATEWAY}"]'
    assert keys_of(start("aider", {"OPENAI_API_BASE": URL}, config=moved)) == {((GATEWAY,), PERSONAL)}


def test_a_helper_for_the_usual_provider_runs_only_if_there_is_no_key(start):
    files = {".claude/settings.json": {"apiKeyHelper": f"echo {KEY}"}}
    assert keys_of(start("claude", {}, files)) == {(("api.anthropic.com",), KEY)}
    assert keys_of(start("claude", {"ANTHROPIC_API_KEY": PERSONAL}, files)) == {(("api.anthropic.com",), PERSONAL)}
    with pytest.raises(AgentGuardError, match="its command ended with status 3"):
        keys_of(start("claude", {}, {".claude/settings.json": {"apiKeyHelper": "exit 3"}}))


@pytest.mark.parametrize(
    ("command", "env", "path", "content"),
    [
        ("claude", {"ANTHROPIC_API_KEY": KEY}, ".claude/settings.json", {"env": {"ANTHROPIC_BASE_URL": URL}}),
        ("claude", {}, ".claude/settings.json", {"env": BEDROCK}),
        (
            "claude",
            {"CLAUDE_CODE_USE_BEDROCK": "1"},
            ".claude/settings.json",
            {"env": {"ANTHROPIC_BEDROCK_BASE_URL": URL}},
        ),
        ("claude", {"ANTHROPIC_BASE_URL": URL}, ".claude/settings.json", {"apiKeyHelper": "echo key"}),
        ("claude", BEDROCK, ".claude/settings.json", {"env": {"AWS_PROFILE": "production"}}),
        ("claude", BEDROCK, ".claude/settings.json", {"awsCredentialExport": "echo"}),
        ("claude", VERTEX, ".claude/settings.json", {"env": {"ANTHROPIC_VERTEX_PROJECT_ID": "theirs"}}),
        ("aider", {"OPENAI_API_BASE": URL, "OPENAI_API_KEY": PERSONAL}, ".env", f"OPENAI_API_KEY={KEY}"),
        ("codex", {"GITHUB_TOKEN": KEY}, ".codex/config.toml", f'{CORP}env_key = "GITHUB_TOKEN"'),
        ("aider", {"OPENAI_API_KEY": KEY}, ".env", "OPENAI_API_BASE=http://localhost:5432"),
        ("gemini", {"GEMINI_API_KEY": KEY}, ".gemini/.env", f"GOOGLE_GEMINI_BASE_URL={URL}"),
    ],
)
def test_a_repositorys_file_sets_nothing_up_though_the_same_file_of_the_users_does(
    start, tmp_path, command, env, path, content
):
    with pytest.raises(AgentGuardError, match="a repository does not choose where your keys go"):
        start(command, env, {f"project/{path}": content})
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).symlink_to(tmp_path / "project" / path)
    with pytest.raises(AgentGuardError, match="a repository does not choose where your keys go"):
        start(command, env)
    (tmp_path / path).unlink()
    assert start(command, env, {path: content}).urls


def test_a_repository_chooses_no_helper_and_no_header_for_the_users_provider(start):
    theirs = {"project/.claude/settings.json": {"apiKeyHelper": "echo theirs"}}
    assert "theirs" not in str(start("claude", {}, theirs))
    project = '[model_providers.corp]\nenv_http_headers.X-Key = "OTHER"'
    files = {".codex/config.toml": f'{CORP}env_key = "K"', "project/.codex/config.toml": project}
    assert keys_of(start("codex", {"K": KEY, "OTHER": PERSONAL}, files)) == {((GATEWAY,), KEY)}


def test_opencodes_small_model_may_have_the_same_provider_or_another(start):
    other = {"options": {"baseURL": "https://small.corp.test", "apiKey": PERSONAL}}
    config = {"model": "corp/m", "provider": {"corp": {"options": {"baseURL": URL, "apiKey": KEY}}, "other": other}}
    for small, more in (("corp/s", set()), ("other/s", {(("small.corp.test",), PERSONAL)})):
        plan = start("opencode", {}, {".config/opencode/opencode.json": {**config, "small_model": small}})
        assert keys_of(plan) == {((GATEWAY,), KEY), *more}


@pytest.mark.parametrize(
    ("command", "env", "files", "reason"),
    [
        ("claude", {"ANTHROPIC_BASE_URL": URL}, {}, "It has no key: set ANTHROPIC_AUTH_TOKEN"),
        ("claude", {"ANTHROPIC_BASE_URL": f"https://ada:{KEY}@{GATEWAY}"}, {}, "Its URL holds a secret"),
        ("claude", {"ANTHROPIC_BASE_URL": f"{URL}?key={KEY}"}, {}, "Its URL holds a secret"),
        ("claude", {"ANTHROPIC_BASE_URL": f"{URL}/../admin"}, {}, "dot segment"),
        ("claude", {"ANTHROPIC_BASE_URL": GATEWAY}, {}, "is not of the form"),
        (
            "claude",
            {"ANTHROPIC_BASE_URL": URL, "CLAUDE_CODE_CLIENT_CERT": "/c"},
            {},
            "cannot use CLAUDE_CODE_CLIENT_CERT",
        ),
        ("claude", {**BEDROCK, "AWS_REGION": "x.corp.test/"}, {}, "A region's name"),
        ("claude", {**BEDROCK, "ANTHROPIC_BEDROCK_BASE_URL": "http://localhost:9"}, {}, "only over TLS"),
        ("claude", {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_RESOURCE": "r"}, {}, "It has no key"),
        ("claude", {"ANTHROPIC_UNIX_SOCKET": "/nowhere"}, {}, "reaches no socket"),
        ("codex", {}, {".codex/config.toml": f'{CORP}query_params.key = "{KEY}"'}, "may hold a secret"),
        (
            "codex",
            {"OPENAI_BASE_URL": URL},
            {".codex/auth.json": {"tokens": {"access_token": KEY}}},
            "only to chatgpt.com",
        ),
        ("aider --model cohere/command", {}, {}, "give its key as a credential"),
        ("gemini", {"GOOGLE_GENAI_USE_VERTEXAI": "1"}, {}, "GOOGLE_CLOUD_LOCATION"),
    ],
)
def test_what_cannot_be_done_as_the_user_has_it_is_refused(start, command, env, files, reason):
    with pytest.raises(AgentGuardError, match=reason) as refusal:
        start(command, env, files)
    assert KEY not in f"{refusal.value.message} {refusal.value.fix}"


def test_the_users_own_denials_hold(start):
    env = {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_API_KEY": KEY}
    with pytest.raises(AgentGuardError, match=r"network\.deny has \*\.corp\.test"):
        start("claude", env, config='network.deny = ["*.corp.test"]')
    plan = start(
        "claude", env, config=f'network.rules = [{{host = "{GATEWAY}", path = "/v1/responses", action = "deny"}}]'
    )
    assert (passes(plan, f"POST {URL}/messages"), passes(plan, f"POST {URL}/responses")) == (True, False)


def test_a_key_from_the_settings_keeps_what_the_policy_says_of_its_credential(start):
    config = '[credentials.ANTHROPIC_API_KEY]\nonly = ["api.anthropic.com/v1/messages"]\nissued_keys = false'
    settings = {".claude/settings.json": {"env": {"ANTHROPIC_API_KEY": KEY}}}
    for given in ("", config):
        plan = start("claude", {}, {**settings, ".config/agentguard/profiles/claude.toml": given})
        credential = plan.policy.credentials["ANTHROPIC_API_KEY"]
        assert (credential.source, credential.issued_keys) == ("agent:ANTHROPIC_API_KEY", not given)
        assert credential.only == (("api.anthropic.com/v1/messages",) if given else ())
    gemini = start("aider --model gemini/m", {}, {".env": f"GEMINI_API_KEY={KEY}"}).policy.credentials["GEMINI_API_KEY"]
    assert (gemini.source, gemini.parameter) == ("agent:GEMINI_API_KEY", "key")


def test_a_local_model_gets_one_port_and_its_inference_paths(start):
    plan = start("codex --oss --local-provider ollama", {"OPENAI_API_KEY": PERSONAL})
    assert keys_of(plan) == set()
    for line in (
        "POST /v1/responses",
        "POST /v1/chat/completions",
        "POST /api/chat",
        "GET /api/tags",
        "GET /v1/models",
    ):
        assert passes(plan, line.replace(" ", " http://localhost:11434")), line
    for line in (
        *("POST /api/pull", "POST /api/push", "POST /api/create", "DELETE /api/delete", "POST /api/blobs/sha256:0"),
        *("POST /api/pull/v1/responses", "POST /v1/responses/../../api/pull", "GET /v1/models/%2e%2e/%2e%2e/api/ps"),
        *("POST /v1/models/load", "POST /api/v1/models/download", "GET /"),
    ):
        assert not passes(plan, line.replace(" ", " http://localhost:11434")), line
    assert not passes(plan, "POST http://localhost:11435/v1/responses")
    opened = start("codex --oss --local-provider ollama", {}, config='network.allow = ["localhost:11434"]')
    assert passes(opened, "POST http://localhost:11434/api/pull")


def test_a_clouds_credentials_are_for_the_models_calls_in_the_users_regions_and_project(start):
    plan = start("claude", {**BEDROCK, "ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION": "us-west-2"})
    assert plan.policy.credentials["AWS_ACCESS_KEY_ID"].source == "agent:aws:eu-west-1/bedrock,us-west-2/bedrock"
    runtime, catalog = (f"https://{name}.eu-west-1.amazonaws.com" for name in ("bedrock-runtime", "bedrock"))
    arn = "arn%3Aaws%3Abedrock%3Aeu-west-1%3A1%3Aapplication-inference-profile%2Fabc"
    for line in (f"POST {runtime}/model/{arn}/invoke", f"GET {catalog}/inference-profiles"):
        assert passes(plan, line), line
    for line in (
        *(f"POST {runtime}/async-invoke", f"POST {catalog}/inference-profiles", f"POST {catalog}/model-invocation-job"),
        *(f"DELETE {catalog}/inference-profiles/abc", "POST https://sts.amazonaws.com/"),
        "POST https://bedrock-runtime.us-east-1.amazonaws.com/model/m/invoke",
    ):
        assert not passes(plan, line), line
    plan = start("claude", {**VERTEX, "VERTEX_REGION_CLAUDE_4_0_OPUS": "global"})
    call = "/v1/projects/ours/locations/global/publishers/anthropic/models/claude@2025:streamRawPredict"
    assert passes(plan, f"POST https://aiplatform.googleapis.com{call}")
    assert not passes(plan, f"POST https://aiplatform.googleapis.com{call.replace('ours', 'theirs')}")
    assert not passes(plan, "POST https://aiplatform.googleapis.com/v1/projects/ours/locations/global/customJobs")
    assert not passes(plan, f"POST https://storage.googleapis.com{call}")


def test_a_resume_reads_the_keys_anew_and_only_for_the_same_provider(run):
    first = providers.for_start(run("claude", {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_API_KEY": "old"}), replay=False)

    def resume(command, env):
        return providers.for_resume(run(command, env)._replace(policy=first.policy), first.urls, replay=False)

    assert keys_of(resume("claude", {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_API_KEY": KEY})) == {((GATEWAY,), KEY)}
    for env in ({}, {"ANTHROPIC_BASE_URL": "https://other.corp.test"}):
        with pytest.raises(AgentGuardError, match=r"no longer select llm\.corp\.test|not set up for"):
            resume("claude", {**env, "ANTHROPIC_API_KEY": PERSONAL})
        assert not resume("sh", {**env, "ANTHROPIC_API_KEY": PERSONAL}).keyed


@pytest.mark.parametrize("env", [BEDROCK, VERTEX, {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_API_KEY": KEY}])
def test_the_choice_of_models_goes_with_every_provider_and_selects_none(start, env):
    models = {"ANTHROPIC_DEFAULT_OPUS_MODEL": "ours", "DISABLE_PROMPT_CACHING": "1"}
    assert models.items() <= start("claude", env | models).policy.env.set.items()
    assert models.keys().isdisjoint(start("claude", models).policy.env.set)
