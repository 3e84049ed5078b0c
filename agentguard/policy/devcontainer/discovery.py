"""Finds a checkout's `devcontainer.json`, and reads it if the user has trusted it."""

import contextlib
import fnmatch
import functools
import hashlib
import itertools
import os
import stat
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.policy.devcontainer import properties
from agentguard.policy.devcontainer.settings import Devcontainer
from agentguard.policy.layer import Layer
from agentguard.policy.schema import Policy
from agentguard.protocol.left_out import LeftOut

_FOLDER, _NAME = ".devcontainer", "devcontainer.json"
_USUAL = (f"{_FOLDER}/{_NAME}", f".{_NAME}")  # in the specification's order
_MAX_FOLDERS = 1000
_READ_BYTES = 1024 * 1024  # more than the parser takes


class Found(NamedTuple):
    """What a checkout's file gives a task."""

    settings: Devcontainer | None = None
    left_out: tuple[LeftOut, ...] = ()
    untrusted: str | None = None  # the file, from the repository's root


def find(
    repo: str, policy: Policy, layers: list[Layer], env: Mapping[str, str], trusted: Collection[tuple[str, str]]
) -> Found:
    """Look at the user's checkout. A file that is not trusted cannot fail a start, whatever it is."""
    if not policy.devcontainer.enabled or not (files := _candidates(repo)):
        return Found()
    if folder := policy.devcontainer.folder:
        file = f"{_FOLDER}/{folder}/{_NAME}"
    else:
        file = files[0] if files[0] in _USUAL or len(files) == 1 else ""
    if file not in files:
        why = f"devcontainer.folder names {folder}, which has none" if folder else "there are several to choose from"
        folders = [one.split("/")[1] for one in files if one not in _USUAL]
        fix = f'devcontainer.folder = "{folders[0] if folders else ""}" in .agentguard.toml, then agentguard trust'
        return Found(left_out=(LeftOut(properties.listed(files), why, fix),))
    path = os.path.join(repo, file)
    try:
        content = _read(path)
    except OSError as error:
        return Found(left_out=(LeftOut(file, f"it cannot be read: {error.strerror}", "make it a readable file"),))
    if (path, digest := hashlib.sha256(content).hexdigest()) not in trusted:
        # The hash makes each new content a new item, which is printed again.
        state = "it has changed since you trusted it" if any(one == path for one, _ in trusted) else "it is not trusted"
        return Found(None, (LeftOut(file, f"{state} (SHA-256 {digest[:12]})", "agentguard trust"),), file)
    skip = (*policy.devcontainer.skip, *(("image", *properties.BUILDS) if policy.image is not None else ()))
    return _parse(file, content, skip, functools.partial(_is_users, layers, env))


def preview(repo: str, file: str) -> Found:
    """Return all that a file could give a task once it is trusted. Raise AgentGuardError if it is not valid."""
    try:
        return _parse(file, _read(os.path.join(repo, file)), (), lambda _: False)
    except OSError as error:
        raise AgentGuardError(f"cannot read {file}: {error.strerror}.", "Make it a readable file.") from None


def _candidates(repo: str) -> list[str]:
    deeper: list[str] = []
    with contextlib.suppress(OSError), os.scandir(os.path.join(repo, _FOLDER)) as children:
        deeper = sorted(f"{_FOLDER}/{child.name}/{_NAME}" for child in itertools.islice(children, _MAX_FOLDERS))
    return [file for file in (*_USUAL, *deeper) if os.path.lexists(os.path.join(repo, file))]


def _read(path: str) -> bytes:
    if not stat.S_ISREG(os.stat(path).st_mode):  # a link may lead to a device or a FIFO
        raise OSError(0, "It is not a regular file")
    with open(path, "rb") as file:
        return file.read(_READ_BYTES)


def _is_users(layers: list[Layer], env: Mapping[str, str], name: str) -> bool:
    """Tell whether the user's flags or files, and not a built-in profile, give a task this variable."""
    own = [one.values.get("env", {}) for one in layers if not paths.is_within(one.origin, paths.shipped("profiles"))]
    is_passed = name in env and any(fnmatch.fnmatchcase(name, one) for table in own for one in table.get("pass", ()))
    return is_passed or any(name in table.get("set", ()) for table in own)


def _parse(file: str, content: bytes, skip: Collection[str], is_users: Callable[[str], bool]) -> Found:
    from agentguard.policy.devcontainer import parser  # other repositories do not wait for it

    settings, left_out = parser.parse(file, content, hashlib.sha256(content).hexdigest(), skip, is_users)
    return Found(settings, tuple(left_out))
