"""The request that starts a task from another's checkpoint."""

from typing import Any

import msgspec

from agentguard.agents import launchers
from agentguard.daemon.state.task import GateState, Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.git.repository import Repository
from agentguard.protocol.control import StartRequest


class ForkRequest(StartRequest, kw_only=True):
    """A request to start from another task's checkpoint. The caller of `TaskManager.create` fills its history."""

    source: Task
    source_frozen: TaskConfig
    number: int
    restore: dict[str, Any]  # for the guest

    @classmethod
    def of(
        cls, asked: StartRequest, source: Task, frozen: TaskConfig, number: int, restore: dict[str, Any]
    ) -> "ForkRequest":
        """Build a fork's request, with the source's profile and flags, except its published ports."""
        fields: dict[str, Any] = msgspec.structs.asdict(asked) | {
            "argv": asked.argv or frozen.command,
            "profile": None if source.profile == launchers.find(frozen.command).name else source.profile,
            "policy": frozen.inherited_flags(),
            "start": None,
            "group": source.group,
            "dirty": False,
            "scratch": False,
        }
        return cls(**fields, source=source, source_frozen=frozen, number=number, restore=restore)

    def inherit(self, task: Task, frozen: TaskConfig, repository: Repository) -> TaskConfig:
        """Give the fork its source's base, trusted commits and protected paths, and return its config.

        All of the checkpoint's changes thus still pass the gate.
        """
        if task.branch_name in repository.task_branches:
            raise AgentGuardError(f"the branch {task.branch_name} exists already.", "Choose another name.")
        source, old = self.source, self.source_frozen
        task.base, task.from_edits, task.forked_from = source.base, source.from_edits, f"{source.name}:{self.number}"
        task.gate_state = GateState(trusted=list(source.gate_state.trusted))
        protected = [*frozen.protected, *(rule for rule in old.protected if rule not in frozen.protected)]
        # The checkpoint has raw content wherever a filter stayed out of the source, and cleaned content elsewhere.
        filters = {name: frozen.filters.get(name, commands) for name, commands in old.filters.items()}
        return msgspec.structs.replace(frozen, base_ref=old.base_ref, protected=protected, filters=filters)
