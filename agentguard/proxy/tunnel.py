"""Tunnels a connection unread, checking only the server name (SNI) of its TLS handshake.

Sites share addresses, and a server tells them apart by that name.
"""

import asyncio

from agentguard.policy.hosts import Target, is_address
from agentguard.policy.network import is_private
from agentguard.policy.verdicts import Verdict
from agentguard.proxy import limits
from agentguard.proxy.authorizer import Authorizer
from agentguard.proxy.http import forward
from agentguard.proxy.streams import Stream
from agentguard.proxy.tls import client_hello


def objection(target: Target, start: bytes) -> str | None:
    """Return why a client's first bytes are refused, or None. Raises client_hello.IncompleteHelloError."""
    if len(start) < 2 and 20 <= start[0] <= 24:
        raise client_hello.IncompleteHelloError(2)
    if not client_hello.is_tls(start):
        if target.port == 443 and b"SSH-".startswith(start[:4]) and len(start) < 4:
            raise client_hello.IncompleteHelloError(4)
        # On other ports any protocol may be meant.
        return "it does not start with TLS" if target.port == 443 and not start.startswith(b"SSH-") else None
    try:
        name = client_hello.server_name(start)
    except client_hello.ClientHelloError as error:
        return f"its TLS handshake is malformed: {error}"
    if name is None:
        # Many drivers of databases send none.
        return "its TLS handshake names no server" if target.port == 443 and not is_address(target.host) else None
    return None if name == target.host else f"its TLS handshake names another server, {name}"


async def carry(client: Stream, server: Stream, target: Target, authorizer: Authorizer) -> None:
    """Tunnel a connection, checking the client's first bytes. The server's flow at once, since it may speak first."""

    async def check() -> None:
        if not (start := await client.peek(1)):
            return
        async with asyncio.timeout(limits.HANDSHAKE_SECONDS):
            while True:
                try:
                    why = objection(target, start)
                    break
                except client_hello.IncompleteHelloError as needed:
                    if len(start := await client.peek(needed.size)) < needed.size:
                        raise ConnectionAbortedError from None
        if why:
            raise authorizer.refuse(target, Verdict("deny", why))

    # A port that the user has named by a private address is granted whole.
    await forward.splice(client, server, before_sending=None if is_private(target) else check)
