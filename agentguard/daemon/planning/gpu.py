"""Gives a task the machine's GPUs, if its policy asks for them."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from agentguard.daemon.state.task import Task
from agentguard.errors import AgentGuardError
from agentguard.policy.schema import Policy
from agentguard.sandbox.capabilities import CAPABILITIES
from agentguard.sandbox.mounts.builder import MountRequest
from agentguard.util.search_path import SearchPath

_EXPOSED = "The task can call the GPU's kernel driver. A bug there defeats the jail, and no limit covers the GPU."


class GpuVariables(NamedTuple):
    """The variables that go with the GPUs."""

    passed: tuple[tuple[str, str], ...] = ()  # the caller's
    search: tuple[tuple[str, str], ...] = ()  # directories that go first in these

    def added_to(self, env: dict[str, str], policy: Policy) -> dict[str, str]:
        passed = {name: value for name, value in self.passed if name not in policy.env.set}
        return env | passed | {name: f"{first}:{env[name]}" if env.get(name) else first for name, first in self.search}


def with_gpus(
    needs: MountRequest, task: Task, policy: Policy, caller: Mapping[str, str]
) -> tuple[MountRequest, GpuVariables]:
    """Add the GPUs to a request for mounts, and note them in the task."""
    if not policy.gpu:
        return needs, GpuVariables()
    from agentguard.sandbox.mounts import gpu, gpu_libraries  # other tasks do not wait for them

    if not CAPABILITIES[policy.backend].gpu:
        raise AgentGuardError(
            f"the {policy.backend} back end cannot give a task a GPU.",
            "Use --backend jail, with a profile that allows it. Or leave out --gpu, and gpu = true in your config.",
        )
    programs = SearchPath(caller, task.repository)
    found = gpu.find(programs)
    driver = gpu_libraries.find(found.nodes, programs) if needs.image else gpu_libraries.DriverFiles()
    toolkits, of_toolkits = ((), ()) if needs.image else (gpu.existing(gpu.TOOLKIT_PATHS), gpu.TOOLKIT_VARIABLES)
    task.gpu = list(found.nodes)
    task.notices.append(_EXPOSED)
    task.leave_out((*found.left_out, *driver.left_out))
    needs = dataclasses.replace(
        needs,
        devices=found.nodes,
        read=(*needs.read, *found.read, *toolkits),
        hidden=(*needs.hidden, *found.hidden),
        host_programs=(*needs.host_programs, *driver.mounts),
    )
    passed = tuple((name, caller[name]) for name in (*gpu.SELECTION_VARIABLES, *of_toolkits) if name in caller)
    return needs, GpuVariables(passed, driver.search)
