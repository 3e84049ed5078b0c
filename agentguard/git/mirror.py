"""The daemon's mirror of a repository: packs of only what its refs reach, updated incrementally.

The mirror is a stack of layers. Each is the pack of what some tips reach beyond the layers below it. When a tip is no
longer reachable, say after `commit --amend` took a secret out, its layer and those above it are packed anew. A task's
history is hard links to the layers, so nothing that later happens to the mirror or the repository can take it away, or
add to it.
"""

import contextlib
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Collection, Mapping

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.git.command import Git, GitCommandError, lines, make_bare
from agentguard.git.repository import Repository, read_optional
from agentguard.util import atomic

FORMAT = 1

_MAX_LAYERS = 24
_UNUSED_SECONDS = 14 * 86400
# History older than this is seldom rewritten, so it gets the bottom layer to itself.
_SETTLED = "30 days ago"

_locks: dict[str, threading.Lock] = {}


class _Layer(msgspec.Struct):
    tips: frozenset[str]
    packs: list[str]


class _Manifest(msgspec.Struct):
    format: int = FORMAT
    shallow: str = ""
    tips: frozenset[str] = frozenset()  # what the layers were last checked against
    layers: list[_Layer] = []


def link_history(mirrors: str, repository: Repository, history: str) -> None:
    """Make `history` a bare repository with the user's refs and all that they reach."""
    link_objects(mirrors, repository, history)
    write_refs(history, repository.refs)


def link_objects(mirrors: str, repository: Repository, history: str) -> None:
    """Update the mirror, and add hard links to its packs to `history`."""
    directory = os.path.join(mirrors, hashlib.sha256(os.fsencode(repository.common_dir)).hexdigest()[:24])
    boundaries = {*repository.shallow.split(), *read_optional(os.path.join(history, "shallow")).split()}
    make_bare(history, {"shallow": lines(sorted(boundaries)).decode()})
    packs = os.path.join(history, "objects/pack")
    with _locks.setdefault(directory, threading.Lock()):
        for name in {name for layer in _update(directory, repository).layers for name in layer.packs}:
            for suffix in (".pack", ".idx"):
                link_or_copy(os.path.join(directory, name + suffix), os.path.join(packs, name + suffix))
        with contextlib.suppress(FileNotFoundError):
            os.utime(directory)
    if repository.partial:
        _complete_base(repository, packs)


def write_refs(history: str, refs: Mapping[str, str]) -> None:
    atomic.replace(os.path.join(history, "packed-refs"), lines(f"{oid} {name}" for name, oid in sorted(refs.items())))


def history_refs(history: str) -> dict[str, str]:
    rows = read_optional(os.path.join(history, "packed-refs")).split("\n")[:-1]
    return {name: oid for oid, name in (row.split(" ") for row in rows)}


def drop_unused(mirrors: str) -> None:
    """Delete the mirrors that have long been unused. Tasks keep their own hard links to the packs."""
    for entry in os.scandir(mirrors) if os.path.isdir(mirrors) else ():
        with _locks.setdefault(entry.path, threading.Lock()):
            if time.time() - os.stat(entry.path).st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(entry.path)


def link_or_copy(source: str, destination: str) -> None:
    """Hard-link a content-addressed file, or else copy it. An existing destination counts as success."""
    try:
        os.link(source, destination)
    except FileExistsError:
        pass
    except OSError:
        shutil.copyfile(source, f"{destination}.new")
        os.replace(f"{destination}.new", destination)


def _is_whole(pack: str) -> bool:
    """Check that a pack and its index end with the checksum that names them, as a truncated file does not."""
    for suffix, from_end in ((".pack", 20), (".idx", 40)):
        with open(pack + suffix, "rb", buffering=0) as file:
            file.seek(-from_end, os.SEEK_END)
            if not pack.endswith(file.read(20).hex()):
                return False
    return True


def _read(directory: str) -> _Manifest:
    """Read the mirror's manifest. If it or a pack is damaged, return an empty one, so that the mirror is rebuilt."""
    try:
        with open(os.path.join(directory, "manifest.json"), "rb") as file:
            manifest = msgspec.json.decode(file.read(), type=_Manifest)
        whole = all(_is_whole(os.path.join(directory, name)) for layer in manifest.layers for name in layer.packs)
    except (OSError, ValueError, msgspec.DecodeError):
        return _Manifest()
    return manifest if manifest.format == FORMAT and whole else _Manifest()


def _update(directory: str, repository: Repository) -> _Manifest:
    manifest, wanted = _read(directory), repository.tips
    if (manifest.tips, manifest.shallow) == (wanted, repository.shallow):
        return manifest
    os.makedirs(directory, exist_ok=True)
    layers = _still_reachable(manifest, repository) if manifest.shallow == repository.shallow else []
    if len(layers) >= _MAX_LAYERS:
        layers = layers[:1]
    if not layers and repository.base:
        settled = repository.git.run("rev-list", "-n1", "--first-parent", f"--before={_SETTLED}", repository.base)
        layers = [_pack(directory, repository, {settled}, ())] if settled else []
    below = {tip for layer in layers for tip in layer.tips}
    if wanted - below:
        layers.append(_pack(directory, repository, wanted - below, below))

    manifest = _Manifest(FORMAT, repository.shallow, wanted, layers)
    atomic.replace(os.path.join(directory, "manifest.json"), msgspec.json.encode(manifest))
    used = {"manifest", *(name for layer in layers for name in layer.packs)}
    for name in os.listdir(directory):
        if name.partition(".")[0] not in used:
            os.unlink(os.path.join(directory, name))
    return manifest


def _still_reachable(manifest: _Manifest, repository: Repository) -> list[_Layer]:
    """Return the layers below the first one that holds an object which no ref reaches any more."""
    moved = {tip for layer in manifest.layers for tip in layer.tips} - repository.tips
    if not moved:
        return list(manifest.layers)
    git = repository.git
    commits = {oid for oid, kind in git.types(moved).items() if kind == "commit"}
    outside = git.run("rev-list", "--stdin", stdin=lines([*commits, *(f"^{tip}" for tip in repository.tips)]))
    lost = (moved - commits) | set(outside.split())
    count = next((index for index, layer in enumerate(manifest.layers) if layer.tips & lost), None)
    return manifest.layers[:count]


def _pack(directory: str, repository: Repository, tips: Collection[str], below: Collection[str]) -> _Layer:
    git, revisions = repository.git, lines([*tips, *(f"^{tip}" for tip in below)])
    if not repository.partial:
        return _Layer(frozenset(tips), write_pack(directory, git, ("--revs",), revisions))
    # Only rev-list can pass over missing trees.
    present = git.run("rev-list", "--objects", "--missing=allow-any", "--stdin", stdin=revisions)
    return _Layer(frozenset(tips), write_pack(directory, git, (), lines([present] if present else [])))


def write_pack(directory: str, source: Git, options: tuple[str, ...], stdin: bytes) -> list[str]:
    """Write a pack and its index with `git pack-objects`. Return its name in a list, which is empty for no objects."""
    # Given a file name, pack-objects would keep its temporary files in the user's repository.
    incoming = os.path.join(directory, f"incoming-{os.urandom(4).hex()}")
    try:
        with open(f"{incoming}.pack", "wb") as file:
            command = ("pack-objects", "--stdout", "--quiet", "--delta-base-offset", "--non-empty", *options)
            source.run(*command, stdin=stdin, stdout=file)
        if not os.path.getsize(file.name):
            return []
        name = "pack-" + source.own(directory).run("index-pack", "--no-rev-index", file.name)
        for suffix in (".pack", ".idx"):
            os.replace(incoming + suffix, os.path.join(directory, name + suffix))
        return [name]
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{incoming}.pack")


def _complete_base(repository: Repository, packs: str) -> None:
    """Pack all of a partial clone's base commit, and mark the packs as promisor packs for the older files it lacks.

    Where the clone lacks some of the base too, as a sparse one does, git fetches that into it first.
    """
    if base := repository.base:
        try:
            listing = repository.git.run("ls-tree", "-r", "-t", "-z", base).split("\0")[:-1]
            objects = [oid for _, kind, oid, *_ in map(str.split, listing) if kind != "commit"]
            write_pack(
                packs, repository.git, (), lines([repository.git.run("rev-parse", f"{base}^{{tree}}"), *objects])
            )
        except GitCommandError as failure:
            raise AgentGuardError(
                f"this partial clone lacks files of the base commit, and git cannot fetch them:\n{failure.said}",
                "Connect to its remote, and run again.",
            ) from None
    for name in os.listdir(packs):
        if name.endswith(".pack"):
            with open(os.path.join(packs, name.removesuffix(".pack") + ".promisor"), "wb"):
                pass
