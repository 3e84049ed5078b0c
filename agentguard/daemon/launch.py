"""From a request to all that a task needs, with every check that can fail before anything is made."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from agentguard import paths
from agentguard.backends.view import tools
from agentguard.backends.view.compose import HISTORY, SCRATCH, View, Wanted, compose
from agentguard.daemon import environment
from agentguard.daemon.task import Frozen, Refused, Task, check_name, now
from agentguard.policy.hosts import Target
from agentguard.policy.load import load
from agentguard.policy.network import Refusal
from agentguard.policy.schema import Policy
from agentguard.proxy import credentials
from agentguard.proxy.server import Proxy
from agentguard.workspace import patterns, settings
from agentguard.workspace.git import USER_VARIABLES, locate
from agentguard.workspace.repository import Repository, discover

MAX_REFUSED = 100  # distinct hosts on a task's record

_FINDING_VARIABLES = (*USER_VARIABLES, *tools.MANAGER_VARIABLES)


class Request(msgspec.Struct, kw_only=True):
    """Each start brings its own environment; the daemon has none."""

    argv: list[str]
    cwd: str
    env: dict[str, str]
    umask: int = 0o022
    name: str | None = None
    profile: str | None = None
    start: str | None = None
    policy: dict[str, Any] = {}  # the flags, as a layer


@dataclass(frozen=True)
class Launch:
    task: Task
    frozen: Frozen
    repository: Repository
    proxy: Proxy
    view: View
    prepare: dict[str, Any]  # the guest's requests
    run: dict[str, Any]


def work_out(request: Request, data_dir: str) -> Launch:
    """Blocks on git and on the disk, and changes nothing."""
    if request.name is not None:
        check_name(request.name)
    env, argv = request.env, request.argv
    repository = discover(request.cwd, env, request.umask, request.start)
    root, cwd = repository.root, os.path.normpath(os.path.join(repository.root, repository.prefix))
    loaded = load(env, root, argv[0], request.profile, request.policy)
    policy = loaded.policy
    programs = environment.host_program(argv[0], cwd, env, root)
    secrets, missing = credentials.gather(policy.credentials, env)

    def disguised(text: str) -> str:
        return credentials.disguise(text, secrets.values())

    name = request.name or _new_name(argv[0])
    task = Task(
        name=name,
        command=[disguised(word) for word in argv],
        repository=root,
        profile=loaded.profile,
        backend=policy.backend,
        base=repository.base,
        created=now(),
        directory=os.path.join(data_dir, "tasks", f"{name}.{os.urandom(4).hex()}"),
    )
    config_dir = paths.config_dir(env)
    frozen = Frozen(
        policy=msgspec.convert(json.loads(disguised(json.dumps(msgspec.to_builtins(policy)))), Policy),
        env={variable: env[variable] for variable in _FINDING_VARIABLES if variable in env},
        umask=request.umask,
        upstream=repository.upstream,
        protected=[
            *patterns.of_repository(repository, env),
            *(patterns.Rule(pattern, "filesystem.protect names it") for pattern in policy.filesystem.protect),
        ],
        hidden=[
            data_dir,
            config_dir,
            os.path.join(config_dir, "config.toml"),  # it may be a link to somewhere else
            repository.common_dir,
            *(secret.file for secret in secrets.values() if secret.file),
        ],
        git_files={path: disguised(text) for path, text in settings.git_files(repository, env).items()},
    )
    proxy = Proxy(policy, secrets, env, _recorder(task))
    view = compose(
        sandbox_needs(
            task,
            frozen,
            programs,
            read=policy.filesystem.read,
            files=environment.trust_files(proxy),
            network=True,
        )
    )
    task.notices = [*loaded.notices, *missing, *view.notices]
    if task.command != argv:
        task.notices.append("The command's own arguments hold a credential, so the task can read that one.")
    home_files = {
        **settings.home_files(repository),
        **tools.home_files(env),
        **environment.home_files(policy.agent, secrets, repo=root, cwd=cwd),
    }
    workspace = describe_workspace(task, frozen, view)
    prepare = {
        "op": "prepare",
        "workspace": workspace,
        "home": view.home,
        "home_files": home_files,
        "umask": request.umask,
    }
    run = {
        "op": "run",
        "argv": environment.arguments(policy.agent, argv),
        "env": environment.variables(policy, env, secrets, proxy, home=view.home, task=name) | {"PWD": cwd},
        "cwd": cwd,
        "umask": request.umask,
    }
    return Launch(task, frozen, repository, proxy, view, prepare, run)


def sandbox_needs(task: Task, frozen: Frozen, programs: tuple[str, ...] = (), **more: Any) -> Wanted:
    """What every sandbox of the task has, the one made only for an export too."""
    return Wanted(
        env=frozen.env,
        worktree=task.repository,
        storage=task.storage,
        history=task.history,
        programs=(locate(frozen.env), *programs),
        hidden=tuple(frozen.hidden),
        **more,
    )


def describe_workspace(task: Task, frozen: Frozen, view: View) -> dict[str, Any]:
    """The worktree, in paths as the guest sees them."""
    return {
        "worktree": task.repository,
        "history": HISTORY,
        "scratch": SCRATCH,
        "branch": f"refs/heads/{task.branch_name}",
        "base": task.base,
        "git": locate(frozen.env),
        "env": {"PATH": frozen.env.get("PATH", os.defpath), "HOME": view.home},
        "git_files": frozen.git_files,
    }


def _new_name(command: str) -> str:
    stem = "".join(c for c in os.path.basename(command).partition(".")[0] if c.isascii() and c.isalnum())
    return f"{stem[:20] or 'task'}-{os.urandom(3).hex()}"


def _recorder(task: Task) -> Callable[[Target, Refusal], None]:
    def record(target: Target, refusal: Refusal) -> None:
        if refusal.quiet:
            return
        if known := next((one for one in task.refused if (one.host, one.port) == target), None):
            known.count += 1
        elif len(task.refused) < MAX_REFUSED:
            task.refused.append(Refused(target.host, target.port, refusal.reason, refusal.fix))

    return record
