"""The steps from a LaunchPlan to a running command: build the sandbox, give it to the runner, and start it."""

import asyncio
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from agentguard.credentials.secrets import redact
from agentguard.daemon.export.worktree_pool import WorktreePool
from agentguard.daemon.planning import record_replay
from agentguard.daemon.planning.planner import LaunchPlan
from agentguard.daemon.planning.project import drivers
from agentguard.daemon.planning.sandbox_request import describe_workspace
from agentguard.daemon.runners import configuration, encrypted_environment
from agentguard.daemon.runners.handle import Runner
from agentguard.daemon.state.audit_writer import policy_for_the_log
from agentguard.daemon.state.lifecycle import Event
from agentguard.errors import AgentGuardError
from agentguard.git.command import run_cancellable
from agentguard.git.populate_history import populate_history
from agentguard.policy.load import digest
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.protocol.link import Descriptors, Message, close_all
from agentguard.protocol.run_state import RunState, Used
from agentguard.proxy.recording import writer
from agentguard.runner import output_log
from agentguard.sandbox import syscalls
from agentguard.sandbox.base import Backend
from agentguard.sandbox.capabilities import CAPABILITIES


@dataclass
class StartOptions:
    """How a command is started, and who stays with it."""

    terminal: messages.TerminalInfo | None = None
    joined: bool = False  # its stdout and stderr are one pipe, so that they keep their order
    remove: bool = False
    client: Channel | None = None
    role: Literal["viewer", "owner"] = "viewer"
    process: int | None = None  # an owner's
    greeting: dict[str, Any] | None = None  # the client's first message, to which the task is added


class Startup:
    """A run whose command has not started. It has the run's secrets, and is dropped when the command runs."""

    def __init__(
        self,
        launch: LaunchPlan,
        runner: Runner,
        backend: Backend,
        mirrors: str,
        spares: WorktreePool,
        starting: Callable[[], int],
    ) -> None:
        """`starting` counts the runs that are being prepared, with this one."""
        self.launch, self.runner, self.task = launch, runner, launch.task
        self._backend, self._mirrors, self._spares, self._starting = backend, mirrors, spares, starting

    async def _expect(self, kind: type[Message]) -> Any:
        try:
            return await (self.runner.greet_new() if kind is messages.Hello else self.runner.expect(kind))
        except (ChannelClosedError, FileNotFoundError):
            fix = "Try again. The reason may be in daemon.log, in agentguard's data directory."
            raise AgentGuardError(f"the runner of {self.task.name} ended before its command started.", fix) from None

    async def prepare(self) -> None:
        """Create the sandbox, its network and its worktree."""
        launch, task, runner, first = self.launch, self.task, self.runner, self.launch.first
        self._configure()
        repository = first.repository if first else None
        if first and repository:
            history = await run_cancellable(
                lambda: populate_history(self._mirrors, repository, task.history, first.env, dirty=first.dirty)
            )
            task.from_edits, task.base = history.base != task.base, history.base
            task.add_run_notices(*history.notices)
            task.leave_out(history.left_out)
        os.makedirs(task.directory, exist_ok=True)
        if first and first.agent.memory:
            first.agent.memory.save(task.directory)
        if not first:  # this also fails early if the log cannot be appended to
            log = output_log.OutputReader(output_log.directory_in(task.directory))
            task.output_start = await asyncio.to_thread(log.end)
        output_log.make_directory_in(task.directory)
        spare = self._spares.take(task, launch.frozen, repository, first.carried) if first and repository else None
        launch.proxy.trust.write(task.roots)
        request = {"op": "prepare", **first.prepare, "spare": spare} if first else {"op": "reopen", **launch.reopen}
        request["workspace"] = None if task.scratch else describe_workspace(task, launch.frozen, launch.mounts.home)
        if repository:
            request["workspace"]["checkouts"] = self._starting()
        await self._hand_over_sandbox(request)
        has_edits = await asyncio.wrap_future(first.has_edits) if first and first.has_edits else False
        prepared = await self._expect(messages.Prepared)
        task.add_run_notices(*prepared.notices)
        if first and prepared.failed_filters:
            self._drop_filters(prepared.failed_filters)
        if has_edits:
            task.add_run_notices("Your uncommitted changes are not in the task. To bring them: --dirty")
        if first and repository and repository.base:
            self._spares.replace(task, launch.frozen, repository, first.carried)
        runner.registration.home = launch.mounts.home

    def _drop_filters(self, names: tuple[str, ...]) -> None:
        """Record that filters do not work in the task, so that the gate holds their files."""
        frozen = self.launch.frozen
        self.task.leave_out(drivers.left_out("filter", one, "it fails there") for one in frozen.filters if one in names)
        frozen = msgspec.structs.replace(frozen, filters={k: v for k, v in frozen.filters.items() if k not in names})
        self.launch = dataclasses.replace(self.launch, frozen=frozen)
        self.runner.services.database.refreeze(self.task, frozen)

    def _configure(self) -> None:
        launch, runner = self.launch, self.runner
        sources = {secret.name: secret.origin for secret in launch.proxy.every_secret if secret.origin}
        runner.registration.key, runner.sealed = encrypted_environment.seal(
            encrypted_environment.CallerContext(dict(launch.env), sources)
        )
        runner.apply(RunState(refused=self.task.refused, used=Used(disk=self.task.used.disk)))
        self.task.recorded_to = self.task.replayed_from = None
        runner.link.send(configuration.configure(launch, runner.files.directory, runner.sealed))

    async def _hand_over_sandbox(self, request: dict[str, Any]) -> None:
        task, fds = self.task, dict[str, int]()
        async with contextlib.AsyncExitStack() as undo:
            sandbox = await self._backend.start(self.launch.mounts.spec)
            undo.push_async_callback(sandbox.destroy)
            undo.callback(close_all, fds)
            configuration.note_enforcement(task, self.launch.frozen.policy, sandbox)
            await self._expect(messages.Hello)
            fds |= self.runner.files.create()
            fds |= self._open_recording()
            try:
                detached, own = await sandbox.detach(fds["lock"])
            except (ChannelClosedError, ConnectionError):
                raise AgentGuardError(
                    "the sandbox ended while it was being built.", "Run `agentguard doctor`."
                ) from None
            undo.pop_all()
        copies = CAPABILITIES[task.backend].copies_mounts and not task.scratch
        self.runner.link.send(messages.Prepare(detached, request, [task.history] if copies else []), fds | own)

    def _open_recording(self) -> Descriptors:
        if not (wanted := self.launch.record_replay_plan):
            return {}
        if wanted.replayed:
            self.task.replayed_from = wanted.path
            self.task.add_run_notices(*record_replay.notices(wanted.replayed, self.task, self.launch.frozen.policy))
            with contextlib.closing(wanted.replayed):
                return {"recording": os.dup(wanted.replayed.fileno())}
        fd, self.task.recorded_to = writer.create(wanted.path), wanted.path
        return {"recording": fd}

    async def start(self, options: StartOptions, home: dict[str, Any] | None) -> None:
        """Record the task as running, and start its command. `home` is a request that its guest gets first."""
        task, runner, client = self.task, self.runner, options.client
        task.terminal = bool(options.terminal and options.terminal.raw)
        fds, unread = dict[str, int](), b""
        with contextlib.ExitStack() as undo:
            undo.callback(close_all, fds)
            if client:
                fds["client"], unread = await client.detach()
            if options.process:
                with contextlib.suppress(OSError):  # it is in a PID namespace that we cannot see
                    fds["process"] = syscalls.pidfd_open(options.process)
            runner.registration.remove, runner.registration.uses_login = options.remove, home is not None
            self._record_start()
            undo.pop_all()
        greeting = options.greeting and {**options.greeting, "task": task.public()}
        role = options.role if client else None
        if client and role == "viewer":
            client.send_message({"event": "started"})
        runner.link.send(messages.Start(options.terminal, options.joined, role, unread, greeting, home), fds)
        with contextlib.suppress(ChannelClosedError):  # the command may have run, so this counts as a later crash
            await runner.expect(messages.Started)
        if client:
            client.abort()  # the runner has it now

    def _record_start(self) -> None:
        """Write all that a later daemon needs, since from the command's start on there may be work to recover."""
        launch, task, runner, services = self.launch, self.task, self.runner, self.runner.services
        policy, resumed = launch.frozen.policy, launch.first is None
        services.auditor.begin(
            task,
            policy.audit,
            resumed=resumed,
            command=launch.resumed_with or task.command,
            **{name: getattr(task, name) for name in ("repository", "base", "profile", "backend", "enforced")},
            **({"gpu": task.gpu} if task.gpu else {}),
            **({"devcontainer": {one.file: one.digest}} if (one := launch.frozen.devcontainer) else {}),
            **({"image": task.image, "image_digest": task.image_digest} if task.image else {}),
            policy_hash=digest(policy),
            policy=policy_for_the_log(policy, functools.partial(redact, known=launch.proxy.every_secret)),
        )
        runner.registration.audit_start = services.auditor.size(task)
        runner.files.register(runner.registration)
        services.auditor.follow(task, runner.files.spool, runner.registration.audit_start)
        if resumed:
            services.database.refreeze(task, launch.frozen)
        services.database.advance(task, Event.RESUME if resumed else Event.START)

    async def abandon(self) -> None:
        """End the runner of a command that never ran."""
        await self.runner.kill()
        if path := self.task.recorded_to if self.runner.sealed else None:
            with contextlib.suppress(OSError):
                os.unlink(path)  # an empty file would be in the way of the next try
