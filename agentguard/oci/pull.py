"""The program behind `image pull`. It fetches and checks an image's blobs, and never looks into a layer."""

import asyncio
import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.oci import manifests
from agentguard.oci.client import RegistryClient
from agentguard.oci.manifests import Descriptor, Manifest
from agentguard.oci.transport import TransferError
from agentguard.policy.image_reference import DIGEST, Reference
from agentguard.policy.schema import NetworkPolicy
from agentguard.protocol import frames
from agentguard.sandbox.images.store import ImageStore
from agentguard.sandbox.images.unpack_messages import BAD_IMAGE_FIX
from agentguard.util import statvfs

_T = TypeVar("_T")
_AT_ONCE = 3
_RETRY_SECONDS = (0.2, 2)
_MAX_INDEXES = 3  # within one another
_PROGRESS_SECONDS = 0.25


class PullRequest(msgspec.Struct, kw_only=True):
    """What the daemon tells this process."""

    reference: str
    data_dir: str
    scratch: str  # for blobs that are not complete
    cwd: str
    env: dict[str, str]  # the caller's
    network: NetworkPolicy
    max_bytes: int


class PullResult(msgspec.Struct, kw_only=True):
    """An image whose blobs are in the store. Only `digest` is set if the store has it unpacked."""

    digest: str  # of its manifest
    env: dict[str, str] = {}
    labels: dict[str, str] = {}
    blobs: tuple[str, ...] = ()  # the config's digest, and the layers'
    layers: list[tuple[str, str]] = []  # each blob's digest, and the one that it must have when it is decompressed


def main() -> int:
    """Read a PullRequest from stdin, a socket. Send progress, and then a PullResult or an error."""
    with contextlib.suppress(ConnectionError, EOFError):  # the daemon no longer wants it
        link = frames.BlockingChannel(0)
        request = msgspec.convert(link.receive_message(), PullRequest)
        try:
            os.chdir(request.cwd)
            link.send_message(event="result", value=msgspec.to_builtins(asyncio.run(_pull(request, link))))
        except AgentGuardError as failure:
            link.send_message(**failure.to_message())
        except OSError as error:
            problem = AgentGuardError(f"cannot store the image: {error}.", "Check that the disk has room.")
            link.send_message(**problem.to_message())
    return 0


async def _pull(request: PullRequest, link: frames.BlockingChannel) -> PullResult:
    asyncio.get_running_loop().add_reader(link.fd, os._exit, 0)  # the daemon has hung up, and deletes what is partial
    return await _Pull(request, link).run()


async def _retried(attempt: Callable[[], Awaitable[_T]]) -> _T:
    for seconds in _RETRY_SECONDS:
        with contextlib.suppress(TransferError):
            return await attempt()
        await asyncio.sleep(seconds)
    return await attempt()


class _Pull:
    def __init__(self, request: PullRequest, link: frames.BlockingChannel) -> None:
        self._request, self._link = request, link
        self._reference, self._store = Reference.parse(request.reference), ImageStore(request.data_dir)
        self._client = RegistryClient(self._reference, request.network, request.env)
        self._platform = manifests.platform_of(os.uname().machine)
        self._received: dict[str, int] = {}
        self._total, self._told = 0, 0.0
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def run(self) -> PullResult:
        await self._client.choose_scheme()
        digest, manifest = await _retried(self._image_manifest)
        if self._store.get(digest):
            return PullResult(digest=digest)
        described, layers = manifests.blobs(manifest)
        if (size := sum(one.size for one in layers)) > self._request.max_bytes:
            raise AgentGuardError(
                f"the image's layers have {size >> 20} MiB, which is over images.max_size.",
                "Raise that in your config.",
            )
        await self._fetch_all([described], "the config")
        with open(self._store.blob(described.digest), "rb") as file:
            config = manifests.parse_config(file.read(), len(layers), self._platform)
        await self._fetch_all(layers, "a layer", shows_progress=True)
        pairs = list(zip((one.digest for one in layers), config.rootfs.diff_ids or (), strict=True))
        blobs = tuple(one.digest for one in (described, *layers))
        return PullResult(digest=digest, env=config.env, labels=config.labels, blobs=blobs, layers=pairs)

    async def _image_manifest(self) -> tuple[str, Manifest]:
        """Follow the reference through any indexes. Return the manifest for this platform, and its digest."""
        name, size = self._reference.digest or self._reference.tag, None
        for _ in range(_MAX_INDEXES + 1):
            async with self._client.get(f"manifests/{name}", manifests.ACCEPT) as answer:
                content = await answer.read(manifests.MAX_MANIFEST_BYTES)
            manifest = manifests.parse(content)
            for claimed in filter(DIGEST.fullmatch, (name, *answer.headers("docker-content-digest"))):
                manifests.verify(content, claimed, "the manifest")
            if size not in (None, len(content)):
                raise _wrong_size("the manifest", size)
            if manifest.manifests is None:
                return manifests.digest_of(content), manifest
            chosen = manifests.choose(manifest.manifests, self._platform)
            name, size = chosen.digest, chosen.size
        raise AgentGuardError(f"the image has more than {_MAX_INDEXES} indexes within one another.", BAD_IMAGE_FIX)

    async def _fetch_all(self, blobs: list[Descriptor], what: str, *, shows_progress: bool = False) -> None:
        missing = {(one.digest, one.size): one for one in blobs if not self._has(one)}.values()
        if (size := sum(one.size for one in missing)) > statvfs.free_bytes(self._request.scratch):
            raise AgentGuardError(f"the disk has no room for the image's {size >> 20} MiB.", "Try `agentguard gc`.")
        self._received, self._total = {}, size * shows_progress

        async def fetch(blob: Descriptor) -> None:
            async with self._turns:
                await _retried(lambda: self._fetch(blob, what))

        await asyncio.gather(*map(fetch, missing))

    def _has(self, blob: Descriptor) -> bool:
        algorithm = blob.digest.partition(":")[0]
        with contextlib.suppress(FileNotFoundError), open(self._store.blob(blob.digest), "rb") as file:
            found = f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"
            return (found, file.tell()) == (blob.digest, blob.size)
        return False

    async def _fetch(self, blob: Descriptor, what: str) -> None:
        hashed = hashlib.new(algorithm := blob.digest.partition(":")[0])
        with tempfile.NamedTemporaryFile(dir=self._request.scratch) as file:
            async with self._client.get(f"blobs/{blob.digest}") as answer:
                async for piece in answer.pieces():
                    if file.tell() + len(piece) > blob.size:
                        raise _wrong_size(what, blob.size)
                    file.write(piece)
                    hashed.update(piece)
                    self._tell(blob.digest, file.tell())
            if (found := f"{algorithm}:{hashed.hexdigest()}") != blob.digest:
                raise manifests.wrong_digest(what, blob.digest, found)
            if file.tell() != blob.size:
                raise _wrong_size(what, blob.size)
            file.flush()
            os.link(file.name, complete := f"{file.name}.complete")
            os.replace(complete, self._store.blob(blob.digest))

    def _tell(self, digest: str, received: int) -> None:
        self._received[digest] = received
        done = sum(self._received.values())
        if self._total and (done == self._total or time.monotonic() > self._told + _PROGRESS_SECONDS):
            self._told = time.monotonic()
            self._link.send_message(event="progress", step="downloading", done=done, total=self._total)


def _wrong_size(what: str, size: int | None) -> AgentGuardError:
    return AgentGuardError(f"{what} has the wrong size for its digest: it should have {size} bytes.", BAD_IMAGE_FIX)
