"""The requests of `agentguard login`."""

import asyncio
import signal
from typing import Any

import msgspec

from agentguard import paths
from agentguard.credentials.logins import claude
from agentguard.daemon.login_sandbox import LoginSandbox, login_sandbox
from agentguard.daemon.planning import environment
from agentguard.daemon.planning.proxy_config import ProxyPlan
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.policy.load import load
from agentguard.protocol import channel, daemon_requests, frames, guest_messages
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.protocol.control import Caller
from agentguard.protocol.runner import TerminalInfo
from agentguard.util.aio import run_until

_Fields = dict[str, Any]


def _check_agent(name: str, caller: Caller) -> None:
    if name == claude.COMMAND:
        return
    if name == "codex":
        raise AgentGuardError("tasks use the login that your own Codex has.", "Run `codex login`, or `codex logout`.")
    agent = load(caller.env, None, name, None, {}).policy.agent
    if not agent.command:
        raise AgentGuardError(
            f"there is no agent named {name!r}.", "Claude Code keeps a login: agentguard login claude"
        )
    raise AgentGuardError(
        f"{name} keeps no login here.", f"Set {' or '.join(agent.keys) or 'its key'} when you run it."
    )


def _proxy_settings(caller: Caller) -> ProxyPlan:
    """Build the proxy settings for signing in, from the user's config alone and no repository's."""
    environment.host_program(claude.COMMAND, "/", caller.env, "/nonexistent")
    policy = load(caller.env, None, claude.COMMAND, None, {}).policy
    return ProxyPlan.without_secrets(policy, caller.env)


class Logins:
    """Signs Claude Code in and out."""

    def __init__(self, manager: TaskManager) -> None:
        self._manager = manager
        self._signing_in = asyncio.Lock()

    def forget(self, request: daemon_requests.Logout) -> bool:
        _check_agent(request.agent, request.caller)
        return self._manager.token_refresher.store.remove()

    async def sign_in(self, client: Channel, request: daemon_requests.Login) -> _Fields:
        manager, caller = self._manager, request.caller
        _check_agent(request.agent, caller)
        if self._signing_in.locked():
            raise AgentGuardError("Claude Code is signing in elsewhere.", "Finish there, or press Ctrl-C there.")
        async with self._signing_in:
            settings = await asyncio.to_thread(_proxy_settings, caller)
            folder = manager.token_refresher.signing_in
            hidden = (manager.data_dir, paths.config_dir(caller.env))
            async with login_sandbox(manager.backend, manager.trash, folder, settings, caller.env, hidden) as inside:
                client.send_message({"event": "ready"})
                terminal = msgspec.convert((await client.receive_message())["terminal"], TerminalInfo | None)
                relaying = _relay_output(client, inside, terminal)
                status = await run_until(relaying, _forward_input(client, inside.guest), ChannelClosedError())
                login = None if status else await inside.login()
        if not login:
            why = f"ended with status {status}" if status else "left no login that can be used"
            raise AgentGuardError(
                f"Claude Code {why}, so nothing has changed.", "Try again, with a Claude subscription."
            )
        manager.token_refresher.keep(login)
        return {"agent": claude.COMMAND, "path": manager.token_refresher.store.path}


async def _relay_output(client: Channel, inside: LoginSandbox, terminal: TerminalInfo | None) -> int:
    async def show(kind: int, payload: bytes) -> None:
        if kind in (frames.STDOUT, frames.STDERR, frames.TERMINAL):
            client.send(kind, payload)
        elif isinstance(guest_messages.parse(payload), guest_messages.Suspended):
            inside.guest.send_message({"op": "signal", "number": signal.SIGCONT})
        else:
            client.send_message({"event": "consumed"})
        await client.drain()

    try:
        return await inside.run(claude.SIGN_IN, show, {}, msgspec.to_builtins(terminal))
    except ChannelClosedError as error:
        raise AgentGuardError(f"the sandbox ended: {error}.", "Run `agentguard doctor`.") from None


async def _forward_input(client: Channel, guest: Channel) -> None:
    while True:
        kind, payload = await client.receive()
        if kind == frames.STDIN:
            guest.send(kind, payload)
        elif (request := channel.parse(payload))["op"] in ("resize", "signal", "close"):
            guest.send_message(request)
