"""Finds the changed files to which one of the user's clean filters applies."""

import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from agentguard.gate.clean_filters import ENCRYPTS, filter_attributes
from agentguard.gate.worker.trees import Node, Trees, content_id
from agentguard.git.command import Git
from agentguard.git.objects import EXECUTABLE, FILE
from agentguard.git.working_copy import folders_of

_MAX_ATTRIBUTES_BYTES = 100 * 1024 * 1024  # git reads no larger file
_OTHER_THAN_LFS = re.compile(rb"filter=(?!lfs\s)")


def is_regular(node: Node | None) -> bool:
    return node is not None and node.mode in (FILE, EXECUTABLE)


class FilterFinder:
    """Looks up filters in a task's attribute files, and through `in_checkout` in the user's."""

    def __init__(self, drivers: Collection[str], in_checkout: Callable[[list[str]], dict[str, str]]) -> None:
        self._drivers = drivers
        self._in_checkout = in_checkout
        self._known: dict[tuple[tuple[tuple[str, Node], ...] | None, str], str] = {}
        self._paths_by_blob: dict[Node, dict[str, list[str]]] = {}

    def unfiltered(
        self, quarantine: Git, trees: Trees, changes: Mapping[str, Node | None], accepted: Sequence[Node], tree: Node
    ) -> dict[str, str]:
        """Return the filter of each changed file that has one, unless an `accepted` tree has that content under it."""
        files = {path: node for path, node in changes.items() if node and is_regular(node)}
        found = self._names(quarantine, trees, [*accepted, tree], files)
        for source in dict.fromkeys(accepted) if found else ():
            if source not in self._paths_by_blob:
                self._paths_by_blob = {
                    **dict(list(self._paths_by_blob.items())[-1:]),
                    source: _paths_by_blob(quarantine, source),
                }
            # A file that was renamed or copied is clean already.
            same = {path: self._paths_by_blob[source].get(str(files[path].oid), []) for path in found}
            theirs = self._names(quarantine, trees, [source], {one for others in same.values() for one in others})
            found = {path: name for path, name in found.items() if name not in map(theirs.get, same[path])}
        return found

    def _names(self, quarantine: Git, trees: Trees, sources: Iterable[Node], paths: Collection[str]) -> dict[str, str]:
        """Return the filter of each path that has one, by the user's checkout or by the attributes in any source."""
        found: dict[str, str] = {}
        places = sorted(
            {f"{folder}/.gitattributes".lstrip("/") for path in paths for folder in ("", *folders_of(path))}
        )
        listings: list[tuple[tuple[str, Node], ...] | None] = [None] if self._drivers else []
        for tree in dict.fromkeys(sources):
            files = tuple((path, node) for path in places if (node := trees.file_at(tree, path)) and is_regular(node))
            if any(_OTHER_THAN_LFS.search(trees.content(node, _MAX_ATTRIBUTES_BYTES)) for _, node in files):
                listings.append(files)
        for listing in listings:
            if unknown := [path for path in paths if (listing, path) not in self._known]:
                answers = _in_tree(quarantine, listing, unknown) if listing else self._in_checkout(unknown)
                self._known |= {(listing, path): name for path, name in answers.items()}
            for path in paths:
                if (name := self._known[listing, path]) in self._drivers or ENCRYPTS.search(name):
                    found.setdefault(path, name)
        return found


def _paths_by_blob(quarantine: Git, tree: Node) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for row in quarantine.run("ls-tree", "-r", "-z", str(tree.oid)).split("\0")[:-1]:
        entry, _, path = row.partition("\t")
        found.setdefault(entry.rpartition(" ")[2], []).append(path)
    return found


def _in_tree(quarantine: Git, files: Iterable[tuple[str, Node]], paths: Iterable[str]) -> dict[str, str]:
    """Ask git for the filter of each path, given these attribute files."""
    with tempfile.TemporaryDirectory(dir=quarantine.directory) as directory:
        git = replace(quarantine, env={**quarantine.env, "GIT_INDEX_FILE": os.path.join(directory, "index")})
        rows = b"".join(os.fsencode(f"{content_id(node)}\t{path}\0") for path, node in files)
        git.run("update-index", "-z", "--index-info", stdin=rows)
        return filter_attributes(git, paths, "--cached")
