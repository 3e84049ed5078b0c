"""Implements `publish`."""

from agentguard.daemon.state.task import Task
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import ChannelClosedError


async def publish(manager: TaskManager, name: str, ports: str, *, remove: bool) -> Task:
    """Add or remove a running task's port forward."""
    runner = manager.running(name)
    if "network.publish" in runner.frozen.policy.fixed:
        raise AgentGuardError(f"the profile {runner.task.profile} fixes network.publish.", "Use another profile.")
    try:
        await runner.link.call(messages.Publish(ports, remove), None)
    except ChannelClosedError:
        raise AgentGuardError(f"{name} is not running.", f"agentguard resume {name}") from None
    manager.database.save(runner.task)
    return runner.task
