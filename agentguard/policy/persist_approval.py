"""Adding an approval to the user's config, with its comments and its layout kept."""

import os
import stat
import tomllib
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT

from agentguard.errors import AgentGuardError
from agentguard.policy import layer
from agentguard.policy.schema import PREPENDED
from agentguard.util import atomic


def remember(path: str, grant: dict[str, Any], table: str = "network") -> None:
    """Add a grant to a config file, atomically. If the file is a symlink, as dotfiles often are, it stays one."""
    fix = "Mend the file and answer again, or answer for this task only."
    try:
        real = os.path.realpath(path)
        os.makedirs(os.path.dirname(real), exist_ok=True)
        old, mode = b"", 0o644
        if os.path.exists(real):
            with open(real, "rb") as file:
                old, mode = file.read(), stat.S_IMODE(os.fstat(file.fileno()).st_mode)
            if not os.access(real, os.W_OK):
                raise AgentGuardError(f"cannot add to {path}: it is read-only.", fix)
        layer.parse(path, old)
        encoding = layer.encoding_of(old)
        new = _edited(old.decode(encoding), grant, table).encode(encoding)
        layer.parse(path, new)  # a file that no longer loads would stop every later task
        atomic.replace(real, new, mode=mode, durable=True)
    except OSError as error:
        raise AgentGuardError(f"cannot add to {path}: {error.strerror}.", fix) from None
    except (TOMLKitError, ValueError):
        raise AgentGuardError(f"cannot add to {path} without changing what else it says.", fix) from None


def _edited(text: str, grant: dict[str, Any], table: str) -> str:
    crlf = "\r\n" in text
    text = text.replace("\r\n", "\n")
    wanted = tomllib.loads(text)
    for key, items in grant.items():
        for item in items:
            listed = wanted.setdefault(table, {}).setdefault(key, [])
            if item not in listed:
                place = 0 if f"{table}.{key}" in PREPENDED else len(listed)
                listed.insert(place, item)
                text = _with_item(text, table, key, item, place, wanted)
    return text.replace("\n", "\r\n") if crlf else text


def _with_item(text: str, table: str, key: str, item: Any, place: int, wanted: dict[str, Any]) -> str:
    """Insert an item into TOML text: try each way to write the table, and keep one that parses to `wanted`."""
    document: Any = tomlkit.parse(text)
    inline = item
    if isinstance(item, dict):
        (inline := tomlkit.inline_table()).update(item)
    line = f"{key} = [{tomlkit.item(inline).as_string()}]\n"
    before = text.rstrip("\n") + "\n\n" if text.strip() else ""
    drafts = []
    if key in document.get(table, {}):
        listed = document[table][key]
        listed.insert(place, tomlkit.item(item) if isinstance(listed, AoT) else inline)
    else:
        if isinstance(item, dict):
            drafts.append(f"{before}[[{table}.{key}]]\n{tomlkit.dumps(item)}")
        drafts.append(f"{before}[{table}]\n{line}")
        document.setdefault(table, {})[key] = tomlkit.parse(line)[key]
    for draft in (*drafts, tomlkit.dumps(document), f"{table}.{line}{text}"):
        try:
            if tomllib.loads(draft) == wanted:
                return draft
        except tomllib.TOMLDecodeError:
            continue
    raise ValueError
