"""The user's repository, as it is when a task starts. Only read, and only through git."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from agentguard.errors import Failure
from agentguard.workspace.git import USER_VARIABLES, Git, GitFailure, locate

BRANCH_PREFIX = "agentguard/"

_DISCOVERY_VARIABLES = ("GIT_CEILING_DIRECTORIES", "GIT_DISCOVERY_ACROSS_FILESYSTEM")
_REF_FORMAT = "%(objectname) %(refname) %(symref) %(upstream) %(HEAD)"


class Setting(NamedTuple):
    origin: str
    key: str
    value: str


@dataclass(frozen=True)
class Repository:
    git: Git
    root: str
    common_dir: str
    prefix: str  # from the root to where the user stands
    base: str | None  # None before the first commit
    upstream: str | None
    refs: Mapping[str, str]  # branches, tags and remote refs, without other tasks' branches
    symbolic_refs: Mapping[str, str]
    task_branches: frozenset[str]
    config: tuple[Setting, ...]
    shallow: str

    def setting(self, key: str) -> str | None:
        return next((one.value for one in reversed(self.config) if one.key == key), None)

    @property
    def partial(self) -> bool:
        return any(one.key == "extensions.partialclone" or one.key.endswith(".promisor") for one in self.config)

    @property
    def tips(self) -> frozenset[str]:
        return frozenset((*self.refs.values(), *filter(None, [self.base])))


def user_git(env: Mapping[str, str], directory: str, umask: int) -> Git:
    return Git(locate(env), directory, {name: env[name] for name in USER_VARIABLES if name in env}, umask)


def discover(cwd: str, env: Mapping[str, str], umask: int, start: str | None) -> Repository:
    """`start` names the base commit; None is HEAD."""
    git = user_git(env, cwd, umask)
    searching = replace(git, env={**git.env, **{name: env[name] for name in _DISCOVERY_VARIABLES if name in env}})
    root, common_dir, head = _locate(searching)
    git = replace(git, directory=root)
    base = git.commit(start) if start else head
    if start and not base:
        raise Failure(f"--from {start}: the repository has no such commit.", "Name a branch, a tag or a commit.")

    refs, symbolic, upstream_name = {}, {}, ""
    listing = git.run("for-each-ref", f"--format={_REF_FORMAT}", "refs/heads", "refs/tags", "refs/remotes")
    for row in filter(None, listing.split("\n")):
        oid, name, target, upstream, current = row.split(" ", 4)
        if target:
            symbolic[name] = target
        else:
            refs[name] = oid
        if (name == f"refs/heads/{start}") if start else (current == "*"):
            upstream_name = upstream
    task_branches = {name for name in refs if name.startswith(f"refs/heads/{BRANCH_PREFIX}")}
    if f"refs/heads/{BRANCH_PREFIX[:-1]}" in refs:
        raise Failure(
            f"the branch {BRANCH_PREFIX[:-1]} is in the way: git cannot have {BRANCH_PREFIX}TASK beside it.",
            f"Rename it: git branch -m {BRANCH_PREFIX[:-1]} OTHER-NAME",
        )
    return Repository(
        git=git,
        root=root,
        common_dir=common_dir,
        prefix=os.path.relpath(os.path.realpath(cwd), root),
        base=base,
        upstream=refs.get(upstream_name),
        refs={name: oid for name, oid in refs.items() if name not in task_branches},
        symbolic_refs=symbolic,
        task_branches=frozenset(name.removeprefix("refs/heads/") for name in task_branches),
        config=_config(git),
        shallow=read_optional(os.path.join(common_dir, "shallow")),
    )


def _locate(git: Git) -> tuple[str, str, str | None]:
    asked = ("--path-format=absolute", "--show-object-format", "--show-toplevel", "--git-common-dir")
    done = git.attempt("rev-parse", *asked, "--verify", "--quiet", "HEAD^{commit}")
    said = os.fsdecode(done.stderr).strip()
    if "not a git repository" in said:
        raise Failure(
            f"{git.directory} is not in a git repository, and a task works on a copy of one.",
            "Change into a repository, or make one here: git init && git add -A && git commit",
        )
    if "must be run in a work tree" in said:
        raise Failure(f"{git.directory} is a git directory, not a checkout.", "Change into a checkout.")
    if done.returncode not in (0, 1):
        raise GitFailure("rev-parse", said)
    answers = os.fsdecode(done.stdout).removesuffix("\n").split("\n")
    if answers[0].startswith("--"):
        raise Failure("git is too old.", "Install git 2.31 or newer.")
    if answers[0] != "sha1":
        raise Failure(
            f"the repository's object format is {answers[0]}, which the gate cannot read.",
            "Use a SHA-1 repository, git's default.",
        )
    if len(answers) != 4 - done.returncode:
        raise Failure("the repository's path has a line break in it.", "Rename the directory.")
    return os.path.realpath(answers[1]), os.path.realpath(answers[2]), None if done.returncode else answers[3]


def _config(git: Git) -> tuple[Setting, ...]:
    fields = git.run("config", "--list", "--show-origin", "-z").split("\0")[:-1]
    settings = []
    for origin, entry in zip(fields[::2], fields[1::2], strict=True):
        key, has_value, value = entry.partition("\n")
        settings.append(Setting(origin.removeprefix("file:"), key, value if has_value else "true"))
    return tuple(settings)


def read_optional(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def left_out(repository: Repository) -> list[str]:
    """Notices about what the user has and the task will not."""
    notices = []
    if repository.git.attempt("status", "--porcelain", "--ignore-submodules", "--no-renames").stdout:
        notices.append("Your uncommitted changes are not in the task: it starts from the last commit.")
    if os.path.exists(os.path.join(repository.root, ".gitmodules")):
        notices.append("Submodules are empty directories in the task.")
    if "filter=lfs" in read_optional(os.path.join(repository.root, ".gitattributes")):
        notices.append("Git LFS files are pointer files in the task.")
    return notices
