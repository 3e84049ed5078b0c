"""Keeps lists of paths small enough for a task's record, by folding long ones into directories.

A *selection* is a file's path, a directory's path with a final slash, or `./` for every path.
"""

import collections
import json
import os
from collections.abc import Container, Iterable, Mapping

from agentguard.git.working_copy import folders_of

EVERYTHING = "./"
MAX_PATHS = 2000
MAX_BYTES = 192 * 1024  # of one list, as JSON

_MAX_FOLDED = 50
_MAX_FOLDED_TEXT = 300


def fits(paths: Mapping[str, object]) -> bool:
    """Tell whether a record may list these paths, and their values, one by one."""
    return len(paths) <= MAX_PATHS and len(json.dumps(paths)) <= MAX_BYTES


def is_directory(selection: str) -> bool:
    return selection.endswith("/")


def selections_with(path: str) -> list[str]:
    """List the selections that include a path."""
    return [path, EVERYTHING, *(f"{folder}/" for folder in folders_of(path))]


def is_selected(path: str, selections: Container[str]) -> bool:
    return any(one in selections for one in selections_with(path))


def summary(reasons: Iterable[str]) -> str:
    """Return the reason to show for a directory: the number of its paths, and their most common reason."""
    counts = collections.Counter(reasons)
    (reason, _), *others = counts.most_common(2)
    total = counts.total()
    return f"{total:,} file{'s' * (total > 1)}: {reason[:_MAX_FOLDED_TEXT]}{', among other reasons' if others else ''}"


def fold(reasons: Mapping[str, str]) -> dict[str, str]:
    """Return `reasons` if it fits, and else a few selections that together include every path of it."""
    if fits(reasons):
        return dict(reasons)
    groups: dict[str, list[str]] = {}
    for path in reasons:
        groups.setdefault(path.partition("/")[0], []).append(path)
    folded: dict[str, str] = {}
    rest = []
    for paths in groups.values():
        if len(folded) < _MAX_FOLDED - 1 and (name := _selection_of(paths)):
            is_file = not is_directory(name)
            folded[name] = reasons[name][:_MAX_FOLDED_TEXT] if is_file else summary(map(reasons.__getitem__, paths))
        else:
            rest += paths
    return folded | ({EVERYTHING: summary(map(reasons.__getitem__, rest))} if rest else {})


def _selection_of(paths: list[str]) -> str | None:
    """Return the narrowest selection with a short name that includes all of these paths."""
    name = paths[0] if len(paths) == 1 else f"{os.path.commonpath(paths)}/"
    if len(paths) > 1 and name[:-1] in paths:  # a file that has become a directory
        name = name[: name.rfind("/", 0, -1) + 1]
    if len(name) > _MAX_FOLDED_TEXT:
        return name[: name.rfind("/", 0, _MAX_FOLDED_TEXT) + 1] or None
    return name or None
