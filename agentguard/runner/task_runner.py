"""A runner's life, from its task's description to its exit."""

import asyncio
import contextlib
import functools
import json
import os
import signal
import socket

import msgspec

from agentguard import errors
from agentguard.credentials.secrets import redact
from agentguard.errors import AgentGuardError
from agentguard.protocol import guest_messages
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.protocol.run_state import now
from agentguard.runner import confine
from agentguard.runner.activity import ActivityMonitor
from agentguard.runner.clients import Clients
from agentguard.runner.command import Command
from agentguard.runner.daemon_link import DaemonLink
from agentguard.runner.exec_policy import ExecMonitor
from agentguard.runner.limit_enforcer import LimitEnforcer
from agentguard.runner.network import TaskNetwork
from agentguard.runner.reporter import Reporter
from agentguard.runner.requests import RequestHandler, relay_export
from agentguard.runner.runtime_policy import RuntimePolicy
from agentguard.sandbox.attach import attach
from agentguard.util import timeouts
from agentguard.util.aio import run_until
from agentguard.util.process_title import set_title

_RESERVE_SECONDS = timeouts.scaled(5)
_FALLBACK_RESERVE = 16 * 1024 * 1024


async def run_task(connection: socket.socket) -> None:
    """Run one task for the daemon at the other end of `connection`.

    Until the command starts, the run ends if that daemon goes. From then on it needs none, and any may adopt it.
    """
    daemon = DaemonLink(connection)
    try:
        await _run(daemon)
    except ChannelClosedError:
        return
    except AgentGuardError as failure:
        daemon.send(messages.Failed(failure.message, failure.fix, failure.status))
    except OSError as error:
        daemon.send(messages.Failed(f"{error}.", "Check that the data directory's disk has room.", errors.FAILED))
    await daemon.link.flush()


async def _run(daemon: DaemonLink) -> None:
    config, _ = await daemon.expect(messages.Configure)
    set_title(f"agentguard: runner of {config.name}")
    prepare, fds = await daemon.expect(messages.Prepare)
    task_directory = os.path.dirname(config.directory)
    confine.restrict_files(
        writable=[config.directory, config.output], readable=prepare.readable, listable=[task_directory]
    )

    async with contextlib.AsyncExitStack() as stack:
        stack.callback(os.close, fds["lock"])
        sandbox = await attach(prepare.sandbox, fds)
        stack.push_async_callback(sandbox.destroy)
        sandbox.channel.send_message(prepare.request)
        assert sandbox.loopback is not None

        reporter = Reporter(config, daemon)
        stack.callback(reporter.flush)
        policy = RuntimePolicy(config.policy, daemon, reporter)
        network = TaskNetwork(config, sandbox.loopback, daemon, reporter, policy)
        stack.push_async_callback(network.close)
        command = Command(config, sandbox, reporter, functools.partial(redact, known=network.settings.every_secret))
        limits = LimitEnforcer(config, sandbox.meter, reporter, command.warn_of_limit, lambda: command.stop("limit"))
        clients = Clients(command)
        activity = ActivityMonitor(config, command)
        network.meter.on_request = activity.on_model_request
        daemon.on_request = RequestHandler(command, clients, network, policy, limits, activity)
        if sandbox.calls:
            reporter.catch_up = sandbox.calls.flush
            sandbox.calls.start(
                ExecMonitor(policy, reporter.alerts, reporter.record, command.redact, config.own_commands)
            )
        if config.recording:
            network.use_recording(config.recording, fds["recording"])
        notices = await network.open()
        made = await run_until(_worktree_made(command), daemon.link.closed.wait(), ChannelClosedError())
        daemon.send(messages.Prepared(notices, tuple(made.failed_filters)))

        start, client_fds = await daemon.expect(messages.Start)
        await command.start(start)
        await clients.take_first(start, client_fds)
        daemon.send(messages.Started())
        daemon.listen(fds["listener"], reporter.on_adopted, lambda: clients.set_waiting(False))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, command.stop, "stop")

        enforcing = asyncio.create_task(limits.run(functools.partial(_reserve, daemon)))
        with activity.following():
            status = await command.wait()
        enforcing.cancel()
        if sandbox.calls:
            sandbox.calls.flush()
        await network.close()
        await limits.sample(command.leftover_count)
        if status is None:
            await sandbox.destroy()
        reporter.flush()
        _report_end(daemon, config.directory, command, network, status)
        clients.announce_exit()

        with contextlib.suppress(ChannelClosedError):  # a later daemon exports from a fresh sandbox
            _, stream = await daemon.expect(messages.Export)
            await relay_export(command.guest, stream["stream"])

    daemon.send(messages.Destroyed())
    result = None
    with contextlib.suppress(ChannelClosedError):
        result = (await daemon.expect(messages.Finish))[0].result
    daemon.link.close()
    await clients.finish(result)


async def _worktree_made(command: Command) -> guest_messages.Prepared:
    try:
        return await guest_messages.expect(command.guest, guest_messages.Prepared)
    except ChannelClosedError as error:
        raise AgentGuardError(f"cannot make the worktree: {error}.", "Run `agentguard doctor`.") from None


async def _reserve(daemon: DaemonLink) -> int:
    """Have the daemon set disk space aside, and return how much. The task is stopped before it leaves less free."""
    with contextlib.suppress(ChannelClosedError, AgentGuardError, TimeoutError):
        return int(await asyncio.wait_for(daemon.call(messages.KeepReserve(), int), _RESERVE_SECONDS))
    return _FALLBACK_RESERVE


def _report_end(daemon: DaemonLink, directory: str, command: Command, network: TaskNetwork, status: int | None) -> None:
    """Store how the command has ended, for a later daemon, and tell the present one."""
    ended_by = command.ended_by or ("crash" if status is None else "exit")
    exit_code = errors.TIME_LIMIT if ended_by == "timeout" else 128 + signal.SIGKILL if status is None else status
    traffic, state = network.traffic, command.reporter.state
    ended = messages.Ended(state, now(), ended_by, exit_code, traffic.sent, traffic.received, status is not None)
    with contextlib.suppress(OSError), open(os.path.join(directory, messages.ENDED_FILE), "w") as file:
        json.dump(msgspec.to_builtins(ended), file)
    daemon.stop_listening()
    daemon.send(ended)
