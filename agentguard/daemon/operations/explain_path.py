"""`policy explain PATH`: what a task would find there, and what would become of a change to it."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from agentguard import paths
from agentguard.daemon.planning import task_image, toolchain_setup
from agentguard.daemon.planning.project import dotenv
from agentguard.gate import protected_paths
from agentguard.gate.host_setup.discovery import HostSetup
from agentguard.gate.protected_paths import Patterns, Rule
from agentguard.git.repository import Repository
from agentguard.policy.load import Loaded
from agentguard.sandbox.images.store import ImageStore
from agentguard.sandbox.mounts.builder import MountRequest, build_mounts
from agentguard.sandbox.mounts.path_resolver import LISTS, ancestors
from agentguard.sandbox.spec import MountKind
from agentguard.toolchains.toolchain import TaskSetup

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/sys")


class _Answer(NamedTuple):
    action: str  # visible, hidden, protected or private
    reason: str
    fix: str = ""
    setting: tuple[str, str] | None = None


def explain(
    loaded: Loaded, env: Mapping[str, str], repo: Repository | None, data_dir: str, path: str
) -> dict[str, Any]:
    """Explain how a task would see a path. A symlink is followed unless it is in the repository. Blocks."""
    own = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)).rstrip("/")
    root = repo.root if repo else "/nonexistent"
    tools, _, _ = toolchain_setup.find_with_carried(loaded.policy, env, repo, root, data_dir)
    if repo and paths.is_within(own, repo.root):
        path, answer = own, _in_repository(loaded, env, repo, tools, data_dir, os.path.relpath(own, repo.root))
    else:
        path = os.path.realpath(path)
        answer = _on_the_host(loaded, env, repo, tools, data_dir, path)
    return {
        "path": path,
        "action": answer.action,
        "reason": answer.reason,
        "origin": loaded.origin_of(answer.setting),
        "fix": answer.fix,
    }


def _matching(written: tuple[str, ...], path: str) -> str | None:
    return Patterns(Rule(pattern, pattern) for pattern in written).reason(path)


def _is_committed(repo: Repository, path: str) -> bool:
    """Tell whether HEAD has a path, or a submodule that contains it."""
    listed = repo.git.attempt("ls-tree", "-z", "HEAD", "--", path, *(one[1:] for one in ancestors(f"/{path}"))).stdout
    return any(one.startswith(b"160000") or one.endswith(b"\t" + os.fsencode(path)) for one in listed.split(b"\0"))


def _in_repository(
    loaded: Loaded, env: Mapping[str, str], repo: Repository, tools: TaskSetup, data_dir: str, path: str
) -> _Answer:
    wanted, release = loaded.policy.filesystem, "release a change with `agentguard release`"
    fixed = loaded.policy.fixed
    if path.partition("/")[0] == ".git":
        return _Answer("private", "the task has a git directory of its own, and nothing in it comes back")
    is_ignored = repo.git.attempt("check-ignore", "--", path).returncode == 0
    if is_ignored and (pattern := _matching(wanted.carry, path)):
        reason = f"filesystem.carry has {pattern}: the task gets a copy, and no change to it comes back"
        return _Answer("private", reason, setting=("filesystem.carry", pattern))
    if any(paths.is_within(path, one) for one in tools.carried):
        return _Answer(
            "private", "it is part of the project's environment: the task gets a copy, and no change to it comes back"
        )
    if is_ignored and dotenv.is_dotenv(repo.root, path):
        if wanted.dotenv == "redacted" and dotenv.is_redacted(repo.root, path) and "filesystem.carry" not in fixed:
            reason = "the task gets a copy whose secrets are placeholders or blank, and no change to it comes back"
            return _Answer("private", reason, setting=("filesystem.dotenv", wanted.dotenv))
        fix = "" if "filesystem.carry" in fixed else dotenv.ways_to_bring(repo.root, path)
        return _Answer("hidden", "git ignores it, so it is not in the worktree", fix)
    exists = path != "." and os.path.lexists(os.path.join(repo.root, path))
    if is_ignored and exists:
        carried = toolchain_setup.find_with_carried(loaded.policy, env, repo, repo.root, data_dir)[2]
        if any(paths.is_within(path, one) for one in carried):
            return _Answer(
                "private", "the project's toolchain needs it: the task gets a copy, and no change comes back"
            )
        reason = "git ignores it, so it is not in the worktree, unless the task's agent or git's hooks load it"
        return _Answer("hidden", reason, "add it to filesystem.carry")
    if pattern := _matching(wanted.protect, path):
        reason = f"filesystem.protect has {pattern}: the task can change it, and the gate holds that"
        return _Answer("protected", reason, release, ("filesystem.protect", pattern))
    found = HostSetup(repo.git, repo.common_dir, env).ask_all(repo.config, loaded.policy)
    is_new = not os.path.lexists(os.path.join(repo.root, path))
    reasons = (
        Patterns([*protected_paths.listed("protected"), *found.rules]).reason(path),
        *(root.reason(path, is_new=is_new, is_link=False) for root in found.imports),
    )
    if why := next(filter(None, reasons), None):
        return _Answer("protected", f"the task can change it, and the gate holds that: {why}", release)
    if is_ignored:
        return _Answer("hidden", "git ignores it, so it is not in the worktree", "add it to filesystem.carry")
    if exists and not _is_committed(repo, path):
        return _Answer("hidden", "it is not committed", "commit it, or run with --dirty")
    return _Answer("visible", "it is in the task's worktree, and a change to it goes to the task's branch")


def _on_the_host(
    loaded: Loaded, env: Mapping[str, str], repo: Repository | None, tools: TaskSetup, data_dir: str, path: str
) -> _Answer:
    policy = loaded.policy
    sources = (source for credential in policy.credentials.values() for source in credential.sources)
    never = {
        **{
            paths.expand(one[5:], env): "it is the source of a credential" for one in sources if one.startswith("file:")
        },
        **dict.fromkeys((data_dir, paths.config_dir(env)), "it is agentguard's own"),
        **({repo.common_dir: "it is your repository's git directory"} if repo else {}),
    }
    for place, why in never.items():
        if paths.is_within(path, os.path.realpath(place)):
            return _Answer("hidden", f"{why}, which no setting shows")
    image = task_image.choose(policy, data_dir)[1] if policy.image else None
    wanted = MountRequest(
        env,
        repo.root if repo else "/nonexistent",
        "",
        read=policy.filesystem.read,
        hidden=tuple(never),
        programs=tuple(tools.programs),
        overlays=tuple(tools.overlays),
        image=ImageStore(data_dir).root(image.digest) if image else None,
    )
    entries = (spec := build_mounts(wanted).spec).entries
    if (mount := toolchain_setup.shown_by(spec, path)) and mount.kind == MountKind.OVERLAY:
        return _Answer("private", "it is a cache or an environment: the task reads it, and no change to it comes back")
    if mount and mount.kind == MountKind.WHITEOUT:
        return _Answer("hidden", "it may hold credentials or other projects' source", "name it in filesystem.read")
    around = [entry for entry in entries if entry.kind != MountKind.SYMLINK and paths.is_within(path, entry.path)]
    entry = max(around, key=lambda entry: len(entry.path), default=None)
    named = [one for one in policy.filesystem.read if paths.is_within(path, os.path.realpath(paths.expand(one, env)))]
    in_part = any(entry.kind == MountKind.RO_BIND and paths.is_within(entry.path, path) for entry in entries)
    if (entry and entry.kind == MountKind.RO_BIND) or (named and in_part):
        if named:
            return _Answer(
                "visible", f"filesystem.read has {named[0]}; it is read-only", "", ("filesystem.read", named[0])
            )
        whose = "the system" if any(paths.is_within(path, place) for place in _SYSTEM) else "a tool on your PATH"
        return _Answer("visible", f"it belongs to {whose}; it is read-only")
    if (entry and entry.path == path) or any(paths.is_within(path, place) for place in ("/proc", "/dev")):
        return _Answer("private", "the task has one of its own")
    secrets = (
        *(f"{os.path.realpath(paths.home(env))}/{name}" for name in LISTS["home_secrets"]),
        *LISTS["system_secrets"],
    )
    if named or any(paths.is_within(path, secret) for secret in secrets):
        return _Answer("hidden", "it is a known place for credentials", "name this very path in filesystem.read")
    if in_part:
        return _Answer("visible", "in part: of what is in it, the system's files, tools and the paths that you name")
    return _Answer(
        "hidden", "a task sees only its worktree, tools and the paths that you name", "add it to filesystem.read"
    )
