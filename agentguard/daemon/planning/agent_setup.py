"""Plans what a new task gets of the user's agent: its files, its memory and an earlier conversation."""

import dataclasses
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from agentguard.agents import arguments, config_formats, conversations, home, memory
from agentguard.agents.path_mapping import PathMapping
from agentguard.credentials.secrets import Secret
from agentguard.daemon.planning.fork_request import ForkRequest
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import NAME, SCRATCH_ROOT, Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.git.gitconfig import ignore_pattern
from agentguard.git.repository import Repository
from agentguard.policy.agent import Agent
from agentguard.policy.schema import Policy
from agentguard.protocol.control import StartRequest
from agentguard.protocol.left_out import LeftOut
from agentguard.sandbox.mounts.builder import MountRequest


@dataclass
class AgentSetup:
    """What a task's first start needs for its agent."""

    agent: Agent
    seed: home.Seed
    memory: memory.Memory | None
    wanted: conversations.Wanted | None = None
    found: list[conversations.Found] = field(default_factory=list)  # the user's own conversations

    def project_files(self) -> dict[str, Any]:
        """Return the agent's files in the worktree, as the guest takes them."""
        seed = self.seed
        return {name: (text, name in seed.executable, ignore_pattern(name)) for name, text in seed.project.items()}


def with_own_variables(request: StartRequest, policy: Policy) -> StartRequest:
    """Move the agent's keys and the places of its folders from `env NAME=VALUE AGENT` to the caller's environment.

    Inside, the one would be the real key, and the other would name nothing.
    """
    program, words = arguments.split(request.argv)
    if len(program) == 1 or not arguments.is_agent(policy.agent, request.argv):
        return request
    names = {*policy.credentials, *(value[1:].partition("/")[0] for value in policy.agent.moved.values())}
    moved = [word for word in program[1:-1] if "=" in word and word.partition("=")[0] in names]
    argv = [*(word for word in program if word not in moved), *words]
    return msgspec.structs.replace(request, argv=argv, env=request.env | dict(word.split("=", 1) for word in moved))


def without_worktree(request: StartRequest, agent: Agent) -> tuple[StartRequest, list[LeftOut]]:
    """Take out the agent's option for a worktree, whose work no export would reach. Its value names the task."""
    argv, taken = arguments.without_worktree(agent, request.argv)
    if not taken:
        return request, []
    name = next((value for one in taken for value in one.values if NAME.fullmatch(value)), None)
    request = msgspec.structs.replace(request, argv=argv, name=request.name or name)
    what = f"{agent.command}'s {' and '.join(str(one.option) for one in taken)}"
    return request, [LeftOut(what, "the task is a worktree with a branch of its own", "--name NAME")]


def plan(
    request: StartRequest,
    policy: Policy,
    repository: Repository | None,
    cwd: str,
    secrets: Mapping[str, Secret],
    ignored: Collection[str],
    committed: Callable[[str], bytes | None],
) -> AgentSetup:
    """Read the user's set-up for the task's agent. Blocks on the disk, and changes nothing."""
    agent, is_fork = policy.agent, isinstance(request, ForkRequest)
    places = PathMapping(agent, request.env, repo=SCRATCH_ROOT, cwd=cwd)
    if repository:
        places = PathMapping.of(agent, request.env, repository, ignored, cwd)
    seed = home.build(
        places,
        secrets,
        request.argv,
        readable=policy.filesystem.read,
        is_committed=lambda path: committed(path) is not None,
        uncommitted=not request.start and not is_fork,  # another commit may lack what HEAD has
    )
    if "filesystem.read" in policy.fixed and seed.shown:
        why = "the profile lets no path of the host be shown"
        seed.left_out += (LeftOut(places.shown(path), why, "Use another profile.") for path in seed.shown)
        seed.shown = []
    is_kept = repository and policy.filesystem.keep
    setup = AgentSetup(agent, seed, memory.at_start(seed.collector, seed.files) if seed.collector and is_kept else None)
    if wanted := conversations.wanted(agent, request.argv):
        setup.wanted, setup.found = None if is_fork else wanted, conversations.find(places, wanted)
        for path, text in conversations.read(places, setup.found, secrets, _codex_provider(agent, seed)).items():
            if name := places.in_repo(path):
                seed.project[name] = text
            elif name := places.in_home(path):
                seed.files[name] = text
    return setup


def _codex_provider(agent: Agent, seed: home.Seed) -> str | None:
    if agent.layout != "codex" or not (text := seed.files.get(name := ".codex/config.toml")):
        return None
    return next(config_formats.strings(config_formats.parse(name, os.fsencode(text)), ["model_provider"]), None)


def check_conversation(setup: AgentSetup, task: Task, others: Iterable[Task]) -> None:
    """Refuse a start that asks for a conversation which is elsewhere, and say where that is."""
    assert setup.wanted is not None
    wanted, own, command = setup.wanted, next(iter(setup.found), None), setup.agent.command
    same_agent = [
        other
        for other in others
        if other.keeps_work and other.command and arguments.is_agent(setup.agent, other.command)
    ]
    if wanted.id:
        holders = [
            t for t in same_agent if any(conversations.is_same(wanted.id, i) for i in t.gate_state.conversations)
        ]
    else:
        is_listed = bool(setup.agent.conversations.files)
        holders = [
            other
            for other in same_agent
            if other.repository == task.repository
            and (other.gate_state.conversations or other.state == State.RUNNING or not is_listed)
        ]
    holder = max(holders, key=lambda other: other.ended or other.created, default=None)
    is_newer = holder and own and (holder.ended or holder.created).timestamp() > own.time
    if holder and (not own or (wanted.latest and is_newer)):
        which = f"the conversation {wanted.id}" if wanted.id else f"the last conversation of {command} here"
        option = next(iter(setup.agent.conversations.chosen), "")
        instead = f" For your own last one, give {command}: {option} {shlex.quote(own.id)}" if own and own.id else ""
        raise AgentGuardError(f"{which} is in the task {holder.name}, with its work.", _way_to(holder) + instead)
    if holder and (is_newer or not wanted.latest):
        task.add_run_notices(f"Only your own conversations are here. Another is in {holder.name}: {_way_to(holder)}")
    if own or (setup.agent.conversations.files and not wanted.id):
        return
    unlisted = [t.name for t in same_agent if t.state == State.RUNNING or not setup.agent.conversations.files]
    maybe = f"If it is in the task {' or '.join(unlisted[-5:])}, attach or resume that. " if unlisted else ""
    if setup.agent.conversations.files:
        raise AgentGuardError(
            f"neither you nor a task that has ended has a conversation {wanted.id} of {command} here.",
            f"{maybe}Check the id, and start in the directory where it began.",
        )
    raise AgentGuardError(
        f"{command} keeps your conversations in one database with those of other projects, which no task gets.",
        f"{maybe}Export the conversation to a file, and show that with --read.",
    )


def _way_to(task: Task) -> str:
    return f"agentguard {'attach' if task.state == State.RUNNING else 'resume'} {task.name}"


def variables(agent: Agent, argv: list[str]) -> dict[str, str]:
    """Return the variables for a run whose complete command line is `argv`."""
    return {"AGENTGUARD_NO_PROMPTS": "1"} if agent.unprompt.flag and agent.unprompt.flag in argv else {}


def with_mounts(needs: MountRequest, frozen: TaskConfig, argv: list[str]) -> MountRequest:
    """Add the agent's files and packages, and a program that a launcher runs by its path."""
    behind = [word for word in arguments.split(argv)[0][1:][-1:] if re.match(r"\.{0,2}/", word)]
    return dataclasses.replace(
        needs,
        programs=(*needs.programs, *(os.path.normpath(os.path.join(frozen.cwd, word)) for word in behind)),
        read=(*needs.read, *filter(os.path.isdir, frozen.agent_shown)),
        files=frozen.agent_files,
    )
