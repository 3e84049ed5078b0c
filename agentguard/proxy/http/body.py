"""A request's body, passed on as it comes. Its start is kept, to be read for a decision or sent again."""

import io
from collections.abc import AsyncIterator
from typing import IO

from agentguard.proxy import limits
from agentguard.proxy.http.messages import Client, End, Response


class Body:
    """A streamed request body, whose start can be buffered in `kept`."""

    def __init__(self, client: Client) -> None:
        self.kept: IO[bytes] = io.BytesIO()
        self.limit = 0  # the most bytes to keep while streaming
        self.is_kept = True  # whether `kept` holds all that has come so far
        self._client = client
        self._size = 0
        self._ended = False

    @classmethod
    def of(cls, data: bytes, client: Client) -> "Body":
        """Return a body that is already whole, to be sent in place of the client's."""
        body = cls(client)
        body._keep(data)
        body._ended = True
        return body

    def keep_in(self, file: IO[bytes]) -> None:
        """Move what is kept to a file, and keep the rest there."""
        self.kept.seek(0)
        file.write(self.kept.read())
        self.kept = file

    async def _next(self) -> bytes:
        event = await self._client.receive()
        self._ended = isinstance(event, End)
        return event if isinstance(event, bytes) else b""

    def _keep(self, data: bytes) -> None:
        self.kept.seek(self._size)
        self.kept.write(data)
        self._size += len(data)

    async def gather(self, limit: int) -> bool:
        """Read the body into `kept`, and tell whether all of it fits within the limit."""
        if self._client.expects_continue:
            await self._client.send(Response(100, []))
        while not self._ended and self._size <= limit:
            self._keep(await self._next())
        self.kept.flush()
        self.kept.seek(0)
        return self._ended

    async def pieces(self) -> AsyncIterator[bytes]:
        """Yield the body from its start: what is buffered, then the rest as it arrives."""
        if not self.is_kept:
            raise ConnectionResetError
        for at in range(0, self._size, limits.READ_BYTES):
            await self._client.turns.take()
            self.kept.seek(at)
            yield self.kept.read(limits.READ_BYTES)
        while not self._ended:
            if data := await self._next():
                self.is_kept = self.is_kept and self._size + len(data) <= self.limit
                if self.is_kept:
                    self._keep(data)
                yield data
