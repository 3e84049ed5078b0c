"""Clean filters, such as git-crypt's. A task has none but LFS, so what it commits under one is unfiltered."""

import os
import re
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from pygit2.enums import FileMode

from agentguard.errors import AgentGuardError
from agentguard.gate.trees import Node, Trees, content_id
from agentguard.git.command import Git, GitCommandError
from agentguard.git.repository import GitSetting
from agentguard.git.working_copy import folders_of

_MAX_ATTRIBUTES_BYTES = 100 * 1024 * 1024  # git reads no larger file
_OTHER_THAN_LFS = re.compile(rb"filter=(?!lfs\s)")
# A locked repository has the attribute and no driver. Plaintext must not get into it either.
_ENCRYPTS = re.compile(r"crypt|secret|sops|vault|strongbox|gpg|cipher|(?<![a-z])age(?![a-z])", re.IGNORECASE)
_FILTER_SECONDS = 300


def is_regular(node: Node | None) -> bool:
    return node is not None and node.mode in (FileMode.BLOB, FileMode.BLOB_EXECUTABLE)


def cleaned_from(node: Node | None) -> str:
    """Return the entry that precedes a filter's output in a path's releases. It equals no content id."""
    return f"cleaned from {content_id(node)}"


def _filter_attributes(git: Git, paths: Iterable[str], *options: str) -> dict[str, str]:
    names = b"".join(os.fsencode(path) + b"\0" for path in paths)
    fields = git.run("check-attr", *options, "-z", "--stdin", "filter", stdin=names).split("\0")
    return dict(zip(fields[:-1:3], fields[2::3], strict=True))


class CleanFilters:
    """Finds the files to which the user's clean filters apply, and runs those filters on release."""

    def __init__(self, user: Git, config: Iterable[GitSetting]) -> None:
        self._user = user
        commands = {one.key: one.value for one in config if re.fullmatch(r"filter\..+\.(clean|process)", one.key)}
        self._drivers = {key[len("filter.") : key.rindex(".")] for key, value in commands.items() if value} - {"lfs"}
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
                answers = _in_tree(quarantine, listing, unknown) if listing else _filter_attributes(self._user, unknown)
                self._known |= {(listing, path): name for path, name in answers.items()}
            for path in paths:
                if (name := self._known[listing, path]) in self._drivers or _ENCRYPTS.search(name):
                    found.setdefault(path, name)
        return found

    def clean(self, quarantine: Git, path: str, node: Node, name: str) -> str:
        """Store what the filter makes of a file, and return its content id. The user's repository gets neither."""
        if name not in self._drivers:
            raise AgentGuardError(
                f"{path} must pass through the filter {name}, which your git does not have here. Nothing was released.",
                f"Unlock the repository, or set filter.{name}.clean, and release it again.",
            )
        with (
            tempfile.TemporaryDirectory(prefix="scratch.", dir=os.path.dirname(quarantine.directory)) as directory,
            tempfile.TemporaryFile(dir=directory) as unfiltered,
            tempfile.TemporaryFile(dir=directory) as cleaned,
        ):
            # Unless a filter is required, git takes the content as it is when the filter fails.
            settings = {f"filter.{name}.required": "true"}
            if _filter_attributes(self._user, [path])[path] != name:
                with open(attributes := os.path.join(directory, "attributes"), "wb") as file:
                    file.write(os.fsencode(f"* filter={name}\n"))
                settings["core.attributesFile"] = attributes
            user = self._redirected(directory, settings)
            if _filter_attributes(user, [path])[path] != name:
                raise AgentGuardError(
                    f"{path} has the filter {name} in the task, and not in your checkout. Nothing was released.",
                    "Check out the branch that the task started from, and release it again.",
                )
            quarantine.run("cat-file", "blob", str(node.oid), stdout=unfiltered)
            unfiltered.seek(0)
            try:
                oid = user.run(
                    "hash-object", "-w", "--stdin", f"--path={path}", stdin=unfiltered, timeout=_FILTER_SECONDS
                )
            except GitCommandError as failure:
                raise AgentGuardError(
                    f"your filter {name} failed on {path}: {failure.said}. Nothing was released.",
                    f"Make filter.{name}.clean work, and release it again.",
                ) from None
            user.run("cat-file", "blob", oid, stdout=cleaned)
            cleaned.seek(0)
            return f"{node.mode:o} {quarantine.run('hash-object', '-w', '--stdin', '--no-filters', stdin=cleaned)}"

    def _redirected(self, directory: str, settings: dict[str, str]) -> Git:
        """Return the user's git with these settings, writing its objects to `directory`."""
        os.makedirs(os.path.join(directory, "info"))
        with open(os.path.join(directory, "info/alternates"), "wb") as file:
            file.write(os.fsencode(os.path.join(self._user.common_dir(), "objects\n")))
        env = {**self._user.env, "GIT_OBJECT_DIRECTORY": directory}
        first = int(env.get("GIT_CONFIG_COUNT") or 0)
        for number, (key, value) in enumerate(settings.items(), first):
            env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return replace(self._user, env={**env, "GIT_CONFIG_COUNT": str(first + len(settings))})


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
        return _filter_attributes(git, paths, "--cached")
