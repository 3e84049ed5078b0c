"""Refreshes Claude Code's own login, and gives its access token to each task that uses it."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping

from agentguard import paths
from agentguard.credentials.logins import claude
from agentguard.credentials.sources import SecretNotFoundError
from agentguard.daemon.login_sandbox import login_sandbox
from agentguard.daemon.planning.planner import LaunchPlan
from agentguard.daemon.planning.proxy_config import ProxyPlan
from agentguard.daemon.runners.handle import Runner
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.state.trash import Trash
from agentguard.errors import AgentGuardError
from agentguard.protocol import guest_messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.sandbox.base import Backend
from agentguard.util import timeouts

RENEW_SECONDS = timeouts.scaled(120)
_PAUSE_SECONDS = 60  # after a renewal that failed
_LOOK_SECONDS = 5  # between checks of the wall clock, which advances during suspend while timers do not
_GUEST_SECONDS = timeouts.scaled(30)

_log = logging.getLogger(__name__)

_Settings = Callable[[], tuple[TaskConfig, Mapping[str, str]]]  # a task's config, and its caller's environment
Turn = Callable[[], contextlib.AbstractAsyncContextManager[object]]


class TokenRefresher:
    """Stores the Claude Code login, renews it in a login sandbox, and delivers access tokens to tasks."""

    def __init__(self, data_dir: str, backend: Backend, trash: Trash) -> None:
        self.store = claude.LoginStore(data_dir)
        self._backend = backend
        self._trash = trash
        self._renewal: asyncio.Task[None] | None = None
        self._failed_at = -math.inf
        self._changed = asyncio.Event()  # set, and replaced, when there is a new login
        self.signing_in, self._renewing = (os.path.join(self.store.folder, one) for one in ("signing-in", "renewing"))
        for folder in (self.signing_in, self._renewing):
            trash.put(folder)  # a daemon that died may have left tokens there

    def keep(self, login: claude.Login) -> None:
        """Save a new login, and wake the tasks that wait for one."""
        self.store.save(login)
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def close(self) -> None:
        if self._renewal:
            await asyncio.wait([self._renewal])

    async def first_token(self, launch: LaunchPlan) -> claude.Login | None:
        """Return the login whose access token goes into a task's HOME before its command starts, if it uses one."""
        if not any(isinstance(secret.source, claude.ExposedToken) for secret in launch.proxy.secrets.values()):
            return None
        try:
            login = await self._fresh(launch.task, lambda: (launch.frozen, launch.env), at_start=True)
        except SecretNotFoundError as error:
            raise AgentGuardError(f"no login for claude: {error.why}.", f"{error.fix}.") from None
        if login.expired:
            fix = f"Check that the task may reach {claude.HOSTS[0]}. {claude.FIX} if it has been revoked."
            raise AgentGuardError("Claude Code's login has expired, and it could not renew it.", fix)
        return login

    @contextlib.contextmanager
    def keep_token_fresh(self, runner: Runner, given: claude.Login | None, turn: Turn) -> Iterator[None]:
        """Give a running task each other token than `given`. `turn` locks the task against other requests meanwhile."""
        job = asyncio.create_task(self._follow(runner, given, turn)) if runner.registration.uses_login else None
        try:
            yield
        finally:
            if job:
                job.cancel()

    async def _follow(self, runner: Runner, given: claude.Login | None, turn: Turn) -> None:
        def settings() -> tuple[TaskConfig, Mapping[str, str]]:
            return runner.frozen, runner.caller().env

        while True:
            changed = self._changed
            with contextlib.suppress(SecretNotFoundError, AgentGuardError, ChannelClosedError, TimeoutError):
                if (login := await self._fresh(runner.task, settings, at_start=False)) != given:
                    request = delivery(runner.home, login)
                    async with turn(), asyncio.timeout(_GUEST_SECONDS), runner.rpc(request) as frames:
                        await guest_messages.expect(frames, guest_messages.Prepared)
                        given = login
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), _LOOK_SECONDS)

    async def _fresh(self, task: Task, settings: _Settings, *, at_start: bool) -> claude.Login:
        """Return the login, renewing it first if that is due.

        One renewal runs at a time, and no task's end cancels it, since it uses up the refresh token.
        """
        login = self.store.load()
        may_try = (at_start and login.expired) or time.monotonic() - self._failed_at >= _PAUSE_SECONDS
        if not self._renewal and login.due and may_try:
            self._renewal = asyncio.create_task(self._renew(login, task, *settings()))
        if self._renewal:
            await asyncio.wait([self._renewal])
        return self.store.load()

    async def _renew(self, old: claude.Login, task: Task, frozen: TaskConfig, caller: Mapping[str, str]) -> None:
        env, new = dict(frozen.env), None
        # The refresh token must not reach a program from the repository.
        folders = filter(os.path.isabs, env.get("PATH", os.defpath).split(":"))
        env["PATH"] = ":".join(f for f in folders if not paths.is_within(os.path.realpath(f), task.repository))
        hidden = (task.repository, *frozen.hidden)
        try:
            proxy = await asyncio.to_thread(ProxyPlan.without_secrets, frozen.policy, caller)
            async with login_sandbox(self._backend, self._trash, self._renewing, proxy, env, hidden) as inside:
                async with asyncio.timeout(RENEW_SECONDS):
                    await inside.run(claude.SIGN_IN, lambda *_: None, old.renewal())
                # Whatever its status: it may have failed only after it had stored the new tokens.
                new = await inside.login()
            if new and self.store.load() == old:  # else the user has signed in or out meanwhile
                self.keep(new)
        except (AgentGuardError, SecretNotFoundError, ChannelClosedError, OSError) as error:
            _log.warning("Claude Code could not renew its login: %r", error)
        finally:
            self._renewal = None
            if not new or new.due:
                self._failed_at = time.monotonic()


def delivery(home: str, login: claude.Login) -> dict[str, object]:
    """Build the guest's request that writes the access token into the HOME `home`."""
    return {"op": "home", "home": home, "files": login.home_files()}
