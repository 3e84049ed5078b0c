"""The options of a sandbox and of a task, and the request to the daemon that they become."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from agentguard.sdk.calls import StrPath
from agentguard.sdk.results import SandboxError

_LIMITS = ("timeout", "memory", "pids", "cpus", "disk", "budget")


class RunOptions(TypedDict, total=False):
    """The options of `agentguard run` that a sandbox and a task both have."""

    name: str | None
    profile: str | None
    backend: str | None
    image: str | None
    gpu: bool | None
    docker: bool | None
    start: str | None
    dirty: bool
    allow: Iterable[str]
    publish: Iterable[str | int]
    memory: str | int | None
    pids: int | None
    cpus: float | None
    disk: str | int | None
    budget: float | None
    group: str | None
    group_budget: float | None
    timeout: float | str | None


class Options(RunOptions, total=False):
    """A sandbox's options, with those of its interpreters."""

    python: str
    node: str
    keep_figures: bool


def refuse_unknown(owner: str, options: Mapping[str, object], known: type) -> None:
    """Raise TypeError for an option that the TypedDict `known` lacks."""
    if unknown := sorted(options.keys() - known.__annotations__.keys()):
        raise TypeError(f"{owner} has no option {unknown[0]!r}; it has {', '.join(known.__annotations__)}")


def umask() -> int:
    """Read the umask from /proc, since os.umask would change it for a moment under the program's other threads."""
    with open("/proc/self/status", "rb") as status:
        return int(status.read().partition(b"\nUmask:")[2].split()[0], 8)


def request_for(repo: StrPath | None, options: RunOptions) -> dict[str, Any]:
    """Build the request for a sandbox on a copy of `repo`, or without one, in an empty directory."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if repo is None and ("start" in given or given.get("dirty")):
        raise ValueError("start and dirty say where in a repository to begin: give repo too")
    if repo is not None and not os.path.isdir(repo):
        raise SandboxError(f"{os.fspath(repo)} is not a directory.", "Give the path of a git checkout, or None.")
    if isinstance(given.get("timeout"), int | float):
        given["timeout"] = f"{given['timeout']:f}".rstrip("0").rstrip(".") + "s"
    given |= {key: f"{given[key]}B" for key in ("memory", "disk") if isinstance(given.get(key), int)}
    network = {}
    for key in ("allow", "publish"):
        if isinstance(listed := given.get(key, ()), str | int):
            raise TypeError(f"{key} takes a list, as in {key}=[{listed!r}]")
        network[key] = list(map(str, listed))
    policy: dict[str, Any] = {
        "network": {key: listed for key, listed in network.items() if listed},
        "limits": {key: given[key] for key in _LIMITS if key in given},
        **{key: given[key] for key in ("backend", "image", "gpu", "docker") if key in given},
    }
    return {
        "cwd": "/" if repo is None else os.path.abspath(repo),
        "env": dict(os.environ),
        "umask": umask(),
        "argv": ["/bin/sh"],
        "scratch": repo is None,
        "policy": policy,
        "name": f"sdk-{os.urandom(4).hex()}",
        **{key: given[key] for key in ("name", "profile", "start", "dirty", "group", "group_budget") if key in given},
    }
