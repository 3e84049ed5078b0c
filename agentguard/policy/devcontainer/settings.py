"""The settings of a `devcontainer.json` that a task gets, and the variables that their texts may refer to."""

import hashlib
import os
import re
from collections.abc import Mapping

import msgspec

CREATE_COMMANDS = ("onCreateCommand", "updateContentCommand", "postCreateCommand")  # in their order
COMMANDS = (*CREATE_COMMANDS, "postStartCommand")
MAX_EXPANDED = 100_000  # bytes of all variables, and of all commands. execve(2) takes no string over 128 KiB.

_REFERENCE = re.compile(r"\$\{(\w+)(?::([^${}:]*)(?::([^${}]*))?)?\}")
_OF_THE_HOST = ("localEnv", "env")


class Devcontainer(msgspec.Struct, frozen=True, kw_only=True):
    """What is honoured of one file. Its texts still have their `${...}`."""

    file: str  # from the repository's root
    digest: str
    image: str | None = None
    container_env: dict[str, str] = {}
    remote_env: dict[str, str | None] = {}  # None takes a variable out
    commands: dict[str, list[list[str]]] = {}  # by property, the command lines that run at the same time


def host_references(text: str) -> dict[str, bool]:
    """Return each of the host's variables that a text refers to, and whether it always gives a default for it."""
    found: dict[str, bool] = {}
    for match in _REFERENCE.finditer(text):
        if match[1] in _OF_THE_HOST and match[2]:
            found[match[2]] = found.get(match[2], True) and match[3] is not None
    return found


class Expander:
    """Replaces the references in texts, up to a total size. The host's variables count as unset."""

    def __init__(self, root: str, env: Mapping[str, str]) -> None:
        self.env, self._left = env, MAX_EXPANDED
        self._fixed = {"devcontainerId": hashlib.sha256(os.fsencode(root)).hexdigest()[:52]}
        for side in ("local", "container"):  # a task's worktree has the path of the user's checkout
            self._fixed |= {f"{side}WorkspaceFolder": root, f"{side}WorkspaceFolderBasename": os.path.basename(root)}

    def expand(self, text: str) -> str:
        """Return the expanded text, or raise OverflowError. An unknown reference stays, since it may be the shell's."""
        return _REFERENCE.sub(lambda match: self._counted(self._value(match)), self._counted(text))

    def _value(self, match: re.Match[str]) -> str:
        kind, name, default = match.groups()
        if name and kind in ("containerEnv", *_OF_THE_HOST):
            return self.env[name] if kind == "containerEnv" and name in self.env else default or ""
        return self._fixed.get(match[0][2:-1], match[0])

    def _counted(self, text: str) -> str:
        self._left -= len(os.fsencode(text))
        if self._left < 0:
            raise OverflowError
        return text
