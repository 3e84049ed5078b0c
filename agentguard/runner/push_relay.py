"""Has the daemon check a push at the gate, and reads the remote repository for it meanwhile. Has it run ssh, too."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from typing import IO

from agentguard.errors import AgentGuardError
from agentguard.policy.ssh import Service, SshRepository
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.proxy.git_push import PushFindings, Remote
from agentguard.proxy.pktline import RefCommand
from agentguard.runner.daemon_link import DaemonLink


class PushRelay:
    """The proxy's Inspector."""

    def __init__(self, daemon: DaemonLink) -> None:
        self._daemon = daemon
        self._numbers = itertools.count(1)
        self._remotes: dict[int, Remote] = {}

    async def __call__(
        self, body: IO[bytes], start: int, commands: Sequence[RefCommand], remote: Remote
    ) -> PushFindings:
        self._remotes[number := next(self._numbers)] = remote
        body.flush()
        try:
            call = messages.InspectPush(number, start, list(commands))
            findings: PushFindings = await self._daemon.call(call, PushFindings, {"body": os.dup(body.fileno())})
        except ChannelClosedError:
            raise AgentGuardError("agentguard's daemon is not running; try again later.") from None
        finally:
            del self._remotes[number]
        return findings

    async def tips(self, request: messages.ListRemoteTips) -> dict[str, str] | None:
        with contextlib.suppress(OSError, KeyError):
            return await self._remotes[request.push].tips()
        return None

    async def fetch(self, request: messages.FetchFromRemote, fd: int) -> int | None:
        with contextlib.suppress(OSError, KeyError), open(fd, "r+b") as out:
            return await self._remotes[request.push].download(request.wants, request.haves, out)
        return None


async def run_ssh(daemon: DaemonLink, repository: SshRepository, service: Service, version: int, fd: int) -> str:
    """Have the daemon run the user's ssh on a descriptor, and return why it ended."""
    call = messages.RunSsh(repository.destination, repository.port, repository.path, service, version)
    try:
        return str(await daemon.call(call, str, {"stream": fd}))
    except ChannelClosedError:
        return "agentguard's daemon is not running; try again later"
    except AgentGuardError as failure:
        return failure.message
