"""The daemon's side of unpacking: makes the jail, keeps its time, and believes little of what it says."""

import asyncio
import contextlib
import os
from collections.abc import Callable

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.policy import values
from agentguard.policy.schema import ImagesPolicy
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.sandbox.images import store
from agentguard.sandbox.images.unpack_messages import (
    ROOT,
    UnpackFailure,
    UnpackProgress,
    UnpackRequest,
    UnpackResult,
    UnpackSource,
)
from agentguard.sandbox.jail.backend import JailBackend
from agentguard.sandbox.spec import Mount, MountKind, ResourceLimits, SandboxSpec
from agentguard.util import statvfs

Progress = Callable[[str, int, int], None]  # a step, and how many bytes of how many are done

_INIT = "agentguard.sandbox.images.unpack"
_LIMITS = ResourceLimits(pids=8, open_files=64)
_KEEP_FREE_BYTES = 128 << 20


async def unpack(sources: list[UnpackSource], staged: str, limits: ImagesPolicy, tell: Progress) -> UnpackResult:
    """Apply the sources, whose paths are the host's, to the root in the directory `staged`."""
    inside = [msgspec.structs.replace(one, path=f"/sources/{number}") for number, one in enumerate(sources)]
    shown = (Mount(MountKind.RO_BIND, one.path, of.path) for one, of in zip(inside, sources, strict=True))
    spec = SandboxSpec((Mount(MountKind.VOLUME, ROOT, store.ROOT), *shown), staged, network=False, limits=_LIMITS)
    request = UnpackRequest(
        sources=inside,
        max_bytes=values.size(limits.max_size),
        max_files=limits.max_files,
        max_ratio=limits.max_ratio,
        free_bytes=statvfs.free_bytes(staged) - _KEEP_FREE_BYTES if sources else 1 << 62,
    )
    os.makedirs(os.path.join(staged, store.ROOT), exist_ok=True)
    async with contextlib.AsyncExitStack() as undo:
        undo.push_async_callback((jails := JailBackend(init=_INIT)).close)
        undo.push_async_callback((jail := await jails.start(spec)).destroy)
        jail.channel.send_message(msgspec.to_builtins(request))
        try:
            async with asyncio.timeout(values.seconds(limits.timeout)):
                return await _outcome(jail.channel, tell)
        except TimeoutError:
            raise AgentGuardError(
                f"unpacking the image takes more than {limits.timeout}.", "Raise images.timeout in your config."
            ) from None
        except (ChannelClosedError, msgspec.ValidationError):
            raise AgentGuardError("the jail that unpacks the image ended unexpectedly.", "Try again.") from None


async def _outcome(channel: Channel, tell: Progress) -> UnpackResult:
    while True:
        said = msgspec.convert(await channel.receive_message(), UnpackProgress | UnpackFailure | UnpackResult)
        if isinstance(said, UnpackResult):
            return said
        if isinstance(said, UnpackFailure):
            raise AgentGuardError(" ".join(said.reason.split()), said.fix)
        tell("unpacking", said.done, said.total)
        await asyncio.sleep(0.01)  # however much it says, the client gets little
