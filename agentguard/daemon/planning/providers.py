"""Has a task's agent use the same API endpoints as the user's own agent, or refuses the run. All calls block."""

import fnmatch
import glob
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from agentguard import paths
from agentguard.agents import arguments, home, provider_keys, provider_setup, providers, user_config
from agentguard.agents.effective_settings import EffectiveSettings
from agentguard.agents.provider_setup import ProviderSetup, UnsupportedProviderError
from agentguard.agents.providers import Endpoint
from agentguard.credentials.secrets import Secret
from agentguard.daemon.planning import environment
from agentguard.errors import AgentGuardError
from agentguard.policy.schema import Policy

Committed = Callable[[str], bytes | None]  # from a path in the repository to its content where the task starts

_FROM_REPOSITORY = (
    "A file in the repository names it or its credentials, and a repository does not choose where your keys go. "
    "If it is right, set the same in your environment or in your own settings."
)


class Run(NamedTuple):
    """The inputs that decide which provider a run's agent uses."""

    policy: Policy
    profile: str
    argv: list[str]
    env: Mapping[str, str]  # the caller's
    repo: str
    cwd: str
    committed: Committed


class ProviderPlan(NamedTuple):
    """How a run reaches its agent's providers."""

    policy: Policy
    env: dict[str, str]  # the caller's, with where the keys are that the agent's settings name
    urls: dict[str, str]  # by group, of the providers that were set up
    notices: list[str]
    keyed: bool = True  # whether the run gets the agent's keys


def for_start(run: Run, *, replay: bool) -> ProviderPlan:
    """Set up the providers that the user's own settings select. Refuse a task that would use others."""
    outside, policy = _outside(run), run.policy
    selected = providers.endpoints(policy.agent.providers, outside)
    missed, notices = _compare(run, selected)
    plan, reasons = ProviderPlan(policy, dict(run.env), {}, notices), list[str]()
    wanted = [one for one in selected.values() if one in missed or _lacks_key(one, outside, run)]
    if wanted and policy.agent.set_up_providers:
        done, reasons = _set_up(run, wanted, outside)
        if not reasons:
            plan = done._replace(notices=[*notices, *done.notices])
            reached = _reached(run._replace(policy=plan.policy), missed) if missed else []
            missed = [one for one in missed if one not in reached]
    if missed and not replay:
        from agentguard.agents import provider_config

        path = os.path.join(paths.config_dir(run.env), "profiles", f"{run.profile}.toml")
        raise provider_config.refusal(missed, reasons, outside, policy, path)
    return plan


def _lacks_key(endpoint: Endpoint, settings: EffectiveSettings, run: Run) -> bool:
    """Tell whether the settings have a key for an endpoint that the task reaches, and the policy has none."""
    policy = run.policy
    if endpoint.is_usual:
        return providers.lacks_key(endpoint, settings, policy, run.env)
    if any(endpoint.is_at(one.hosts) for one in policy.credentials.values()):
        return False
    managed = {name for name, one in policy.credentials.items() if one.sources}
    passed = (environment.passed(policy, run.env) | policy.env.set).keys() - managed
    keys = provider_keys.find(endpoint.provider, settings)
    return any(key.variable not in passed for key in keys) and bool(_reached(run, [endpoint]))


def _set_up(run: Run, wanted: list[Endpoint], outside: EffectiveSettings) -> tuple[ProviderPlan, list[str]]:
    """Set up these endpoints as far as the user's own settings select them. Return the reasons against any too."""
    own = _outside(run, own=True)
    selected = providers.endpoints(run.policy.agent.providers, own)
    setup, done, reasons = ProviderSetup(run.policy, own, outside), [], []
    for one in wanted:
        same = selected.get(one.group)
        if not same or provider_setup.identity(same, own) != provider_setup.identity(one, outside):
            reasons += [] if one.is_usual else [_FROM_REPOSITORY]
            continue
        try:
            setup.add(same)
            done.append(same)
        except UnsupportedProviderError as reason:
            reasons.append(str(reason))
    policy, env = setup.policy() if done else run.policy, provider_setup.agent_keys(done, own).added_to(run.env)
    notices = [f"{providers.describe(one, policy)}, and so does the task." for one in done if not one.is_usual]
    notices += (f"The key for {one.target.host} is from your settings." for one in done if one.is_usual and one.target)
    return ProviderPlan(policy, env, {one.group: one.url for one in done}, notices), reasons


def _reached(run: Run, wanted: list[Endpoint]) -> list[Endpoint]:
    """Return those of the endpoints that the task's agent would select, and could reach."""
    inside = providers.endpoints(run.policy.agent.providers, _inside(run))
    same = (one for one in wanted if one.group in inside and inside[one.group].target == one.target)
    return [one for one in same if providers.is_reachable(one, run.policy)]


def for_resume(run: Run, urls: dict[str, str], *, replay: bool) -> ProviderPlan:
    """Check the providers under a frozen policy, which has set up those of `urls`, and find their keys again.

    Another command than the agent runs all the same, without them, since the user must be able to reach the work.
    """
    policy, plan = run.policy, ProviderPlan(run.policy, dict(run.env), urls, [])
    if replay:
        return plan
    selected = providers.endpoints(policy.agent.providers, _outside(run))
    missed, notices = _compare(run, {group: one for group, one in selected.items() if group not in urls})
    missed = [one for one in missed if not _was_set_up_by_files(one, policy)]
    missed += (one for group, one in selected.items() if urls.get(group, one.url) != one.url)
    reasons = [f"{providers.describe(one, policy)}, which the task was not set up for" for one in missed]
    if urls:
        # Without its URL, the same variable may hold the key of another provider.
        own = _outside(run, own=True)
        now = providers.endpoints(policy.agent.providers, own)
        same = [one for group, one in now.items() if urls.get(group) == one.url]
        gone = (url for group, url in urls.items() if all(one.group != group for one in same))
        reasons += (f"your settings no longer select {urlsplit(url).netloc}, which the task uses" for url in gone)
        plan = plan._replace(env=provider_setup.agent_keys(same, own).added_to(run.env))
    if not reasons:
        return plan._replace(notices=notices)
    if arguments.is_agent(policy.agent, run.argv):
        raise AgentGuardError(f"{reasons[0]}.", "Resume it with the settings that it began with, or start a new task.")
    return plan._replace(keyed=False, notices=[f"This run has no key or login of the agent's: {reasons[0]}."])


def _was_set_up_by_files(endpoint: Endpoint, policy: Policy) -> bool:
    """Tell whether a task of the first release seems to have had settings files for this endpoint.

    That release did not freeze `agent.home_with`, so a key for the endpoint is the only evidence.
    """
    has_key = any(endpoint.is_at(one.hosts) for one in policy.credentials.values())
    return has_key and not policy.agent.home_with and all(one.path[0] != "env" for one in endpoint.causes)


def _compare(run: Run, selected: Mapping[str, Endpoint]) -> tuple[list[Endpoint], list[str]]:
    """Return the endpoints that the task would miss, and a notice for each that the user's config replaces."""
    policy, missed, notices = run.policy, [], []
    wanted = [one for one in selected.values() if not one.is_usual]
    inside = providers.endpoints(policy.agent.providers, _inside(run)) if wanted else {}
    for one in wanted:
        if not providers.is_followed(one, inside.get(one.group), policy):
            missed.append(one)
        elif (used := inside[one.group].target) and used != one.target:
            notices.append(f"{providers.describe(one, policy)}. By your config, the task uses {used.as_allowed}.")
    return missed, notices


def _outside(run: Run, *, own: bool = False) -> EffectiveSettings:
    """Return the agent's settings as they are on the host. With `own`, leave out the files that are not the user's."""
    agent = run.policy.agent

    def files(path: str) -> Iterator[tuple[str, bytes]]:
        found = _read(user_config.on_host(agent, path[2:], run.env) if path.startswith("~/") else path)
        return (one for one in found if not own or _is_own(one[0], run))

    words = arguments.own_words(agent, run.argv) or []
    return EffectiveSettings(agent, run.env, words, files, repo=run.repo, cwd=run.cwd)


def _is_own(path: str, run: Run) -> bool:
    """Tell whether a file is the user's or root's, and is neither in the repository nor in one around it."""
    real, user_home = os.path.realpath(path), os.path.realpath(paths.home(run.env))
    around = (top for top in paths.work_trees(os.path.realpath(run.cwd)) if not paths.is_within(user_home, top))
    if any(paths.is_within(one, top) for top in (run.repo, *around) for one in (os.path.normpath(path), real)):
        return False
    return os.stat(real).st_uid in (0, os.getuid())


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
    env |= {name: name for name, one in policy.credentials.items() if one.required}
    words = arguments.own_words(agent, arguments.arguments(agent, run.argv)) or []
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
