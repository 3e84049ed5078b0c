"""Starts and resumes the task of a session."""

import contextlib
import itertools
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from agentguard.acp.agent_process import AgentProcess
from agentguard.acp.session_store import StoredSession
from agentguard.client import connection
from agentguard.errors import AgentGuardError
from agentguard.util import coredumps, timeouts, wording

_ENDING_SECONDS = timeouts.scaled(20)  # for the task of an editor that has just exited


class Launched(NamedTuple):
    """A task whose agent is starting."""

    process: AgentProcess
    task: dict[str, Any]
    notices: list[str]


@dataclass(frozen=True)
class TaskLauncher:
    """What the command line asks of each session's task."""

    request: dict[str, Any]  # that of `run`
    remove: bool

    @property
    def agent(self) -> str:
        return os.path.basename(str(self.request["argv"][0]))

    def start(self, cwd: str) -> Launched:
        request = self.request | {"cwd": cwd, "acp": True}
        if name := request["name"]:
            taken, numbered = set(connection.ask("names")), (f"{name}-{number}" for number in itertools.count(2))
            request["name"] = next(one for one in itertools.chain([name], numbered) if one not in taken)
        return self._run_agent(connection.begin("run", request=request))

    def resume(self, session: StoredSession, cwd: str) -> Launched:
        name = session.task
        connection.ask("wait", names=[name], end=True, timeout=_ENDING_SECONDS)
        if connection.ask("show", name=name)["state"] == "running":
            raise AgentGuardError(
                f"{name} is running, in another editor or a terminal.", f"Close it there, or: agentguard stop {name}"
            )
        request = {key: self.request[key] for key in ("env", "umask", "argv")} | {"cwd": cwd, "acp": True}
        return self._run_agent(connection.begin("resume", name=name, request=request))

    def _run_agent(self, link: connection.Connection) -> Launched:
        ready = connection.answer(link)
        task, new = ready["task"], ready["new"]
        if task.get("agent_mode") != "acp":
            link.close()
            raise AgentGuardError("the daemon is of an earlier release.", "agentguard daemon restart")
        coredumps.disable()  # our environment may hold API keys
        (process := AgentProcess(link, task["name"])).tell_runner(op="go", terminal=None, remove=self.remove)
        return Launched(process, task, [*new["notices"], *map(wording.left_out_notice, new["left_out"])])


def stop(name: str, *, remove: bool) -> None:
    """Stop a task and export its work. The daemon refuses to remove one if work would be lost."""
    with contextlib.suppress(AgentGuardError):
        connection.ask("stop", name=name)
    with contextlib.suppress(AgentGuardError):
        if remove:
            connection.ask("remove", name=name)
