"""The daemon's mirror of a repository: only what its refs reach, kept up to date by the difference.

The mirror is a stack of layers. Each is the pack of what some tips reach beyond the layers below it. When
a tip is no longer reachable, say after `commit --amend` took a secret out, its layer and those above
it are packed anew. A task's history is hard links to the layers, so nothing that later happens to the
mirror or the repository can take it away, or add to it.
"""

import hashlib
import os
import shutil
import threading
from collections.abc import Collection

import msgspec

from agentguard.workspace.git import lines, make_bare
from agentguard.workspace.repository import Repository

FORMAT = 1

_MAX_LAYERS = 24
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


def lend_history(mirrors: str, repository: Repository, history: str) -> None:
    """Make `history` a bare repository with the user's refs and all that they reach."""
    directory = os.path.join(mirrors, hashlib.sha256(os.fsencode(repository.common_dir)).hexdigest()[:24])
    refs = "".join(f"{oid} {name}\n" for name, oid in sorted(repository.refs.items()))
    make_bare(history, {"packed-refs": refs, **({"shallow": repository.shallow} if repository.shallow else {})})
    packs = os.path.join(history, "objects/pack")
    with _locks.setdefault(directory, threading.Lock()):
        for name in {name for layer in _update(directory, repository).layers for name in layer.packs}:
            for suffix in (".pack", ".idx"):
                _link(os.path.join(directory, name + suffix), os.path.join(packs, name + suffix))
    if repository.partial:
        _complete_base(repository, packs)


def _link(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)


def _read(directory: str) -> _Manifest:
    """The mirror is a cache: one that cannot be read is made again."""
    try:
        with open(os.path.join(directory, "manifest.json"), "rb") as file:
            manifest = msgspec.json.decode(file.read(), type=_Manifest)
        files = set(os.listdir(directory))
    except (OSError, msgspec.DecodeError):
        return _Manifest()
    whole = all({f"{name}.pack", f"{name}.idx"} <= files for layer in manifest.layers for name in layer.packs)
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
    with open(os.path.join(directory, "manifest.new"), "wb") as file:
        file.write(msgspec.json.encode(manifest))
    os.replace(file.name, os.path.join(directory, "manifest.json"))
    used = {"manifest", *(name for layer in layers for name in layer.packs)}
    for name in os.listdir(directory):
        if name.partition(".")[0] not in used:
            os.unlink(os.path.join(directory, name))
    return manifest


def _still_reachable(manifest: _Manifest, repository: Repository) -> list[_Layer]:
    """The layers below the first one that holds something which no ref reaches any more."""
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
    revisions = lines([*tips, *(f"^{tip}" for tip in below)])
    if not repository.partial:
        return _Layer(frozenset(tips), _write_pack(directory, repository, ("--revs",), revisions))
    # Only rev-list can pass over missing trees.
    present = repository.git.run("rev-list", "--objects", "--missing=allow-any", "--stdin", stdin=revisions)
    return _Layer(frozenset(tips), _write_pack(directory, repository, (), lines([present] if present else [])))


def _write_pack(directory: str, repository: Repository, options: tuple[str, ...], stdin: bytes) -> list[str]:
    # Given a file name, pack-objects would keep its temporary files in the user's repository.
    incoming = os.path.join(directory, "incoming")
    with open(f"{incoming}.pack", "wb") as file:
        command = ("pack-objects", "--stdout", "--quiet", "--delta-base-offset", "--non-empty", *options)
        repository.git.run(*command, stdin=stdin, stdout=file)
    if not os.path.getsize(f"{incoming}.pack"):
        os.unlink(f"{incoming}.pack")
        return []
    name = "pack-" + repository.git.own(directory).run("index-pack", f"{incoming}.pack")
    for suffix in (".pack", ".idx"):
        os.replace(incoming + suffix, os.path.join(directory, name + suffix))
    return [name]


def _complete_base(repository: Repository, packs: str) -> None:
    """A partial clone lacks old files. The task gets all of its base, and git's promise of the rest."""
    if repository.base:
        listing = repository.git.run("ls-tree", "-r", "-t", "-z", repository.base).split("\0")[:-1]
        objects = [oid for _, kind, oid, *_ in map(str.split, listing) if kind != "commit"]
        tree = repository.git.run("rev-parse", f"{repository.base}^{{tree}}")
        _write_pack(packs, repository, (), lines([tree, *objects]))
    for name in os.listdir(packs):
        if name.endswith(".pack"):
            with open(os.path.join(packs, name.removesuffix(".pack") + ".promisor"), "wb"):
                pass
