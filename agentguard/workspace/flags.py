"""Changes that pass the gate, and deserve a reviewer's first look."""

import re
from collections.abc import Iterable, Iterator

from pygit2.enums import FileMode

from agentguard.workspace.patterns import LISTS, Patterns, listed
from agentguard.workspace.trees import Node, Trees

MAX_SEARCHED_BYTES = 2 * 1024 * 1024  # of one file

_MAX_POINTER_BYTES = 1024
_FLAGGED = Patterns(listed("flagged"))
_SECRETS = {kind: re.compile(expression.encode()) for kind, expression in LISTS["secrets"].items()}


def flagged(trees: Trees, before: Node, after: Node, held: Iterable[str]) -> dict[str, str]:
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
    if new and new.mode == FileMode.BLOB_EXECUTABLE and (not old or old.mode != new.mode):
        yield "it is a new executable"
    text = trees.content(new, MAX_SEARCHED_BYTES)
    for kind, expression in _SECRETS.items():
        if matches := {match[0] for match in expression.finditer(text)}:
            earlier = trees.content(old, MAX_SEARCHED_BYTES)
            if any(match not in earlier for match in matches):
                yield f"it seems to hold {kind}"
