"""What the daemon's faces, the control socket and D-Bus, are made of."""

from typing import Any

from agentguard.daemon.buses import Buses
from agentguard.daemon.checkpoints import Checkpoints
from agentguard.daemon.chronicle import Chronicle
from agentguard.daemon.cleanup import Cleanup
from agentguard.daemon.files import Files
from agentguard.daemon.policies import Policies
from agentguard.daemon.releases import Releases
from agentguard.daemon.review import Review
from agentguard.daemon.service import Service
from agentguard.daemon.settling import Settling
from agentguard.daemon.viewing import Viewing


class Parts:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.review = Review(service)
        self.cleanup = Cleanup(service)
        self.files = Files(service)
        self.chronicle = Chronicle(service, self.files)
        self.checkpoints = Checkpoints(service)
        self.settling = Settling(service, self.files, self.checkpoints)
        self.policies = Policies(service.database, service.data_dir)
        self.releases = Releases(service, self.review)
        self.viewing = Viewing(service, self.cleanup)
        self.buses = Buses(self)

    async def approvals(self) -> list[dict[str, Any]]:
        await self.releases.settled()
        return [approval.public() for approval in self.service.approvals.pending()]
