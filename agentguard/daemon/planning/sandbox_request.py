"""Describes what every sandbox of a task needs, including one that is made only for an export or a spare."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple

from agentguard.daemon.planning import task_image
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.git.command import locate
from agentguard.policy import commands, schema, values
from agentguard.sandbox.base import Backend, SandboxHandle
from agentguard.sandbox.capabilities import CAPABILITIES
from agentguard.sandbox.container import environment
from agentguard.sandbox.images import host_programs
from agentguard.sandbox.mounts.builder import HISTORY, OWN, SCRATCH, MountRequest, MountResult, build_mounts
from agentguard.sandbox.spec import ContainerOptions, MicrovmOptions, ResourceLimits, Watch
from agentguard.util import statvfs

_EXPORT_MEMORY = 1024**3
_EXACT_TIMES = (0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1)  # ext4, XFS, Btrfs, F2FS and ZFS


class Carried(NamedTuple):
    """How the guest recreates the carried paths, and which host paths it needs for that."""

    orders: dict[str, tuple[str, str]]  # for the guest: each path is a `link` to a target, or a `copy` of a source
    sources: dict[str, str]  # the host's paths, by where the guest finds them

    @classmethod
    def of(cls, root: str, paths: list[str]) -> "Carried":
        carried = cls({}, {})
        for number, path in enumerate(paths):
            if os.path.islink(full := os.path.join(root, path)):
                carried.orders[path] = "link", os.readlink(full)
            else:
                carried.orders[path] = "copy", (inside := f"{OWN}/carry/{number}")
                carried.sources[inside] = full
        return carried


def mount_request(task: Task, frozen: TaskConfig, programs: tuple[str, ...] = (), **more: Any) -> MountRequest:
    """Build the MountRequest for a sandbox of this task. `more` sets further fields."""
    image = task_image.of(task, frozen)
    return MountRequest(
        env=frozen.env,
        worktree=task.worktree,
        storage=task.storage,
        history=None if task.scratch else task.history,
        programs=(*(() if task.scratch else (locate(frozen.env),)), *frozen.programs, *programs),
        hidden=tuple(frozen.hidden),
        home_paths=(*frozen.policy.agent.home, *frozen.policy.agent.copy),
        backend=frozen.policy.backend,
        microvm=microvm_of(frozen.policy),
        container=container_of(frozen.policy, frozen.engine_env),
        image=image and image.root,
        host_programs=image.guest_programs(frozen.env) if image else (),
        limits=_for_an_export(amounts(frozen.policy.limits)),
        **more,
    )


@contextlib.asynccontextmanager
async def bare_sandbox(backend: Backend, wanted: MountRequest) -> AsyncIterator[tuple[SandboxHandle, MountResult]]:
    """Start a sandbox with no runner, and destroy it afterwards."""
    mounts = await asyncio.to_thread(build_mounts, wanted)
    sandbox = await backend.start(mounts.spec)
    try:
        yield sandbox, mounts
    finally:
        await sandbox.destroy()


def amounts(limits: schema.LimitsPolicy) -> ResourceLimits:
    """Convert the policy's limits to numbers."""
    memory = values.share(limits.memory, values.machine_memory())
    return ResourceLimits(memory, limits.cpus, limits.pids, limits.open_files, values.size(limits.disk))


def _for_an_export(limits: ResourceLimits) -> ResourceLimits:
    """Raise the memory limit, so that the limit which ended a task does not also fail its export."""
    return limits._replace(memory=max(limits.memory or 0, _EXPORT_MEMORY))


def engine_variables(policy: schema.Policy, caller: Mapping[str, str]) -> dict[str, str]:
    return environment.for_client(caller) if CAPABILITIES[policy.backend].has_engine else {}


def container_of(policy: schema.Policy, engine_env: Mapping[str, str]) -> ContainerOptions:
    wanted = policy.container
    return ContainerOptions(wanted.engine, wanted.runtime, values.seconds(wanted.timeout), tuple(engine_env.items()))


def microvm_of(policy: schema.Policy) -> MicrovmOptions:
    wanted = policy.microvm
    ttl = values.seconds(wanted.pool_ttl)
    return MicrovmOptions(
        wanted.image, wanted.vmm, wanted.emulate, wanted.pool, ttl, snapshot=wanted.snapshot, docker=policy.docker
    )


@functools.cache
def _has_exact_times(path: str) -> bool:
    """Tell whether a write through a mapping sets a file's times there. On tmpfs, for one, it need not."""
    return statvfs.type_of(path) in _EXACT_TIMES


def describe_workspace(task: Task, frozen: TaskConfig, home: str) -> dict[str, Any]:
    """Describe the task's worktree for the guest, in paths as the guest sees them."""
    image = task_image.of(task, frozen)
    search = f"{host_programs.FOR_GUEST}:{image.search_path}" if image else frozen.env.get("PATH", os.defpath)
    return {
        "worktree": task.worktree,
        "git_dir": os.path.join(task.worktree, ".git"),
        "history": HISTORY,
        "scratch": SCRATCH,
        "branch": f"refs/heads/{task.branch_name}",
        "base": task.base,
        "git": host_programs.GIT if image else locate(frozen.env),
        "env": {"PATH": search, "HOME": home},
        "git_files": frozen.git_files,
        "filters": frozen.filters,
        "title": task.title if frozen.policy.agent.commit_under_title else None,
        "rehash": CAPABILITIES[task.backend].has_engine
        or not _has_exact_times(os.path.dirname(os.path.dirname(task.directory))),
    }


def watch_for(policy: schema.CommandsPolicy) -> Watch:
    """Choose which system calls a task's runner must hear of."""
    if commands.has_rules(policy):
        return Watch.RULES
    if not policy.record:
        return Watch.CALLS
    return Watch.PROGRAMS if policy.record_at_exec or os.uname().machine != "x86_64" else Watch.STARTS
