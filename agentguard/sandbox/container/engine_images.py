"""Makes the engine's images, each once: a task's root, and on top of it a layer with our Python and our links.

They are made of tar archives alone, so none has a volume, a health check, an entry point or a variable.
"""

import asyncio
import contextlib
import functools
import hashlib
import io
import os
import stat
import tarfile
from collections.abc import Iterable
from typing import BinaryIO

from agentguard.errors import AgentGuardError
from agentguard.sandbox.container import arguments, layout
from agentguard.sandbox.container.arguments import OWNER_LABEL, PLACE, RUNTIME
from agentguard.sandbox.container.engine import SLOW_SECONDS, Engine, EngineError
from agentguard.sandbox.jail.child import seccomp
from agentguard.sandbox.mounts import image_root
from agentguard.sandbox.mounts.path_resolver import ancestors
from agentguard.sandbox.spec import ImageRoot, Mount, MountKind
from agentguard.sandbox.transport import walk

_REPOSITORY = "localhost/agentguard"


@functools.cache
def _filters() -> dict[str, bytes]:
    """Return the jail's seccomp filters by file name. Podman's service could not read a profile of this machine's."""
    filters = seccomp.SeccompFilters()
    return {"pinning": filters.pinning, **{f"all.{number}": one for number, one in enumerate(filters.unwatched)}}


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def root_name(owner: str, digest: str) -> str:
    return f"{_REPOSITORY}:root-{_digest(owner, digest)}"


class EngineImage:
    """The image that a container runs from."""

    def __init__(self, owner: str, root: ImageRoot | None, entries: Iterable[Mount], runtime: str) -> None:
        """`runtime` is the Python bundle's directory, whose name changes with its content. This blocks."""
        self._owner, self._root, self._entries, self._runtime = owner, root, sorted(entries), runtime
        parts = root and root.digest, self._entries, os.path.basename(runtime), _filters(), arguments.user()
        self.name = f"{_REPOSITORY}:task-{_digest(owner, *parts)}"

    async def provide(self, engine: Engine, lock: asyncio.Lock) -> None:
        """Bring the image into the engine, unless it is there. `lock` is held while one is made."""
        client, label = engine.client, f"--change=LABEL {OWNER_LABEL}={self._owner}"
        if self.name in await listed(engine, self._owner):
            return
        async with lock:
            if self.name in (present := await listed(engine, self._owner)):
                return
            run = functools.partial(client.run, purpose="make the task's image", timeout=SLOW_SECONDS)
            if not self._root:
                await run("import", label, "-", self.name, write=self._write_layer)
                return
            if (base := root_name(self._owner, self._root.digest)) not in present:
                await run("import", label, "-", base, write=functools.partial(_write_root, self._root.root))
            # This container is never started.
            scratch = f"agentguard-image-{os.urandom(8).hex()}"
            try:
                await run("create", f"--name={scratch}", *arguments.without_defaults(engine), base, "/none")
                await run(
                    "cp", *["--archive=false"] * engine.is_podman_client, "-", f"{scratch}:/", write=self._write_layer
                )
                await run("commit", label, scratch, self.name)
            finally:
                with contextlib.suppress(EngineError):  # `gc` finds it by the label that it has from its image
                    await client.run("rm", "--force", scratch, purpose="remove a container")

    def _write_layer(self, output: BinaryIO) -> None:
        with tarfile.open(fileobj=output, mode="w|") as archive:
            layer = _Layer(archive, self._root.root if self._root else None)
            for entry in self._entries:
                if entry.kind == MountKind.SYMLINK:
                    layer.add(entry.path, tarfile.SYMTYPE, target=entry.source)
                else:
                    layer.add(entry.path, tarfile.REGTYPE, os.fsencode(entry.source))
            for name, program in _filters().items():
                layer.add(f"{PLACE}/seccomp/{name}", tarfile.REGTYPE, program)
            for name in layout.VOLUMES:  # a new volume takes the owner of its first mount point
                layer.add(f"{PLACE}/volumes/{name}", tarfile.DIRTYPE, owner=arguments.user())
            _add_tree(archive, self._runtime, RUNTIME[1:])


class _Layer:
    """An archive that is unpacked over a root, and leaves that root's directories and links as they are."""

    def __init__(self, archive: tarfile.TarFile, root: str | None) -> None:
        self._archive, self._root = archive, root
        self._made: set[str] = set()

    def _in_root(self, path: str) -> tuple[str, int]:
        return image_root.resolve(self._root, path) if self._root else (path, 0)

    def add(
        self, path: str, kind: bytes, content: bytes = b"", *, target: str = "", owner: tuple[int, int] = (0, 0)
    ) -> None:
        folder, name = os.path.split(path)
        path = os.path.join(self._in_root(folder)[0], name)
        real, mode = self._in_root(path)
        if real == path and stat.S_ISDIR(mode):
            raise AgentGuardError(
                f"the task needs {path}, where its image has a directory, which a container cannot replace.",
                "Show it at another path, or use another back end.",
            )
        if (above := ancestors(path)) and above[0] not in self._made and not self._in_root(above[0])[1]:
            self.add(above[0], tarfile.DIRTYPE)
        member = tarfile.TarInfo(path[1:])
        member.type, member.size, member.linkname, (member.uid, member.gid) = kind, len(content), target, owner
        member.mode = 0o644 if kind == tarfile.REGTYPE else 0o755
        self._archive.addfile(member, io.BytesIO(content))
        self._made.add(path)


def _write_root(root: str, output: BinaryIO) -> None:
    with tarfile.open(fileobj=output, mode="w|", copybufsize=1024 * 1024) as archive:  # type: ignore[call-overload]
        _add_tree(archive, root, ".")


def _add_tree(archive: tarfile.TarFile, source: str, name: str) -> None:
    """Add a tree as root's, readable by all and never setuid. Follow no link."""
    for item in walk.walk(source, name):
        member = archive.gettarinfo(item.source, os.path.normpath(item.name))
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", int(member.mtime)
        member.mode = 0o755 if member.isdir() or member.mode & 0o111 else 0o644
        with open(item.source, "rb") if member.isreg() else contextlib.nullcontext() as content:
            archive.addfile(member, content)


async def listed(engine: Engine, owner: str) -> set[str]:
    """Return the names of this installation's images on an engine."""
    words = "images", f"--filter=label={OWNER_LABEL}={owner}", "--format={{.Repository}}:{{.Tag}}"
    said = await engine.client.run(*words, purpose="list images")
    return {name for name in said.split() if name.startswith(f"{_REPOSITORY}:")}
