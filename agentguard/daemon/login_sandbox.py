"""A sandbox in which Claude Code signs in or refreshes its login.

It has no repository, no settings and an empty HOME, and can reach only Anthropic's hosts.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NoReturn

from agentguard.credentials.logins import claude
from agentguard.daemon.planning import environment
from agentguard.daemon.planning.proxy_config import ProxyPlan
from agentguard.daemon.planning.sandbox_request import bare_sandbox
from agentguard.daemon.state.trash import Trash
from agentguard.errors import AgentGuardError
from agentguard.policy.schema import EnvPolicy, NetworkPolicy, Policy
from agentguard.protocol import frames, guest_messages
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.proxy.authorizer import NullObserver
from agentguard.proxy.context import ProxyContext
from agentguard.proxy.git_push import Pushes
from agentguard.proxy.listeners import Listeners
from agentguard.proxy.server import Proxy
from agentguard.proxy.task_group import BoundedTaskGroup
from agentguard.sandbox.base import Backend
from agentguard.sandbox.mounts.builder import OWN, MountRequest
from agentguard.util import timeouts

_READ_SECONDS = timeouts.scaled(30)


class LoginSandbox:
    """Runs commands in a login sandbox, and reads the login that they leave."""

    def __init__(self, guest: Channel, env: dict[str, str]) -> None:
        self.guest = guest
        self._env = env

    async def run(
        self, argv: tuple[str, ...], hear: Callable[[int, bytes], object], env: Mapping[str, str], terminal: Any = None
    ) -> int:
        """Run a command and return its exit status. `hear` gets every frame between its start and its exit."""
        request = {"argv": argv, "env": {**self._env, **env}, "cwd": self._env["HOME"], "umask": 0o077}
        self.guest.send_message({"op": "run", **request, "terminal": terminal, "joined": False})
        started: guest_messages.Report = await guest_messages.expect(
            self.guest, guest_messages.Started, guest_messages.Unrunnable
        )
        if isinstance(started, guest_messages.Unrunnable):
            raise environment.not_found(argv[0])
        while True:
            kind, payload = await self.guest.receive()
            if kind == frames.MESSAGE and isinstance(report := guest_messages.parse(payload), guest_messages.Exited):
                return report.status
            if isinstance(waiting := hear(kind, payload), Awaitable):
                await waiting

    async def login(self) -> claude.Login | None:
        """Read the login that Claude Code has stored in the sandbox, or None if there is no valid one."""
        content = bytearray()

        def hear(kind: int, payload: bytes) -> None:
            content.extend(payload if kind == frames.STDOUT else b"")
            if len(content) > claude.MAX_BYTES:
                raise ChannelClosedError("the login is too large")

        with contextlib.suppress(ChannelClosedError, TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                await self.run(("/bin/sh", "-c", 'exec cat -- "$0"', claude.FILE), hear, {})
            return claude.from_sandbox(bytes(content))
        return None


def _narrowed(around: ProxyPlan) -> ProxyPlan:
    """Return proxy settings that allow only Claude's hosts, keeping the user's upstream proxy, CAs and denials."""
    theirs = around.policy.network
    network = NetworkPolicy(allow=claude.HOSTS, deny=theirs.deny, unknown="deny", resolve=theirs.resolve)
    policy = Policy(network=network, env=EnvPolicy(passed=("TERM", "COLORTERM", "NO_COLOR", "LANG"), set=claude.QUIET))
    return around._replace(policy=policy)


async def _no_pushes(*args: object, **kwargs: object) -> NoReturn:
    raise AgentGuardError("nothing is pushed from here.")


@contextlib.asynccontextmanager
async def login_sandbox(
    backend: Backend, trash: Trash, folder: str, around: ProxyPlan, env: Mapping[str, str], hidden: tuple[str, ...]
) -> AsyncIterator[LoginSandbox]:
    """Start a login sandbox with its proxy. `folder` is its storage, which starts empty and is deleted afterwards."""
    settings = _narrowed(around)
    trash.put(folder)
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(trash.put, folder)
        os.mkdir(folder)
        settings.trust.write(roots := os.path.join(folder, "roots"))
        covers = environment.trust_files(settings, env, roots)
        storage = os.path.join(folder, "sandbox")
        wanted = MountRequest(env, f"{OWN}/worktree", storage, hidden=hidden, covers=covers, network=True)
        sandbox, mounts = await stack.enter_async_context(bare_sandbox(backend, wanted))
        proxy_context = ProxyContext(settings.in_daemon(), NullObserver())
        jobs = BoundedTaskGroup(proxy_context.turns)
        stack.push_async_callback(jobs.close)
        assert sandbox.loopback is not None
        await Listeners(
            sandbox.loopback, jobs, proxy_context, Proxy(proxy_context, Pushes(proxy_context, _no_pushes, folder))
        ).open()
        yield LoginSandbox(sandbox.channel, environment.variables(settings, env, {}, home=mounts.home, task="login"))
