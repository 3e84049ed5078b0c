"""Describes the user's repository as it is when a task starts. It is only read, and only through git."""

import functools
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from agentguard.errors import AgentGuardError
from agentguard.git.command import Git, GitCommandError, locate, submit
from agentguard.util.search_path import SearchPath

BRANCH_PREFIX = "agentguard/"

_HARMLESS = re.compile(
    r"GIT_(CONFIG_|AUTHOR_|COMMITTER_|SSH|SSL_|ASKPASS|CEILING_|DISCOVERY_|EXEC_PATH|(SEQUENCE_)?EDITOR|PAGER).*"
)
_REF_FORMAT = "%(objectname) %(refname) %(symref) %(upstream) %(HEAD)"

_COPY_TO_SHA1 = (
    'copy="$(git rev-parse --show-toplevel)-sha1" && git init --object-format=sha1 -b "$(git branch --show-current)" '
    '"$copy" && git fast-export --all --signed-tags=strip | git -C "$copy" fast-import && git -C "$copy" reset --hard'
)


class GitSetting(NamedTuple):
    """One entry of git's configuration, and the file that it comes from."""

    origin: str
    key: str
    value: str


@dataclass(frozen=True)
class Repository:
    """A snapshot of a repository's location, refs and configuration, and the commit that a task starts from."""

    git: Git
    root: str
    common_dir: str
    prefix: str  # the user's working directory, relative to the root
    base: str | None  # None before the first commit
    base_ref: str | None  # the branch that the base is the tip of
    upstream: str | None
    refs: Mapping[str, str]  # branches, tags and remote refs, without other tasks' branches
    symbolic_refs: Mapping[str, str]
    task_branches: frozenset[str]
    config: tuple[GitSetting, ...]
    shallow: str

    def setting(self, key: str) -> str | None:
        return next((one.value for one in reversed(self.config) if one.key == key), None)

    @property
    def partial(self) -> bool:
        """Tell whether this is a partial clone."""
        return any(one.key == "extensions.partialclone" or one.key.endswith(".promisor") for one in self.config)

    @property
    def trusted(self) -> list[str]:
        """Return the tips of the base's branch, its upstream and the default branch: history the user has accepted."""
        remote = self.symbolic_refs.get("refs/remotes/origin/HEAD", "")
        names = (remote.removeprefix("refs/remotes/origin/"),) if remote else ("main", "master")
        refs = (self.base_ref or "", remote, *(f"refs/heads/{name}" for name in names))
        return list(dict.fromkeys(filter(None, (*map(self.refs.get, refs), self.upstream))))

    @property
    def tips(self) -> frozenset[str]:
        return frozenset((*self.refs.values(), *filter(None, [self.base])))


def user_git(env: Mapping[str, str], directory: str, umask: int) -> Git:
    """Return a Git with the caller's environment, without the variables that would redirect git.

    Filters, signing and remotes need the rest.
    """
    kept = {name: value for name, value in env.items() if not name.startswith("GIT_") or _HARMLESS.fullmatch(name)}
    return Git(locate(env, directory), directory, kept, umask, SearchPath(env, directory).reordered())


def discover(cwd: str, env: Mapping[str, str], umask: int, start: str | None, ref: str | None = None) -> Repository:
    """Find and describe the repository that contains `cwd`.

    `start` names the base commit; None is HEAD. `ref` names the base's branch, if it is known already.
    """
    git = user_git(env, cwd, umask)
    asked = ("for-each-ref", f"--format={_REF_FORMAT}", "refs/heads", "refs/tags", "refs/remotes")
    listing, config = submit(functools.partial(git.run, *asked)), submit(functools.partial(read_config, git))
    root, common_dir, head = _locate(git, redirected="GIT_DIR" in env)
    git = git if root == cwd else user_git(env, root, umask)
    base = git.commit(start) if start else head
    if start and not base:
        raise AgentGuardError(
            f"--from {start}: the repository has no such commit.", "Name a branch, a tag or a commit."
        )

    refs, symbolic, upstreams = {}, {}, {}
    for row in filter(None, listing.result().split("\n")):
        oid, name, target, upstream, current = row.split(" ", 4)
        upstreams[name] = upstream
        if target:
            symbolic[name] = target
        else:
            refs[name] = oid
        if not ref and (name in (f"refs/heads/{start}", f"refs/remotes/{start}") if start else current == "*"):
            ref = name
    task_branches = {name for name in refs if f"{name}/".startswith(f"refs/heads/{BRANCH_PREFIX}")}
    return Repository(
        git=git,
        root=root,
        common_dir=common_dir,
        prefix=os.path.relpath(os.path.realpath(cwd), root),
        base=base,
        base_ref=ref,
        upstream=refs.get(upstreams.get(ref or "", "")),
        refs={name: oid for name, oid in refs.items() if name not in task_branches},
        symbolic_refs=symbolic,
        task_branches=frozenset(name.removeprefix("refs/heads/") for name in task_branches),
        config=config.result(),
        shallow=read_optional(os.path.join(common_dir, "shallow")),
    )


def _locate(git: Git, *, redirected: bool) -> tuple[str, str, str | None]:
    asked = ("--path-format=absolute", "--show-object-format", "--show-toplevel", "--git-common-dir")
    done = git.attempt("rev-parse", *asked, "--verify", "--quiet", "HEAD^{commit}")
    said = os.fsdecode(done.stderr).strip()
    if "not a git repository" in said and redirected:
        raise AgentGuardError("agentguard does not follow GIT_DIR.", "Run it in a checkout or a linked worktree.")
    if "not a git repository" in said:
        raise AgentGuardError(
            f"{git.directory} is not in a git repository, and a task works on a copy of one.",
            "Change into a repository, or make one here: git init --object-format=sha1 && git add -A && git commit",
        )
    if "must be run in a work tree" in said:
        raise AgentGuardError(f"{git.directory} is a git directory, not a checkout.", "Change into a checkout.")
    if done.returncode not in (0, 1):
        raise GitCommandError("rev-parse", said)
    answers = os.fsdecode(done.stdout).removesuffix("\n").split("\n")
    if answers[0].startswith("--"):
        raise AgentGuardError("git is too old.", "Install git 2.31 or newer.")
    if answers[0] != "sha1":
        raise AgentGuardError(
            f"the repository's object format is {answers[0]}, which the gate's libgit2 cannot read.",
            f"Work in a SHA-1 copy of its commits: {_COPY_TO_SHA1}",
        )
    if len(answers) != 4 - done.returncode:
        raise AgentGuardError("the repository's path has a line break in it.", "Rename the directory.")
    return os.path.realpath(answers[1]), os.path.realpath(answers[2]), None if done.returncode else answers[3]


def read_config(git: Git, *options: str) -> tuple[GitSetting, ...]:
    fields = git.run("config", *options, "--list", "--show-origin", "-z").split("\0")[:-1]
    settings = []
    for origin, entry in zip(fields[::2], fields[1::2], strict=True):
        key, has_value, value = entry.partition("\n")
        settings.append(GitSetting(origin.removeprefix("file:"), key, value if has_value else "true"))
    return tuple(settings)


def read_optional(path: str, *, follow_symlinks: bool = True) -> str:
    """Return a file's text, or an empty string if it cannot be read. A device, a pipe or a file of /proc is empty."""
    try:
        if not stat.S_ISREG((status := os.stat(path, follow_symlinks=follow_symlinks)).st_mode) or not status.st_size:
            return ""
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
