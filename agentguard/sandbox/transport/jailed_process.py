"""Runs runsc or a VMM in a jail, so that whatever escapes the guest's kernel is still confined."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable

from agentguard.protocol import frames
from agentguard.protocol.channel import ChannelClosedError, parse
from agentguard.protocol.detached import DetachedJail
from agentguard.sandbox.base import Backend, SandboxHandle
from agentguard.sandbox.mounts.builder import OWN, MountRequest, build_mounts
from agentguard.sandbox.spec import HostPaths, Mount, MountKind, SandboxSpec
from agentguard.util import timeouts
from agentguard.util.search_path import SearchPath

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")
_KEPT_BYTES = 16 * 1024
# A guest can write to its console forever, so we pause after each portion. A serial port sends one byte a frame.
_PAUSE_SECONDS, _PORTION_BYTES, _FRAME_BYTES = 0.02, 16 * 1024, 64
_ENDING_SECONDS = timeouts.scaled(5)


def find(name: str, path: Iterable[str]) -> str | None:
    """Find a program on `path`, or else in the system's directories."""
    return SearchPath({"PATH": ":".join((*path, *_SYSTEM_PATH))}).which(name)


def needs(program: str, host: HostPaths) -> tuple[Mount, ...]:
    """Return read-only mounts for the system and the program's own installation. This blocks."""
    # runsc keeps its helpers beside it.
    helpers = tuple(filter(os.path.isdir, [os.path.join(os.path.dirname(os.path.realpath(program)), "gvisor-bin")]))
    env = {"HOME": f"{OWN}/home"}
    mounts = build_mounts(
        MountRequest(env, f"{OWN}/worktree", "", programs=(program,), read=helpers, hidden=host.withheld)
    )
    return tuple(entry for entry in mounts.spec.entries if entry.kind in (MountKind.RO_BIND, MountKind.SYMLINK))


def last_lines(output: bytes, count: int = 6) -> str:
    """Return the last lines of a program's output, formatted to follow an error's first line."""
    lines = [line.strip()[:300] for line in output.decode(errors="replace").splitlines() if line.strip()]
    return "".join(f"\n{line}" for line in lines[-count:])


class JailedProcess:
    """A program that runs in its own jail, with the tail of its output."""

    def __init__(self, jail: SandboxHandle, *, started: bool) -> None:
        self.jail = jail
        self.output = b""  # the end of its output
        self._fatal: tuple[bytes, ...] = ()
        self._listening = asyncio.create_task(self._listen(started))

    @classmethod
    async def start(cls, jails: Backend, spec: SandboxSpec, argv: list[str]) -> "JailedProcess":
        jail = await jails.start(spec)
        request = {"argv": argv, "env": {"PATH": os.defpath}, "cwd": "/", "umask": 0o022}
        jail.channel.send_message({"op": "run", **request, "terminal": None, "joined": True})
        return cls(jail, started=False)

    async def detach(self, lock: int) -> tuple[DetachedJail | None, dict[str, int]]:
        """Stop reading the program's output, and detach its jail."""
        self._listening.cancel()
        await self.ended()
        detached, fds = await self.jail.detach(lock)
        return detached.jail, fds

    async def _listen(self, started: bool) -> None:
        with contextlib.suppress(ChannelClosedError):
            if not started and parse((await self.jail.channel.receive())[1]).get("event") != "started":
                self.output = b"The program cannot be run."
                return
            heard = 0
            while (frame := await self.jail.channel.receive())[0] != frames.MESSAGE:
                self.output = (self.output + frame[1])[-_KEPT_BYTES:]
                if any(word in self.output for word in self._fatal):
                    return
                if (heard := heard + _FRAME_BYTES + len(frame[1])) >= _PORTION_BYTES:
                    heard = 0
                    await asyncio.sleep(_PAUSE_SECONDS)

    async def ended(self) -> None:
        await asyncio.wait([self._listening])

    async def explain_failure(self, error: Exception) -> None:
        """Wait briefly for the program's last output if it has disconnected, since that may say why."""
        if isinstance(error, ChannelClosedError):
            await asyncio.wait([self._listening], timeout=_ENDING_SECONDS)

    def at_end(self, callback: Callable[[], None]) -> None:
        """Call `callback` when the program ends."""
        self._listening.add_done_callback(lambda _: callback())

    def end_at(self, *words: bytes) -> None:
        """Treat the program as ended once its output contains one of `words`."""
        self._fatal = words

    async def destroy(self) -> None:
        self._listening.cancel()
        await self.jail.destroy()
