"""The daemon's side of the jail: runs the launcher, and asks it for jails."""

import asyncio
import contextlib
import socket
import subprocess

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.sandbox.jail import cgroups
from agentguard.sandbox.jail.handle import Jail, JailStartError, LauncherChild, answer, build
from agentguard.sandbox.jail.monitor_client import MonitorClient
from agentguard.sandbox.mounts import image_root
from agentguard.sandbox.spec import SandboxSpec
from agentguard.util import coredumps

_SPARE_AFTER_SECONDS = 0.15


class _Launcher:
    def __init__(self, init: str) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                paths.python_command("agentguard.sandbox.jail.child.launcher", str(theirs.fileno()), init),
                env={},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        coredumps.restore_in(self._process.pid)
        cgroups.scope.add(self._process.pid)
        self._ready = False

    async def fork(self) -> LauncherChild:
        if not self._ready:
            await answer(self._control)
            self._ready = True
        pairs = socket.socketpair(type=socket.SOCK_SEQPACKET), socket.socketpair(), socket.socketpair()
        (monitor, setup, stream), theirs = zip(*pairs, strict=True)
        try:
            with theirs[0], theirs[1], theirs[2]:
                socket.send_fds(self._control, [b"+"], [end.fileno() for end in theirs])
            _, (pidfd,) = await answer(monitor)
        except BaseException as error:
            for end in (monitor, setup, stream):
                end.close()
            if isinstance(error, ConnectionError):
                raise JailStartError from None
            raise
        setup.setblocking(False)
        return LauncherChild(pidfd, MonitorClient(monitor), setup, stream)

    @property
    def working(self) -> bool:
        return self._ready and self._process.poll() is None

    async def close(self) -> None:
        self._control.close()
        await asyncio.to_thread(self._process.wait)


class JailBackend:
    """Starts jails, and keeps a spare one forked in advance."""

    def __init__(self, init: str = "agentguard.guest.init") -> None:
        """Start the launcher. Process 1 of each jail runs `serve(channel)` of the module `init`."""
        self._init = init
        self._launcher: _Launcher | None = _Launcher(init)
        self._lock = asyncio.Lock()
        self._spare: asyncio.Task[LauncherChild] | None = None
        self._wanted = asyncio.Event()

    async def start(self, spec: SandboxSpec) -> Jail:
        if spec.image:
            spec = await asyncio.to_thread(image_root.expanded, spec)
        # The spare may have been killed while it waited, and the launcher too: one try for each.
        for _ in range(2):
            with contextlib.suppress(JailStartError):
                return await self._start_once(spec)
        return await self._start_once(spec)

    async def _start_once(self, spec: SandboxSpec) -> Jail:
        spare, self._spare = self._spare, None
        self._wanted.set()
        spare = spare or asyncio.create_task(self._fork())
        try:
            fork = await asyncio.shield(spare)
        except asyncio.CancelledError:
            self._spare = self._spare or spare
            raise
        jail = await build(fork, spec)
        if self._spare is None:
            self._wanted = asyncio.Event()
            self._spare = asyncio.create_task(self._fork_later(self._wanted))
        return jail

    async def _fork_later(self, wanted: asyncio.Event) -> LauncherChild:
        """Fork a spare after a short delay, to leave the CPU to the task that has just started, or once `wanted` is
        set.
        """
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(wanted.wait(), _SPARE_AFTER_SECONDS)
        return await self._fork()

    async def _fork(self) -> LauncherChild:
        async with self._lock:
            self._launcher = self._launcher or _Launcher(self._init)
            try:
                return await self._launcher.fork()
            except AgentGuardError as failure:
                # Start a new one next time: the user may have mended the machine by then.
                if isinstance(failure, JailStartError) or not self._launcher.working:
                    await self._launcher.close()
                    self._launcher = None
                raise

    async def close(self) -> None:
        self._wanted.set()
        if self._spare:
            with contextlib.suppress(AgentGuardError):
                await (await self._spare).destroy()
        if self._launcher:
            await self._launcher.close()
