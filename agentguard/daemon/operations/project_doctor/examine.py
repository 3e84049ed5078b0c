"""Runs the probe in a real task and outside, and gathers the comparisons."""

import asyncio
import dataclasses
import os
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from agentguard.agents import inventory
from agentguard.daemon.operations.cleanup import Cleanup
from agentguard.daemon.operations.project_doctor import comparisons, probe
from agentguard.daemon.operations.project_doctor.comparisons import Comparison
from agentguard.daemon.operations.temporary_task import TemporaryTask
from agentguard.daemon.planning.project import drivers, hooks
from agentguard.daemon.planning.project.setup import Project
from agentguard.daemon.runners.startup import Startup
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.git.repository import Repository, discover
from agentguard.policy.load import load, profile_names
from agentguard.policy.schema import Policy
from agentguard.protocol import control, daemon_requests
from agentguard.toolchains.project import ProjectTree, is_environment, listing
from agentguard.toolchains.registry import TOOLCHAINS, used_in

_OTHER_TOOLS = {
    "Makefile": ("make", "cc"),
    "CMakeLists.txt": ("cmake", "cc"),
    "meson.build": ("meson", "ninja"),
    "justfile": ("just",),
    "composer.json": ("composer", "php"),
    "deno.json": ("deno",),
    ".pre-commit-config.yaml": ("pre-commit",),
    "lefthook.yml": ("lefthook",),
}
_ENVIRONMENT_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT")
_OUTPUT_BYTES = 1 << 20


class _Checkout:
    """What there is to compare in a checkout. Making one blocks."""

    def __init__(self, request: daemon_requests.DoctorProject, trusted: Collection[tuple[str, str]]) -> None:
        caller = request.caller
        self.env, self.cwd = caller.env, os.path.realpath(caller.cwd)
        self.repository: Repository = discover(caller.cwd, caller.env, caller.umask, None)
        root = self.repository.root
        project = ProjectTree(root, self.cwd)
        self.used = used_in(project)
        self.agents: dict[str, Policy] = {}
        for name in profile_names(self.env):
            if probe.find_outside(name, self.env, self.cwd):
                policy = load(self.env, root, name, request.profile, {}, trusted).policy
                self.agents |= {name: policy} if policy.agent.command == name else {}
        of_toolchains = (program for name in self.used for program in TOOLCHAINS[name].programs)
        others = (program for marker, some in _OTHER_TOOLS.items() if project.having(marker) for program in some)
        self.programs = list(dict.fromkeys(("git", *of_toolchains, *others, *self.agents)))
        folders = dict.fromkeys((root, *(folder for some in self.used.values() for folder in some)))
        installed = (
            f"{folder}/{name}"
            for folder in folders
            for name in listing(folder).folders
            if name == "node_modules" or is_environment(f"{folder}/{name}")
        )
        self.directories = {os.path.relpath(path, root): path for path in installed}
        self.directories |= {n: self.env[n] for n in _ENVIRONMENT_VARIABLES if os.path.isdir(self.env.get(n, ""))}


async def examine(manager: TaskManager, cleanup: Cleanup, request: daemon_requests.DoctorProject) -> dict[str, Any]:
    """Compare a task's view of the caller's checkout with the caller's own."""
    checkout, caller = await asyncio.to_thread(_Checkout, request, manager.database.trusted()), request.caller
    start = control.StartRequest(
        cwd=caller.cwd,
        env=caller.env,
        umask=caller.umask,
        argv=["/bin/sh", "-c", probe.script(checkout.programs, checkout.directories.values())],
        name=f"doctor-{os.urandom(3).hex()}",
        title="doctor --project",
        profile=request.profile,
        policy={"network": {"unknown": "deny"}, **({"backend": request.backend} if request.backend else {})},
    )
    started: list[Startup] = []

    def without_setup(startup: Startup) -> None:
        launch = startup.launch
        startup.launch = dataclasses.replace(launch, run=launch.run | {"argv": launch.command})
        started.append(startup)

    _, output = await TemporaryTask("the comparison", start, without_setup, _OUTPUT_BYTES).run(manager, cleanup)
    if not (inside := probe.parse(output)).is_complete:
        raise AgentGuardError(f"a task cannot run a shell script here: {output[-300:]}", "Run `agentguard doctor`.")
    asked = (asyncio.to_thread(probe.ask_outside, name, checkout.env, checkout.cwd) for name in checkout.programs)
    outside = dict(zip(checkout.programs, await asyncio.gather(*asked), strict=True))
    rows = await asyncio.to_thread(list, _compare(checkout, started[0], outside, inside))
    checks = msgspec.to_builtins(list(dict.fromkeys(rows)))
    notices = [text for text in started[0].task.notices if not text.startswith(tuple(f"{n}: " for n in checkout.used))]
    return {"repository": checkout.repository.root, "checks": checks, "notices": notices}


def _compare(
    checkout: _Checkout, startup: Startup, outside: dict[str, probe.ProgramSeen | None], inside: probe.Inside
) -> Iterator[Comparison]:
    repository, launch, left_out = checkout.repository, startup.launch, startup.task.left_out
    root, env = repository.root, checkout.env
    context = Project(repository, launch.frozen.policy, env)
    for name, seen in outside.items():
        yield from filter(None, [comparisons.of_program(name, seen, inside.programs.get(name), root)])
    yield from comparisons.of_directories(checkout.directories, inside.directories, root)
    yield from comparisons.of_variables(env, {*launch.run["env"], *launch.frozen.placeholders}, _ENVIRONMENT_VARIABLES)
    yield from comparisons.of_indexes(launch.proxy.packages, checkout.used)
    yield from comparisons.of_hooks(hooks.active(context), inside.hooks, left_out)
    yield from comparisons.of_filters(drivers.in_use(context, launch.frozen.filters))
    yield from comparisons.of_left_out(left_out)
    for name, policy in checkout.agents.items():
        yield from comparisons.of_agent(name, inventory.take(policy, env, repository))
