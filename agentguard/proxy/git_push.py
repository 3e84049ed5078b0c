"""Checks a git push: spools it to disk, then checks its refs by the policy and its pack at the gate."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Collection, Sequence
from typing import IO, NamedTuple, Protocol

from agentguard.credentials import injection
from agentguard.errors import AgentGuardError
from agentguard.policy import pushes, requests
from agentguard.policy.pushes import Push, Update
from agentguard.policy.values import size
from agentguard.policy.verdicts import Verdict
from agentguard.proxy import limits, pktline
from agentguard.proxy.authorizer import ConnectionRefusal, Waiting
from agentguard.proxy.context import ProxyContext
from agentguard.proxy.http.body import Body
from agentguard.proxy.http.messages import Client, RequestRejectedError, header, printable
from agentguard.proxy.http.request_validation import RequestHead
from agentguard.proxy.pktline import RefCommand
from agentguard.util.wording import first_few

_SERVICE = "/git-receive-pack"
_MAX_LISTED = 20


def is_push(head: RequestHead) -> bool:
    """Tell whether any server might treat a request as a git push."""
    if not head.has_body:
        return False
    request = head.request
    named = "receive-pack" in requests.loosest(request.path).rpartition("/")[2] or _SERVICE[1:] in request.query.lower()
    return named or b"receive-pack" in header(head.headers, b"content-type")


def _most_bytes(proxy_context: ProxyContext) -> int:
    """Return the size limit of one push, so that all spooled pushes together stay within the task's disk limit."""
    return min(limits.PUSH_BYTES, size(proxy_context.policy.limits.disk) // limits.PUSHES)


class Remote(Protocol):
    """The repository that is pushed to. Its methods raise OSError."""

    async def tips(self) -> dict[str, str]:
        """Return the object ids of the remote's HEAD and branches."""

    async def download(self, wants: Collection[str], haves: Collection[str], out: IO[bytes]) -> int:
        """Fetch a pack into `out`, and return the offset at which it begins."""


class _HttpRemote:
    """A Remote that is read with the push's own credentials."""

    def __init__(self, proxy_context: ProxyContext, head: RequestHead, directory: str) -> None:
        self._context = proxy_context
        self._request = head.request
        self._directory = directory
        self._headers = [one for one in head.headers if one[0].lower() in (*injection.HEADERS, b"user-agent")]

    async def _fetch(self, path: str, body: bytes | None, out: IO[bytes]) -> None:
        request = self._request
        headers = self._headers + [(b"Content-Type", b"application/x-git-upload-pack-request")] * bool(body)
        path, most = request.path.removesuffix(_SERVICE) + path, _most_bytes(self._context)
        if await self._context.fetch(request.target, request.tls, path, headers, body, out, most) != 200:
            raise ConnectionError
        out.seek(0)

    async def tips(self) -> dict[str, str]:
        with tempfile.TemporaryFile(dir=self._directory) as out:
            await self._fetch("/info/refs?service=git-upload-pack", None, out)
            try:
                return await asyncio.to_thread(pktline.read_tips, out)
            except pktline.PktLineError:
                raise ConnectionError from None

    async def download(self, wants: Collection[str], haves: Collection[str], out: IO[bytes]) -> int:
        await self._fetch("/git-upload-pack", pktline.fetch_request(wants, haves), out)
        return pktline.start_of_pack(out)


class PushFindings(NamedTuple):
    """The ref updates that a push makes, and its held paths, each with the reason."""

    updates: list[Update]
    held: dict[str, str]


class Inspector(Protocol):
    """Checks the pack of a push at the gate."""

    async def __call__(
        self, body: IO[bytes], start: int, commands: Sequence[RefCommand], remote: Remote
    ) -> PushFindings:
        """Inspect the pack at offset `start` of `body`. Raises AgentGuardError if it cannot be judged."""


class Pushes:
    """Spools and authorizes one task's git pushes, a limited number at once."""

    def __init__(self, proxy_context: ProxyContext, inspect: Inspector, directory: str) -> None:
        self._context = proxy_context
        self._inspect = inspect
        self._directory = directory
        self._places = asyncio.Semaphore(limits.PUSHES)

    @property
    def most_bytes(self) -> int:
        return _most_bytes(self._context)

    def temporary_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._directory)

    @contextlib.asynccontextmanager
    async def spool(self) -> AsyncIterator[IO[bytes]]:
        """Wait for a push's turn, and yield the file in which it is to wait."""
        async with self._places:
            with self.temporary_file() as file:
                yield file

    @contextlib.asynccontextmanager
    async def judged(self, head: RequestHead, body: Body, client: Client) -> AsyncIterator[bool]:
        """Spool and check a push, and yield whether to forward it. If not, the client has been sent the refusal."""
        request = head.request
        plain = request.path.endswith(_SERVICE) and requests.loosest(request.path) == request.path.lower()
        if not plain or request.query or request.methods != ("POST",) or header(head.headers, b"content-encoding"):
            raise self._refuse(head, "it looks like a push, but is not one as git sends it")
        async with self.spool() as body.kept:
            if not await body.gather(most := self.most_bytes):
                raise RequestRejectedError(413, f"the push is over the limit of {most >> 20} MiB.")
            yield await self._may_pass(head, body.kept, client)

    def _refuse(self, head: RequestHead, reason: str) -> ConnectionRefusal:
        return self._context.authorizer.refuse(head.request.target, Verdict("deny", reason), str(head.request))

    async def _may_pass(self, head: RequestHead, body: IO[bytes], client: Client) -> bool:
        try:
            sent = await asyncio.to_thread(pktline.read_commands, body)
        except pktline.PktLineError as error:
            raise self._refuse(head, f"it is not a push that can be read: {error}") from None
        if not sent.commands:
            if body.read(1):
                raise self._refuse(head, "it is a push that names no ref")
            return True  # git probes its credentials this way before it sends a large pack
        push = Push(head.request.target, head.request.path.removesuffix(_SERVICE), ())
        if report := await self.refusal(push, body, sent, _HttpRemote(self._context, head, self._directory), client):
            await client.answer(b"application/x-git-receive-pack-result", report)
        return not report

    async def refusal(
        self, push: Push, body: IO[bytes], sent: pktline.PushCommands, remote: Remote, client: Waiting
    ) -> bytes | None:
        """Check a push whose pack begins at the position of `body`. Return git's report if it is refused.

        Raises ConnectionRefusal if the client has not asked for a report.
        """
        push, held = push._replace(options=sent.options), []
        try:
            found = await self._inspect(body, body.tell(), sent.commands, remote)
            verdict = pushes.decide(self._context.policy.network.push, push._replace(updates=found.updates))
            if held := [f"{path}: {why}" for path, why in found.held.items()]:
                paths = first_few(list(found.held), 3)
                verdict = Verdict("deny", f"the gate holds {paths}", "release that, or merge the branch and push it")
        except AgentGuardError as failure:
            verdict = Verdict("deny", f"the gate cannot judge it: {failure.message.rstrip('.')}")
        try:
            await self._context.authorizer.settle(push.target, verdict, client, f"the push to {push.repository}")
        except ConnectionRefusal as refused:
            if not sent.capabilities & {b"report-status", b"report-status-v2"}:
                raise
            details = [f"agentguard: {refused.text}", *(f"  held: {one}" for one in held[:_MAX_LISTED])]
            return pktline.refusal(sent, printable(f"agentguard: {refused.verdict.reason}"), map(printable, details))
        return None
