"""The properties of `devcontainer.json` that a task does not get, each with the reason and the fix."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from agentguard.policy.devcontainer.settings import COMMANDS
from agentguard.protocol.left_out import LeftOut

HONOURED = ("image", "containerEnv", "remoteEnv", *COMMANDS)
BUILDS = ("build", "dockerFile", "dockerComposeFile", "features")

_OWN_IMAGE = "make an image that has it, and name that with --image"
_WIDENS = "it would widen the sandbox", "--backend microvm, for a task with a kernel of its own"
_PORTS = "it would open a port on your machine", "--publish PORT"
_USER = "a task runs as you, with no privilege", "put what needs root into an image"
_SKIPPED = {
    "initializeCommand": ("it would run on your machine", "read it, and run it yourself"),
    "mounts": ("it would show your machine's files", "--read PATH"),
    "workspaceMount": ("a task has its own worktree, at your checkout's path", "--read PATH, for other files"),
    "workspaceFolder": ("a task's worktree has your checkout's path", "write ${containerWorkspaceFolder} for it"),
    "runArgs": ("it would give options to a container engine", "use the flags of agentguard run"),
    **dict.fromkeys(("privileged", "capAdd", "securityOpt"), _WIDENS),
    "features": ("they are installed by root, in a build", _OWN_IMAGE),
    **dict.fromkeys(("build", "dockerFile"), ("agentguard builds no Dockerfile", _OWN_IMAGE)),
    "dockerComposeFile": (
        "it would start containers on your machine",
        "use --backend microvm --docker, and run it there",
    ),
    **dict.fromkeys(("forwardPorts", "appPort"), _PORTS),
    **dict.fromkeys(("remoteUser", "containerUser"), _USER),
    "postAttachCommand": ("it is for an editor that attaches", "move it to postStartCommand"),
    "hostRequirements": ("only you set a task's limits", "--cpus, --memory or --disk"),
    "secrets": ("only you give a task a secret", "[credentials.NAME] in your config, or -e NAME"),
}
# These are about an editor, or only qualify one of the above.
_NOT_ABOUT_A_TASK = (
    *("$schema", "id", "name", "customizations", "extensions", "settings", "portsAttributes", "otherPortsAttributes"),
    *("init", "overrideCommand", "shutdownAction", "updateRemoteUserUID", "userEnvProbe", "waitFor"),
    *("context", "service", "runServices", "overrideFeatureInstallOrder"),
)
_MAX_NAMED = 20
_MAX_NAME = 100


def check(name: str) -> None:
    """Raise ValueError unless `devcontainer.skip` can name this property."""
    if name not in (*HONOURED, *_SKIPPED):
        raise ValueError(f"name a property of devcontainer.json, such as {', '.join(HONOURED)}")


def shown(name: str) -> str:
    """Shorten a name from the file, and escape any lone surrogate, which could not be stored."""
    return name[:_MAX_NAME].encode(errors="backslashreplace").decode()


def listed(names: list[str]) -> str:
    """Join names from the file, of which there may be any number, of any length."""
    more = [f"{len(names) - _MAX_NAMED} more"] if names[_MAX_NAMED:] else []
    return ", ".join([*map(shown, names[:_MAX_NAMED]), *more])


def _fix(name: str, value: Any) -> str:
    if name in ("forwardPorts", "appPort"):
        given = (str(one) for one in (value if isinstance(value, list) else [value]) if isinstance(one, int | str))
        ports = [one for one in given if re.fullmatch(r"[0-9]{1,5}(:[0-9]{1,5})?", one)]
        return " ".join(f"--publish {port}" for port in ports[:_MAX_NAMED]) or _SKIPPED[name][1]
    if name == "runArgs" and isinstance(value, list) and any(str(word).startswith("--gpus") for word in value):
        return "--gpu, and the other flags of agentguard run"
    if name == "hostRequirements" and isinstance(value, dict) and value.get("gpu"):
        return f"--gpu, {_SKIPPED[name][1]}"
    return _SKIPPED[name][1]


def skipped(document: Mapping[str, Any], file: str) -> Iterator[LeftOut]:
    """Name each property that asks for something and is not honoured."""
    for name, value in document.items():
        if value and name in _SKIPPED:
            yield LeftOut(f"{name} of {file}", _SKIPPED[name][0], _fix(name, value))
    known = (*HONOURED, *_SKIPPED, *_NOT_ABOUT_A_TASK)
    if unknown := [name for name in document if name not in known and not name.startswith("//")]:
        close = difflib.get_close_matches(unknown[0][:_MAX_NAME], known, n=1)
        yield LeftOut(
            f"{listed(unknown)} of {file}",
            "agentguard knows no such property",
            "".join(f"write {one}" for one in close),
        )


def of_label(label: str, image: str, file: str) -> list[LeftOut]:
    """Name what an image's label `devcontainer.metadata` asks for. Nobody has trusted it, so none of it is honoured."""
    try:
        parsed = json.loads(label)
    except (ValueError, RecursionError):
        return []
    parts = (part for part in (parsed if isinstance(parsed, list) else [parsed]) if isinstance(part, dict))
    names = sorted({name for part in parts for name in (*HONOURED, *_SKIPPED, "entrypoint") if part.get(name)})
    what = f"{', '.join(names)} in the label devcontainer.metadata of {image}"
    return (
        [LeftOut(what, "trust covers only the file", f"copy its variables and commands into {file}")] if names else []
    )
