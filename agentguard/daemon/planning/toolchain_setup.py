"""Applies the user's toolchains to a task, as far as its policy and its back end allow."""

import os
import shlex
from collections.abc import Iterable, Mapping

from agentguard import paths
from agentguard.credentials.secrets import redact
from agentguard.daemon.planning import carry, environment
from agentguard.daemon.planning.proxy_config import ProxyPlan
from agentguard.git.repository import Repository
from agentguard.policy.schema import Policy
from agentguard.protocol.left_out import LeftOut
from agentguard.sandbox.capabilities import CAPABILITIES
from agentguard.sandbox.spec import Mount, MountKind, SandboxSpec
from agentguard.toolchains import registry
from agentguard.toolchains.host_env import HostEnv
from agentguard.toolchains.project import ProjectTree, is_environment
from agentguard.toolchains.toolchain import TaskSetup


def find(
    policy: Policy, env: Mapping[str, str], project: ProjectTree, data_dir: str, *, scratch: bool = False
) -> TaskSetup:
    """Find the project's environments and the user's caches. A task with no repository gets none."""
    wanted, can = policy.filesystem, CAPABILITIES[policy.backend].overlays
    setup = TaskSetup(
        HostEnv(env, project.root, os.path.join(data_dir, "indexes")),
        project,
        environment.passed(policy, env) | policy.env.set,
        caches=wanted.caches and can,
        environments=wanted.environments and bool(wanted.carry),
    )
    if not scratch:
        registry.set_up(setup)
    if policy.image:
        _drop_host_environments(setup)
    if not can:
        setup.overlays = [one for one in setup.overlays if not one.source]
        if wanted.caches and setup.caches:
            setup.leave_out("your download caches", f"the {policy.backend} back end cannot show them", "--backend jail")
    return setup


def _drop_host_environments(setup: TaskSetup) -> None:
    """Take out what rests on the host's interpreters, which an image lacks."""
    for path in setup.environments if setup.with_environments else ():
        what = f"the environment {setup.project.relative(path) or path}"
        setup.leave_out(what, "its Python is this machine's, and not the image's", "have `setup` make one")
    caches = [one for one in setup.overlays if one.path not in setup.environments]
    places = (setup.project.root, *(one.path for one in caches))
    for name, value in list(setup.variables.items()):
        if value in setup.environments or (os.path.isabs(value) and not any(paths.is_within(value, p) for p in places)):
            del setup.variables[name]
    setup.overlays, setup.programs, setup.references, setup.uv_installs, setup.environments = caches, [], {}, [], []


def find_with_carried(
    policy: Policy, env: Mapping[str, str], repository: Repository | None, cwd: str, data_dir: str
) -> tuple[TaskSetup, list[str], list[str]]:
    """Return a new task's set-up, the paths that git ignores, and those that the task carries."""
    if not repository:
        return find(policy, env, ProjectTree(cwd), data_dir, scratch=True), [], []
    ignored, carried = carry.ignored_and_carried(
        repository.git, policy.filesystem.carry, always=bool(policy.agent.project)
    )
    setup = find(policy, env, ProjectTree(repository.root, cwd, ignored), data_dir)
    carried = carry.outermost({*carried, *setup.carried})
    if policy.image:
        carried = [path for path in carried if not is_environment(os.path.join(repository.root, path))]
    return setup, ignored, carried


def home_files(setup: TaskSetup, network: ProxyPlan, of_indexes: Mapping[str, str]) -> dict[str, str]:
    """Join the tools' config files. One that both write has a format in which two texts can follow each other."""
    own = {path: redact(text, network.every_secret) for path, text in setup.files.items()}
    return {path: of_indexes.get(path, "") + own.get(path, "") for path in (*of_indexes, *own)}


def shown_by(spec: SandboxSpec, path: str) -> Mount | None:
    """Return the last mount that shows a real path of the host, or the whiteout that hides it."""
    found, overlay = None, ""
    for entry in spec.entries:
        overlay = entry.source if entry.kind == MountKind.OVERLAY else overlay
        source = f"{overlay}/{entry.source}" if entry.kind == MountKind.WHITEOUT else entry.source
        if entry.kind in (MountKind.RO_BIND, MountKind.OVERLAY, MountKind.WHITEOUT) and paths.is_within(path, source):
            found = entry
    return found


def unreachable(setup: TaskSetup, spec: SandboxSpec, read: Iterable[str]) -> list[LeftOut]:
    """List the directories outside the repository that the project needs, and the sandbox does not show."""
    named = [os.path.realpath(setup.outside.expand(path)) for path in read] if setup.references else []
    found = []
    for path, origin in setup.references.items():
        mount = shown_by(spec, real := os.path.realpath(path))
        if (not mount or mount.kind == MountKind.WHITEOUT) and not any(paths.is_within(real, one) for one in named):
            why = f"{origin} leads there, and it is outside the repository"
            found.append(LeftOut(path, why, f"--read {shlex.quote(path)}, or add it to filesystem.read"))
    return found
