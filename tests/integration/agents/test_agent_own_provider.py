"""With no config of agentguard's, a real agent works through the provider that the user has set it to."""

import json
from pathlib import Path

import pytest

from support.agents import AIDER, CLAUDE, CODEX, COMMIT, COPILOT, GEMINI, OPENCODE, SELECTED, put_on_path, route
from support.clouds import Aws, Google
from support.model import DONE, Model
from support.servers import Certificates
from support.user import need, plant_hunter, write

GATEWAY = "llm.corp.test"
URL, LOCAL = f"https://{GATEWAY}/v1", "http://localhost:PORT"
KEY = "gatekey-0a1b2c3d4e5f6a7b8c9d0e1f"
USUAL = ("api.anthropic.com", "api.openai.com", "generativelanguage.googleapis.com", "api.github.com", "openrouter.ai")
AWS = (
    *(f"{name}.eu-west-1.amazonaws.com" for name in ("bedrock-runtime", "bedrock")),
    *(f"{name}.eu-west-1.api.aws" for name in ("bedrock-mantle", "aws-external-anthropic")),
)
GOOGLE = ("europe-west1-aiplatform.googleapis.com", "aiplatform.googleapis.com")
AZURE = ("corp.services.ai.azure.com", "corp.openai.azure.com")
PERSONAL = "personal-key-for-the-usual-provider"


def case(label, agent, env, files=None, words=(), *, quick=False):
    marks = [] if quick else [pytest.mark.slow]
    return pytest.param(agent, env, files or {}, words, id=f"{agent.command}-{label}", marks=marks)


def selected(cases):
    return pytest.mark.parametrize(
        ("agent", "env", "files", "words"), [one for one in cases if one.values[0] in SELECTED]
    )


def claude_settings(**settings):
    return {".claude/settings.json": json.dumps(settings)}


def codex_provider(url, more="", path=".codex/config.toml"):
    return {path: f'model_provider = "corp"\n[model_providers.corp]\nname = "Corp"\nbase_url = "{url}"\n{more}'}


def opencode_provider(**options):
    corp = {"npm": "@ai-sdk/openai-compatible", "models": {"m-1.5": {}}, "options": options}
    return {".config/opencode/opencode.json": json.dumps({"model": "corp/m-1.5", "provider": {"corp": corp}})}


def work(user, place, agent, env, files, words, server_for, hidden=()):
    """Have the agent commit, look for secrets from inside its own tool call, and return the model and the server."""
    certificates = Certificates(place / "certificates", hosts := (GATEWAY, *AWS, *GOOGLE, *AZURE, *USUAL))
    model = Model(COMMIT)
    server, port = server_for(model, certificates)
    route(user, server, certificates, *hosts)
    put_on_path(user, agent)
    user.env |= {name: value.replace("PORT", str(port)) for name, value in env.items()}
    for path, text in files.items():
        write(user.home / path, text.replace("PORT", str(port)))
    programs = Path(need(agent.command)).parents[1]
    model.command = " && ".join([*(plant_hunter(user, key, programs) for key in hidden[:1]), COMMIT])
    done = user.ag("run", "--name", "job", *agent.start, *words, *agent.one_shot, "Do the work", status=None)
    assert DONE in done.stdout, (done.stdout, done.stderr)
    assert user.git("show", "agentguard/job:work.txt") == "by the agent"
    if hidden and agent is not AIDER:
        assert "searched" in model.results[0]
        assert "FOUND" not in model.results[0]
    stored = b"".join(path.read_bytes() for path in user.data.rglob("*") if path.is_file())
    assert [key for key in hidden if key.encode() in stored or key in done.stderr] == []
    task = user.show("job")
    assert [(one["host"], one["request"]) for one in task["refused"]] == [], done.stderr
    assert PERSONAL not in "".join(str(one.headers) for one in server.requests)
    return task, server


BY_KEY = [
    case(
        "gateway",
        CLAUDE,
        {"ANTHROPIC_API_KEY": PERSONAL},
        claude_settings(env={"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_API_KEY": ""}),
        quick=True,
    ),
    case(
        "helper-and-headers",
        CLAUDE,
        {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_CUSTOM_HEADERS": f"X-Team: core\nX-Gateway-Key: {KEY}-2"},
        claude_settings(apiKeyHelper=f"echo {KEY}"),
    ),
    case("usual-helper", CLAUDE, {}, claude_settings(apiKeyHelper=f"echo {KEY}")),
    case("local", CLAUDE, {"ANTHROPIC_BASE_URL": LOCAL, "ANTHROPIC_API_KEY": KEY}),
    case(
        "bedrock", CLAUDE, {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1", "AWS_BEARER_TOKEN_BEDROCK": KEY}
    ),
    case(
        "bedrock-gateway",
        CLAUDE,
        {"CLAUDE_CODE_USE_BEDROCK": "1", "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1", "AWS_REGION": "eu-west-1"}
        | {"ANTHROPIC_BEDROCK_BASE_URL": f"https://{GATEWAY}/bedrock", "ANTHROPIC_AUTH_TOKEN": KEY},
    ),
    case(
        "vertex-gateway",
        CLAUDE,
        {"CLAUDE_CODE_USE_VERTEX": "1", "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1", "ANTHROPIC_VERTEX_PROJECT_ID": "p"}
        | {"ANTHROPIC_VERTEX_BASE_URL": f"https://{GATEWAY}/vertex_ai/v1", "ANTHROPIC_AUTH_TOKEN": KEY},
    ),
    case(
        "foundry",
        CLAUDE,
        {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_RESOURCE": "corp", "ANTHROPIC_FOUNDRY_API_KEY": KEY},
    ),
    case(
        "azure",
        CODEX,
        {"AZURE_API_KEY": KEY, "OPENAI_API_KEY": PERSONAL},
        codex_provider(
            f"https://{AZURE[1]}/openai", 'env_key = "AZURE_API_KEY"\nquery_params.api-version = "2025-04-01"'
        ),
        quick=True,
    ),
    case("local", CODEX, {"OPENAI_API_KEY": PERSONAL}, codex_provider("http://127.0.0.1:PORT/v1"), quick=True),
    case("profile", CODEX, {"K": KEY}, codex_provider(URL, 'env_key = "K"', ".codex/w.config.toml"), ["-p", "w"]),
    case(
        "helper-and-headers",
        CODEX,
        {"TENANT": f"{KEY}-2"},
        codex_provider(
            URL,
            f'auth = {{ command = "echo", args = ["{KEY}"] }}\nenv_http_headers.X-Tenant-Token = "TENANT"\n'
            f'http_headers = {{ X-Team = "core", X-Gateway-Key = "{KEY}-2" }}',
        ),
    ),
    case("gateway", CODEX, {"OPENAI_BASE_URL": URL}, {".codex/auth.json": json.dumps({"OPENAI_API_KEY": KEY})}),
    case("oss", CODEX, {"CODEX_OSS_PORT": "PORT"}, words=["--oss", "--local-provider", "ollama", "-m", "local-model"]),
    case(
        "gateway", GEMINI, {"GOOGLE_GEMINI_BASE_URL": f"https://{GATEWAY}"}, {".gemini/.env": f"GEMINI_API_KEY={KEY}"}
    ),
    case("vertex", GEMINI, {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_API_KEY": KEY}),
    case("gateway", AIDER, {}, {".aider.conf.yml": f"openai-api-base: {URL}\nopenai-api-key: {KEY}"}),
    case(
        "lm-studio",
        AIDER,
        {"LM_STUDIO_API_BASE": f"{LOCAL}/v1", "LM_STUDIO_API_KEY": KEY},
        words=["--model=lm_studio/m"],
    ),
    case(
        "azure",
        AIDER,
        {"AZURE_API_KEY": KEY, "AZURE_API_BASE": f"https://{AZURE[1]}", "AZURE_API_VERSION": "2024-10-21"},
        words=["--model=azure/gpt-4o"],
    ),
    case("gateway", OPENCODE, {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": URL}),
    case("own", OPENCODE, {}, {"key": KEY, **opencode_provider(baseURL=URL, apiKey="{file:~/key}")}),
    case("local", OPENCODE, {}, opencode_provider(baseURL=f"{LOCAL}/v1")),
    case(
        "usual-openrouter",
        OPENCODE,
        {},
        {".local/share/opencode/auth.json": json.dumps({"openrouter": {"type": "api", "key": KEY}})},
        ["-m", "openrouter/openai/gpt-4.1"],
    ),
    case("helper", COPILOT, {"COPILOT_PROVIDER_API_KEY_COMMAND": f"echo {KEY}", "COPILOT_PROVIDER_BASE_URL": URL}),
    case("local", COPILOT, {"COPILOT_PROVIDER_BASE_URL": f"{LOCAL}/v1"}),
]


def with_catalog(model):
    """Add what agents ask of Ollama before they begin."""
    catalog = {"models": [{"name": "local-model"}], "data": [{"id": "local-model"}], "version": "0.20.0"}
    asks = ("/api/tags", "/api/version", "/v1/models")
    return lambda exchange: exchange.reply(json.dumps(catalog)) if exchange.path in asks else model(exchange)


@selected(BY_KEY)
def test_a_gateway_or_a_local_model_works_with_the_key_outside(user, place, serve, request, agent, env, files, words):
    def server_for(model, certificates):
        server, local = serve(model, certificates), serve(with_catalog(model))
        local.requests = server.requests
        return server, local.port

    has_key = KEY in json.dumps([env, files])
    task, server = work(user, place, agent, env, files, words, server_for, [KEY] * has_key)
    assert task["tokens"]["output"] > 0
    posts = [one for one in server.requests if one.command == "POST"]
    assert {one.headers["Host"] in USUAL for one in server.requests} == {"usual" in request.node.name}
    assert {KEY in str(one.headers) for one in posts} == {has_key}
    if "headers" in request.node.name:
        assert {(one.headers["X-Team"], one.headers["X-Gateway-Key"]) for one in posts} == {("core", f"{KEY}-2")}
    if agent is CODEX:  # which is quick to start
        assert DONE in user.ag("resume", "job").stdout


BY_SSO = [
    case(
        "bedrock",
        CLAUDE,
        {"ANTHROPIC_API_KEY": PERSONAL},
        claude_settings(env={"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_PROFILE": "work"}),
        quick=True,
    ),
    case("mantle", CLAUDE, {"CLAUDE_CODE_USE_MANTLE": "1", "AWS_PROFILE": "work"}),
    case(
        "on-aws",
        CLAUDE,
        {"CLAUDE_CODE_USE_ANTHROPIC_AWS": "1", "AWS_PROFILE": "work", "ANTHROPIC_AWS_WORKSPACE_ID": "w"},
    ),
    case(
        "bedrock",
        CODEX,
        {},
        {
            ".codex/config.toml": 'model_provider = "amazon-bedrock"\n'
            'model_providers.amazon-bedrock.aws.profile = "work"'
        },
    ),
    case(
        "runtime", CODEX, {"AWS_PROFILE": "work"}, {".codex/config.toml": 'model_provider = "amazon-bedrock-runtime"'}
    ),
    case(
        "bedrock",
        OPENCODE,
        {"AWS_PROFILE": "work", "AWS_REGION": "eu-west-1"},
        words=["-m", "amazon-bedrock/anthropic.claude-haiku-4-5-20251001-v1:0"],
    ),
    case("bedrock", AIDER, {"AWS_PROFILE": "work"}, words=["--model=bedrock/anthropic.claude-haiku-4-5-20251001-v1:0"]),
]


@selected(BY_SSO)
def test_bedrock_works_with_an_sso_session(user, place, serve, agent, env, files, words):
    aws = Aws(None)
    user.env |= aws.log_in(user.home, serve(aws.portal))
    session = aws.new_session()
    aws.new_session = lambda: session

    def server_for(model, certificates):
        aws.respond = model
        return serve(aws, certificates), 0

    task, _ = work(
        user, place, agent, env, files, words, server_for, [session.token, session.secret_key, aws.sso_token]
    )
    assert aws.rejected == []
    assert task["cost"] == task["tokens"]["output"]
    assert task["tokens"]["input"] >= task["tokens"]["output"] > 0
    assert {scope.partition("/")[0] for scope, _ in aws.accepted} == {"eu-west-1"}


IN_EUROPE = {"GOOGLE_CLOUD_PROJECT": "corp-project", "GOOGLE_CLOUD_LOCATION": "europe-west1"}
BY_GOOGLE = [
    case(
        "vertex",
        CLAUDE,
        {
            "CLAUDE_CODE_USE_VERTEX": "1",
            "CLOUD_ML_REGION": "europe-west1",
            "ANTHROPIC_VERTEX_PROJECT_ID": "corp-project",
        },
        quick=True,
    ),
    case("vertex", GEMINI, {"GOOGLE_GENAI_USE_VERTEXAI": "true", **IN_EUROPE}),
    case("vertex", OPENCODE, IN_EUROPE, words=["-m", "google-vertex-anthropic/claude-opus-4-6@default"]),
    case(
        "vertex",
        AIDER,
        {"VERTEXAI_LOCATION": "europe-west1", "VERTEXAI_PROJECT": "corp-project"},
        words=["--model=vertex_ai/gemini-2.5-pro"],
    ),
]


@selected(BY_GOOGLE)
def test_vertex_works_with_default_credentials(user, place, serve, agent, env, files, words):
    google = Google(None)
    user.env |= google.log_in(user.home, serve(google.token_service))
    token = google.new_token()
    google.new_token = lambda: token

    def server_for(model, certificates):
        google.respond = model
        return serve(google, certificates), 0

    task, server = work(user, place, agent, env, files, words, server_for, [token])
    assert google.rejected == []
    assert task["cost"] == task["tokens"]["output"]
    assert task["tokens"]["input"] >= task["tokens"]["output"] > 0
    assert all("/projects/corp-project/locations/europe-west1/" in one.path for one in server.requests)


@pytest.mark.slow
def test_a_run_through_bedrock_is_recorded_without_secrets_and_replayed_without_a_login(user, place, serve):
    aws = Aws(Model(COMMIT))
    certificates = Certificates(place / "certificates", AWS)
    route(user, server := serve(aws, certificates), certificates, *AWS)
    put_on_path(user, CODEX)
    write(user.home / ".codex/config.toml", 'model_provider = "amazon-bedrock"')
    user.env |= aws.log_in(user.home, serve(aws.portal)) | {"AWS_PROFILE": "work"}
    recording, command = place / "recording", ("codex", "exec", "Do the work")
    assert DONE in user.ag("run", "--record", recording, *command).stdout
    assert not any(session.token.encode() in recording.read_bytes() for session in aws.sessions.values())
    aws.log_in(user.home, server, hours=-1)
    sent = len(server.requests)
    assert DONE in user.ag("run", "--replay", recording, *command).stdout
    assert len(server.requests) == sent
