"""One end of a proxied connection: bytes at first, HTTP/1.1 when asked."""

import asyncio
import http

import h11

MAX_HEADER_BYTES = 64 * 1024
READ_BYTES = 256 * 1024
LINGER_SECONDS = 30


class Rejection(Exception):
    """The proxy's own answer to a request."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status
        self.text = text


class Peer:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, we_serve: bool) -> None:
        self.reader = reader
        self.writer = writer
        self._role = h11.SERVER if we_serve else h11.CLIENT
        self.restart_http()

    def restart_http(self) -> None:
        self.http = h11.Connection(self._role, max_incomplete_event_size=MAX_HEADER_BYTES)

    async def next_event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.reader.read(READ_BYTES))
        return event

    async def write(self, data: bytes) -> None:
        if self.writer.is_closing():
            raise ConnectionResetError
        self.writer.write(data)
        await self.writer.drain()

    async def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            await self.write(data)

    def next_cycle(self) -> bool:
        """Make ready for another request, if both sides have ended the last and want one."""
        if self.http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self.http.start_next_cycle()
        return True

    async def reject(self, rejection: Rejection) -> None:
        if self.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return  # an answer has begun; the client sees it cut short
        text = "".join(c if " " <= c <= "~" else "?" for c in f"agentguard: {rejection.text}")
        # Clients show only the status line of a refused CONNECT, so it says everything too.
        head = (
            f"HTTP/1.1 {rejection.status} {http.HTTPStatus(rejection.status).phrase} ({text})\r\n"
            f"Content-Type: text/plain\r\nContent-Length: {len(text) + 1}\r\nConnection: close\r\n\r\n"
        )
        await self.write(f"{head}{text}\n".encode())
        # Closing on unread input would reset the connection, and take the answer with it.
        if self.writer.can_write_eof():
            self.writer.write_eof()
        try:
            async with asyncio.timeout(1):
                while await self.reader.read(READ_BYTES):
                    pass
        except TimeoutError:
            pass

    def close(self) -> None:
        if not self.writer.is_closing() and self.writer.transport.get_write_buffer_size():
            # A peer that never takes the rest must not keep the descriptor for ever.
            asyncio.get_running_loop().call_later(LINGER_SECONDS, self.writer.transport.abort)
        self.writer.close()
