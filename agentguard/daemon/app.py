"""What the daemon's faces, the control socket and D-Bus, are made of."""

import os
from typing import Any

from agentguard import __version__
from agentguard.daemon.operations.checkpoints import Checkpoints
from agentguard.daemon.operations.cleanup import Cleanup
from agentguard.daemon.operations.policies import Policies
from agentguard.daemon.operations.release import Release
from agentguard.daemon.operations.review import Review
from agentguard.daemon.operations.run import Viewing
from agentguard.daemon.task_manager import Service
from agentguard.daemon.watchers.audit_listener import Chronicle
from agentguard.daemon.watchers.auto_checkpoint import Settling
from agentguard.daemon.watchers.file_changes import Files
from agentguard.daemon.watchers.held_file_approvals import Releases


class Parts:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.review = Review(service)
        self.release = Release(service)
        self.release.recover()
        self.cleanup = Cleanup(service)
        self.files = Files(service)
        self.chronicle = Chronicle(service, self.files)
        self.checkpoints = Checkpoints(service)
        self.settling = Settling(service, self.files, self.checkpoints)
        self.policies = Policies(service.database, service.data_dir)
        self.releases = Releases(service, self.release)
        self.viewing = Viewing(service, self.cleanup)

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
