"""Answering from a recording. No connection to a server is ever made."""

import asyncio
import base64
import contextlib
import functools
import hashlib
from collections.abc import Awaitable, Callable

import h11
import msgspec
from wsproto.frame_protocol import FrameProtocol, Opcode, ParseFailed
from wsproto.utilities import ACCEPT_GUID

from agentguard.credentials.redaction import StreamReplacer
from agentguard.policy.hosts import Target
from agentguard.policy.schema import Policy
from agentguard.proxy.context import ProxySettings
from agentguard.proxy.http.body import Body
from agentguard.proxy.http.messages import Client, End, Headers, RequestRejectedError, Response, printable
from agentguard.proxy.http.request_validation import RequestHead
from agentguard.proxy.recording.format import Exchange, Request
from agentguard.proxy.recording.index import RecordingIndex, ReplayMissError
from agentguard.proxy.recording.normalized_request import Messages, NormalizedRequest
from agentguard.proxy.recording.redaction import marker
from agentguard.proxy.streams import Stream

_POLICY_VIOLATION = 1008


class Player:
    """Answers a task's requests from a recording."""

    offline = True

    def __init__(
        self, index: RecordingIndex, settings: ProxySettings, directory: str, tell: Callable[[Target, str, str], None]
    ) -> None:
        """Prepare a replay. `tell` is called with each request that was not recorded, and how it differs."""
        self.served = self.missed = 0
        self.index = index
        self._settings, self._directory, self._tell = settings, directory, tell
        self._placeholders = {marker(secret.name): secret.placeholder.encode() for secret in settings.every_secret}
        self._finding = asyncio.Lock()

    def close(self) -> None:
        self.index.recording.close()

    def widened(self, policy: Policy) -> Policy:
        """Return the policy for a replay: recorded hosts are allowed and nobody is asked, since nothing leaves.

        Denials still apply.
        """
        replace, network = msgspec.structs.replace, policy.network
        rules = tuple(replace(rule, action="allow") if rule.action == "ask" else rule for rule in network.rules)
        allow = (*network.allow, *sorted(map(str, self.index.targets)))
        return replace(policy, network=replace(network, allow=allow, rules=rules, unknown="deny"))

    def unread(self, target: Target) -> None:
        self.missed += 1
        self._tell(target, "", "only HTTP can be replayed.")

    async def _find(self, head: RequestHead, request: Callable[[], Request]) -> tuple[Exchange, dict[bytes, bytes]]:
        try:
            async with self._finding:
                found = await asyncio.to_thread(lambda: self.index.take(request()))
        except ReplayMissError as missed:
            self.missed += 1
            self._tell(head.request.target, str(head.request), str(missed))
            raise
        self.served += 1
        return found

    async def answer(
        self, head: RequestHead, body: Body, client: Client, forward: Callable[[RequestHead], Awaitable[None]]
    ) -> None:
        with contextlib.closing(NormalizedRequest(head, self._settings, self._directory)) as sent:
            await body.gather(0)
            async for data in body.pieces():
                sent.add(data)
            try:
                exchange, ids = await self._find(head, lambda: sent.request(0))
            except ReplayMissError as missed:
                # A status that no client tries again.
                raise RequestRejectedError(400, f"{head.request} is not in the recording: {missed}") from None
            try:
                await self._respond(
                    head, exchange, StreamReplacer(self._placeholders | sent.redactor.own | ids), client, sent
                )
            except (h11.LocalProtocolError, msgspec.DecodeError, ParseFailed):
                raise RequestRejectedError(
                    502, "the recorded answer does not fit this request, or the file has changed."
                ) from None

    async def _respond(
        self,
        head: RequestHead,
        exchange: Exchange,
        replacer: StreamReplacer,
        client: Client,
        sent: NormalizedRequest,
    ) -> None:
        response, end = exchange.response, exchange.end
        assert response is not None and end is not None
        stale = (b"sec-websocket-accept", *[b"content-length"] * end.veiled)
        headers: Headers = [(n, replacer.whole(value)) for n, value in response.raw_headers if n.lower() not in stale]
        if response.status == 101:
            key = next((value for name, value in head.headers if name.lower() == b"sec-websocket-key"), b"")
            accept = base64.b64encode(hashlib.sha1(key + ACCEPT_GUID, usedforsecurity=False).digest())
            await client.send(Response(101, [*headers, (b"Sec-WebSocket-Accept", accept)]))
            return await self._replay_websocket(head, exchange, client.upgraded(), sent)
        is_whole = end.how == "whole" and not exchange.pieces and not end.trailers
        await client.send(Response(response.status, headers, is_whole=is_whole))
        for place in exchange.pieces:
            await client.turns.take()
            if data := replacer.feed(self.index.recording.piece(place).content):
                await client.send(data)
        if rest := replacer.flush():
            await client.send(rest)
        if end.how == "whole":
            trailers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in end.trailers]
            await client.send(End([(name, replacer.whole(value)) for name, value in trailers]))
        elif end.how == "left":
            await client.gone()
        return None

    async def _replay_websocket(
        self, head: RequestHead, opening: Exchange, client: Stream, sent: NormalizedRequest
    ) -> None:
        frames, messages = FrameProtocol(client=False, extensions=[]), Messages(from_client=True)

        async def play(exchange: Exchange, ids: dict[bytes, bytes]) -> None:
            replacer = StreamReplacer(self._placeholders | sent.redactor.own | ids)
            for piece in map(self.index.recording.piece, exchange.pieces):
                await client.turns.take()
                content = replacer.whole(piece.content)
                if piece.close is not None:
                    await client.write(bytes(frames.close(piece.close, piece.text or None)))
                else:
                    await client.write(bytes(frames.send_data(content.decode() if piece.base64 is None else content)))

        await play(opening, {})
        while data := await client.read():
            for frame, content in messages.feed(data):
                if frame.opcode == Opcode.PING:
                    await client.write(bytes(frames.pong(content)))
                elif isinstance(frame.payload, tuple):
                    return await client.write(bytes(frames.close(frame.payload[0])))
                elif frame.opcode != Opcode.PONG:
                    try:
                        await play(*await self._find(head, functools.partial(sent.message, 0, content)))
                    except ReplayMissError as missed:
                        reason = printable(f"agentguard: not recorded: {missed}")
                        return await client.write(bytes(frames.close(_POLICY_VIOLATION, reason)))
        return None
