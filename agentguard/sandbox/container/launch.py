"""Creates one container, checks it, and starts it under a monitor."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
from collections.abc import Iterable, Mapping

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.protocol.channel import ChannelClosedError
from agentguard.sandbox.container import arguments, verify
from agentguard.sandbox.container.arguments import STORAGE_LABEL, ContainerSpec
from agentguard.sandbox.container.engine import SLOW_SECONDS, Engine, EngineError
from agentguard.sandbox.container.handle import AttachedContainer
from agentguard.sandbox.container.verify import ProcessReport
from agentguard.sandbox.jail import cgroups
from agentguard.sandbox.transport import host_end
from agentguard.sandbox.transport.host_end import HostEnd
from agentguard.sandbox.transport.jailed_process import last_lines
from agentguard.util import timeouts

_START_SECONDS = timeouts.scaled(120)  # at the least
_NAMED_PROBLEMS = 5
# Podman looks for these in the transport's bytes, even with no terminal, and its remote client refuses to have none.
_DETACH_KEYS = "--detach-keys=" + ",".join(f"ctrl-{key}" for key in "^_" * 16)


class ContainerLauncher:
    """Starts containers whose process 1 is our supervisor."""

    def __init__(self) -> None:
        self._monitor = paths.python_command("agentguard.sandbox.container.monitor")

    async def create(self, engine: Engine, spec: ContainerSpec, settings: Mapping[str, object]) -> str:
        """Create a container, and return its name if the engine has made it as asked."""
        client, name = engine.client, f"agentguard-{spec.labels[STORAGE_LABEL]}-{os.urandom(4).hex()}"
        words = arguments.create(engine, spec, name, json.dumps({**settings, "timeout": client.timeout}))
        await client.run(*words, purpose="create a container", timeout=SLOW_SECONDS)
        found = await client.query("container", "inspect", name, purpose="inspect a container")
        try:
            _refuse(engine, list(verify.by_engine(found[0], spec)))
        except (LookupError, TypeError, AttributeError) as error:
            fix = "Use Podman 4.3 or Docker 20.10, or a later release."
            raise EngineError(f"{client} does not describe a container as expected: {error!r}.", fix) from None
        return name

    async def start(self, engine: Engine, spec: ContainerSpec, name: str) -> tuple[AttachedContainer, ProcessReport]:
        """Start a container, and return it if its process 1 finds it as asked."""
        client, flags = engine.client, arguments.global_flags(engine, spec.runtime)
        attach = [client.program, *flags, "start", "--attach", "--interactive", _DETACH_KEYS]
        commands = json.dumps([[*attach, name], [client.program, *flags, "rm", "--force", name]])
        async with contextlib.AsyncExitStack() as undo:
            with contextlib.ExitStack() as theirs:
                (to_read, stdout), (stdin, to_write), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
                ours, monitors = socket.socketpair()
                for fd in (stdin, stdout, stderr, control := monitors.detach()):
                    theirs.callback(os.close, fd)
                undo.callback(os.close, errors)
                container = AttachedContainer(HostEnd(to_read, to_write), ours, client.timeout)
                undo.push_async_callback(container.destroy)
                monitor = subprocess.Popen(
                    [*self._monitor, str(control), str(client.timeout), commands],
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=(control, errors),  # so that the client can still warn when the daemon has gone
                    env=client.env,
                    cwd="/",
                    start_new_session=True,
                )
            cgroups.scope.add(monitor.pid)
            ours.send(b"+")
            await asyncio.to_thread(monitor.wait)
            try:
                async with asyncio.timeout(max(client.timeout, _START_SECONDS)):
                    await container.relay.greet()
                    report = await host_end.expect(container.relay.supervisor, ProcessReport)
            except (ChannelClosedError, TimeoutError) as error:
                why = f"{str(error) or 'it does not answer'}.{last_lines(_unread(errors))}"
                fix = "See that this engine can run a container, with the runtime that container.runtime names."
                raise EngineError(f"the container did not start on {client}: {why}", fix) from None
            _refuse(engine, list(verify.by_process(report, spec)))
            undo.pop_all()
        os.close(errors)
        return container, report


def _unread(fd: int) -> bytes:
    os.set_blocking(fd, False)
    try:
        return os.read(fd, 65536)
    except BlockingIOError:
        return b""


def _refuse(engine: Engine, problems: Iterable[str]) -> None:
    if named := list(problems)[:_NAMED_PROBLEMS]:
        config = "containers.conf and mounts.conf" if engine.is_podman else "daemon.json and ~/.docker/config.json"
        raise AgentGuardError(
            f"{engine.client} made a container that is not as agentguard asked. It has {'; '.join(named)}.",
            f"Change that in the engine's {config}, or use another back end.",
        )
