"""Clean filters that stay out of a task, such as git-crypt's. What it commits under one is unfiltered."""

import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from typing import IO

from agentguard.errors import AgentGuardError
from agentguard.git.command import Git, GitCommandError
from agentguard.git.repository import GitSetting
from agentguard.util import timeouts

# A locked repository has the attribute and no driver. Plaintext must not get into it either.
ENCRYPTS = re.compile(r"crypt|secret|sops|vault|strongbox|gpg|cipher|(?<![a-z])age(?![a-z])", re.IGNORECASE)

_FILTER_SECONDS = timeouts.scaled(300)


def drivers(config: Iterable[GitSetting]) -> list[str]:
    """List the clean filters that git's configuration defines, besides LFS."""
    commands = {one.key: one.value for one in config if re.fullmatch(r"filter\..+\.(clean|process)", one.key)}
    return sorted({key[len("filter.") : key.rindex(".")] for key, value in commands.items() if value} - {"lfs"})


def filter_attributes(git: Git, paths: Iterable[str], *options: str) -> dict[str, str]:
    """Return each path's `filter` attribute."""
    names = b"".join(os.fsencode(path) + b"\0" for path in paths)
    fields = git.run("check-attr", *options, "-z", "--stdin", "filter", stdin=names).split("\0")
    return dict(zip(fields[:-1:3], fields[2::3], strict=True))


def clean(user: Git, store: Git, path: str, name: str, unfiltered: IO[bytes]) -> str:
    """Put what the filter `name` makes of a file into `store`, and return its id. `user` gets neither."""
    with (
        tempfile.TemporaryDirectory(prefix="scratch.", dir=os.path.dirname(store.directory)) as directory,
        tempfile.TemporaryFile(dir=directory) as cleaned,
    ):
        # Unless a filter is required, git takes the content as it is when the filter fails.
        settings = {f"filter.{name}.required": "true"}
        if filter_attributes(user, [path])[path] != name:
            with open(attributes := os.path.join(directory, "attributes"), "wb") as file:
                file.write(os.fsencode(f"* filter={name}\n"))
            settings["core.attributesFile"] = attributes
        user = _redirected(user, directory, settings)
        if filter_attributes(user, [path])[path] != name:
            raise AgentGuardError(
                f"{path} has the filter {name} in the task, and not in your checkout. Nothing was released.",
                "Check out the branch that the task started from, and release it again.",
            )
        try:
            oid = user.run("hash-object", "-w", "--stdin", f"--path={path}", stdin=unfiltered, timeout=_FILTER_SECONDS)
        except GitCommandError as failure:
            raise AgentGuardError(
                f"your filter {name} failed on {path}: {failure.said}. Nothing was released.",
                f"Make filter.{name}.clean work, and release it again.",
            ) from None
        user.run("cat-file", "blob", oid, stdout=cleaned)
        cleaned.seek(0)
        return store.run("hash-object", "-w", "--stdin", "--no-filters", stdin=cleaned)


def _redirected(user: Git, directory: str, settings: dict[str, str]) -> Git:
    """Return the user's git with these settings, writing its objects to `directory`."""
    os.makedirs(os.path.join(directory, "info"))
    with open(os.path.join(directory, "info/alternates"), "wb") as file:
        file.write(os.fsencode(os.path.join(user.common_dir(), "objects\n")))
    env = {**user.env, "GIT_OBJECT_DIRECTORY": directory}
    first = int(env.get("GIT_CONFIG_COUNT") or 0)
    for number, (key, value) in enumerate(settings.items(), first):
        env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return replace(user, env={**env, "GIT_CONFIG_COUNT": str(first + len(settings))})
