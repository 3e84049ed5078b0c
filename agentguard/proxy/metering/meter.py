"""The proxy's middleware for requests to models: it admits each by the budget, and charges what its answer reports."""

import asyncio
import contextlib
import json
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

from agentguard.credentials.injection import asking_for_plain
from agentguard.policy.hosts import Target
from agentguard.proxy import limits
from agentguard.proxy.context import Forward, ProxyContext
from agentguard.proxy.http.body import Body
from agentguard.proxy.http.compression import CODINGS
from agentguard.proxy.http.messages import Client, End, RequestRejectedError, Response, ResponseEvent, header
from agentguard.proxy.http.request_validation import RequestHead
from agentguard.proxy.metering import requests
from agentguard.proxy.metering.ledger import BudgetRefusedError, Entry, Ledger
from agentguard.proxy.metering.responses import ResponseReader, ServerSentEvents, event_data
from agentguard.proxy.metering.websocket import MeteredWebSocket
from agentguard.proxy.streams import Stream
from agentguard.util.aio import run_until

_SUBSCRIPTIONS = ("login:claude", "login:codex")
_OF_THE_BODY = (b"content-length", b"content-encoding", b"transfer-encoding")
_GATEWAY_TIMEOUTS = (504, 524)  # the model behind it may have gone on
_FORMS = (b"application/x-www-form-urlencoded", b"multipart/form-data")


class _OptionRejectedError(Exception):
    """The server has rejected a request to which `stream_options` was added."""


class _MeteredClient(Client):
    """Stands for the client in one exchange, and reads the answer. With `drains` it stays when the client leaves."""

    def __init__(self, client: Client, entry: Entry, *, drains: bool, hides_usage: bool) -> None:
        super().__init__(client.turns)
        self.has_left = asyncio.Event()
        self._client, self._entry = client, entry
        self._drains, self._hides_usage = drains, hides_usage
        self._reader: ResponseReader | None = None
        self._events: ServerSentEvents | None = None

    @property
    def expects_continue(self) -> bool:
        return self._client.expects_continue

    async def gone(self) -> None:
        self._entry.is_billable |= not self.answered  # this is awaited once the whole request is sent
        await self._client.gone()
        if self._drains:
            self.has_left.set()
            await asyncio.Future()

    async def _receive(self) -> bytes | End:
        return await self._client.receive()

    async def _send(self, event: ResponseEvent) -> None:
        if isinstance(event, Response):
            return await self._pass(self._begin(event) if event.status >= 200 else event)
        if self._reader and isinstance(event, End):
            self._reader.end()
            self._entry.is_complete = True
        elif self._reader and isinstance(event, bytes):
            self._reader.feed(event)
        if self._events:
            events = [self._events.flush()] if isinstance(event, End) else self._events.feed(event)
            if shown := b"".join(one for one in events if not _is_only_usage(one)):
                await self._pass(shown)
        if not self._events or isinstance(event, End):
            await self._pass(event)
        return None

    def _begin(self, response: Response) -> Response:
        self._entry.is_billable = response.status < 300 or response.status in _GATEWAY_TIMEOUTS
        if self._hides_usage and response.status in (400, 422):
            raise _OptionRejectedError
        if response.status >= 300:
            return response
        self._reader = ResponseReader(kind := header(response.headers, b"content-type"), self._entry.report)
        if not self._hides_usage or not kind.startswith(b"text/event-stream"):
            return response
        self._events = ServerSentEvents()
        return response._replace(headers=[one for one in response.headers if one[0].lower() != b"content-length"])

    async def _pass(self, event: ResponseEvent) -> None:
        try:
            if not self.has_left.is_set():
                await self._client.send(event)
        except OSError:
            if not self._drains:
                raise
            self.has_left.set()


def _is_only_usage(event: bytes) -> bool:
    """Tell whether an event is the chunk without choices, which a client that has not asked for it may fail on."""
    return b'"usage"' in event and any(one.get("usage") and one.get("choices") == [] for one in event_data(event))


class _WebSocketTap:
    def __init__(self, wrap: Callable[[Stream], Stream]) -> None:
        self._wrap = wrap

    def upgraded(self, stream: Stream) -> Stream:
        return self._wrap(stream)

    def heard(self, event: bytes | End) -> None:
        pass

    def said(self, event: ResponseEvent) -> None:
        pass


class TokenMeter:
    """Meters one task's requests. `on_request` gets 1 when the task begins to wait for a model, and -1 afterwards."""

    def __init__(self, proxy_context: ProxyContext, ledger: Ledger, directory: str) -> None:
        self.on_request: Callable[[int], None] = lambda _: None
        self._context, self._ledger, self._directory = proxy_context, ledger, directory
        self._large_bodies = asyncio.Semaphore(limits.LARGE_MODEL_REQUESTS)
        self._model_hosts: set[Target] = set()  # that have reported usage
        self._without_option: set[Target] = set()  # that reject `stream_options`
        self._exchanges: set[asyncio.Future[None]] = set()
        self._is_closed = False

    def close(self) -> None:
        """End the exchanges that would outlast their clients."""
        self._is_closed = True
        for exchange in self._exchanges:
            exchange.cancel()

    async def __call__(self, head: RequestHead, body: Body, client: Client, forward: Forward, /) -> None:
        request, upgrades = head.request, bool(header(head.headers, b"upgrade"))
        try:
            if head.has_body and requests.may_be_model_path(request):  # whatever it asks: a server may not upgrade
                return await self._http(head._replace(headers=asking_for_plain(head.headers)), body, client, forward)
            if upgrades and requests.is_responses_path(request):
                return await self._websocket(
                    head._replace(headers=asking_for_plain(head.headers)), body, client, forward
                )
            if self._ledger.has_budget and (head.has_body or upgrades) and (api := requests.uncounted_api(request)):
                await _unless_gone(self._ledger.admit_uncounted(f"the API {api} of {request.target.host}"), client)
        except BudgetRefusedError as refusal:
            return await _refuse(client, refusal)
        return await forward(head, body, client)

    def _is_subscription(self, head: RequestHead) -> bool:
        sources = [one.sources for _, one in self._context.credentials(head.request.target)]
        return bool(sources) and all(set(some) & set(_SUBSCRIPTIONS) for some in sources)

    async def _websocket(self, head: RequestHead, body: Body, client: Client, forward: Forward) -> None:
        with contextlib.ExitStack() as stack:

            def wrap(stream: Stream) -> Stream:
                metered = MeteredWebSocket(stream, head.request, self._ledger, self.on_request)
                metered.subscription = self._is_subscription(head)
                stack.callback(metered.settle_all)
                return metered

            client.taps.append(_WebSocketTap(wrap))
            return await forward(head, body, client)

    @contextlib.asynccontextmanager
    async def _gathered(self, head: RequestHead, body: Body) -> AsyncIterator[bool]:
        """Read a body, a large one into a file, and yield whether it is within the limit.

        One that only decompresses to a large size counts as large, since it may be held decompressed.
        """
        if await body.gather(limits.REPLAY_BYTES) and _content(head, body, limits.REPLAY_BYTES) is not None:
            yield True
            return
        async with self._large_bodies:
            with tempfile.TemporaryFile(dir=self._directory) as file:
                body.keep_in(file)
                yield await body.gather(limits.MODEL_REQUEST_BYTES)

    async def _http(self, head: RequestHead, body: Body, client: Client, forward: Forward) -> None:
        target = head.request.target
        async with self._gathered(head, body) as is_whole:
            asked = requests.read(head.request, _content(head, body) if is_whole else None)
            entry = Entry(asked, self._is_subscription(head))
            is_other = asked.is_readable or header(head.headers, b"content-type").startswith(_FORMS)
            is_model = bool(asked.model or target in self._model_hosts or requests.is_model_path(head.request))
            if is_other and not is_model:
                return await self._watch(head, body, client, forward, entry)
            if not is_whole and self._ledger.has_budget:
                limit = limits.MODEL_REQUEST_BYTES >> 20
                raise RequestRejectedError(413, f"under a budget, a request to a model may have up to {limit} MiB.")
            with contextlib.ExitStack() as waiting, contextlib.ExitStack() as stack:
                self.on_request(1)
                waiting.callback(self.on_request, -1)
                stack.callback(self._ledger.settle, entry)
                if self._ledger.has_budget:
                    await _unless_gone(self._ledger.admit(entry), client)
                await self._send(head, body, client, forward, entry, waiting.close)
        return None

    async def _watch(self, head: RequestHead, body: Body, client: Client, forward: Forward, entry: Entry) -> None:
        """Forward a request that seems to be for another kind of service, and charge it only if it reports usage."""
        try:
            await forward(head, body, _MeteredClient(client, entry, drains=False, hides_usage=False))
        finally:
            if entry.report.usage.tokens.prompt:
                self._model_hosts.add(head.request.target)
                self._ledger.settle(entry)

    async def _send(
        self,
        head: RequestHead,
        body: Body,
        client: Client,
        forward: Forward,
        entry: Entry,
        on_left: Callable[[], None],
    ) -> None:
        """Forward a request. Have a stream of Chat Completions report its usage, if its server can."""
        target, drains = head.request.target, self._ledger.has_budget
        wanted = entry.request.omits_usage and target not in self._without_option
        if changed := requests.asking_for_usage(_content(head, body) or b"") if wanted else None:
            headers = [one for one in head.headers if one[0].lower() not in _OF_THE_BODY]
            sized = head._replace(headers=[*headers, (b"Content-Length", b"%d" % len(changed))])
            metered = _MeteredClient(client, entry, drains=drains, hides_usage=True)
            with contextlib.suppress(_OptionRejectedError):
                return await self._run(forward(sized, Body.of(changed, client), metered), metered, on_left)
        metered = _MeteredClient(client, entry, drains=drains, hides_usage=False)
        await self._run(forward(head, body, metered), metered, on_left)
        if changed and entry.is_billable:
            self._without_option.add(target)
        return None

    async def _run(self, exchange: Awaitable[None], metered: _MeteredClient, on_left: Callable[[], None]) -> None:
        """Await an exchange. Under a budget it outlasts its client, since the counts come at the answer's end."""
        if not self._ledger.has_budget or self._is_closed:
            return await exchange
        self._exchanges.add(job := asyncio.ensure_future(exchange))
        leaving = asyncio.ensure_future(metered.has_left.wait())
        try:
            with contextlib.suppress(asyncio.CancelledError):  # which is how a client of HTTP/2 leaves
                await asyncio.wait((job, leaving), return_when=asyncio.FIRST_COMPLETED)
                if job.done() and not job.cancelled() and not metered.has_left.is_set():
                    return job.result()
            metered.has_left.set()
            on_left()
            timer = asyncio.get_running_loop().call_later(limits.DRAIN_SECONDS, job.cancel)
            while not job.done():
                with contextlib.suppress(asyncio.CancelledError):  # `close` and the timer end the job itself
                    await asyncio.wait([job])
            timer.cancel()
            await asyncio.gather(job, return_exceptions=True)
            raise ConnectionResetError
        finally:
            leaving.cancel()
            self._exchanges.discard(job)


def _content(head: RequestHead, body: Body, limit: int = limits.MODEL_REQUEST_BYTES) -> bytes | None:
    """Return a gathered body without its compression, or None if that cannot be undone within the limit."""
    body.kept.seek(0)
    if not (decompressor := CODINGS.get(header(head.headers, b"content-encoding"))):
        return body.kept.read()
    try:
        return b"".join(decompressor(limit).feed(body.kept.read()))
    except RequestRejectedError:
        return None


async def _unless_gone(admission: Coroutine[Any, Any, None], client: Client) -> None:
    await run_until(admission, client.gone(), ConnectionResetError())


async def _refuse(client: Client, refusal: BudgetRefusedError) -> None:
    text = json.dumps(refusal.body()).encode()
    headers = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(text))]
    for event in (Response(400, [*headers, (b"X-Should-Retry", b"false")], b"Bad Request"), text, End()):
        await client.send(event)
