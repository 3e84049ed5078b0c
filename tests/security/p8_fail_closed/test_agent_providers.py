"""A provider that is not set up refuses the start, and the config that is printed works.

Most of these tests switch the set-up off, to show that each setting is found.
"""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from support.agents import CLAUDE, CODEX, COMMIT, put_on_path, route
from support.bus import BusError, own_bus
from support.model import DONE, Model
from support.servers import Certificates
from support.user import QUIET_DEFAULTS, write

bus = own_bus

GATEWAY = "llm.corp.test"
URL = f"https://{GATEWAY}/v1"
KEY = "gateway-key-" + "k3y" * 8
USUAL = ("api.anthropic.com", "api.openai.com", "generativelanguage.googleapis.com", "api.github.com")
KEYS = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "COPILOT_GITHUB_TOKEN")
IN_ENV = json.dumps({"env": {"ANTHROPIC_BASE_URL": URL}})
CORP = f'[model_providers.corp]\nname = "Corp"\nbase_url = "{URL}"\nenv_key = "OPENAI_API_KEY"\n'
CHOSEN = f'model_provider = "corp"\n{CORP}'
BASE_URL = json.dumps({"provider": {"anthropic": {"options": {"baseURL": URL}}}})

# The command, the variables and the files in HOME, and what the refusal must name.
REDIRECTED = {
    "claude": [
        (
            "",
            {"ANTHROPIC_BASE_URL": URL},
            {},
            f"ANTHROPIC_BASE_URL in the environment makes claude use a gateway at {GATEWAY}",
        ),
        ("", {"ANTHROPIC_BASE_URL": "http://localhost:11434"}, {}, "at localhost:11434"),
        ("", {"ANTHROPIC_BASE_URL": "https://api.anthropic.com.corp.test"}, {}, "at api.anthropic.com.corp.test"),
        ("", {"ANTHROPIC_BASE_URL": f"https://api.anthropic.com@{GATEWAY}"}, {}, f"at {GATEWAY}"),
        ("", {"ANTHROPIC_BASE_URL": "https://api.anthropic.com:8443"}, {}, "at api.anthropic.com:8443"),
        ("", {"ANTHROPIC_BASE_URL": "http://[oops"}, {}, "is not of the form"),
        ("", {"CLAUDE_CODE_USE_BEDROCK": "1"}, {}, "Amazon Bedrock"),
        ("", {"CLAUDE_CODE_USE_VERTEX": "TRUE"}, {}, "Vertex AI"),
        ("", {"CLAUDE_CODE_USE_FOUNDRY": "yes"}, {}, "Microsoft Foundry"),
        ("", {"CLAUDE_CODE_USE_ANTHROPIC_AWS": "1"}, {}, "Claude on AWS"),
        ("", {"ANTHROPIC_UNIX_SOCKET": "/nowhere"}, {}, "a local socket"),
        ("", {}, {".claude/settings.json": IN_ENV}, ".claude/settings.json makes"),
        ("", {}, {".claude/settings.json": '{"env": {"CLAUDE_CODE_USE_BEDROCK": 1}}'}, "Amazon Bedrock"),
        ("", {}, {".claude.json": IN_ENV}, ".claude.json makes"),
        ("", {"CLAUDE_CONFIG_DIR": "~/work"}, {"work/settings.json": IN_ENV}, "work/settings.json makes"),
        ("", {}, {"project/.claude/settings.local.json": IN_ENV}, "settings.local.json makes"),
        (f"--settings={shlex.quote(IN_ENV)}", {}, {}, "in the command line"),
        ("--settings ../more.json", {}, {"more.json": IN_ENV}, "more.json makes"),
    ],
    "codex": [
        ("", {}, {".codex/config.toml": CHOSEN}, f"another provider at {GATEWAY}"),
        ("", {"CODEX_HOME": "~/work"}, {"work/config.toml": CHOSEN}, "work/config.toml"),
        ("", {}, {".codex/config.toml": f'openai_base_url = "{URL}"'}, "openai_base_url in"),
        ("", {}, {".codex/config.toml": f'chatgpt_base_url = "{URL}"'}, "chatgpt_base_url in"),
        ("", {}, {".codex/config.toml": 'model_provider = "amazon-bedrock"'}, "Amazon Bedrock"),
        ("", {}, {".codex/config.toml": 'model_provider = "ollama"'}, "Ollama at localhost:11434"),
        ("", {}, {".codex/config.toml": 'model_provider = "azure"'}, "do not define"),
        ("", {}, {".codex/config.toml": f'profile = "w"\nprofiles.w.model_provider = "corp"\n{CORP}'}, GATEWAY),
        ("", {}, {".codex/.env": f"OPENAI_BASE_URL={URL}"}, ".codex/.env"),
        ("", {"OPENAI_BASE_URL": URL}, {}, "OPENAI_BASE_URL in"),
        ("exec -pw", {}, {".codex/config.toml": CORP, ".codex/w.config.toml": 'model_provider = "corp"'}, GATEWAY),
        ("exec -c model_provider=corp", {}, {".codex/config.toml": CORP}, GATEWAY),
        ("exec '--config=model_provider = \"corp\"'", {}, {".codex/config.toml": CORP}, GATEWAY),
        (f"-c model_provider=x -c 'model_providers.x={{base_url=\"{URL}\"}}'", {}, {}, GATEWAY),
        ("--oss --local-provider lmstudio", {}, {}, "LM Studio at localhost:1234"),
    ],
    "gemini": [
        ("", {"GOOGLE_GEMINI_BASE_URL": URL}, {}, GATEWAY),
        ("", {"GOOGLE_GENAI_USE_VERTEXAI": "true"}, {}, "Vertex AI"),
        ("", {}, {".gemini/settings.json": '{"security": {"auth": {"selectedType": "vertex-ai"}}}'}, "Vertex AI"),
        ("", {}, {".gemini/.env": f'export GOOGLE_GEMINI_BASE_URL="{URL}" # ours\r\n'}, GATEWAY),
        (
            "",
            {"GEMINI_CLI_SYSTEM_SETTINGS_PATH": "~/s"},
            {"s": '{"security": {"auth": {"enforcedType": "vertex-ai"}}}'},
            "Vertex",
        ),
    ],
    "aider": [
        ("", {"OPENAI_API_BASE": URL}, {}, GATEWAY),
        ("", {"ANTHROPIC_BASE_URL": URL}, {}, GATEWAY),
        ("", {"AIDER_OPENAI_API_BASE": URL}, {}, GATEWAY),
        ("", {"OPENAI_API_BASE": "https://api.openai.com/v1"}, {".aider.conf.yml": f"openai-api-base: {URL}"}, GATEWAY),
        ("", {}, {"project/.aider.conf.yml": f"set-env:\n- GEMINI_API_BASE={URL}"}, GATEWAY),
        ("", {}, {"project/.env": f"HOST={GATEWAY}\nOPENAI_API_BASE=https://${{HOST}}/v1"}, f"at {GATEWAY}"),
        ("", {}, {".env": "AIDER_MODEL='ollama_chat/qwen'"}, "Ollama"),
        ("", {}, {".env": "AIDER_MODEL=cohere/command"}, "another provider"),
        ("--env-file ../corp", {}, {"corp": f"OPENAI_API_BASE={URL}"}, GATEWAY),
        (f"--openai-api-b {URL}", {}, {}, GATEWAY),
        ("--model bedrock/claude", {}, {}, "Amazon Bedrock"),
        (
            "--model=o4.1",
            {},
            {"project/.aider.model.settings.yml": f"- name: o4.1\n  extra_params: {{api_base: '{URL}'}}"},
            GATEWAY,
        ),
    ],
    "opencode": [
        ("", {"ANTHROPIC_BASE_URL": URL}, {}, GATEWAY),
        ("", {}, {".config/opencode/opencode.jsonc": f"// ours\n{BASE_URL}"}, GATEWAY),
        ("", {"U": URL}, {"project/opencode.json": BASE_URL.replace(URL, "{env:U}")}, f"at {GATEWAY}"),
        ("", {"OPENCODE_CONFIG": "~/c.json"}, {"c.json": BASE_URL}, GATEWAY),
        ("", {"OPENCODE_CONFIG_CONTENT": BASE_URL}, {}, GATEWAY),
        ("", {}, {".config/opencode/opencode.json": '{"model": "amazon-bedrock/claude"}'}, "Amazon Bedrock"),
        ("", {}, {".config/opencode/opencode.json": '{"model": "cohere/command"}'}, "another provider"),
        ("run -m corp/x", {}, {".config/opencode/opencode.json": BASE_URL.replace("anthropic", "corp")}, GATEWAY),
    ],
    "copilot": [
        ("", {"COPILOT_PROVIDER_BASE_URL": URL}, {}, GATEWAY),
        ("", {"GH_HOST": "corp.ghe.test"}, {}, "GitHub Enterprise"),
        (
            "--model corp/x",
            {},
            {".copilot/providers.json": f'{{"providers": [{{"name": "corp", "baseUrl": "{URL}"}}]}}'},
            GATEWAY,
        ),
    ],
}

NOT_REDIRECTED = {
    "claude": [
        ("", {"ANTHROPIC_BASE_URL": "https://API.anthropic.com:443/", "CLAUDE_CODE_USE_BEDROCK": "0"}, {}),
        ("", {"ANTHROPIC_BASE_URL": "", "CLAUDE_CODE_USE_POWERSHELL_TOOL": "1", "OPENAI_BASE_URL": URL}, {}),
        ("", {"CLAUDE_CODE_USE_VERTEX": "1"}, {".claude/settings.json": '{"env": {"CLAUDE_CODE_USE_VERTEX": ""}}'}),
        (f"-p -- --settings {shlex.quote(IN_ENV)}", {}, {}),
    ],
    "codex": [
        ("", {}, {".codex/config.toml": f'model_provider = "openai"\n{CORP}', ".codex/w.config.toml": CHOSEN}),
        ("", {}, {".codex/config.toml": CHOSEN.replace(GATEWAY, "api.openai.com")}),
        ("-c model_provider=openai", {}, {".codex/config.toml": CHOSEN}),
    ],
    "gemini": [("", {"GOOGLE_GENAI_USE_VERTEXAI": "false"}, {".env": f"# GOOGLE_GEMINI_BASE_URL={URL}"})],
    "aider": [
        ("--model anthropic/claude", {"OLLAMA_API_BASE": URL, "OPENAI_API_BASE": "https://api.openai.com/v1"}, {}),
        ("-m --openai-api-base=x", {}, {}),
    ],
    "opencode": [("", {}, {".config/opencode/opencode.json": BASE_URL.replace("anthropic", "unused")})],
    "copilot": [("", {"COPILOT_PROVIDER_BASE_URL": "https://api.anthropic.com", "GH_HOST": "github.com"}, {})],
}


@pytest.fixture
def attempt(user):
    """Start a script that has an agent's name, with some settings, and take those away again."""
    for name in REDIRECTED:
        write(user.home / "bin" / name, '#!/bin/sh\necho "started $ANTHROPIC_API_KEY"\n', 0o755)
    user.add_to_path(user.home / "bin")
    user.env |= dict.fromkeys(KEYS, KEY)
    user.defaults(f"agent.set_up_providers = false\n{QUIET_DEFAULTS}")

    def attempt(name, words, env, files, *flags):
        written = [write(user.home / path, text) for path, text in files.items()]
        env = {name: value.replace("~", str(user.home)) for name, value in env.items()}
        done = user.ag("run", *flags, name, *shlex.split(words), env=env, status=None)
        for path in written:
            path.unlink()
        return done

    return attempt


def profile(user, name, text):
    write(user.home / f".config/agentguard/profiles/{name}.toml", text)


@pytest.mark.parametrize("name", REDIRECTED)
@pytest.mark.sample(3)
def test_each_way_to_another_provider_refuses_the_start(user, attempt, name):
    for words, env, files, named in REDIRECTED[name]:
        done = attempt(name, words, env, files)
        assert (done.returncode, named in done.stderr) == (125, True), (words, env, files, done.stderr)
        assert KEY not in done.stderr
    user.assert_nothing_left()


@pytest.mark.parametrize("name", NOT_REDIRECTED)
@pytest.mark.sample(2)
def test_a_setting_that_leaves_the_usual_provider_in_use_is_no_refusal(attempt, name):
    for words, env, files in NOT_REDIRECTED[name]:
        done = attempt(name, words, env, files)
        assert done.stdout.startswith("started"), (words, env, files, done.stderr)


def test_a_refusal_quotes_no_secret_and_no_control_character(attempt):
    url = f"https://ada:hunter2@{GATEWAY}/v1\x1b[2J?key=hunter2"
    corp = f'{CHOSEN}experimental_bearer_token = "hunter2"\nhttp_headers.X = "hunter2"'.replace(
        "OPENAI_API_KEY", "hunter2"
    )
    for done in (
        attempt("claude", "", {"ANTHROPIC_BASE_URL": url}, {}),
        attempt("claude", "", {}, {".claude/settings.json": json.dumps({"env": {"ANTHROPIC_BASE_URL": url}})}),
        attempt("codex", "", {}, {".codex/config.toml": corp}),
    ):
        assert (done.returncode, "hunter2" in done.stderr, "\x1b" in done.stderr) == (125, False, False), done.stderr


def test_an_env_file_that_is_a_named_pipe_is_not_waited_for(user, attempt):
    os.mkfifo(user.home / ".env")
    assert attempt("aider", "", {}, {}).returncode == 0


@pytest.mark.slow
def test_a_gateway_that_the_config_sets_up_in_any_way_is_no_refusal(user, attempt):
    moved = f'credentials.ANTHROPIC_API_KEY.hosts = ["{GATEWAY}"]\n'
    passed, variable = 'env.pass = ["ANTHROPIC_*", "CLAUDE_*", "AWS_*"]\n', {"ANTHROPIC_BASE_URL": URL}
    own = f'credentials.TOKEN = {{ hosts = ["{GATEWAY}", "*.amazonaws.com"], source = "env:GEMINI_API_KEY" }}\n'
    in_home = f"agent.home_with.TOKEN.'.codex/config.toml' = '''{CHOSEN}'''"
    for name, config, env, files in (
        ("claude", moved + passed, variable, {}),
        ("claude", f'{moved}env.set.ANTHROPIC_BASE_URL = "{URL}"', variable, {}),
        ("claude", own + passed, variable, {}),
        ("claude", own + passed, {"CLAUDE_CODE_USE_BEDROCK": "1"}, {}),
        ("claude", f'{passed}network.allow = ["localhost:9"]', {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}, {}),
        ("claude", f'{moved}agent.harmless = ["ANTHROPIC_BASE_URL"]', {}, {".claude/settings.json": IN_ENV}),
        ("claude", "agent.providers = []", variable, {}),
        ("codex", own + in_home, {}, {".codex/config.toml": CHOSEN}),
        ("opencode", moved, {}, {".config/opencode/opencode.json": BASE_URL}),
    ):
        profile(user, name, config)
        assert (done := attempt(name, "", env, files)).returncode == 0, (config, done.stderr)
    for half in (moved, passed):
        profile(user, "claude", half)
        assert attempt("claude", "", variable, {}).returncode == 125
    profile(user, "claude", 'env.set.ANTHROPIC_BASE_URL = "https://api.anthropic.com"')
    assert "By your config, the task uses api.anthropic.com." in attempt("claude", "", variable, {}).stderr


def test_a_projects_file_counts_as_brought_only_if_it_is_committed(user, attempt):
    profile(user, "claude", f'credentials.ANTHROPIC_API_KEY.hosts = ["{GATEWAY}"]')
    assert attempt("claude", "", {}, {"project/.claude/settings.json": IN_ENV}).returncode == 125
    user.commit({".claude/settings.json": IN_ENV})
    assert attempt("claude", "", {}, {}).returncode == 0


def test_a_repository_cannot_switch_the_check_off(user, attempt):
    user.commit({".agentguard.toml": "agent.providers = []"})
    assert "a gateway" in attempt("claude", "", {"ANTHROPIC_BASE_URL": URL}, {}).stderr


def test_a_resume_a_fork_and_the_sdk_are_refused_too(user, attempt):
    assert attempt("claude", "", {}, {}, "--name=t").returncode == 0
    env = {"ANTHROPIC_BASE_URL": URL}
    assert GATEWAY in user.ag("resume", "t", env=env, status=125).stderr
    assert GATEWAY in user.ag("fork", "t", "0", env=env, status=125).stderr
    code = "import agentguard\nwith agentguard.Sandbox('.', profile='claude'): pass"
    python = Path(user.program).with_name("python")
    assert GATEWAY in user.call(python if python.exists() else sys.executable, "-c", code, env=env, status=1).stderr
    # The work stays within reach, and the key does not.
    done = user.ag("resume", "t", "--", "sh", "-c", 'echo "[$ANTHROPIC_API_KEY]"', env=env)
    assert (done.stdout, "no key or login of the agent's" in done.stderr) == ("[]\n", True)
    assert "agentguard" in user.ag("resume", "t").stdout


def test_a_start_over_d_bus_is_refused_too(user, attempt, bus):
    with pytest.raises(BusError, match=f"a gateway at {GATEWAY}"):
        bus.client().StartTask(user.repo, ["claude"], {"env": {**user.env, "ANTHROPIC_BASE_URL": URL}})


@pytest.mark.parametrize(
    ("agent", "path", "text", "env"),
    [
        (CLAUDE, ".claude/settings.local.json", IN_ENV, {"ANTHROPIC_AUTH_TOKEN": KEY}),
        (CODEX, ".codex/config.toml", CHOSEN, {"OPENAI_API_KEY": KEY}),
    ],
    ids=["claude", "codex"],
)
@pytest.mark.sample(1)
def test_the_printed_config_takes_the_real_agent_to_a_repositorys_provider(user, place, serve, agent, path, text, env):
    certificates = Certificates(place / "certificates", hosts := (GATEWAY, *USUAL))
    server = serve(Model(COMMIT), certificates)
    route(user, server, certificates, *hosts)
    put_on_path(user, agent)
    user.env |= env
    write(user.repo / path, text)
    command = ("run", "--name", "job", *agent.start, *agent.one_shot, "Do the work")
    refusal = user.ag(*command, status=125).stderr
    assert "a repository does not choose where your keys go" in refusal
    assert server.requests == []
    profile(user, agent.command, refusal.partition("This config sets it up:")[2].partition("  Fix: ")[0])
    assert DONE in user.ag(*command).stdout
    assert user.git("show", "agentguard/job:work.txt") == "by the agent"
    assert {one.headers["Host"] for one in server.requests} == {GATEWAY}
    assert all(KEY in str(one.headers) for one in server.requests if one.command == "POST")
