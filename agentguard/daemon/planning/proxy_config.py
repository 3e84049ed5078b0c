"""Builds a task's proxy settings from its policy and its caller. All calls block, and change no task."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from agentguard.credentials.logins import selection
from agentguard.credentials.secrets import Secret
from agentguard.policy.hosts import Target, parse_target
from agentguard.policy.schema import NetworkPolicy, Policy
from agentguard.protocol.left_out import LeftOut
from agentguard.proxy.context import Indexes, ProxySettings
from agentguard.proxy.tls.ca_bundle import TrustStore
from agentguard.proxy.upstream_proxy import Upstreams
from agentguard.toolchains.preset import Packages

if TYPE_CHECKING:
    from agentguard.daemon.planning.record_replay import RecordReplayPlan


class Asked(Protocol):
    """The fields of a request that the proxy's settings depend on."""

    cwd: str
    env: dict[str, str]
    record: str | None
    replay: str | None


class ProxyPlan(NamedTuple):
    """What the daemon has gathered for a proxy: the policy, the secrets with their sources, and the user's set-up."""

    policy: Policy
    secrets: Mapping[str, Secret]
    trust: TrustStore
    upstreams: Upstreams
    packages: Packages | None = None
    remotes: frozenset[Target] = frozenset()

    @classmethod
    def without_secrets(cls, policy: Policy, env: Mapping[str, str]) -> "ProxyPlan":
        """Plan a proxy that has the user's CAs and upstream proxy, and intercepts nothing."""
        return cls(
            policy, {}, TrustStore(policy.network.extra_ca, (), env, intercepts=False), Upstreams(policy.network, env)
        )

    def in_daemon(self, indexes: Indexes | None = None) -> ProxySettings:
        """Return the settings for a proxy that serves no task, and so has no runner."""
        return ProxySettings(self.policy, self.secrets, self.trust, self.upstreams, indexes, self.remotes)

    @property
    def every_secret(self) -> list[Secret]:
        of_packages = self.packages.secrets.values() if self.packages else ()
        return [*self.secrets.values(), *of_packages, *self.upstreams.secrets]


class Gathered(NamedTuple):
    """The proxy's settings, with the HOME files and the notices that go with them."""

    settings: ProxyPlan
    home_files: Mapping[str, str]
    notices: list[str]
    record_replay_plan: "RecordReplayPlan | None"
    left_out: tuple[LeftOut, ...] = ()


def for_run(
    policy: Policy,
    asked: Asked,
    repo: str,
    data_dir: str,
    remotes: Iterable[str],
    placeholders: Mapping[str, str],
    *,
    agent_keys: bool = True,
) -> Gathered:
    """Build the proxy's settings for a run, reading the secrets or, for a replay, making up dummy ones."""
    env, plan = asked.env, None
    if asked.record is not None or asked.replay is not None:
        from agentguard.daemon.planning import record_replay

        plan = record_replay.plan(asked.cwd, asked.record, asked.replay)
    if plan and plan.replayed:
        secrets, missing = record_replay.dummy_secrets(policy, env, plan.replayed, placeholders), list[str]()
    else:
        secrets, missing = selection.gather(
            policy if agent_keys else selection.without_agent_keys(policy), env, placeholders
        )
    found = gather(
        policy,
        secrets,
        env,
        repo=repo,
        data_dir=data_dir,
        remotes=remotes,
        placeholders=placeholders,
        plan=plan,
    )
    return found._replace(notices=[*missing, *found.notices])


def gather(
    policy: Policy,
    secrets: Mapping[str, Secret],
    env: Mapping[str, str],
    *,
    repo: str,
    data_dir: str,
    remotes: Iterable[str],
    placeholders: Mapping[str, str],
    plan: "RecordReplayPlan | None" = None,
) -> Gathered:
    """Build the proxy's settings from secrets that are already read."""
    network = policy.network
    packages = None
    if "packages" in network.presets:
        packages = Packages(env, repo, os.path.join(data_dir, "indexes"), placeholders)
    pushed_to = frozenset(map(parse_target, remotes))
    intercepts = bool(
        plan or secrets or packages or pushed_to or network.rules or network.push or network.quiet_requests
    )
    trust = TrustStore(network.extra_ca, packages.ca_files if packages else (), env, intercepts=intercepts)
    upstreams = Upstreams(NetworkPolicy(), {}) if plan and plan.replayed else Upstreams(network, env)
    return Gathered(
        ProxyPlan(policy, secrets, trust, upstreams, packages, pushed_to),
        packages.home_files if packages else {},
        [*upstreams.notices, *(packages.notices if packages else ())],
        plan,
        packages.left_out if packages else (),
    )
