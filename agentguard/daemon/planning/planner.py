"""Builds the `LaunchPlan` for a start or a resume, running every check that can fail before anything is created."""

import dataclasses
import functools
import os
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec

from agentguard.agents import acp, arguments, launchers, prompts
from agentguard.credentials.secrets import files, redact
from agentguard.daemon.planning import (
    agent_setup,
    carry,
    devcontainer,
    docker,
    environment,
    gpu,
    providers,
    proxy_config,
    task_image,
    toolchain_setup,
)
from agentguard.daemon.planning.fork_request import ForkRequest
from agentguard.daemon.planning.frozen_config import finding_variables, freeze
from agentguard.daemon.planning.project import discovery
from agentguard.daemon.planning.project.setup import Project, ProjectSetup
from agentguard.daemon.planning.proxy_config import ProxyPlan
from agentguard.daemon.planning.sandbox_request import Carried, amounts, engine_variables, mount_request, watch_for
from agentguard.daemon.state.task import SCRATCH_ROOT, GateState, Task, check_group_name, check_name, now
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import FAILED, AgentGuardError
from agentguard.git import gitconfig, ssh_remotes, working_copy
from agentguard.git.command import Git, locate, submit
from agentguard.git.repository import Repository, discover
from agentguard.policy.devcontainer.settings import Devcontainer
from agentguard.policy.load import added_flags, load, upgraded, with_resume_flags
from agentguard.policy.schema import Policy
from agentguard.protocol.control import StartRequest
from agentguard.sandbox.capabilities import CAPABILITIES
from agentguard.sandbox.mounts import tool_roots
from agentguard.sandbox.mounts.builder import MountResult, build_mounts
from agentguard.toolchains.project import ProjectTree
from agentguard.toolchains.toolchain import TaskSetup
from agentguard.util import timeouts

if TYPE_CHECKING:
    from agentguard.daemon.planning.record_replay import RecordReplayPlan


@dataclass(frozen=True)
class FirstStart:
    """What only a task's first run needs."""

    repository: Repository | None  # from which its history is to be filled
    env: Mapping[str, str] = field(repr=False)
    dirty: bool
    has_edits: Future[bool] | None  # asked early, since it takes a look at every file of the user's
    carried: Carried
    prepare: dict[str, Any]  # for the guest, beside the workspace
    agent: agent_setup.AgentSetup = field(repr=False)


@dataclass(frozen=True)
class LaunchPlan:
    """All that is needed for one run of a task."""

    task: Task
    frozen: TaskConfig
    proxy: ProxyPlan
    env: Mapping[str, str] = field(repr=False)  # the caller's
    mounts: MountResult
    run: dict[str, Any]  # the guest's request
    first: FirstStart | None
    command: list[str]  # the command itself, without the wrapper that runs any setup
    record_replay_plan: "RecordReplayPlan | None" = None
    resumed_with: list[str] | None = None  # this run's command, without secrets; the task keeps its first
    reopen: Mapping[str, Any] = field(default_factory=dict)  # for the guest of a resumed task


def plan_start(request: StartRequest, data_dir: str, trusted: Collection[tuple[str, str]]) -> LaunchPlan:
    """Plan a new task's first run. Blocks on git and on the disk, and changes nothing."""
    if request.name is not None:
        check_name(request.name)
    if request.group is not None:
        check_group_name(request.group)
    if request.dirty and request.start:
        raise AgentGuardError(
            "--dirty brings changes made on top of HEAD, and --from starts elsewhere.", "Use one of them."
        )
    env = request.env
    fork = request if isinstance(request, ForkRequest) else None
    place = fork.source.repository if fork else request.cwd
    repository = None if request.scratch else discover(place, env, request.umask, request.start)
    root = repository.root if repository else SCRATCH_ROOT
    program = launchers.find(request.argv).name
    loaded = load(env, root if repository else None, program, request.profile, request.policy, trusted)
    docker.check(loaded.policy)
    container = loaded.devcontainer.settings
    with devcontainer.named_if_its_image_fails(container):
        policy, image = task_image.choose(loaded.policy, data_dir)
    request, dropped = agent_setup.without_worktree(agent_setup.with_own_variables(request, policy), policy.agent)
    env = request.env
    cwd = os.path.normpath(os.path.join(root, repository.prefix)) if repository else root
    if fork:
        cwd = os.path.normpath(os.path.join(root, os.path.relpath(fork.source_frozen.cwd, fork.source.worktree)))
    finding = submit(functools.partial(toolchain_setup.find_with_carried, policy, env, repository, cwd, data_dir))
    programs = _programs(policy, request.argv[0], cwd, env, root, container)
    committed = _committed(root, repository.base if repository else None, env)
    asked = providers.Run(policy, loaded.profile, request.argv, env, root, cwd, committed)
    provider = providers.for_start(asked, replay=request.replay is not None)
    policy, env, replaced = provider.policy, provider.env, provider.notices
    request = msgspec.structs.replace(request, env=env)
    remotes = gitconfig.remote_hosts(repository) if repository else []
    network = proxy_config.for_run(policy, request, root, data_dir, remotes, {})
    secrets = network.settings.secrets
    looks = not request.dirty and not fork
    has_edits = submit(functools.partial(working_copy.has_edits, repository.git)) if repository and looks else None
    tools, ignored, carried = finding.result()
    setup = agent_setup.plan(request, policy, repository, cwd, secrets, ignored, committed)
    seed = setup.seed

    name = request.name or _new_name(program if program == policy.agent.command else request.argv[0])
    task = Task(
        name=name,
        command=[],
        repository=root,
        profile=loaded.profile,
        backend=policy.backend,
        docker=policy.docker,
        base=repository.base if repository else None,
        notices=[*replaced, *network.notices],
        devcontainer=container.file if container else None,
        keeps_work=policy.filesystem.keep and not request.scratch,
        cost=0.0,
        budget=policy.limits.budget,
        budget_step=policy.limits.budget,
        group=request.group,
        group_budget=request.group_budget,
        group_budget_step=request.group_budget,
        created=now(),
        directory=os.path.join(data_dir, "tasks", f"{name}.{os.urandom(4).hex()}"),
        gate_state=GateState(
            trusted=[oid for oid in repository.trusted if oid != repository.base] if repository else []
        ),
    )
    task.add_run_notices(*loaded.notices)  # a policy that is not applied is never old news
    task.add_run_notices(*carry.unmatched(request.policy, carried))
    task.leave_out([*dropped, *seed.left_out, *network.left_out])
    frozen = freeze(request, repository, network.settings, carried, seed.programs, cwd=cwd, data_dir=data_dir)
    keys = [(host, n) for n in secrets for host in policy.credentials[n].hosts]
    over_ssh = ssh_remotes.find(repository, policy.network, (host for host, _ in keys))
    frozen = msgspec.structs.replace(frozen, ssh_remotes=over_ssh.urls, providers=provider.urls)
    frozen = msgspec.structs.replace(frozen, ignored=sorted(tools.project.consulted))
    frozen = msgspec.structs.replace(frozen, agent_files=seed.system, agent_shown=seed.shown)
    frozen = task_image.pinned(task, frozen, image)
    task.leave_out(devcontainer.left_out(loaded.devcontainer, image))
    stored = devcontainer.without_secrets(container, network.settings.every_secret)
    frozen = msgspec.structs.replace(frozen, devcontainer=stored)
    project = ProjectSetup()
    if repository:
        every_secret = network.settings.every_secret
        hidden = [path for path in frozen.hidden if path != repository.common_dir]
        project = discovery.discover(Project(repository, policy, env, every_secret, ignored, carried, hidden))
        frozen = discovery.frozen_with(frozen, project)
        task.leave_out(project.left_out)
    if fork and repository:
        frozen = fork.inherit(task, frozen, repository)
    carrying = Carried.of(root, carried)
    mounts, run = _equip(task, frozen, request, request.argv, network.settings, programs, carrying.sources, tools=tools)
    task.command, command = list(frozen.command), run["argv"]
    title = request.title or prompts.first_prompt(policy.agent, request.argv) or ""
    task.title = prompts.title_of(redact(title, network.settings.every_secret))
    if policy.setup and repository:
        run["argv"] = environment.after_setup(policy.setup, root, run["argv"])
    run["argv"] = devcontainer.after_commands(stored, root, run["env"], run["argv"], required=True)
    prepare = {
        "home": mounts.home,
        "home_files": {
            **project.home_files,
            **(gitconfig.home_files(repository, keys, over_ssh.rewrites, project.preferences) if repository else {}),
            **toolchain_setup.home_files(tools, network.settings, network.home_files),
            **environment.trust_home_files(network.settings, mounts.home),
            **tool_roots.home_files(env),
            **seed.files,
        },
        "executable": [*seed.executable, *project.home_executables],
        "project": {"files": project.files, "config": gitconfig.render(project.config)},
        "project_files": setup.project_files(),
        "umask": request.umask,
        "carry": carrying.orders,
        "uv_installs": tools.uv_installs,
    }
    if fork:
        prepare |= {"restore": fork.restore, "time": 0}
    elif repository and repository.base and carried:
        prepare["unchanged"] = carry.source_times(repository.git, repository.base, policy.filesystem.carry, carried)
    first = FirstStart(None if fork else repository, env, request.dirty, has_edits, carrying, prepare, setup)
    return LaunchPlan(task, frozen, network.settings, env, mounts, run, first, command, network.record_replay_plan)


def plan_resume(task: Task, frozen: TaskConfig, request: StartRequest, data_dir: str) -> LaunchPlan:
    """Plan another run of a task, with the policy that it began with and the caller's secrets and tools."""
    if not task.keeps_work:
        raise AgentGuardError(f"nothing of {task.name} was kept, as its policy asked.", "Start a new task.")
    # The first release wrote each run's command over the task's, and that alone told of a resume.
    resumed = frozen.resumed or task.command != frozen.command
    never_ran = not request.argv and task.exit_code == FAILED and not resumed
    before = upgraded(frozen.policy)
    policy = with_resume_flags(before, request.policy, task.profile)
    flags = added_flags(frozen.flags, request.policy) if policy != before else frozen.flags
    frozen = msgspec.structs.replace(frozen, policy=policy, flags=flags)
    setup = frozen.policy.setup
    argv = request.argv or arguments.continuation(frozen.policy.agent, frozen.command)
    if frozen.acp and not request.argv:
        argv = acp.in_terminal(frozen.policy.agent, argv, task.gate_state.conversations)
    has_setup = setup or (frozen.devcontainer and frozen.devcontainer.commands)
    argv = frozen.command if has_setup and never_ran else argv
    programs = _programs(frozen.policy, argv[0], frozen.cwd, request.env, task.worktree, frozen.devcontainer)
    committed = _committed(task.repository, task.base, request.env)
    asked = providers.Run(frozen.policy, task.profile, argv, request.env, task.repository, frozen.cwd, committed)
    provider = providers.for_resume(asked, frozen.providers, replay=request.replay is not None)
    request, keyed, replaced = msgspec.structs.replace(request, env=provider.env), provider.keyed, provider.notices
    network = proxy_config.for_run(
        frozen.policy, request, task.repository, data_dir, frozen.remotes, frozen.placeholders, agent_keys=keyed
    )
    task = msgspec.structs.replace(task, exit_code=None, ended_by=None, ended=None, error=None, likely_cause=None)
    if "budget" in request.policy.get("limits", {}):
        task.budget = task.budget_step = policy.limits.budget
    task.notices, task.run_notices = [*replaced, *network.notices], []
    task.leave_out(network.left_out)
    if not network.record_replay_plan and (task.recorded_to or task.replayed_from):
        task.add_run_notices("This run is neither recorded nor replayed: it uses the network.")
    hidden = [*frozen.hidden, *files(network.settings.every_secret)]
    placeholders = frozen.placeholders | {one.name: one.placeholder for one in network.settings.every_secret}
    frozen = msgspec.structs.replace(
        frozen,
        env=finding_variables(request.env),
        engine_env=engine_variables(policy, request.env),
        hidden=hidden,
        resumed=resumed or argv != frozen.command,
        placeholders=placeholders if policy != before else frozen.placeholders,
    )
    project = ProjectTree(task.repository, frozen.cwd, frozen.ignored)
    tools = toolchain_setup.find(policy, request.env, project, data_dir, scratch=task.scratch)
    tools.left_out.clear()  # its copies and files are those of its first start, which has said what they lack
    mounts, run = _equip(task, frozen, request, argv, network.settings, programs, {}, tools=tools)
    command = run["argv"]
    if setup and never_ran:
        run["argv"] = environment.after_setup(setup, task.worktree, run["argv"])
    # Once there is work, a command that fails must not keep the user from it.
    run["argv"] = devcontainer.after_commands(
        frozen.devcontainer, task.worktree, run["env"], run["argv"], required=never_ran
    )
    shown = [redact(word, network.settings.every_secret) for word in argv]
    return LaunchPlan(
        task,
        frozen,
        network.settings,
        request.env,
        mounts,
        run,
        None,
        command,
        network.record_replay_plan,
        shown,
        _for_new_presets(before, network, tools, mounts.home)
        if policy.network.presets != before.network.presets
        else {},
    )


def _for_new_presets(before: Policy, network: proxy_config.Gathered, tools: TaskSetup, home: str) -> dict[str, Any]:
    """Return what a resumed task's HOME lacks for the presets that it has gained."""
    credentials = network.settings.policy.credentials
    keys = ((host, name) for name in network.settings.secrets for host in credentials[name].hosts)
    gained = [(host, name) for host, name in keys if name not in before.credentials]
    joined = toolchain_setup.home_files(tools, network.settings, network.home_files)
    files = {} if "packages" in before.network.presets else {path: joined[path] for path in network.home_files}
    return {"home": home, "home_files": dict(files), "gitconfig": gitconfig.credential_helpers(gained)}


def _committed(repo: str, base: str | None, env: Mapping[str, str]) -> providers.Committed:
    def content(path: str) -> bytes | None:
        if not base or not os.path.isdir(repo):
            return None
        done = Git(locate(env), repo, finding_variables(env)).attempt("cat-file", "blob", f"{base}:{path}")
        return None if done.returncode else done.stdout

    return content


def _programs(
    policy: Policy, argv0: str, cwd: str, env: Mapping[str, str], repo: str, container: Devcontainer | None
) -> tuple[str, ...]:
    if (container or policy.image or CAPABILITIES[policy.backend].own_programs) and "/" not in argv0:
        return ()  # its image, or its devcontainer.json, may bring programs that the host lacks
    return environment.host_program(argv0, cwd, env, repo)


def _equip(
    task: Task,
    frozen: TaskConfig,
    caller: StartRequest,
    argv: list[str],
    network: ProxyPlan,
    programs: tuple[str, ...],
    copied: Mapping[str, str],
    *,
    tools: TaskSetup,
) -> tuple[MountResult, dict[str, Any]]:
    """Build the sandbox's mounts and the guest's `run` request."""
    policy, secrets = frozen.policy, network.every_secret
    spoken, of_acp = acp.command(policy.agent, argv, caller.env) if caller.acp else (argv, {})
    roots = environment.trust_files(network, caller.env, task.roots)
    limits = amounts(policy.limits)
    watch = watch_for(policy.commands)
    read = (*policy.filesystem.read, *filter(os.path.isdir, frozen.hook_environments))
    programs += tuple(tools.programs)
    needs = mount_request(task, frozen, programs, read=read, covers=roots, copied=copied, network=True)
    if image := task_image.of(task, frozen):
        needs = image.equip(needs, task, frozen, spoken, caller.env)
    needs, of_gpus = gpu.with_gpus(agent_setup.with_mounts(needs, frozen, argv), task, policy, caller.env)
    mounts = build_mounts(dataclasses.replace(needs, limits=limits, watch=watch, overlays=tuple(tools.overlays)))
    task.notices += mounts.notices
    task.add_run_notices(*timeouts.notices(caller.env))
    task.agent_mode = "acp" if caller.acp else prompts.mode(policy.agent, argv)
    task.leave_out([*mounts.left_out, *tools.left_out])
    task.leave_out(toolchain_setup.unreachable(tools, mounts.spec, policy.filesystem.read))
    if any(redact(word, secrets) != word for word in argv):
        task.add_run_notices("The command's own arguments hold a credential, so the task can read that one.")
    of_image = image.variables() if image else None
    env = environment.variables(
        network, caller.env, tools.variables, home=mounts.home, task=task.name, of_image=of_image
    )
    if frozen.devcontainer:
        allowed, locked = devcontainer.without_locked(frozen.devcontainer, policy, network)
        env = devcontainer.variables(allowed, task.worktree, env)
        task.leave_out(locked)
    env = of_gpus.added_to(env, policy)
    run: dict[str, Any] = {
        "op": "run",
        "argv": (complete := arguments.arguments(policy.agent, spoken)),
        "env": of_acp | env | agent_setup.variables(policy.agent, complete) | {"PWD": frozen.cwd},
        "cwd": frozen.cwd,
        "umask": caller.umask,
        "limits": limits._asdict(),
    }
    if policy.docker:
        engine, lacks = docker.engine(policy, env, caller.env, task.image, adds_roots=network.trust.adds)
        task.notices.append(docker.NOTICE)
        task.leave_out(lacks)
        mounts = dataclasses.replace(mounts, spec=mounts.spec._replace(docker=engine))
        run |= {"docker": True, "env": docker.variables(run["env"])}
    return mounts, run


def _new_name(command: str) -> str:
    stem = "".join(c for c in os.path.basename(command).partition(".")[0] if c.isascii() and c.isalnum())
    return f"{stem[:20] or 'task'}-{os.urandom(3).hex()}"
