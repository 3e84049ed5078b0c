"""Builds what a runner is told of its task, and notes on the task's record what its sandbox enforces."""

import math
import os

import msgspec

from agentguard.agents import prompts
from agentguard.credentials.secrets import Secret
from agentguard.daemon.planning import record_replay
from agentguard.daemon.planning.planner import LaunchPlan
from agentguard.daemon.planning.proxy_config import ProxyPlan
from agentguard.daemon.planning.sandbox_request import amounts
from agentguard.daemon.state.task import Task
from agentguard.errors import AgentGuardError
from agentguard.policy import commands, values
from agentguard.policy.schema import Policy
from agentguard.protocol import runner as messages
from agentguard.protocol.run_state import Limit, RunState, Used
from agentguard.protocol.usage import Spending
from agentguard.proxy.upstream_proxy import Upstream
from agentguard.sandbox.base import SandboxHandle
from agentguard.sandbox.capabilities import CAPABILITIES


def configure(launch: LaunchPlan, directory: str, sealed: str) -> messages.Configure:
    """Describe a run for its runner, whose own files go in `directory`."""
    task, policy, recording = launch.task, launch.frozen.policy, None
    if wanted := launch.record_replay_plan:
        header = None if wanted.replayed else record_replay.header(task, policy, launch.proxy.secrets)
        recording = messages.RecordingFile(wanted.path, msgspec.to_builtins(header))
    return messages.Configure(
        name=task.name,
        policy=policy,
        proxy=_proxy(launch.proxy),
        recording=recording,
        state=RunState(refused=task.refused, used=Used(disk=task.used.disk), spending=Spending(task.models)),
        run=launch.run,
        own_commands=[launch.run["argv"], launch.command],
        program=(launch.resumed_with or task.command)[0],
        sealed=sealed,
        directory=directory,
        output=os.path.join(task.directory, "output"),
        storage=task.storage,
        agent_mode=task.agent_mode,
        ssh_remotes=launch.frozen.ssh_remotes,
        budget=task.budget,
        shares_budget=task.group_budget is not None,
        has_prompt=bool(prompts.first_prompt(policy.agent, launch.command)),
    )


def _secret(secret: Secret) -> messages.SecretValue:
    source = secret.source
    lasts, exposed = (source.lasts, source.exposed) if source else (None, False)
    return messages.SecretValue(secret.name, secret.value(), secret.placeholder, lasts, exposed)


def _upstream(upstream: Upstream | None) -> messages.UpstreamProxy | None:
    if not upstream:
        return None
    password = _secret(upstream.password) if upstream.password else None
    return messages.UpstreamProxy(upstream.address, upstream.tls, upstream.user, password)


def _proxy(plan: ProxyPlan) -> messages.ProxyConfig:
    indexes = None
    if packages := plan.packages:
        secrets = list(map(_secret, packages.secrets.values()))
        listed = msgspec.to_builtins(packages.indexes)
        indexes = messages.PackageIndexes(listed, packages.at_defaults, secrets, packages.secret_hosts)
    return messages.ProxyConfig(
        secrets=list(map(_secret, plan.secrets.values())),
        roots=plan.trust.roots,
        authority=plan.trust.authority.pem if plan.trust.authority else None,
        upstream_for_tls=_upstream(plan.upstreams.for_tls),
        upstream_for_plain=_upstream(plan.upstreams.for_plain),
        no_proxy=plan.upstreams.exempt,
        packages=indexes,
        remotes=list(plan.remotes),
    )


def note_enforcement(task: Task, policy: Policy, sandbox: SandboxHandle) -> None:
    """Record the sandbox's layers and limits. Raise AgentGuardError if it cannot apply the command rules."""
    limits, hard = policy.limits, sandbox.meter.hard
    # The guest's kernel enforces these, and with Docker the command is its root.
    lifted = ("pids", "open_files") if policy.docker else ()
    task.enforced = list(sandbox.enforced)
    task.notices += sandbox.missing_protections
    wanted = amounts(limits)._asdict()
    task.limits = {name: Limit(value, name in hard) for name, value in wanted.items() if value and name not in lifted}
    task.limits["output"] = Limit(values.size(limits.output), hard=True)
    if limits.timeout:
        task.limits["timeout"] = Limit(values.seconds(limits.timeout), hard=True)
    if limits.cpus and limits.cpus % 1 and "cpus" not in hard:
        task.limits["cpus"] = Limit(whole := math.ceil(limits.cpus), hard=not CAPABILITIES[task.backend].own_kernel)
        task.notices.append(f"Without a cgroup, limits.cpus is rounded up to {whole}. See `agentguard doctor`.")
    if commands.has_rules(policy.commands) and not sandbox.calls:
        raise AgentGuardError(
            f"the policy has rules for commands, which this {task.backend} sandbox cannot apply.",
            "Use the jail, or take commands.ask, commands.deny and commands.unknown out.",
        )
    if sandbox.calls and (policy.commands.record or commands.has_rules(policy.commands)):
        task.enforced.append("commands")
