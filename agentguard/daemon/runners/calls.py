"""Answers a runner's calls. Each is checked against the task's own record, since a runner reads hostile input."""

import asyncio
import contextlib
import functools
import os
import stat
from collections.abc import Collection
from typing import IO, TYPE_CHECKING

import msgspec

from agentguard import paths
from agentguard.credentials import secrets
from agentguard.credentials.logins import selection
from agentguard.credentials.sources import SecretNotFoundError
from agentguard.daemon.export import push_inspection
from agentguard.daemon.runners import ssh
from agentguard.daemon.state.approvals import DeclinedError
from agentguard.errors import AgentGuardError
from agentguard.policy import grants
from agentguard.policy.load import granted
from agentguard.policy.values import seconds
from agentguard.policy.verdicts import Question
from agentguard.protocol import runner as messages
from agentguard.protocol.link import Descriptors, Link, close_all
from agentguard.protocol.usage import MAX_MODELS, ModelPrice
from agentguard.proxy import dial, limits
from agentguard.proxy.git_push import PushFindings
from agentguard.proxy.pktline import RefCommand
from agentguard.toolchains import preset
from agentguard.toolchains.host_env import HostEnv, UnusableSettingError
from agentguard.toolchains.registry import TOOLCHAINS

if TYPE_CHECKING:
    from agentguard.daemon.runners.handle import Runner

_remembering = asyncio.Lock()  # keeps two "always" answers from editing the config at once


class RunnerCalls:
    """Serves one runner."""

    def __init__(self, runner: "Runner") -> None:
        self._runner, self._task, self._services = runner, runner.task, runner.services
        self._secrets: dict[str, secrets.Secret] = {}
        self._priced: set[tuple[str, str]] = set()
        self._reading, self._asking_tools = asyncio.Lock(), asyncio.Semaphore(len(TOOLCHAINS))
        self._lookups, self._pushes = asyncio.Semaphore(limits.LOOKUPS), asyncio.Semaphore(limits.PUSHES)
        self._ssh_sessions = asyncio.Semaphore(limits.SSH_SESSIONS + limits.PUSHES)

    def answer(self, call: messages.RunnerCall, fds: Descriptors) -> object:
        """Return an awaitable of the call's result."""
        if isinstance(call, messages.InspectPush):
            return self._inspect(call, _reopen(fds))
        if isinstance(call, messages.RunSsh) and list(fds) == ["stream"]:
            return self._run_ssh(call, open(fds["stream"], "rb", buffering=0))
        close_all(fds)
        match call:
            case messages.Ask():
                return self._ask(call.question)
            case messages.ReadSecret():
                return asyncio.shield(self._read_secret(call.name, call.refused))
            case messages.FindDefaultIndex():
                return self._default_index(call.tool)
            case messages.LookUp():
                return self._look_up(call.host)
            case messages.LookUpPrice():
                return self._look_up_price(call.origin, call.model)
            case messages.RaiseBudget():
                return self._services.budgets.raise_own(self._runner)
            case messages.Reserve():
                return self._services.budgets.reserve(self._runner, call.number, call.dollars)
        return self._keep_reserve()

    async def _ask(self, question: Question) -> str | None:
        if not grants.is_as_shown(question):
            return "the question would grant something else than it shows, and so nobody was asked"
        asking, effect = self._runner.frozen.policy.approvals, functools.partial(self._carry_out, question)
        try:
            await self._services.approvals.ask(
                self._task.name, question, effect, seconds=seconds(asking.timeout), notify=asking.notify
            )
        except DeclinedError as why:
            return str(why)
        return None

    async def _carry_out(self, question: Question, allow: bool, scope: str) -> None:
        """Add an approval's grant to the task's policy, and for "always" to the user's config too."""
        if not allow or scope == "once" or not question.grant:
            return
        if scope == "always":
            from agentguard.policy.persist_approval import remember

            config = os.path.join(paths.config_dir(self._runner.caller().env), "config.toml")
            async with _remembering:
                await asyncio.to_thread(remember, config, question.grant, question.table)
        frozen = self._runner.frozen
        policy = granted(frozen.policy, question.grant, question.table)
        self._services.database.refreeze(self._task, msgspec.structs.replace(frozen, policy=policy))
        self._runner.link.send(messages.Grant(question.table, question.grant))

    async def _read_secret(self, name: str, refused: str | None) -> str | None:
        """Read one of this task's secrets from its source. The `Secret` limits how often that happens."""
        async with self._reading:
            if name not in self._secrets:
                caller, kinds = self._runner.caller(), selection.source_kinds(self._runner.frozen.policy, refresh=True)
                if name not in caller.sources:
                    return None
                try:
                    read = await asyncio.to_thread(secrets.read, name, caller.sources[name], caller.env, None, kinds)
                except (SecretNotFoundError, OSError) as error:
                    self._report_unread(name, error)
                    return None
                read.on_failure = functools.partial(self._report_unread, name)
                self._secrets[name] = read
        secret = self._secrets[name]
        if refused is None:
            return await secret.fresh()
        await secret.replaces(refused)
        return secret.value()

    def _report_unread(self, name: str, error: SecretNotFoundError | OSError) -> None:
        why = f"{error.why.rstrip('.')}. {error.fix}" if isinstance(error, SecretNotFoundError) else error.strerror
        detail = f"it could not be read again, so its last value stays in use: {why}"
        self._runner.link.send(messages.RaiseAlert("credential", name, detail))

    async def _default_index(self, tool: str) -> str | None:
        if tool not in TOOLCHAINS:
            return None
        cache = os.path.join(self._services.data_dir, "indexes")
        try:
            async with self._asking_tools:
                outside = HostEnv(self._runner.caller().env, self._task.repository, cache)
                return await asyncio.to_thread(preset.default_index, tool, outside)
        except UnusableSettingError as error:
            raise AgentGuardError(str(error)) from None

    async def _look_up(self, host: str) -> list[str] | str:
        await self._lookups.acquire()  # released when the thread ends, even if the runner has given up long before
        lookup = asyncio.create_task(dial.resolve(host))
        lookup.add_done_callback(lambda _: self._lookups.release())
        return await asyncio.shield(lookup)

    async def _run_ssh(self, call: messages.RunSsh, stream: IO[bytes]) -> str:
        with stream:
            async with self._ssh_sessions:
                return await ssh.run(self._task, self._runner.frozen, self._runner.caller().env, call, stream)

    async def _look_up_price(self, origin: str, model: str) -> ModelPrice | None:
        if (origin, model) not in self._priced and len(self._priced) >= MAX_MODELS:
            return None
        self._priced.add((origin, model))
        return await asyncio.shield(self._services.prices.look_up(origin, model))

    async def _keep_reserve(self) -> int:
        await self._services.reserve.keep()
        return self._services.reserve.size

    async def _inspect(self, call: messages.InspectPush, body: IO[bytes] | None) -> PushFindings:
        if not body:
            raise AgentGuardError("its pack did not come.")
        commands, remote = [RefCommand(*one) for one in call.commands], _Remote(self._runner.link, call.push)
        with body:
            async with self._pushes:
                return await push_inspection.inspect(
                    self._task, self._runner.frozen, body, call.start, commands, remote
                )


def _reopen(fds: Descriptors) -> IO[bytes] | None:
    """Open the temporary file `body` anew, to have an offset of our own. Refuse a file that has a name."""
    try:
        with contextlib.suppress(KeyError, OSError):
            if stat.S_ISREG((status := os.fstat(fds["body"])).st_mode) and not status.st_nlink:
                return open(f"/proc/self/fd/{fds['body']}", "rb")
        return None
    finally:
        close_all(fds)


class _Remote:
    """The repository that a push goes to, which only the runner's proxy can reach."""

    def __init__(self, link: Link, push: int) -> None:
        self._link, self._push = link, push

    async def tips(self) -> dict[str, str]:
        tips = await self._link.call(messages.ListRemoteTips(self._push), dict[str, messages.ObjectId] | None)
        if tips is None:
            raise ConnectionError
        return dict(tips)

    async def download(self, wants: Collection[str], haves: Collection[str], out: IO[bytes]) -> int:
        request = messages.FetchFromRemote(self._push, list(wants), list(haves))
        if (start := await self._link.call(request, int | None, {"out": os.dup(out.fileno())})) is None:
            raise ConnectionError
        out.seek(0, os.SEEK_END)  # the runner has moved our offset
        return int(start)
