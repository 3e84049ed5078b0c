"""Runs a live task's proxy and published ports, and records its network activity."""

import asyncio
import contextlib
import functools

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.policy.hosts import Target, parse_ports
from agentguard.policy.schema import Policy
from agentguard.policy.verdicts import SAID_NO, Question, Verdict
from agentguard.protocol import runner as messages
from agentguard.protocol.loopback import Loopback
from agentguard.protocol.run_state import Activity, NetworkRefusal, Port, now
from agentguard.proxy.context import ProxyContext
from agentguard.proxy.git_push import Pushes
from agentguard.proxy.git_ssh import SshRelay
from agentguard.proxy.listeners import Listeners
from agentguard.proxy.localhost import own_ports
from agentguard.proxy.metering.meter import TokenMeter
from agentguard.proxy.port_forward import PortForwarder
from agentguard.proxy.recording.format import Header, Recording
from agentguard.proxy.recording.index import RecordingIndex
from agentguard.proxy.recording.player import Player
from agentguard.proxy.recording.recorder import Recorder
from agentguard.proxy.recording.writer import RecordingWriter
from agentguard.proxy.server import Proxy
from agentguard.proxy.streams import Traffic
from agentguard.proxy.task_group import BoundedTaskGroup
from agentguard.runner import proxy_settings
from agentguard.runner.budget import RunLedger
from agentguard.runner.daemon_link import DaemonLink
from agentguard.runner.push_relay import PushRelay, run_ssh
from agentguard.runner.reporter import Reporter
from agentguard.runner.runtime_policy import RuntimePolicy
from agentguard.toolchains.index_finder import IndexFinder

MAX_REFUSED = 100  # distinct refusals on a task's record
_ASK_TOOLS_SECONDS = 2  # a shorter task asks for the default indexes only if it needs them
_MAX_TEXT = 500
_MISSED = "it is not in the recording"


class TaskNetwork:
    """Owns a task's proxy and port forwards, and observes the proxy for approvals, alerts and the audit log."""

    def __init__(
        self,
        config: messages.Configure,
        inside: Loopback,
        daemon: DaemonLink,
        reporter: Reporter,
        policy: RuntimePolicy,
    ) -> None:
        self.settings = proxy_settings.build(policy.policy, config.proxy, daemon)
        self.pushes = PushRelay(daemon)
        self._ssh_remotes, self._run_ssh = config.ssh_remotes, functools.partial(run_ssh, daemon)
        self._inside, self._directory = inside, config.directory
        self._reporter, self._state, self._policy = reporter, reporter.state, policy
        self._context = ProxyContext(self.settings, self, functools.partial(proxy_settings.resolve, daemon))
        self._ledger = RunLedger(config, daemon, reporter, policy)
        self.meter = TokenMeter(self._context, self._ledger, config.directory)
        self._context.middleware.append(self.meter)
        self.traffic = self._context.traffic
        self._jobs = BoundedTaskGroup(self._context.turns)
        self._published = PortForwarder(inside, self._jobs, self._context.turns, own_ports(policy.policy))
        self._ending = contextlib.ExitStack()
        policy.on_change.append(self._context.adopt)

    async def open(self) -> list[str]:
        """Start the proxy's listeners in the sandbox, and the policy's port forwards. Return notices for the user."""
        pushes = Pushes(self._context, self.pushes, self._directory)
        proxy = Proxy(self._context, pushes, SshRelay(self._context, pushes, self._ssh_remotes, self._run_ssh))
        listeners = Listeners(self._inside, self._jobs, self._context, proxy, containers=self._policy.policy.docker)
        try:
            notices = await listeners.open()
        except OSError as error:
            raise AgentGuardError(
                f"cannot listen inside the sandbox: {error.strerror}.", "Run `agentguard doctor`."
            ) from None
        for host_port, port in map(parse_ports, self._policy.policy.network.publish):
            notices.append(f"Its port {port} is at localhost:{self._published.add(host_port, port)}.")
        self._list_ports()
        if isinstance(finder := self.settings.indexes, IndexFinder):
            # Only a daemon can ask the tools, and there may be none when the task needs the answer.
            asyncio.get_running_loop().call_later(_ASK_TOOLS_SECONDS, finder.ask_defaults)
        return notices

    def use_recording(self, wanted: messages.RecordingFile, fd: int) -> None:
        """Record to the open file, or replay it."""
        if wanted.header:
            self._record(wanted.path, fd, msgspec.convert(wanted.header, Header))
        else:
            self._replay(wanted.path, fd)

    def _record(self, path: str, fd: int, header: Header) -> None:
        warn = functools.partial(self._reporter.alerts.add, "recording")
        recorder = Recorder(RecordingWriter(path, fd, header, warn), self.settings, self._directory, warn)
        self._context.record_replay = recorder

        def end() -> None:
            recorder.close()
            self._reporter.record("recorded", file=path, exchanges=recorder.exchanges)

        self._ending.callback(end)

    def _replay(self, path: str, fd: int) -> None:
        index = RecordingIndex(Recording(path, fd))
        self._context.record_replay = player = Player(index, self.settings, self._directory, self._missed)

        def adopt(policy: Policy) -> None:
            self._context.adopt(player.widened(policy))

        def end() -> None:
            player.close()
            self._reporter.record(
                "replayed", file=path, served=player.served, missed=player.missed, unused=index.unused
            )

        adopt(self._policy.policy)
        self._policy.on_change.append(adopt)
        self._ending.callback(end)

    def _missed(self, target: Target, request: str, difference: str) -> None:
        """Record a request that the recording lacks. `difference` quotes bodies, so it stays out of the audit log."""
        key = (*target, request[:_MAX_TEXT])
        first = next((one.reason for one in self._state.refused if (one.host, one.port, one.request) == key), "")
        self.record(target, Verdict("deny", _MISSED), request)
        for one in self._state.refused:
            if (one.host, one.port, one.request) == key:
                # Keep the first difference: later ones only follow from it.
                one.reason = first if first.startswith(_MISSED) else f"{_MISSED}: {difference}"

    def _list_ports(self) -> None:
        self._state.published = [Port(*pair) for pair in self._published.ports.items()]
        self._reporter.flush()

    async def publish(self, ports: str, *, remove: bool) -> None:
        """Add or remove a port forward from the host into the sandbox."""
        try:
            host_port, port = parse_ports(ports)
        except ValueError as error:
            raise AgentGuardError(f"{ports!r} names no port.", f"W{str(error)[1:]}.") from None
        if remove:
            await self._published.remove(host_port, port)
        else:
            self._published.add(host_port, port)
        self._list_ports()

    async def close(self) -> None:
        self._state.published = []
        self.meter.close()
        await self._jobs.close()
        await self._ledger.close()
        self._ending.close()

    async def ask(self, question: Question) -> str | None:
        """Ask the user for approval. Return None if it is granted, or else the reason."""
        return await self._policy.ask(question)

    def carried(self, target: Target, traffic: Traffic) -> None:
        """Record the bytes sent to and received from a target."""
        self._reporter.record("traffic", **target._asdict(), sent=traffic.sent, received=traffic.received)

    def used(self, credential: str, target: Target, request: str) -> None:
        """Record that a credential was used in a request."""
        self._reporter.record("credential", name=credential, **target._asdict(), request=request[:_MAX_TEXT])

    def alert_wrong_host(self, credential: str, target: Target) -> None:
        """Raise an alert that a placeholder was sent to the wrong host."""
        detail = "its placeholder was sent to a host that is not its own, where it is worthless"
        self._reporter.alerts.add("placeholder", f"{credential} to {target}", detail)

    def record(self, target: Target, verdict: Verdict, request: str) -> None:
        """Record the proxy's verdict on a connection or request, and raise an alert for a refusal."""
        request, reason = request[:_MAX_TEXT], verdict.reason[:_MAX_TEXT]
        activity = Activity(now(), *target, "allow" if verdict.action == "allow" else "deny", request, reason)
        self._reporter.network(activity)
        fields = {**target._asdict(), **({"request": request} if request else {})}
        self._reporter.record("request" if request else "connection", **fields, action=activity.action, reason=reason)
        if verdict.action == "allow" or verdict.quiet:
            return
        self._reporter.alerts.add("refused", request or str(target), reason)
        if not verdict.reason.endswith(SAID_NO):
            self._policy.suggest(verdict.question)
        refused = self._state.refused
        if known := next((one for one in refused if (one.host, one.port, one.request) == (*target, request)), None):
            known.count, known.reason, known.fix = known.count + 1, reason, verdict.fix
        elif len(refused) < MAX_REFUSED:
            refused.append(NetworkRefusal(*target, reason, verdict.fix, request=request))
