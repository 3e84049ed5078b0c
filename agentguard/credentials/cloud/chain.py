"""Runs a cloud's credential chain in a subprocess, and reads its answer."""

import json
from collections.abc import Mapping
from typing import Any

from agentguard import paths
from agentguard.credentials.sources import CommandSource, SecretNotFoundError
from agentguard.errors import AgentGuardError


class ChainCommand(CommandSource):
    """A module of this package that prints a JSON object: a result, `why` and `fix`, or the `library` that it lacks."""

    def __init__(self, module: str, arguments: list[str], env: Mapping[str, str], *, extra: str) -> None:
        super().__init__("", env)
        self._module, self._arguments, self._extra = f"{__package__}.{module}", arguments, extra

    def _missing(self, status: int | None) -> SecretNotFoundError:
        how = "took too long" if status is None else f"ended with status {status}"
        return SecretNotFoundError(f"the cloud's credential chain {how}", "Check that the cloud's own command works")

    def answer(self) -> dict[str, Any]:
        self._argv = paths.python_command(self._module, *self._arguments)
        answer: dict[str, Any] = json.loads(self.read().splitlines()[-1])
        if library := answer.get("library"):
            raise AgentGuardError(
                f"this cloud's credentials need {library}, which is not installed.",
                f"Install agentguard with its extra: pipx install --force '.[{self._extra}]'",
            )
        if "why" in answer:
            raise SecretNotFoundError(answer["why"], answer["fix"])
        return answer
