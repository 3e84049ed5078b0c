"""The daemon's side of the jail: keeping the launcher, and asking it for jails."""

import asyncio
import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from agentguard import channel, paths, wire
from agentguard.backends import syscalls
from agentguard.backends.interface import GUEST_FRAME_LIMIT
from agentguard.backends.jail import ahead, cgroups
from agentguard.backends.jail.calls import JailCalls
from agentguard.backends.jail.meter import JailMeter
from agentguard.backends.jail.namespaces import SOCKETS_AT_ONCE
from agentguard.backends.jail.network import JailNetwork
from agentguard.backends.plan import Plan
from agentguard.channel import Channel
from agentguard.errors import Failure
from agentguard.loopback import Loopback, ready

_SPARE_AFTER_SECONDS = 0.05
_AHEAD_SECONDS = 60


class _Died(Failure):
    def __init__(self) -> None:
        super().__init__(
            "the jail ended while it was being built.", "The reason is in daemon.log, in agentguard's data directory."
        )


async def _answer(peer: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """One short message from the launcher or from a jail that is still ours, with its descriptors."""
    await ready(peer.fileno())
    try:
        data, fds, _, _ = socket.recv_fds(peer, wire.CHUNK, 6 + SOCKETS_AT_ONCE)
    except ConnectionError:
        raise _Died from None
    if not data:
        raise _Died
    for fd in fds:
        os.set_inheritable(fd, False)
    fields = channel.parse(data[wire.HEADER.size :])
    if fields["event"] == "error":
        raise Failure(fields["message"], fields["fix"])
    return fields, fds


@dataclass
class _Fork:
    """A jail that has its namespaces and waits for its plan."""

    pidfd: int
    setup: socket.socket
    stream: socket.socket
    launcher: socket.socket
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # until it has ended

    async def destroy(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            syscalls.pidfd_send_signal(self.pidfd, signal.SIGKILL)
        # Process 1 of a namespace ends only after all the others have.
        await ready(self.pidfd)
        os.close(self.pidfd)
        self.setup.close()
        self.stream.close()
        self.held.close()


@dataclass
class Jail:
    channel: Channel
    loopback: Loopback | None
    enforced: list[str]
    gaps: list[str]
    meter: JailMeter
    calls: JailCalls | None
    _fork: _Fork
    _destroyed: asyncio.Task[None] | None = None

    @property
    def lives(self) -> bool:
        ended = select.poll()
        ended.register(self._fork.pidfd)
        return not ended.poll(0)

    async def refresh(self, source: str) -> None:
        """A mount shows the host's changes by itself."""

    async def destroy(self) -> None:
        if self._destroyed is None:
            self.channel.abort()
            self._destroyed = asyncio.create_task(self._fork.destroy())
        await asyncio.shield(self._destroyed)


class _Launcher:
    def __init__(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                paths.python_command("agentguard.backends.jail.launcher", str(theirs.fileno())),
                env={},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._ready = False

    async def fork(self) -> _Fork:
        if not self._ready:
            await _answer(self._control)
            self._ready = True
        (setup, their_setup), (stream, their_stream) = socket.socketpair(), socket.socketpair()
        try:
            with their_setup, their_stream:
                socket.send_fds(self._control, [b"+"], [their_setup.fileno(), their_stream.fileno()])
            _, (pidfd,) = await _answer(self._control)
        except BaseException as error:
            setup.close()
            stream.close()
            if isinstance(error, ConnectionError):
                raise _Died from None
            raise
        setup.setblocking(False)
        return _Fork(pidfd, setup, stream, self._control)

    @property
    def working(self) -> bool:
        return self._ready and self._process.poll() is None

    async def close(self) -> None:
        self._control.close()
        await asyncio.to_thread(self._process.wait)


def _cgroup_for(fork: _Fork, plan: Plan) -> cgroups.Cgroup | None:
    if not (delegated := cgroups.delegated()):
        return None
    cgroup = cgroups.Cgroup(*delegated)
    fork.held.callback(cgroup.remove)
    try:
        cgroup.confine(fork.pidfd, plan.limits)
    except ProcessLookupError:
        raise _Died from None
    except OSError as error:
        raise Failure(
            f"cannot put the jail into a cgroup: {error.filename or 'a write'}: {error.strerror}.",
            "Check its limits, or start the daemon again: agentguard daemon stop",
        ) from None
    return cgroup


async def _build(fork: _Fork, plan: Plan) -> Jail:
    keep = fork.held.enter_context
    try:
        cgroup = _cgroup_for(fork, plan)
        request = {**plan._asdict(), "pin": not (cgroup and "cpus" in cgroup.holds)}
        # A jail that failed early has closed its end, and its reason is waiting to be read.
        with contextlib.suppress(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(fork.setup, wire.message(request))
        report, fds = await _answer(fork.setup)
        given = {kind: [fds.pop(0) for _ in range(count)] for kind, count in report["descriptors"].items()}
        fork.held.callback(os.close, root := given["root"][0])
        for namespace in given["namespaces"]:
            # Whoever lets go last waits while the kernel takes it apart. That should not be the task's end.
            fork.held.callback(asyncio.get_running_loop().run_in_executor, None, os.close, namespace)
        meter = keep(contextlib.closing(JailMeter(root, plan, cgroup)))
        network = keep(contextlib.closing(JailNetwork(given["network"], fork.launcher))) if plan.network else None
        names = {int(number): name for number, name in report["calls"].items()}
        calls = keep(contextlib.closing(JailCalls(given["calls"][0], root, names))) if "calls" in given else None
        streams = await asyncio.open_unix_connection(sock=fork.stream.dup(), limit=4 * wire.CHUNK)
    except BaseException:
        await fork.destroy()
        raise
    enforced = report["enforced"] + ["cgroup"] * bool(cgroup)
    return Jail(Channel(*streams, limit=GUEST_FRAME_LIMIT), network, enforced, report["gaps"], meter, calls, fork)


class _Ahead:
    """Keeps one jail ready, once two tasks in a row have had the same plan."""

    def __init__(self, directory: str, build: Callable[[Plan], Awaitable[Jail]]) -> None:
        self._directory, self._build = directory, build
        self._last: Plan | None = None
        self._turn = asyncio.Lock()
        self._ready: tuple[Jail, Plan, list[object]] | None = None
        self._keeping: asyncio.Task[None] | None = None

    async def take(self, plan: Plan) -> Jail | None:
        if not self._ready:
            return None
        jail, built, seen = self._ready
        try:
            fits = jail.lives and ahead.moved(plan, self._directory) == built and ahead.of_the_host(plan) == seen
        except OSError:
            fits = False
        if not fits:
            return None
        self._ready = None
        try:
            ahead.hand_over(built, plan)
        except OSError as error:
            await jail.destroy()
            raise Failure(f"cannot give the jail its files: {error}.", "Check that the disk has room.") from None
        jail.meter.storage = plan.storage
        return jail

    def note(self, plan: Plan) -> None:
        like, last = ahead.moved(plan, self._directory), self._last
        self._last = like
        if self._keeping:
            self._keeping.cancel()
        self._keeping = asyncio.create_task(self._keep(like, ahead.stand_ins(plan))) if like == last else None

    async def _keep(self, like: Plan, stand_ins: list[tuple[str, bool]]) -> None:
        async with self._turn:
            await self._build_and_wait(like, stand_ins)

    async def _build_and_wait(self, like: Plan, stand_ins: list[tuple[str, bool]]) -> None:
        await asyncio.sleep(_SPARE_AFTER_SECONDS)
        try:
            with contextlib.suppress(Failure, OSError):
                shutil.rmtree(self._directory, ignore_errors=True)  # no command has ever been in there
                ahead.make(self._directory, stand_ins)
                seen = ahead.of_the_host(like)
                jail = await self._build(ahead.with_machine_id(like, f"{os.urandom(16).hex()}\n"))
                self._ready = jail, like, seen
                await asyncio.sleep(_AHEAD_SECONDS)
        finally:
            unused, self._ready = self._ready, None
            if unused:
                await unused[0].destroy()

    async def close(self) -> None:
        if self._keeping:
            self._keeping.cancel()
        async with self._turn:
            shutil.rmtree(self._directory, ignore_errors=True)


class JailBackend:
    def __init__(self, data_dir: str) -> None:
        self._ahead = _Ahead(os.path.join(data_dir, "ahead"), self._start_afresh)
        self._launcher: _Launcher | None = _Launcher()
        self._lock = asyncio.Lock()
        self._spare: asyncio.Task[_Fork] | None = None
        self._wanted = asyncio.Event()

    async def start(self, plan: Plan) -> Jail:
        if not ahead.is_for_a_new_task(plan):
            return await self._start_afresh(plan)
        jail = await self._ahead.take(plan) or await self._start_afresh(plan)
        # Elsewhere sockets are masked as they are found, which must not be long before.
        if "landlock-sockets" in jail.enforced:
            self._ahead.note(plan)
        return jail

    async def _start_afresh(self, plan: Plan) -> Jail:
        # The spare may have been killed while it waited, and the launcher too: one try for each.
        for _ in range(2):
            with contextlib.suppress(_Died):
                return await self._start_once(plan)
        return await self._start_once(plan)

    async def _start_once(self, plan: Plan) -> Jail:
        spare, self._spare = self._spare, None
        self._wanted.set()
        spare = spare or asyncio.create_task(self._fork())
        try:
            fork = await asyncio.shield(spare)
        except asyncio.CancelledError:
            self._spare = self._spare or spare
            raise
        jail = await _build(fork, plan)
        if self._spare is None:
            self._wanted = asyncio.Event()
            self._spare = asyncio.create_task(self._fork_later(self._wanted))
        return jail

    async def _fork_later(self, wanted: asyncio.Event) -> _Fork:
        """Not while the task that has just started needs the processors, unless another is waiting."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(wanted.wait(), _SPARE_AFTER_SECONDS)
        return await self._fork()

    async def _fork(self) -> _Fork:
        async with self._lock:
            self._launcher = self._launcher or _Launcher()
            try:
                return await self._launcher.fork()
            except Failure as failure:
                # Start a new one next time: the user may have mended the machine by then.
                if isinstance(failure, _Died) or not self._launcher.working:
                    await self._launcher.close()
                    self._launcher = None
                raise

    async def close(self) -> None:
        await self._ahead.close()
        self._wanted.set()
        if self._spare:
            with contextlib.suppress(Failure):
                await (await self._spare).destroy()
        if self._launcher:
            await self._launcher.close()
