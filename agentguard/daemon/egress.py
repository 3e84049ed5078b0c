"""Gathering, from a policy and its caller, all that a task's proxy needs. It blocks, and changes no task."""

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from agentguard.packages.preset import Packages
from agentguard.policy.hosts import parse_target
from agentguard.policy.schema import Policy
from agentguard.proxy.credentials import Secret
from agentguard.proxy.egress import Settings
from agentguard.proxy.trust import Trust
from agentguard.proxy.upstream import Upstreams


class Gathered(NamedTuple):
    settings: Settings
    home_files: Mapping[str, str]
    notices: list[str]


def gather(
    policy: Policy,
    secrets: Mapping[str, Secret],
    env: Mapping[str, str],
    *,
    repo: str,
    data_dir: str,
    remotes: Iterable[str],
    placeholders: Mapping[str, str],
) -> Gathered:
    network = policy.network
    packages = None
    if "packages" in network.presets:
        packages = Packages(env, repo, os.path.join(data_dir, "indexes"), placeholders)
    pushed_to = frozenset(map(parse_target, remotes))
    opens = bool(secrets or packages or pushed_to or network.rules or network.push)
    trust = Trust(network.extra_ca, packages.ca_files if packages else (), env, opens=opens)
    upstreams = Upstreams(network, env)
    return Gathered(
        Settings(policy, secrets, trust, upstreams, packages, pushed_to),
        packages.home_files if packages else {},
        [*upstreams.notices, *(packages.notices if packages else ())],
    )
