"""The daemon's composition root."""

import asyncio
import os
from typing import Any

from agentguard import __version__
from agentguard.daemon.operations.checkpoints import Checkpoints
from agentguard.daemon.operations.cleanup import Cleanup
from agentguard.daemon.operations.policies import Policies
from agentguard.daemon.operations.prompts import Prompts
from agentguard.daemon.operations.release import Release
from agentguard.daemon.operations.review import Review
from agentguard.daemon.operations.run import RunOperations
from agentguard.daemon.operations.waiting import Waiter
from agentguard.daemon.task_manager import TaskManager
from agentguard.daemon.watchers.audit_listener import AuditListener
from agentguard.daemon.watchers.auto_checkpoint import AutoCheckpointer
from agentguard.daemon.watchers.conflict_forecast import ConflictForecast
from agentguard.daemon.watchers.file_changes import FileChangeWatcher
from agentguard.daemon.watchers.held_file_approvals import HeldFileApprovals
from agentguard.daemon.watchers.live_branches import LiveBranchWatcher
from agentguard.sandbox.jail import cgroups


class App:
    """Holds the operations and watchers that the control socket and D-Bus share."""

    def __init__(self, manager: TaskManager, stopping: asyncio.Event) -> None:
        self.manager = manager
        self._stopping = stopping
        self.keep_tasks = False  # when it stops
        self.review = Review(manager)
        self.release = Release(manager)
        self.cleanup = Cleanup(manager)
        self.files = FileChangeWatcher(manager)
        self.audit_listener = AuditListener(manager, self.files)
        self.checkpoints = Checkpoints(manager)
        self.auto_checkpointer = AutoCheckpointer(manager, self.files, self.checkpoints)
        self.policies = Policies(manager.database, manager.data_dir)
        self.releases = HeldFileApprovals(manager, self.release)
        self.runs = RunOperations(manager)
        self.forecast = ConflictForecast(manager)
        self.live_branches = LiveBranchWatcher(manager)
        self.prompts = Prompts(manager, self.runs)
        self.waiter = Waiter(manager, self.prompts)
        manager.remove_if_safe = lambda name: self.cleanup.remove(name, force=False)

    def status(self) -> dict[str, Any]:
        manager = self.manager
        return {
            "running": True,
            "pid": os.getpid(),
            "version": __version__,
            "active_tasks": manager.active(),
            "keeps_tasks": cgroups.tasks_outlive_daemon(),
            "data_dir": manager.data_dir,
        }

    def shut_down(self, *, if_idle: bool = False, keep_tasks: bool = False) -> dict[str, Any]:
        """Have the daemon end, unless `if_idle` and a task is active. Return its status."""
        if not (if_idle and self.manager.active()) and not self._stopping.is_set():
            self.keep_tasks = keep_tasks
            self._stopping.set()
        return self.status()

    async def approvals(self) -> list[dict[str, Any]]:
        await self.releases.settled()
        return [approval.public() for approval in self.manager.approvals.pending()]
