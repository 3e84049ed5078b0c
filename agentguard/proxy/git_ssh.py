"""Carries git's fetches and pushes between a sandbox and the user's ssh, which the daemon runs outside."""

import asyncio
import contextlib
import functools
import os
import re
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from typing import IO

import h11

from agentguard.credentials.redaction import start_of_prefix
from agentguard.policy import ssh
from agentguard.policy.pushes import Push
from agentguard.policy.ssh import Service, SshRepository
from agentguard.policy.verdicts import Verdict
from agentguard.protocol import git_ssh
from agentguard.proxy import git_push, limits, pktline
from agentguard.proxy.context import ProxyContext
from agentguard.proxy.http import forward
from agentguard.proxy.http.http1 import Http1Connection, lingering_close
from agentguard.proxy.http.messages import Request, RequestRejectedError, header
from agentguard.proxy.streams import Plain, Stream

# Runs ssh on a descriptor, which it owns, with a version of git's protocol. It returns why ssh ended.
RunSsh = Callable[[SshRepository, Service, int, int], Awaitable[str]]

_COMMAND = re.compile(r"(git-upload-pack|git-receive-pack) '((?:[^']|'\\['!]')*)'")
_GITS_OPTIONS = re.compile(r"(?:-o\0SendEnv=GIT_PROTOCOL\0)?(?:-[46]\0)?(?:-p\0([0-9]{1,5})\0)?")
_ONLY_GIT = "only git's fetch and push go over SSH"


def parse_arguments(arguments: Sequence[str]) -> tuple[SshRepository, Service | None]:
    """Parse the arguments that git gives ssh. The service is None for any other command. Raises ValueError."""
    if len(arguments) < 2 or not (options := _GITS_OPTIONS.fullmatch("".join(f"{one}\0" for one in arguments[:-2]))):
        raise ValueError(f"{_ONLY_GIT}, and these are not git's arguments")
    if not (command := _COMMAND.fullmatch(arguments[-1])):
        return ssh.parse_destination(arguments[-2], options[1], "?"), None
    repository = ssh.parse_destination(arguments[-2], options[1], re.sub(r"'\\(.)'", r"\1", command[2]))
    return repository, "git-upload-pack" if command[1] == "git-upload-pack" else "git-receive-pack"


class _UntilBoundary(Stream):
    """A stream whose incoming side ends at a boundary. An end without one means that the peer has left."""

    def __init__(self, inner: Stream, boundary: bytes) -> None:
        super().__init__(inner.turns)
        self._inner, self._boundary = inner, boundary
        self._held = b""
        self._ended = False

    async def _read(self) -> bytes:
        data = b""
        while not data and not self._ended:
            if not (more := await self._inner.read()):
                raise ConnectionResetError
            data, found, _ = (self._held + more).partition(self._boundary)
            self._ended, cut = bool(found), len(data) if found else start_of_prefix(data, self._boundary)
            data, self._held = data[:cut], data[cut:]
        return data

    async def gone(self) -> None:
        await self._inner.gone()

    async def write(self, data: bytes) -> None:
        await self._inner.write(data)

    async def end(self) -> None:
        await self._inner.end()

    def close(self) -> None:
        self._inner.close()


async def _copy_section(source: Stream, write: Callable[[bytes], Awaitable[None]], most: int) -> None:
    """Copy pkt-lines up to and with a flush-pkt, of at most `most` bytes in all."""
    while True:
        data, at, is_whole = await source.peek(4), 0, False
        if len(data := await source.peek(size := pktline.length(data[:4]))) < size:
            raise pktline.PktLineError("a line is cut short")
        while not is_whole and at + 4 <= len(data) and at + (size := pktline.length(data[at : at + 4])) <= len(data):
            at, is_whole = at + size, data[at : at + 4] == pktline.FLUSH
        if (most := most - at) < 0:
            raise pktline.PktLineError("it lists too much")
        source.unread((await source.read())[at:])
        await write(data[:at])
        if is_whole:
            return


def _writer(file: IO[bytes]) -> Callable[[bytes], Awaitable[None]]:
    async def write(data: bytes) -> None:
        file.write(data)

    return write


async def _copy_rest(source: Stream, out: IO[bytes], most: int) -> bool:
    """Copy a stream to its end, and tell whether the file has stayed within `most` bytes."""
    while out.tell() <= most and (data := await source.read()):
        out.write(data)
    return out.tell() <= most


class _SshRemote:
    """A Remote that is read by further runs of ssh."""

    def __init__(
        self, connect: Callable[[], contextlib.AbstractAsyncContextManager[Stream]], pushes: git_push.Pushes
    ) -> None:
        self._connect, self._pushes = connect, pushes

    @contextlib.asynccontextmanager
    async def _upload_pack(self, advertisement: IO[bytes]) -> AsyncIterator[Stream]:
        try:
            async with asyncio.timeout(limits.FETCH_SECONDS), self._connect() as server:
                await _copy_section(server, _writer(advertisement), self._pushes.most_bytes)
                advertisement.seek(0)
                yield server
        except (RequestRejectedError, pktline.PktLineError):
            raise ConnectionError from None

    async def tips(self) -> dict[str, str]:
        with self._pushes.temporary_file() as advertisement:
            async with self._upload_pack(advertisement) as server:
                await server.write(pktline.FLUSH)
                return await asyncio.to_thread(pktline.read_refs, advertisement)

    async def download(self, wants: Collection[str], haves: Collection[str], out: IO[bytes]) -> int:
        with self._pushes.temporary_file() as advertisement:
            async with self._upload_pack(advertisement) as server:
                await server.write(pktline.fetch_request(wants, haves))
                await _copy_rest(server, out, self._pushes.most_bytes)
        return pktline.start_of_pack(out)


class SshRelay:
    """Serves the program that stands in for ssh in one task."""

    def __init__(
        self, proxy_context: ProxyContext, pushes: git_push.Pushes, remotes: Sequence[str], run: RunSsh
    ) -> None:
        self._context, self._pushes, self._remotes, self._run = proxy_context, pushes, remotes, run
        self._places = asyncio.Semaphore(limits.SSH_SESSIONS)

    async def serve(self, connection: Http1Connection, request: Request) -> None:
        """Authorize one fetch or push and carry it, or raise RequestRejectedError."""
        if not isinstance(await connection.next_event(), h11.EndOfMessage):
            raise RequestRejectedError(400, "this request has no body.")
        arguments = [value.decode(errors="replace") for name, value in request.headers if name == b"Argument"]
        repository, service = await self._authorized(arguments, connection.stream)
        version = 2 if service == "git-upload-pack" and b"version=2" in header(request.headers, b"git-protocol") else 0
        async with self._places, self._connect(repository, service, version) as server:
            boundary = secrets.token_hex(16).encode()
            await connection.send(
                h11.Response(status_code=200, headers=[(b"Boundary", boundary), (b"Content-Length", b"0")])
            )
            client = _UntilBoundary(connection.raw(), git_ssh.BOUNDARY_START + boundary)
            if service == "git-upload-pack":
                return await forward.splice(client, server)
            try:
                await self._push(repository, client, server)
                said = b""
            except RequestRejectedError as rejection:
                said = pktline.line(f"\3{rejection.line}\n".encode())  # the side band for fatal errors
        return await lingering_close(client, said)

    async def _authorized(self, arguments: Sequence[str], client: Stream) -> tuple[SshRepository, Service]:
        proxy_context, authorizer = self._context, self._context.authorizer
        try:
            asked, service = parse_arguments(arguments)
        except ValueError as error:
            raise RequestRejectedError(403, f"ssh was refused: {error}.") from None
        target, patterns = asked.target, proxy_context.policy.network.ssh
        repository = ssh.find(asked, self._remotes, patterns) if service else None
        if not repository and proxy_context.rules.connection(target).action == "allow":
            raise RequestRejectedError(git_ssh.USE_SSH, f"the task may connect to {target} by itself.")
        if not service:
            raise authorizer.refuse(target, Verdict("deny", _ONLY_GIT), f"ssh {asked.destination} {arguments[-1]}")
        what = f"the {'fetch from' if service == 'git-upload-pack' else 'connection to push to'} {asked}"
        if proxy_context.rules.denies(target):
            raise authorizer.refuse(target, proxy_context.rules.connection(target), what)
        if not repository:
            reason = "it is no remote that goes over SSH, and network.ssh does not name it"
            raise authorizer.refuse(target, Verdict("deny", reason, f'add "{asked}" to network.ssh'), what)
        if record_replay := proxy_context.record_replay:
            record_replay.unread(target)
            if record_replay.offline:
                raise RequestRejectedError(502, "a replay has no network.")
        reason = "it is a remote of the repository" if ssh.find(asked, self._remotes, ()) else "network.ssh names it"
        await authorizer.settle(target, Verdict("allow", reason), client, what)
        return repository, service

    @contextlib.asynccontextmanager
    async def _connect(self, repository: SshRepository, service: Service, version: int) -> AsyncIterator[Stream]:
        """Have ssh run, and yield its standard streams once the service has spoken. Leaving the block ends ssh."""
        ours, theirs = socket.socketpair()
        carried = functools.partial(self._context.observer.carried, repository.target)
        with contextlib.closing(Plain(ours, self._context.turns, self._context.traffic, carried)) as server:

            async def run() -> str:
                with theirs:
                    fd = os.dup(theirs.fileno())
                return await self._run(repository, service, version, fd)

            running = asyncio.create_task(run())
            try:
                try:
                    async with asyncio.timeout(limits.SSH_LOGIN_SECONDS):
                        problem = "" if await server.peek(1) else await running
                except TimeoutError:
                    problem = f"there was no answer in {limits.SSH_LOGIN_SECONDS} seconds"
                if problem:
                    fix = f"The user can try it outside the task: git ls-remote {repository}"
                    raise RequestRejectedError(502, f"ssh to {repository.host} failed: {problem.rstrip('.')}. {fix}")
                yield server
            finally:
                running.cancel()
                await asyncio.gather(running, return_exceptions=True)
                theirs.close()

    async def _push(self, repository: SshRepository, client: Stream, server: Stream) -> None:
        """Pass the server's refs on, spool what git then sends, and let the server have it only if it may pass."""
        push = Push(repository.target, repository.path, ())
        try:
            await _copy_section(server, client.write, self._pushes.most_bytes)
        except pktline.PktLineError:
            return await client.write(await server.read())  # an error of the server's, which git shows
        async with self._pushes.spool() as spool:
            try:
                sent = await self._receive(client, spool)
            except pktline.PktLineError as error:
                verdict = Verdict("deny", f"it is not a push that can be read: {error}")
                raise self._context.authorizer.refuse(push.target, verdict, f"the push to {push.repository}") from None
            remote = _SshRemote(functools.partial(self._connect, repository, "git-upload-pack", 0), self._pushes)
            if sent.commands and (report := await self._pushes.refusal(push, spool, sent, remote, client)):
                await server.write(pktline.FLUSH)
                return await client.write(report)
            spool.seek(0)
            answering = asyncio.create_task(_pass_on(server, client))
            try:
                with contextlib.suppress(ConnectionError):  # a server that stops reading says why
                    while data := spool.read(limits.READ_BYTES):
                        await client.turns.take()
                        await server.write(data)
                    await server.end()
                return await answering
            finally:
                answering.cancel()

    async def _receive(self, client: Stream, spool: IO[bytes]) -> pktline.PushCommands:
        """Spool a push, and leave the file where its pack begins. git ends its output only after a pack."""
        await _copy_section(client, _writer(spool), limits.PUSH_COMMAND_BYTES)
        spool.seek(0)
        if re.search(rb"[\0 ]push-options", spool.read()):
            await _copy_section(client, _writer(spool), limits.PUSH_COMMAND_BYTES)
        spool.seek(0)
        sent, start, most = await asyncio.to_thread(pktline.read_commands, spool), spool.tell(), self._pushes.most_bytes
        spool.truncate()
        if any(one.new != pktline.ZERO for one in sent.commands) and not await _copy_rest(client, spool, most):
            while await client.read():  # git reads no answer until it has sent all
                pass
            raise RequestRejectedError(413, f"the push is over the limit of {most >> 20} MiB.")
        spool.seek(start)
        return sent


async def _pass_on(server: Stream, client: Stream) -> None:
    with contextlib.suppress(OSError):
        while data := await server.read():
            await client.write(data)
