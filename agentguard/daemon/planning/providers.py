"""Checks that a task's agent would use the same API endpoints as the user's own agent. All calls block."""

import fnmatch
import glob
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from agentguard import paths
from agentguard.agents import arguments, home, providers, user_config
from agentguard.agents.lookup import EffectiveSettings
from agentguard.agents.providers import Endpoint
from agentguard.credentials.secrets import Secret
from agentguard.daemon.planning import environment
from agentguard.errors import AgentGuardError
from agentguard.policy.schema import Policy

Committed = Callable[[str], bytes | None]  # from a path in the repository to its content where the task starts


class Run(NamedTuple):
    """The inputs that decide which provider a run's agent uses."""

    policy: Policy
    profile: str
    argv: list[str]
    env: Mapping[str, str]  # the caller's
    repo: str
    cwd: str
    committed: Committed


def check_start(run: Run) -> list[str]:
    """Refuse a task that would not use the provider that the user's settings select. Return notices."""
    missed, notices = _compare(run, outside := _outside(run))
    if missed:
        from agentguard.agents import provider_config

        path = os.path.join(paths.config_dir(run.env), "profiles", f"{run.profile}.toml")
        raise provider_config.refusal(missed, outside, run.policy, path)
    return notices


def check_resume(run: Run) -> tuple[bool, list[str]]:
    """Check the provider under a frozen policy. Return whether the run gets the agent's keys, and notices.

    Another command than the agent runs all the same, without them, since the user must be able to reach the work.
    """
    missed, notices = _compare(run, _outside(run))
    if not (missed := [one for one in missed if not _was_set_up_by_files(one, run.policy)]):
        return True, notices
    reason = f"{providers.describe(missed[0], run.policy)}, which the task was not set up for"
    if arguments.is_agent(run.policy.agent, run.argv):
        raise AgentGuardError(
            f"{reason}.", "Resume it without that setting. Or start a new task, which prints what it needs."
        )
    return False, [f"This run has no key or login of the agent's: {reason}."]


def _was_set_up_by_files(endpoint: Endpoint, policy: Policy) -> bool:
    """Tell whether a task of the first release seems to have had settings files for this endpoint.

    That release did not freeze `agent.home_with`, so a key for the endpoint is the only evidence.
    """
    has_key = any(endpoint.is_at(one.hosts) for one in policy.credentials.values())
    return has_key and not policy.agent.home_with and all(one.path[0] != "env" for one in endpoint.causes)


def _compare(run: Run, outside: EffectiveSettings) -> tuple[list[Endpoint], list[str]]:
    """Return the endpoints that the task would miss, and a notice for each that the user's config replaces."""
    policy, missed, notices = run.policy, [], []
    wanted = [one for one in providers.endpoints(policy.agent.providers, outside).values() if not one.is_usual]
    inside = providers.endpoints(policy.agent.providers, _inside(run)) if wanted else {}
    for one in wanted:
        if not providers.is_followed(one, inside.get(one.group), policy):
            missed.append(one)
        elif (used := inside[one.group].target) and used != one.target:
            notices.append(f"{providers.describe(one, policy)}. By your config, the task uses {used.as_allowed}.")
    return missed, notices


def _outside(run: Run) -> EffectiveSettings:
    """Return the agent's settings as they are on the host."""
    agent = run.policy.agent

    def files(path: str) -> Iterator[tuple[str, bytes]]:
        return _read(user_config.on_host(agent, path[2:], run.env) if path.startswith("~/") else path)

    words = run.argv[1:] if arguments.is_agent(agent, run.argv) else []
    return EffectiveSettings(agent, run.env, words, files, repo=run.repo, cwd=run.cwd)


def _inside(run: Run) -> EffectiveSettings:
    """Return the agent's settings as they would be in the task."""
    policy, agent, user_home = run.policy, run.policy.agent, paths.home(run.env)
    # No source is read yet, so each key that the policy names is taken to be there.
    keys = {name: Secret(name, "", None, name) for name, one in policy.credentials.items() if one.sources}
    seeded = home.seed(agent, run.env, keys, repo=run.repo, cwd=run.cwd).files
    shown = [paths.expand(path, run.env) for path in policy.filesystem.read]

    def files(path: str) -> Iterator[tuple[str, bytes]]:
        path = os.path.normpath(paths.expand(path, run.env))
        if (in_home := os.path.relpath(path, user_home)) in seeded:
            yield path, os.fsencode(seeded[in_home])
        elif paths.is_within(path, run.repo):
            name = os.path.relpath(path, run.repo)
            if (content := run.committed(name)) is not None:
                yield path, content
            elif any(fnmatch.fnmatch(f"/{name}/", f"*/{one.strip('/')}/*") for one in policy.filesystem.carry):
                yield from _read(path)
        else:
            yield from (found for found in _read(path) if any(paths.is_within(found[0], one) for one in shown))

    env = environment.passed(policy, run.env) | policy.env.set
    words = arguments.arguments(agent, run.argv)[1:] if arguments.is_agent(agent, run.argv) else []
    return EffectiveSettings(agent, env, words, files, repo=run.repo, cwd=run.cwd)


def _read(pattern: str) -> Iterator[tuple[str, bytes]]:
    """Yield the regular files that can be read. Reading a named pipe, as some `.env` files are, would block."""
    folder, name = os.path.split(pattern)
    for found in sorted(glob.glob(name, root_dir=folder)) if "*" in name else [name]:
        if os.path.isfile(path := os.path.join(folder, found)):
            try:
                with open(path, "rb") as file:
                    yield path, file.read(user_config.MAX_SETTINGS)
            except OSError:
                continue
