"""Removes credentials from the addresses of git remotes, in each form that git-fetch(1) lists under GIT URLS.

The host uses it on what it copies into a task, and the guest on the config files that an earlier release wrote.
"""

import os
import re
from collections.abc import Iterable

from agentguard.guest.fsutil import read_text

# The last part of each config key whose value may be an address.
URL_VARIABLES = ("url", "pushurl", "remote", "pushremote", "pushdefault")

_REMOVED = "removed.invalid"
_HELPER = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)::(.*)", re.DOTALL)
_URL = re.compile(r"([A-Za-z][\w+.-]*://)(.*)", re.DOTALL)
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:]*)(:[0-9]*)?")
_QUALIFIED_HOST = re.compile(r"(\[[^\]]*\]|localhost|[\w-]+(\.[\w-]+)+)(:[0-9]*)?")
_QUERY = re.compile(r"[?#]|;[\w-]+=")
# `user:password@host:path`. In `host:dir/a@b` no colon follows, and in `user@host:a@b:c` an @ comes first.
_SCP_WITH_PASSWORD = re.compile(r"([^/:@]+):.*@((?:\[[^\]]*\]|[^/:@]+):.*|[\w-]+(?:\.[\w-]+)+/.*)", re.DOTALL)
_QUOTED = r'"((?:[^"\\\n]|\\.)*)"'
_CONFIG_LINE = re.compile(rf"^(\t(?:{'|'.join(URL_VARIABLES)}) = |\[\w+ ){_QUOTED}(?=\]?$)", re.MULTILINE)


def without_secrets(address: str) -> str:
    """Remove the password, token and query. Only ssh keeps the user's name."""
    if helper := _HELPER.fullmatch(address.strip()):
        # The address of git-remote-ext(1) is a command line, in which any word may be a secret.
        is_command = helper[1].lower() == "ext" or re.search(r"\s", helper[2])
        return f"{helper[1]}::{_REMOVED if is_command else without_secrets(helper[2])}"
    if url := _URL.fullmatch(address.strip()):
        return url[1] + _after_scheme(url[2], is_ssh="ssh" in url[1].lower())
    if scp := _SCP_WITH_PASSWORD.fullmatch(address):
        address = f"{scp[1]}@{scp[2]}"
    return re.split(r"[?#;][\w-]+=", address)[0]


def _after_scheme(rest: str, *, is_ssh: bool) -> str:
    authority = rest.partition("/")[0]
    user, _, host = authority.rpartition("@")
    if authority and "@" in rest[len(authority) :] and not _QUALIFIED_HOST.fullmatch(_QUERY.split(host)[0]):
        # A slash in the password, which its owner has not escaped.
        before, _, after = rest.rpartition("@")
        if ":" in authority or (_QUALIFIED_HOST.fullmatch(after.partition("/")[0]) and "/" in after):
            user = before
    rest = _QUERY.split(rest[len(user) :].removeprefix("@"))[0]
    if not _HOST_AND_PORT.fullmatch(rest.partition("/")[0]) and not (is_ssh and user and ":" not in user):
        return _REMOVED  # what follows the colon is no port, so it may be a part of a password
    name = re.split(r"[:@/]|%3[aA]", user)[0]
    return f"{name}@{rest}" if name and is_ssh else rest


def quoted(text: str) -> str:
    """Quote a value or a subsection for a git config file."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def clean_config(text: str) -> str:
    """Remove secrets from the lines that agentguard wrote. git's own lines have no quotes, and stay."""

    def clean(line: re.Match[str]) -> str:
        value = re.sub(r"\\(.)", lambda escape: "\n" if escape[1] == "n" else escape[1], line[2])
        return line[0] if (cleaned := without_secrets(value)) == value else line[1] + quoted(cleaned)

    return _CONFIG_LINE.sub(clean, text)


def clean_git_dirs(git_dirs: Iterable[str]) -> None:
    """Rewrite each directory's config file if it has a secret."""
    for git_dir in git_dirs:
        text = read_text(path := os.path.join(git_dir, "config"))
        if (cleaned := clean_config(text)) != text:
            with open(f"{path}.lock", "wb") as file:
                file.write(os.fsencode(cleaned))
            os.replace(file.name, path)
