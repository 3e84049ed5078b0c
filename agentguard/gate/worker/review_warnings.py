"""Flags changes that pass the gate, but that a reviewer should look at first."""

import os
import re
from collections.abc import Iterable, Iterator

from pygit2.enums import FileMode

from agentguard.gate.protected_paths import LISTS, Patterns, fold, listed
from agentguard.gate.python_imports import is_standard, module_name
from agentguard.gate.worker.trees import Node, Trees

MAX_SEARCHED_BYTES = 2 * 1024 * 1024  # of one file

_MAX_POINTER_BYTES = 1024
_FLAGGED = Patterns(listed("flagged"))
_ORDINARY = Patterns(listed("ordinary"))
_PROTECTED = Patterns(listed("protected"))
_SECRETS = {kind: re.compile(expression.encode()) for kind, expression in LISTS["secrets"].items()}


def flagged(trees: Trees, before: Node, after: Node, held: Iterable[str]) -> dict[str, str]:
    """Return the changed paths that deserve a warning, each with its reasons."""
    found = {}
    rules_held = any(path.endswith(".gitattributes") for path in held)
    for path, node in trees.changes(before, after):
        reasons = list(_reasons(trees, path, trees.file_at(before, path), node))
        if rules_held and trees.content(node, _MAX_POINTER_BYTES).startswith(b"version https://git-lfs"):
            reasons.append("it is an LFS pointer, which may stay one unless you release .gitattributes first")
        if reasons:
            found[path] = "; ".join(reasons)
    return found


def _reasons(trees: Trees, path: str, old: Node | None, new: Node | None) -> Iterator[str]:
    if reason := _FLAGGED.reason(path):
        yield reason
    elif new and not old and _is_unknown_dotfile(path):
        yield "it is a new hidden file that no rule knows: a tool may take its settings from it"
    if new and not old and (name := module_name(path)) and is_standard(name):
        yield f"Python, started in this directory, imports it in place of the module {name}"
    if path.rpartition("/")[2] == ".gitignore" and (rules := _no_longer_ignored(trees, old, new)):
        yield f"git may no longer ignore {', '.join(rules[:3])}, so your own files could be committed"
    if new and new.mode == FileMode.BLOB_EXECUTABLE and (not old or old.mode != new.mode):
        yield "it is a new executable"
    text = trees.content(new, MAX_SEARCHED_BYTES)
    for kind, expression in _SECRETS.items():
        if matches := {match[0] for match in expression.finditer(text)}:
            earlier = trees.content(old, MAX_SEARCHED_BYTES)
            if any(match not in earlier for match in matches):
                yield f"it seems to hold {kind}"


def _is_unknown_dotfile(path: str) -> bool:
    if "/." not in f"/{path}" or fold(path).endswith(tuple(LISTS["example_suffixes"])):
        return False
    return not _ORDINARY.reason(path) and not _PROTECTED.reason(path)


def _no_longer_ignored(trees: Trees, old: Node | None, new: Node | None) -> list[str]:
    """Return the patterns that a .gitignore has lost, and those that it newly negates."""
    texts = (os.fsdecode(trees.content(node, MAX_SEARCHED_BYTES)).removeprefix("\ufeff") for node in (old, new))
    before, after = ({line.rstrip() for line in text.split("\n")} for text in texts)
    lost = {line for line in before - after if line and line[0] not in "#!"}
    return sorted(line[:60] for line in lost | {line[1:] for line in after - before if line.startswith("!")})
