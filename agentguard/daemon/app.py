"""The daemon's composition root."""

import os
from typing import Any

from agentguard import __version__
from agentguard.daemon.operations.checkpoints import Checkpoints
from agentguard.daemon.operations.cleanup import Cleanup
from agentguard.daemon.operations.policies import Policies
from agentguard.daemon.operations.release import Release
from agentguard.daemon.operations.review import Review
from agentguard.daemon.operations.run import RunOperations
from agentguard.daemon.task_manager import TaskManager
from agentguard.daemon.watchers.audit_listener import AuditListener
from agentguard.daemon.watchers.auto_checkpoint import AutoCheckpointer
from agentguard.daemon.watchers.file_changes import FileChangeWatcher
from agentguard.daemon.watchers.held_file_approvals import HeldFileApprovals


class App:
    """Holds the operations and watchers that the control socket and D-Bus share."""

    def __init__(self, manager: TaskManager) -> None:
        self.manager = manager
        self.review = Review(manager)
        self.release = Release(manager)
        self.release.recover()
        self.cleanup = Cleanup(manager)
        self.files = FileChangeWatcher(manager)
        self.audit_listener = AuditListener(manager, self.files)
        self.checkpoints = Checkpoints(manager)
        self.auto_checkpointer = AutoCheckpointer(manager, self.files, self.checkpoints)
        self.policies = Policies(manager.database, manager.data_dir)
        self.releases = HeldFileApprovals(manager, self.release)
        self.runs = RunOperations(manager, self.cleanup)

    def status(self) -> dict[str, Any]:
        manager = self.manager
        return {
            "pid": os.getpid(),
            "version": __version__,
            "active_tasks": manager.active(),
            "data_dir": manager.data_dir,
        }

    async def approvals(self) -> list[dict[str, Any]]:
        await self.releases.settled()
        return [approval.public() for approval in self.manager.approvals.pending()]
