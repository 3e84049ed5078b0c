"""Builds the `TaskConfig` that is stored with a new task."""

import json
import os
from collections.abc import Mapping

import msgspec

from agentguard import paths
from agentguard.credentials.secrets import files, redact
from agentguard.daemon.planning import (
    carry,
    environment,
)
from agentguard.daemon.planning.proxy_config import ProxyPlan
from agentguard.daemon.planning.sandbox_request import engine_variables
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.gate import protected_paths
from agentguard.git import gitconfig
from agentguard.git.command import USER_VARIABLES
from agentguard.git.repository import Repository
from agentguard.protocol.control import StartRequest
from agentguard.sandbox.mounts import tool_roots

_FINDING_VARIABLES = (*USER_VARIABLES, *tool_roots.MANAGER_VARIABLES)


def _config(env: Mapping[str, str]) -> str:
    return os.path.join(paths.config_dir(env), "config.toml")


def finding_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {variable: env[variable] for variable in _FINDING_VARIABLES if variable in env}


def freeze(
    request: StartRequest,
    repository: Repository | None,
    network: ProxyPlan,
    carried: list[str],
    programs: list[str],
    *,
    cwd: str,
    data_dir: str,
) -> TaskConfig:
    """Build the config that is stored with a new task, with placeholders in place of secrets."""
    policy, secrets = network.policy, network.every_secret

    def disguised(texts: Mapping[str, str]) -> dict[str, str]:
        return {key: redact(text, secrets) for key, text in texts.items()}

    replace, env = msgspec.structs.replace, request.env
    config_dir = paths.config_dir(env)
    frozen = TaskConfig(
        policy=replace(
            policy,
            env=replace(policy.env, set=disguised(policy.env.set)),
            agent=replace(
                policy.agent,
                home=disguised(policy.agent.home),
                home_with={name: disguised(files) for name, files in policy.agent.home_with.items()},
                override=disguised(policy.agent.override),
            ),
        ),
        command=[redact(word, secrets) for word in request.argv],
        cwd=cwd,
        env=finding_variables(env),
        engine_env=engine_variables(policy, env),
        umask=request.umask,
        acp=request.acp,
        placeholders={secret.name: secret.placeholder for secret in secrets},
        common_dir="",
        base_ref=None,
        protected=[],
        programs=programs,
        hidden=[
            data_dir,
            config_dir,
            _config(env),  # it may be a link to somewhere else
            *files(secrets),
        ],
        git_files={},
        remotes=sorted(map(str, network.remotes)),
        flags=json.loads(redact(json.dumps(request.policy), secrets)),
    )
    if not repository:
        return frozen
    exclude = (*policy.agent.exclude, *environment.state_in(repository.root, policy, env))
    git_files = gitconfig.git_files(repository, env, carried=carried, exclude=exclude)
    return replace(
        frozen,
        common_dir=repository.common_dir,
        base_ref=repository.base_ref,
        protected=[
            *protected_paths.of_repository(repository, env),
            *(protected_paths.Rule(pattern, "filesystem.protect names it") for pattern in policy.filesystem.protect),
            *(protected_paths.Rule(protected_paths.literal(path), protected_paths.CARRIED) for path in carried),
        ],
        programs=[*carry.interpreters(repository.root, carried), *programs],
        hidden=[*frozen.hidden, repository.common_dir],
        git_files=disguised(gitconfig.with_checkout_settings(git_files, repository, env, sparse=policy.git.sparse)),
    )
