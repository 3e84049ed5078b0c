"""The entry point."""

from agentguard.errors import FAILED
from agentguard_tui.app import AgentGuard


def main() -> int:
    app = AgentGuard()
    app.run()
    return FAILED if app.return_code else 0
