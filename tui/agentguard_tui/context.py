"""What an action may use of the main screen."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from textual.app import App
from textual.screen import ModalScreen

from agentguard.client import connection
from agentguard_tui.details import Details
from agentguard_tui.formatting import Record
from agentguard_tui.state import TaskStates

_POLL_SECONDS = 0.2


class ActionContext(NamedTuple):
    """The first argument of each action. An action runs in a worker, and raises AgentGuardError."""

    app: App[Any]
    states: TaskStates
    details: Details
    choose: Callable[[str], None]

    async def ask(self, dialog: ModalScreen[Any]) -> Any:
        """Show a dialog, once the user has left any other, and return its result."""
        while not self.details.screen.is_active:
            await asyncio.sleep(_POLL_SECONDS)
        return await self.app.push_screen_wait(dialog)


def caller_for(task: Record) -> Record:
    """Return the caller of a request that is about the checkout which the task began in, wherever we were started."""
    return connection.caller() | {"cwd": task["repository"]}
