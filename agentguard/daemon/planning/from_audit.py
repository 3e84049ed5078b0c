"""Rebuilds a task's record from its audit log, for a task whose directory has no copy of it."""

import contextlib
import datetime
import os
from typing import Any

import msgspec

from agentguard import paths
from agentguard.audit import chain
from agentguard.daemon.planning import carry
from agentguard.daemon.state.lifecycle import State
from agentguard.daemon.state.task import GateState, Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.gate import protected_paths
from agentguard.gate.quarantine import Quarantine
from agentguard.git import gitconfig
from agentguard.git.command import USER_VARIABLES
from agentguard.git.mirror import history_refs
from agentguard.git.repository import discover, user_git
from agentguard.policy import layer
from agentguard.policy.load import DEFAULT_LEVEL, load
from agentguard.policy.schema import Policy
from agentguard.protocol import frames
from agentguard.sandbox.mounts.tool_roots import MANAGER_VARIABLES

Records = list[dict[str, Any]]

_EDITS_SUBJECT = "Uncommitted changes that the task started from"  # as the releases without copies wrote it
_EVENTS = ("start", "exit", "release", "removed")
# The log has only the names of what is in these, so they come from the user's present config.
_NOT_LOGGED = ("agent", "credentials", "env", "setup")


def read(path: str) -> Records:
    """Return the log's records of the task's starts, exits and exports."""
    return [record for record, _ in chain.records(path) if record.get("event") in _EVENTS]


def _first_start(log: Records) -> dict[str, Any]:
    if start := next((record for record in log if record["event"] == "start"), None):
        return start
    raise AgentGuardError("it has no audit log that names its repository")


def task_of(log: Records, name: str, directory: str) -> Task:
    """Build a record that is due for an export, which finds its held files and its counts again."""
    start = _first_start(log)
    if log[-1]["event"] == "removed":
        raise AgentGuardError("the task has been removed")
    last = next(record for record in reversed(log) if record["event"] in ("start", "exit"))
    gate_state = GateState()
    for record in log:
        for path, content in record.get("content", {}).items():
            gate_state.released.setdefault(path, []).append(content)
    tip = next((one["tip"] for one in reversed(log) if one.get("tip")), None)
    task = Task(
        name=name,
        state=State.EXPORTING,
        exit_code=last.get("exit_code"),
        ended_by=last.get("ended_by"),
        **{key: start[key] for key in ("command", "repository", "profile", "backend", "enforced", "base")},
        gpu=start.get("gpu", []),
        image=start.get("image"),
        image_digest=start.get("image_digest"),
        tip=tip,
        keeps_work=os.path.isdir(os.path.join(directory, "sandbox")),
        created=datetime.datetime.fromisoformat(start["time"]),
        ended=datetime.datetime.fromisoformat(last["time"]),
        directory=directory,
        gate_state=gate_state,
    )
    task.branch = task.branch_name if task.tip else None
    return msgspec.convert(msgspec.to_builtins(task), Task)


def find_gate_state(task: Task, frozen: TaskConfig) -> None:
    """Find what the task last delivered, so that an export of the same work leaves its branch as it is."""
    refs, gate_state = history_refs(task.history), task.gate_state
    accepted = (refs.get(name) for name in (frozen.base_ref or "", "refs/heads/main", "refs/heads/master"))
    gate_state.trusted = sorted({oid for oid in accepted if oid and oid != task.base})
    user = user_git(frozen.env, task.repository, frozen.umask)
    history, quarantine = user.own(task.history), Quarantine(task.quarantine)

    def is_known(oid: str) -> bool:
        in_stores = quarantine.mentions(oid) or Quarantine(task.vetted_store).mentions(oid)
        return in_stores or bool(history.commit(oid))

    if task.base:
        task.from_edits = history.run("log", "-1", "--format=%s", task.base) == _EDITS_SUBJECT
    if not task.tip:
        return
    if (current := user.commit(f"refs/heads/{task.branch_name}")) and is_known(current):
        task.tip = current  # a rewind moves the branch too
    # A tip that the quarantine lacks is a merge of the task's work into commits of the user's.
    candidates = filter(None, (task.tip, user.commit(f"{task.tip}^2")))
    gate_state.vetted = next((oid for oid in candidates if is_known(oid)), None)
    if gate_state.vetted and user.commit(gate_state.vetted):
        text = user.run("log", "-1", "--no-show-signature", "--format=%ct %s%n%b", gate_state.vetted)
        line, _, body = text.partition("\n")
        time, _, subject = line.partition(" ")
        if frames.is_leftover(subject, body):  # it gets the same id again only with the same date and subject
            task.title = None if subject == frames.LEFTOVER_SUBJECT else subject
            task.ended = datetime.datetime.fromtimestamp(int(time), datetime.UTC)


def _starter_environment() -> dict[str, str]:
    """Return the variables of the process that started the daemon, which stands in for the task's caller."""
    found = {"HOME": paths.home({}), "PATH": os.defpath}
    with contextlib.suppress(OSError), open(f"/proc/{os.getppid()}/environ", "rb") as file:
        pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
        found |= {name: value for name, _, value in pairs if name}
    return found


def _without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in table.items() if value is not None}
    return {key: _without_nulls(value) if isinstance(value, dict) else value for key, value in given.items()}


def _policy(log: Records, task: Task, env: dict[str, str]) -> Policy:
    """Take the policy of the last run, so that a resume gets no more than the task had."""
    logged = _first_start(log[::-1])["policy"]
    logged["network"]["proxy_password"] = None
    values = _without_nulls({key: value for key, value in logged.items() if key not in _NOT_LOGGED})
    policy = msgspec.convert(layer.checked("its audit log", values).values, Policy)
    try:
        present = load(env, None, logged["agent"] or DEFAULT_LEVEL, task.profile, {}).policy
    except AgentGuardError:
        return policy  # enough for an export
    replace = msgspec.structs.replace
    return replace(
        policy,
        agent=replace(present.agent, home={}, home_with={}),
        credentials={name: one for name, one in present.credentials.items() if name in logged["credentials"]},
        env=replace(present.env, passed=tuple(logged["env"]["pass"]), set={}),  # its values may be secrets
        network=replace(policy.network, proxy_password=present.network.proxy_password),
    )


def frozen_of(log: Records, task: Task, data_dir: str) -> TaskConfig:
    """Rebuild a task's frozen config from its log and the repository as it is now, or raise AgentGuardError."""
    env = _starter_environment()
    policy, repository = _policy(log, task, env), discover(task.repository, env, 0o022, None)
    if repository.root != task.repository:
        raise AgentGuardError(f"{task.repository} is no longer the root of a repository")
    carried = carry.carried(repository.git, policy.filesystem.carry)
    config_dir = paths.config_dir(env)
    sources = (source for credential in policy.credentials.values() for source in credential.sources)
    key_files = [paths.expand(source.removeprefix("file:"), env) for source in sources if source.startswith("file:")]
    return TaskConfig(
        policy=policy,
        command=task.command,
        cwd=task.repository,
        env={name: env[name] for name in (*USER_VARIABLES, *MANAGER_VARIABLES) if name in env},
        umask=0o022,
        placeholders={},
        common_dir=repository.common_dir,
        base_ref=repository.base_ref,
        protected=[
            *protected_paths.of_repository(repository, env),
            *(protected_paths.Rule(pattern, "filesystem.protect names it") for pattern in policy.filesystem.protect),
            *(protected_paths.Rule(protected_paths.literal(path), protected_paths.CARRIED) for path in carried),
        ],
        programs=carry.interpreters(repository.root, carried),
        hidden=[data_dir, config_dir, os.path.join(config_dir, "config.toml"), *key_files, repository.common_dir],
        git_files=gitconfig.git_files(repository, env, carried=carried, exclude=policy.agent.exclude),
        remotes=gitconfig.remote_hosts(repository),
        image=task.image_digest,
        resumed=any(record.get("resumed") for record in log),
    )
