"""Process 1 of the jail that unpacks an image. It sees only its sources and the new root, and has no network.

All that it needs is imported before the jail is made, which has no Python to import from.
"""

import contextlib
import hashlib
import os
import resource
import stat
import time

import msgspec

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.guest import fsutil
from agentguard.protocol import frames
from agentguard.sandbox import syscalls
from agentguard.sandbox.images import archives, tree
from agentguard.sandbox.images.archives import DirectoryStream, TarStream
from agentguard.sandbox.images.tree import RootTree, UnsafeMemberError
from agentguard.sandbox.images.unpack_messages import (
    BAD_IMAGE_FIX,
    ROOT,
    UnpackFailure,
    UnpackProgress,
    UnpackRequest,
    UnpackResult,
    UnpackSource,
)

BEYOND_RATIO_BYTES = 256 << 20  # what all layers together may unpack to, beyond max_ratio times their own size
MEMBER_BYTES = 4096  # what each member counts for besides its content: a block of the disk

_MEMORY_BYTES = 2 << 30
_PROGRESS_SECONDS = 0.25


def serve(channel_fd: int) -> None:
    link = frames.BlockingChannel(channel_fd)
    with contextlib.suppress(ValueError):  # it is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    request = msgspec.convert(link.receive_message(), UnpackRequest)
    outcome: UnpackResult | UnpackFailure
    try:
        outcome = Unpacking(ROOT, request, link).run()
        syscalls.syncfs(os.open(ROOT, os.O_RDONLY))
    except AgentGuardError as failure:
        outcome = UnpackFailure(failure.message, failure.fix)
    link.send_message(**msgspec.to_builtins(outcome))


class Unpacking:
    """One request, with the counts that its limits apply to."""

    def __init__(self, root: str, request: UnpackRequest, link: frames.BlockingChannel | None = None) -> None:
        self._root, self._request, self._link = root, request, link
        self._tree = RootTree(root, climbing_links=not any(one.diff_id for one in request.sources))
        self._files = self._bytes = self._skipped = 0
        self._spare = BEYOND_RATIO_BYTES
        self._total = sum(os.path.getsize(one.path) for one in request.sources if os.path.isfile(one.path))
        self._done, self._told = 0, 0.0

    def run(self) -> UnpackResult:
        sources, digest = self._request.sources, ""
        for number, source in enumerate(sources, 1):
            what = f"layer {number} of {len(sources)}" if source.diff_id else "the root"
            fix = BAD_IMAGE_FIX if source.diff_id else "Name a directory, or a tarball as `docker export` writes it."
            self._tree.begin_layer()
            try:
                digest = self._copy(source) if os.path.isdir(source.path) else self._extract(source)
            except UnsafeMemberError as error:
                raise AgentGuardError(f"{what} is refused: {error}.", fix) from None
            except (*archives.DAMAGED, ValueError, OverflowError, MemoryError) as error:
                raise AgentGuardError(f"cannot read {what} as a tarball: {str(error)[:200]}.", fix) from None
            except OSError as error:
                why = error.strerror or str(error)[:200]
                raise AgentGuardError(f"cannot unpack {what}: {why}.", "Check that the disk has room.") from None
            if source.diff_id not in (None, digest):
                raise AgentGuardError(f"{what} unpacks to the wrong digest: {digest}, and not {source.diff_id}.", fix)
        digest = digest if sources else self._make_safe()
        self._tell(self._total, now=True)
        return UnpackResult(digest, self._bytes - self._files * MEMBER_BYTES, self._skipped)

    def _copy(self, source: UnpackSource) -> str:
        stream = DirectoryStream(source.path, source.without)
        for member, content in stream:
            self._count(member.size)
            self._add(source, (member, content))
        self._skipped += stream.unreadable
        return stream.digest()

    def _extract(self, source: UnpackSource) -> str:
        size, before = os.path.getsize(source.path), self._bytes
        own = size * self._request.max_ratio if source.diff_id else self._request.max_bytes

        def check(unpacked: int) -> None:
            if unpacked > own + self._spare:
                raise AgentGuardError(
                    f"a layer of {size} bytes unpacks to over {self._request.max_ratio} times that, as a bomb does.",
                    "If you trust the image, raise images.max_ratio in your config.",
                )
            self._check_size(unpacked)
            self._tell(self._done + file.tell())

        with open(source.path, "rb") as file:
            stream = TarStream(file, (source.diff_id or "sha256").partition(":")[0], check)
            for member, content in stream:
                check(self._bytes - before + member.size)  # by its header, before any of it is written
                self._count(member.size)
                self._add(source, (member, content))
            digest = stream.digest()
        self._spare -= max(self._bytes - before - own, 0)
        self._done += size
        return digest

    def _add(self, source: UnpackSource, member: archives.Member) -> None:
        try:
            if not any(paths.is_within(tree.clean(member[0].name), path) for path in source.without):
                self._tree.add(*member)
        except UnsafeMemberError as error:
            if source.diff_id:
                raise UnsafeMemberError(f"{member[0].name[:100]!r} {error}") from None
            self._skipped += 1

    def _count(self, size: int) -> None:
        self._files, self._bytes = self._files + 1, self._bytes + size + MEMBER_BYTES
        if self._files > self._request.max_files:
            raise AgentGuardError(
                f"the image has more than {self._request.max_files} files, which is over images.max_files.",
                "If you trust it, raise that in your config.",
            )
        self._check_size(self._bytes)

    def _check_size(self, size: int) -> None:
        if size > self._request.max_bytes:
            raise AgentGuardError(
                f"the image unpacks to more than {self._request.max_bytes >> 20} MiB, which is over images.max_size.",
                "If you trust it, raise that in your config.",
            )
        if size > self._request.free_bytes:
            raise AgentGuardError("the disk has no room for the unpacked image.", "Try `agentguard gc`.")

    def _make_safe(self) -> str:
        """Give a built root the modes and the kinds of files that an unpacked one has. Return a digest of it."""
        hashed, seen = hashlib.sha256(), set()
        os.chmod(self._root, 0o755)
        for folder, folders, files in fsutil.walk(self._root):
            for path in (f"{folder}/{name}" for name in sorted(folders + files)):
                if len(os.fsencode(path)) > len(self._root) + tree.MAX_PATH:
                    raise AgentGuardError(f"the build made a path of more than {tree.MAX_PATH} bytes.")
                status = os.lstat(path)
                self._count(status.st_size if stat.S_ISREG(status.st_mode) and status.st_ino not in seen else 0)
                seen.add(status.st_ino)
                if stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode):
                    os.chmod(path, tree.safe_mode(status.st_mode, directory=stat.S_ISDIR(status.st_mode)))
                elif not stat.S_ISLNK(status.st_mode):
                    os.unlink(path)
                hashed.update(ascii((path, status.st_mode, status.st_size, status.st_ctime_ns)).encode())
        return f"sha256:{hashed.hexdigest()}"

    def _tell(self, done: int, *, now: bool = False) -> None:
        if self._link and self._total and (now or time.monotonic() > self._told + _PROGRESS_SECONDS):
            self._told = time.monotonic()
            self._link.send_message(**msgspec.to_builtins(UnpackProgress(done, self._total)))
