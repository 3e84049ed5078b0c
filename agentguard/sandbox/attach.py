"""Takes over, in a runner, a sandbox that the daemon has built and detached."""

from agentguard.protocol.detached import DetachedSandbox
from agentguard.sandbox.base import SandboxHandle
from agentguard.sandbox.container.handle import ContainerSandbox
from agentguard.sandbox.gvisor.backend import GvisorSandbox
from agentguard.sandbox.jail.handle import Jail
from agentguard.sandbox.microvm.handle import MicrovmSandbox
from agentguard.sandbox.microvm.vm import KVM_FAULTS
from agentguard.sandbox.transport.host_end import HostEnd
from agentguard.sandbox.transport.jailed_process import JailedProcess


async def attach(detached: DetachedSandbox, fds: dict[str, int]) -> SandboxHandle:
    if detached.jail is None:
        return await ContainerSandbox.attach(detached, fds)
    jail = await Jail.attach(detached.jail, fds)
    if detached.transport is None:
        return jail
    program, relay = JailedProcess(jail, started=True), await HostEnd.attach(detached.transport, fds)
    program.at_end(relay.close)
    if detached.backend == "gvisor":
        return GvisorSandbox(program, relay, detached.enforced, detached.memory, network=True)
    program.end_at(*KVM_FAULTS)
    return MicrovmSandbox(program, relay, detached.enforced, detached.copied, network=True)
