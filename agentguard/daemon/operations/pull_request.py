"""Implements `pr`: pushes a task's vetted branch with the user's git, and opens a request with their gh or glab."""

import asyncio
import hashlib
import json
import os
import re
import subprocess
from typing import Any

import msgspec

from agentguard.daemon.export import publish_branch
from agentguard.daemon.operations import live_branch
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError, InvalidArgumentError, WrongStateError
from agentguard.gate.branch import short_name
from agentguard.git.command import Git, GitCommandError
from agentguard.git.repository import user_git
from agentguard.policy.load import load
from agentguard.protocol import control, review_requests
from agentguard.terminal.ansi import visible
from agentguard.util import timeouts
from agentguard.util.search_path import SearchPath

_MAX_COMMITS = 100
_MAX_SUBJECT = 200
_PUSH_SECONDS, _PROGRAM_SECONDS = timeouts.scaled(600), timeouts.scaled(120)
_URL = re.compile(r"(?:\w+://)?(?:[^/]*@)?(?P<host>[^/:]+)(?::\d+(?=/))?[:/]/*(?P<path>.+?)(?:\.git)?/?")


class Proposal(msgspec.Struct, frozen=True, kw_only=True):
    """All that will be pushed and opened."""

    commit: str
    remote: str
    push_url: str
    branch: str
    repository: str  # the URL of the one that gets the request
    base: str
    title: str
    body: str
    draft: bool
    program: str
    commits: list[str]  # the subjects of the newest that the remote's base lacks, the user's own included
    commit_count: int
    existing: str | None  # the request that this push updates

    @property
    def token(self) -> str:
        return hashlib.sha256(json.dumps(msgspec.to_builtins(self)).encode()).hexdigest()

    @property
    def tracking_ref(self) -> str:
        return f"refs/remotes/{self.remote}/{self.branch}"


async def show(manager: TaskManager, request: review_requests.ShowPullRequest) -> dict[str, Any]:
    """Return the proposal, with the token that `create` needs."""
    async with live_branch.whole_work(manager, request.name, request.caller) as (task, frozen, notices):
        proposal = await asyncio.to_thread(_propose, task, frozen, request, manager.database.trusted())
        return {**msgspec.to_builtins(proposal), "token": proposal.token, "notices": notices, "task": task.public()}


async def create(manager: TaskManager, request: review_requests.OpenPullRequest) -> dict[str, Any]:
    """Push, and open the request unless the task has one for that branch already."""
    async with live_branch.whole_work(manager, request.name, request.caller) as (task, frozen, _):
        proposal = await asyncio.to_thread(_propose, task, frozen, request, manager.database.trusted())
        if proposal.token != request.token:
            raise WrongStateError(f"{task.name} has changed since that was shown.", f"agentguard pr {task.name}")
        user, pushed = _git(task, frozen, request.caller), task.gate_state.pushed
        # Recorded first: after a kill, the pushed copy must not pass for a merge.
        is_first, lease = proposal.tracking_ref not in pushed, pushed.setdefault(proposal.tracking_ref, "")
        manager.database.save(task)
        try:
            await asyncio.to_thread(_push, user, task, proposal, lease)
        except AgentGuardError:
            if is_first:
                del pushed[proposal.tracking_ref]
                manager.database.save(task)
            raise
        pushed[proposal.tracking_ref], task.pull_request = proposal.commit, proposal.existing
        manager.database.save(task)
        manager.auditor.write(task, "pr", tip=proposal.commit, remote=proposal.push_url, branch=proposal.branch)
        task.pull_request = proposal.existing or await asyncio.to_thread(_open, user, proposal)
        manager.database.save(task)
        return {**msgspec.to_builtins(proposal), "url": task.pull_request}


def _git(task: Task, frozen: TaskConfig, caller: control.Caller) -> Git:
    return user_git(caller.env, publish_branch.user_repo_git(task, frozen).directory, caller.umask)


def _setting(user: Git, key: str) -> str:
    return os.fsdecode(user.attempt("config", "--get", key).stdout).strip()


def _url(user: Git, remote: str, *options: str) -> str:
    """Return a remote's URL without any user name or password."""
    if (done := user.attempt("remote", "get-url", *options, "--", remote)).returncode:
        raise AgentGuardError(f"the repository has no remote named {remote}.", "Add it, or name one with --remote.")
    return re.sub(r"^(https?://)[^/]*@", r"\1", os.fsdecode(done.stdout).strip())


def _propose(
    task: Task, frozen: TaskConfig, asked: review_requests.ShowPullRequest, trusted: set[tuple[str, str]]
) -> Proposal:
    user = _git(task, frozen, asked.caller)
    tip = publish_branch.branch_tip(task, user)
    if task.from_edits:
        raise AgentGuardError(
            f"{task.name} builds on uncommitted changes of yours, which a push would publish.",
            f"Take its work, and commit what you want: agentguard apply {task.name}",
        )
    home, base = _base(user, frozen.base_ref, asked)
    chosen = (_setting(user, key) for key in (f"branch.{short_name(frozen.base_ref)}.pushRemote", "remote.pushDefault"))
    remote = asked.remote or next(filter(None, chosen), home)
    earlier = [ref.removeprefix(f"refs/remotes/{remote}/") for ref in task.gate_state.pushed]
    pattern = load(asked.caller.env, task.repository, "sh", None, {}, trusted).policy.pr_branch or task.branch_name
    branch = asked.branch or next((one for one in reversed(earlier) if not one.startswith("refs/")), None)
    branch = branch or pattern.replace("{task}", task.name)
    for name in (branch, base):
        if "\0" in name or name.startswith("-") or user.attempt("check-ref-format", f"refs/heads/{name}").returncode:
            raise InvalidArgumentError(f"{name!r} cannot be a branch's name.", "Choose another.")
    if (remote, branch) == (home, base):
        raise InvalidArgumentError(f"{branch} is the request's own base.", "Name another with --branch.")
    repository, push_url = _url(user, home), _url(user, remote, "--push")
    if not (known := user.commit(f"refs/remotes/{home}/{base}")):
        raise AgentGuardError(f"{home} has no branch {base}, as far as git knows.", "Fetch it, or pass --base.")
    if not (count := int(user.run("rev-list", "--count", tip, f"^{known}"))):
        raise AgentGuardError(f"{home}/{base} has all of {task.branch_name} already.", f"agentguard rm {task.name}")
    form = ("--no-show-signature", "--reverse", f"-n{_MAX_COMMITS}", f"--format=%<({_MAX_SUBJECT},trunc)%s")
    subjects = [visible(one.strip()) for one in user.run("log", *form, tip, f"^{known}", "--").split("\n")]
    found = _URL.fullmatch(repository)
    program = asked.program or ("glab" if found and "gitlab" in found["host"] else "gh")
    _locate(user, program)
    return Proposal(
        commit=tip,
        remote=remote,
        push_url=push_url,
        branch=branch,
        repository=repository,
        base=base,
        title=visible(asked.title or task.title or subjects[0] or task.name),
        # No line of the task's begins one here, since GitLab would obey one such as `/merge`.
        body="\n".join(f"- {one}" for one in subjects) if asked.body is None else asked.body.replace("\0", ""),
        draft=asked.draft,
        program=program,
        commits=subjects,
        commit_count=count,
        existing=task.pull_request if earlier[-1:] == [branch] else None,
    )


def _base(user: Git, base_ref: str | None, asked: review_requests.ShowPullRequest) -> tuple[str, str]:
    """Return the remote and the branch that the request is for: the upstream of the branch that the task began on."""
    name = short_name(base_ref)
    if base_ref and base_ref.startswith("refs/remotes/"):
        remote, _, base = name.partition("/")
    else:
        remote, base = _setting(user, f"branch.{name}.remote"), _setting(user, f"branch.{name}.merge")
        base = base.removeprefix("refs/heads/") or name
    if not (asked.base or base_ref):
        raise AgentGuardError("the task began on no branch.", "Name the request's base with --base.")
    return remote if remote not in ("", ".") else asked.remote or "origin", asked.base or base


def _locate(user: Git, program: str) -> str:
    if found := SearchPath(user.env, user.directory).which(program):
        return found
    raise AgentGuardError(f"{program} is not installed.", "Install it outside the repository, and sign in with it.")


def _push(user: Git, task: Task, proposal: Proposal, lease: str) -> None:
    """Push the commit, and replace nothing but what an earlier `pr` has put there."""
    ref = f"refs/heads/{proposal.branch}"
    options = ("--quiet", "--no-follow-tags", "--recurse-submodules=no", f"--force-with-lease={ref}:{lease}")
    try:
        if os.path.isdir(task.large_files) and os.listdir(task.large_files):  # its pre-push hook does not run
            user.run("lfs", "push", proposal.remote, proposal.commit, timeout=_PUSH_SECONDS)
        user.run("push", *options, "--", proposal.remote, f"{proposal.commit}:{ref}", timeout=_PUSH_SECONDS)
    except GitCommandError as error:
        if "stale info" in error.said:
            raise AgentGuardError(
                f"{proposal.branch} on {proposal.remote} has commits that are not from {task.name}.",
                "Choose another name with --branch.",
            ) from None
        raise AgentGuardError(error.message, "See that `git push` works there without asking for anything.") from None


def _open(user: Git, proposal: Proposal) -> str:
    """Run gh or glab, and return the request's URL."""
    fork, home = (_URL.fullmatch(_url(user, proposal.remote)), _URL.fullmatch(proposal.repository))
    source = fork["path"] if fork and home and fork["path"] != home["path"] else None
    if proposal.program == "gh":
        owner = f"{source.partition('/')[0]}:" if source else ""
        words = ["pr", "create", f"--head={owner}{proposal.branch}", f"--base={proposal.base}"]
        words += [f"--body={proposal.body}"]
    else:
        words = ["mr", "create", f"--source-branch={proposal.branch}", f"--target-branch={proposal.base}", "--yes"]
        words += [f"--description={proposal.body}", *([f"--head={source}"] if source else [])]
    words += [f"--repo={proposal.repository}", f"--title={proposal.title}", *(["--draft"] if proposal.draft else [])]
    # Not in the checkout, whose `.tool-versions` or `mise.toml` would tell a version manager's shim what to run.
    env = {**user.env, "GIT_DIR": user.run("rev-parse", "--absolute-git-dir"), "GIT_WORK_TREE": user.directory}
    try:
        done = subprocess.run(
            [_locate(user, proposal.program), *words],
            cwd="/",
            env={**env, "PWD": "/", **({"PATH": user.search_path} if user.search_path else {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_PROGRAM_SECONDS,
            start_new_session=True,
            check=False,
        )
    except subprocess.TimeoutExpired:
        said = f"it took more than {_PROGRAM_SECONDS} seconds"
    else:
        said = done.stderr.strip()[-2000:] or f"status {done.returncode}"
        answer = done.stdout if not done.returncode else done.stderr if "already exists" in said else ""
        if urls := re.findall(r"https?://\S+/(?:pull|merge_requests)/\d+", answer):
            return str(urls[-1])
    raise AgentGuardError(
        f"{proposal.branch} is pushed, but {proposal.program} has opened no request: {said}",
        "Mend that, and run this again.",
    )
