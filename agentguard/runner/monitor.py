"""Supervises one run of a task: its policy, alerts, limits, programs and audit log."""

import asyncio
import functools
import math
from collections.abc import Callable
from typing import Any

import msgspec

from agentguard.credentials.secrets import redact
from agentguard.daemon.planning.planner import LaunchPlan
from agentguard.daemon.state.approvals import Approvals
from agentguard.daemon.state.audit_writer import Auditor
from agentguard.daemon.state.database import Database
from agentguard.daemon.state.disk import DiskReserve
from agentguard.daemon.state.task import Limit
from agentguard.errors import AgentGuardError
from agentguard.policy import commands
from agentguard.policy.load import digest
from agentguard.policy.schema import Policy
from agentguard.runner import limit_enforcer
from agentguard.runner.alerts import Alerts
from agentguard.runner.exec_policy import ExecMonitor
from agentguard.runner.host_activity import HostActivity
from agentguard.runner.runtime_policy import RuntimePolicy
from agentguard.sandbox.base import SandboxHandle
from agentguard.sandbox.capabilities import CAPABILITIES
from agentguard.sandbox.spec import Usage

MAX_LOGGED_BYTES = 256 * 1024 * 1024  # of one run's commands and connections
_RECORD_BYTES = 250  # besides its own fields


def _for_the_log(policy: Policy, hide: Callable[[str], str]) -> dict[str, Any]:
    """Return the policy for the audit log, without the values that may hold secrets unknown to us."""
    values: dict[str, Any] = msgspec.to_builtins(policy)
    values["env"]["set"], values["agent"] = list(values["env"]["set"]), policy.agent.command
    for name, credential in policy.credentials.items():
        values["credentials"][name]["source"] = [source.partition(":")[0] for source in credential.sources]
    values["setup"] = policy.setup and hide(policy.setup)
    values["network"]["proxy_password"] = bool(policy.network.proxy_password)
    return values


class Monitor:
    """Ties one run's runtime policy, alerts, limit enforcer and audit records together."""

    def __init__(
        self,
        launch: LaunchPlan,
        database: Database,
        approvals: Approvals,
        auditor: Auditor,
        reserve: DiskReserve,
        host_activity: HostActivity,
    ) -> None:
        self.runtime_policy = RuntimePolicy(launch, database, approvals)
        self.alerts = Alerts(launch.task, database.events, auditor)
        self._task, self._auditor, self._reserve, self._host_activity = launch.task, auditor, reserve, host_activity
        self._disguise = functools.partial(redact, known=launch.egress.every_secret)
        self._own = launch.run["argv"], launch.command
        self._resumed_with = launch.resumed_with
        self._room = MAX_LOGGED_BYTES
        self._limit_enforcer: limit_enforcer.LimitEnforcer | None = None
        self._enforcing: asyncio.Task[None] | None = None
        self._say: Callable[[str], None] = lambda _: None

    @property
    def usage(self) -> Usage:
        """Return the usage as last sampled."""
        return self._limit_enforcer.usage if self._limit_enforcer else Usage()

    def adopt(self, sandbox: SandboxHandle) -> None:
        """Record the sandbox's limits and hook into its execve calls. Fail if it cannot apply the command rules."""
        task, policy = self._task, self.runtime_policy.policy
        task.limits = limit_enforcer.stated(policy.limits, sandbox.meter)
        if (cpus := policy.limits.cpus) and cpus % 1 and "cpus" not in sandbox.meter.hard:
            task.limits["cpus"] = Limit(whole := math.ceil(cpus), hard=not CAPABILITIES[task.backend].own_kernel)
            task.notices.append(f"Without a cgroup, limits.cpus is rounded up to {whole}. See `agentguard doctor`.")
        if sandbox.calls:
            sandbox.calls.start(ExecMonitor(self.runtime_policy, self.alerts, self.record, self._disguise, self._own))
            task.enforced = task.enforced + ["commands"] * (
                policy.commands.record or commands.has_rules(policy.commands)
            )
        elif commands.has_rules(policy.commands):
            raise AgentGuardError(
                f"the policy has rules for commands, which this {task.backend} sandbox cannot apply.",
                "Use the jail, or take commands.ask, commands.deny and commands.unknown out.",
            )

    def begin(
        self, sandbox: SandboxHandle, *, resumed: bool, say: Callable[[str], None], stop: Callable[[], None]
    ) -> None:
        """Write the run's first audit record and start enforcing limits, just before the command runs.

        `say` sends a warning to the attached client.
        """
        task = self._task
        self._auditor.begin(
            task,
            self.runtime_policy.policy.audit,
            resumed=resumed,
            command=self._resumed_with or task.command,
            **{name: getattr(task, name) for name in ("repository", "base", "profile", "backend", "enforced")},
            policy_hash=digest(self.runtime_policy.policy),
            policy=_for_the_log(self.runtime_policy.policy, self._disguise),
        )
        self._say = say
        self._limit_enforcer = limit_enforcer.LimitEnforcer(
            task, self.runtime_policy.policy.limits, sandbox.meter, self.limit, stop
        )
        self._enforcing = asyncio.create_task(self._limit_enforcer.run(self._reserve, self._host_activity))
        self._enforcing.add_done_callback(lambda job: None if job.cancelled() else stop())  # fail closed

    def limit(self, subject: str, detail: str) -> None:
        """Raise an alert about a limit, and warn the attached client the first time."""
        if self.alerts.add("limit", subject, detail):
            self._say(detail)

    def protected(self, path: str, reason: str) -> None:
        """Raise an alert that a protected path was changed."""
        self.alerts.add("protected", path, f"it was changed; unless git ignores it, the gate holds that: {reason}")

    def record(self, event: str, /, **fields: object) -> None:
        """Append an audit record of a kind that a task can cause without end, up to MAX_LOGGED_BYTES a run."""
        if self._room > 0:
            self._room -= _RECORD_BYTES + len(ascii(fields))
            self._auditor.write_often(self._task, event, **fields)
        else:
            self.alerts.add("audit", "full", "this run has filled its log: later commands and connections are left out")

    async def end(self, leftover_count: int = 0) -> None:
        """Withdraw pending approvals, take a last sample and flush alerts, once the command's processes are gone."""
        self.runtime_policy.withdraw()
        if self._enforcing and self._limit_enforcer:
            self._enforcing.cancel()
            await self._limit_enforcer.sample(leftover_count)
        self._reserve.give_up_if_tight()
        self.alerts.flush()
