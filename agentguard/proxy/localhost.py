"""Connects a client that has asked the proxy for `0.0.0.0`, `app.localhost` and the like to the task's own server.

Nothing leaves the sandbox by this way, so no rule applies to it and nothing is recorded.
"""

import contextlib

from agentguard.credentials.redaction import ResponseRedactor
from agentguard.policy.hosts import WEB_PORTS, Target, is_loopback
from agentguard.policy.schema import Policy
from agentguard.protocol.docker import REDIRECT_PORT
from agentguard.protocol.loopback import PROXY_PORT, RESOLVER, Loopback
from agentguard.proxy.context import ProxyContext
from agentguard.proxy.http.body import Body
from agentguard.proxy.http.forward import exchange
from agentguard.proxy.http.http1 import Http1Server
from agentguard.proxy.http.messages import Client, Request, Response
from agentguard.proxy.http.request_validation import RequestHead
from agentguard.proxy.streams import Plain


def own_ports(policy: Policy) -> tuple[int, ...]:
    """Return the ports on which the proxy itself listens in a task."""
    return (PROXY_PORT, RESOLVER[1], *((REDIRECT_PORT,) if policy.docker else WEB_PORTS))


async def connect(inside: Loopback, proxy_context: ProxyContext, target: Target) -> Plain | None:
    """Connect to a server in the sandbox. Return None if there is none, or the target is remote or a host grant."""
    if not is_loopback(target.host) or target.port in own_ports(proxy_context.policy):
        return None
    if proxy_context.rules.route(target).named:
        return None
    with contextlib.suppress(OSError):
        address = target.host if target.host.startswith("127.") and target.host[-1].isdigit() else None
        return Plain(await inside.connect(target.port, address), proxy_context.turns)
    return None


async def forward(client: Client, server: Plain, head: RequestHead) -> None:
    """Pass one request to the server, and its answer back."""

    async def accept(response: Response) -> None:
        pass

    with contextlib.closing(server):
        request = Request(head.method, head.path, head.headers)
        await exchange(client, Http1Server(server), request, Body(client), ResponseRedactor({}), accept)
