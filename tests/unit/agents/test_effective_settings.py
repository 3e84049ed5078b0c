"""An administrator's files, which a test cannot put in /etc, and policies that the first release froze."""

import fnmatch
import shlex

import msgspec
import pytest

from agentguard.agents import arguments, providers
from agentguard.agents.effective_settings import EffectiveSettings
from agentguard.policy.load import load, upgraded
from agentguard.policy.schema import LATER_KEYS, Policy
from agentguard.policy.values import as_table

URL = "https://llm.corp.test/v1"
IN_ENV = f'{{"env": {{"ANTHROPIC_BASE_URL": "{URL}"}}}}'


def policy_of(command):
    return load({"HOME": "/nonexistent"}, None, command, None, {}).policy


@pytest.mark.parametrize(
    ("command", "path", "content"),
    [
        ("claude", "/etc/claude-code/managed-settings.json", IN_ENV),
        ("claude", "/etc/claude-code/managed-settings.d/10-gateway.json", IN_ENV),
        ("codex", "/etc/codex/config.toml", f'openai_base_url = "{URL}"'),
        (
            "codex -c model_provider=openai",
            "/etc/codex/managed_config.toml",
            f'model_provider = "c"\nmodel_providers.c.base_url = "{URL}"',
        ),
        (
            "opencode",
            "/etc/opencode/opencode.jsonc",
            f'{{"provider": {{"openai": {{"options": {{"baseURL": "{URL}"}}}}}}}}',
        ),
    ],
)
def test_an_administrators_provider_is_found_over_the_users(command, path, content):
    name, *words = shlex.split(command)
    agent, env = policy_of(name).agent, {"ANTHROPIC_BASE_URL": "https://api.anthropic.com"}

    def elsewhere(files):
        found = providers.endpoints(agent.providers, EffectiveSettings(agent, env, words, files, repo="/r", cwd="/r"))
        return [(one.url, one.causes[0].origin) for one in found.values() if not one.is_usual]

    assert elsewhere(lambda _: []) == []
    assert elsewhere(lambda pattern: [(path, content.encode())] * fnmatch.fnmatch(path, pattern)) == [(URL, path)]


def as_first_released(command):
    table = as_table(policy_of(command))
    for key in (*LATER_KEYS["agent"], "repeat", "unless"):
        del table["agent"][key]
    table["agent"]["resume_unattended"] = [word for word in table["agent"]["resume_unattended"] if word != "${repeat}"]
    table["credentials"].get("CLAUDE_LOGIN", {}).update(only=[], guarded_hosts=[])
    return msgspec.convert(table, Policy)


@pytest.mark.parametrize("command", ["claude", "codex", "gemini", "opencode", "aider", "copilot"])
def test_an_old_task_resumes_with_todays_knowledge_of_its_agent(command):
    old, new = as_first_released(command), policy_of(command)
    assert upgraded(old) == upgraded(new) == new != old
    assert "--model=m" in arguments.continuation(upgraded(old).agent, [command, "--model=m"])
