"""What the daemon's faces, the control socket and D-Bus, are made of."""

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
    def __init__(self, service: TaskManager) -> None:
        self.service = service
        self.review = Review(service)
        self.release = Release(service)
        self.release.recover()
        self.cleanup = Cleanup(service)
        self.files = FileChangeWatcher(service)
        self.chronicle = AuditListener(service, self.files)
        self.checkpoints = Checkpoints(service)
        self.settling = AutoCheckpointer(service, self.files, self.checkpoints)
        self.policies = Policies(service.database, service.data_dir)
        self.releases = HeldFileApprovals(service, self.release)
        self.viewing = RunOperations(service, self.cleanup)

    def status(self) -> dict[str, Any]:
        service = self.service
        return {
            "pid": os.getpid(),
            "version": __version__,
            "active_tasks": service.active(),
            "data_dir": service.data_dir,
        }

    async def approvals(self) -> list[dict[str, Any]]:
        await self.releases.settled()
        return [approval.public() for approval in self.service.approvals.pending()]
