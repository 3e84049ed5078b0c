"""Runs a live task's proxy and published ports, and records its network activity."""

import contextlib
import datetime
import functools
import os
from collections import deque
from typing import TYPE_CHECKING, Literal

import msgspec

from agentguard.daemon.export import push_inspection
from agentguard.daemon.planning.planner import LaunchPlan
from agentguard.daemon.state.approvals import SAID_NO
from agentguard.daemon.state.database import Database
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import NetworkRefusal, Port, now
from agentguard.errors import NOT_FOUND, NOT_RUNNABLE, AgentGuardError
from agentguard.policy.hosts import Target, parse_ports
from agentguard.policy.schema import Policy
from agentguard.policy.verdicts import Question, Verdict
from agentguard.protocol.events import NetworkActivity
from agentguard.protocol.loopback import Loopback
from agentguard.proxy.context import ProxyContext
from agentguard.proxy.git_push import Pushes
from agentguard.proxy.listeners import Listeners
from agentguard.proxy.port_forward import PortForwarder
from agentguard.proxy.server import Proxy
from agentguard.proxy.streams import Traffic
from agentguard.proxy.task_group import BoundedTaskGroup
from agentguard.runner.monitor import Monitor

if TYPE_CHECKING:
    from agentguard.daemon.planning.record_replay import RecordReplayPlan

MAX_REFUSED = 100  # distinct refusals on a task's record
KEPT_ACTIVITY = 500
_MAX_TEXT = 500
_MISSED = "it is not in the recording"


class Activity(msgspec.Struct):
    """One connection or request that the proxy allowed or denied."""

    time: datetime.datetime
    host: str
    port: int
    action: Literal["allow", "deny"]
    request: str  # empty for a connection; never with a query
    reason: str


class TaskNetwork:
    """Owns a task's proxy and port forwards, and observes the proxy for approvals, alerts and the audit log."""

    def __init__(self, launch: LaunchPlan, database: Database, monitor: Monitor) -> None:
        self.activity: deque[Activity] = deque(maxlen=KEPT_ACTIVITY)
        self._task, self._frozen = launch.task, launch.frozen
        self._database, self._monitor = database, monitor
        self._egress = ProxyContext(launch.egress, self)
        self._record_replay_plan, self._ending = launch.record_replay_plan, contextlib.ExitStack()
        self._task.recorded_to = self._task.replayed_from = None
        monitor.runtime_policy.on_change.append(self._egress.adopt)
        self.traffic = self._egress.traffic
        self._jobs = BoundedTaskGroup(self._egress.turns)
        self._published: PortForwarder | None = None
        self._task.published = []

    async def open(self, inside: Loopback) -> None:
        """Start the proxy's listeners in the sandbox, any recording or replay, and the policy's port forwards."""
        task, egress = self._task, self._egress
        if self._record_replay_plan:
            (self._replay if self._record_replay_plan.library else self._record)(self._record_replay_plan)
        inspect = functools.partial(push_inspection.inspect, task, self._frozen)
        proxy = Proxy(egress, Pushes(egress, inspect, task.directory))
        try:
            task.notices += await Listeners(inside, self._jobs, egress, proxy).open()
        except OSError as error:
            raise AgentGuardError(
                f"cannot listen inside the sandbox: {error.strerror}.", "Run `agentguard doctor`."
            ) from None
        self._published = PortForwarder(inside, self._jobs, egress.turns)
        for host_port, port in map(parse_ports, egress.policy.network.publish):
            task.notices.append(f"Its port {port} is at localhost:{self._published.add(host_port, port)}.")
        self._list_ports()

    def _record(self, wanted: "RecordReplayPlan") -> None:
        from agentguard.daemon.planning import record_replay

        task, path, warn = self._task, wanted.path, functools.partial(self._monitor.alerts.add, "recording")
        self._egress.record_replay = recorder = record_replay.recorder(
            path, task, self._frozen.policy, self._egress.settings, warn
        )
        task.recorded_to = path

        def end() -> None:
            recorder.close()
            if task.state == State.RUNNING and task.exit_code not in (NOT_FOUND, NOT_RUNNABLE):
                self._monitor.record("recorded", file=path, exchanges=recorder.exchanges)
            else:  # the command never ran, and an empty file would be in the way of the next try
                with contextlib.suppress(OSError):
                    os.unlink(path)

        self._ending.callback(end)

    def _replay(self, wanted: "RecordReplayPlan") -> None:
        from agentguard.daemon.planning import record_replay
        from agentguard.proxy.recording.player import Player

        task, egress, library = self._task, self._egress, wanted.library
        assert library is not None
        egress.record_replay = player = Player(library, egress.settings, task.directory, self._missed)
        task.replayed_from = wanted.path
        task.notices += record_replay.notices(library.recording, task, self._frozen.policy)

        def adopt(policy: Policy) -> None:
            egress.adopt(player.widened(policy))

        def end() -> None:
            player.close()
            if task.state == State.RUNNING:
                counts = {"served": player.served, "missed": player.missed, "unused": library.unused}
                self._monitor.record("replayed", file=wanted.path, **counts)

        adopt(egress.policy)
        self._monitor.runtime_policy.on_change.append(adopt)
        self._ending.callback(end)

    def _missed(self, target: Target, request: str, difference: str) -> None:
        """Record a request that the recording lacks. `difference` quotes bodies, so it stays out of the audit log."""
        key = (*target, request[:_MAX_TEXT])
        first = next((one.reason for one in self._task.refused if (one.host, one.port, one.request) == key), "")
        self.record(target, Verdict("deny", _MISSED), request)
        for one in self._task.refused:
            if (one.host, one.port, one.request) == key:
                # Keep the first difference: later ones only follow from it.
                one.reason = first if first.startswith(_MISSED) else f"{_MISSED}: {difference}"

    def _list_ports(self) -> None:
        self._task.published = [Port(*pair) for pair in self._published.ports.items()] if self._published else []

    async def publish(self, ports: str, *, remove: bool) -> None:
        """Add or remove a port forward from the host into the sandbox."""
        try:
            host_port, port = parse_ports(ports)
        except ValueError as error:
            raise AgentGuardError(f"{ports!r} names no port.", f"W{str(error)[1:]}.") from None
        if not self._published:
            raise AgentGuardError(f"{self._task.name} is not running.", f"agentguard resume {self._task.name}")
        if "network.publish" in self._egress.policy.fixed:
            raise AgentGuardError(f"the profile {self._task.profile} fixes network.publish.", "Use another profile.")
        if remove:
            await self._published.remove(host_port, port)
        else:
            self._published.add(host_port, port)
        self._list_ports()
        self._database.save(self._task)

    async def close(self) -> None:
        self._published = None
        self._list_ports()
        await self._jobs.close()
        self._ending.close()
        self._task.sent += self.traffic.sent
        self._task.received += self.traffic.received
        self.traffic.sent = self.traffic.received = 0

    async def ask(self, question: Question) -> str | None:
        """Ask the user for approval. Return None if it is granted, or else the reason."""
        return await self._monitor.runtime_policy.ask(question)

    def carried(self, target: Target, traffic: Traffic) -> None:
        """Record the bytes sent to and received from a target."""
        self._monitor.record("traffic", **target._asdict(), sent=traffic.sent, received=traffic.received)

    def used(self, credential: str, target: Target, request: str) -> None:
        """Record that a credential was used in a request."""
        self._monitor.record("credential", name=credential, **target._asdict(), request=request[:_MAX_TEXT])

    def alert_wrong_host(self, credential: str, target: Target) -> None:
        """Raise an alert that a placeholder was sent to the wrong host."""
        detail = "its placeholder was sent to a host that is not its own, where it is worthless"
        self._monitor.alerts.add("placeholder", f"{credential} to {target}", detail)

    def record(self, target: Target, verdict: Verdict, request: str) -> None:
        """Record the proxy's verdict on a connection or request, and raise an alert for a refusal."""
        request, reason = request[:_MAX_TEXT], verdict.reason[:_MAX_TEXT]
        activity = Activity(now(), *target, "allow" if verdict.action == "allow" else "deny", request, reason)
        self.activity.append(activity)
        self._database.events.emit(NetworkActivity(self._task.name, msgspec.to_builtins(activity)))
        fields = {**target._asdict(), **({"request": request} if request else {})}
        self._monitor.record("request" if request else "connection", **fields, action=activity.action, reason=reason)
        if verdict.action == "allow" or verdict.quiet:
            return
        self._monitor.alerts.add("refused", request or str(target), reason)
        if not verdict.reason.endswith(SAID_NO):
            self._monitor.runtime_policy.suggest(verdict.question)
        refused = self._task.refused
        if known := next((one for one in refused if (one.host, one.port, one.request) == (*target, request)), None):
            known.count, known.reason, known.fix = known.count + 1, reason, verdict.fix
        elif len(refused) < MAX_REFUSED:
            refused.append(NetworkRefusal(*target, reason, verdict.fix, request=request))
