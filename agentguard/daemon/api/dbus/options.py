"""Converts a D-Bus call's `a{sv}` options into the requests that the control socket takes."""

import difflib
import os
import re
from collections.abc import Collection
from typing import Annotated, Any, TypeVar

import msgspec

from agentguard.errors import InvalidArgumentError
from agentguard.policy.schema import LimitsPolicy
from agentguard.protocol.control import Caller, Detached, StartRequest

_T = TypeVar("_T")

# The options that are settings of the policy, each with its table there.
_SETTINGS = {
    **dict.fromkeys(("allow", "publish", "presets"), "network"),
    **dict.fromkeys(("read", "carry"), "filesystem"),
    **dict.fromkeys(("pass", "set"), "env"),
    **dict.fromkeys(LimitsPolicy.__struct_fields__, "limits"),
}
# Those that are fields of a request.
_FIELDS = {
    "from" if field == "start" else field: field
    for field in StartRequest.__struct_fields__
    if field not in ("argv", *Caller.__struct_fields__)
}


class _CallerOptions(msgspec.Struct):
    env: dict[str, str] = {}
    umask: Annotated[int, msgspec.Meta(ge=0, le=0o777)] | None = None


OF_CALLER = _CallerOptions.__struct_fields__
OF_RESUME = (*OF_CALLER, *Detached.__struct_fields__, "allow", "presets", "budget")
OF_START = tuple(dict.fromkeys((*OF_RESUME, *_FIELDS, *_SETTINGS, "backend", "image", "gpu", "docker")))


def convert(value: object, kind: type[_T]) -> _T:
    """Convert an option to a type, or raise InvalidArgument."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(f"an option is wrong: {error}.") from None


def check(options: dict[str, Any], known: Collection[str]) -> None:
    """Reject unknown options, so that a misspelt limit does not pass for no limit."""
    for key in options.keys() - set(known):
        close = difflib.get_close_matches(key, known, n=1)
        fix = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(sorted(known))}."
        raise InvalidArgumentError(f"there is no option {key}.", fix)


def caller(process: int | None, cwd: str, options: dict[str, Any]) -> Caller:
    """Build a Caller from the calling process's environment and umask, overridden by the options."""
    if not os.path.isabs(cwd):
        raise InvalidArgumentError(f"{cwd!r} is not an absolute path.", "Name a directory of the repository.")
    given = convert(options, _CallerOptions)
    if any(not name or "=" in name for name in given.env):
        raise InvalidArgumentError("a variable's name in env is empty, or has = in it.")
    try:
        env, umask = _environment_of(process)
    except OSError:
        env, umask = {}, 0o022
    env |= given.env
    # Without HOME it might get another's config, and so a policy that the user has not meant.
    if not env.keys() >= {"HOME", "PATH"}:
        raise InvalidArgumentError("cannot learn the caller's HOME and PATH.", "Pass them in the option env.")
    return Caller(cwd=cwd, env=env, umask=umask if given.umask is None else given.umask)


def _environment_of(process: int | None) -> tuple[dict[str, str], int]:
    with open(f"/proc/{process}/environ", "rb") as variables, open(f"/proc/{process}/status", "rb") as status:
        if os.fstat(variables.fileno()).st_uid != os.getuid():
            raise PermissionError
        pairs = (os.fsdecode(entry).partition("=") for entry in variables.read().split(b"\0"))
        umask = re.search(rb"^Umask:\s*(\d+)", status.read(), re.MULTILINE)
        return {name: value for name, equals, value in pairs if name and equals}, int(umask[1], 8) if umask else 0o022


def _with_unit(key: str, value: object) -> object:
    """Take a number for seconds or bytes, where the config wants a duration or a size."""
    unit = {"timeout": "s", "memory": "B", "disk": "B", "output": "B"}.get(key)
    return f"{value}{unit}" if unit and type(value) in (int, float) else value


def request(who: Caller, argv: list[str], options: dict[str, Any]) -> StartRequest:
    """Build a StartRequest from a call's arguments and options."""
    fields = {field: options[key] for key, field in _FIELDS.items() if key in options}
    layer = convert(fields.get("policy", {}), dict[str, Any])
    for key, section in _SETTINGS.items():
        if key in options:
            layer[section] = convert(layer.get(section, {}), dict[str, Any]) | {key: _with_unit(key, options[key])}
    layer |= {key: options[key] for key in ("backend", "image", "gpu", "docker") if key in options}
    env = {"TERM": "xterm-256color", **who.env}
    return convert(
        {**fields, "cwd": who.cwd, "env": env, "umask": who.umask, "argv": argv, "policy": layer}, StartRequest
    )
