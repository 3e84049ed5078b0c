"""Connecting to an allowed host: resolve once, check the address, connect to that address."""

import asyncio
import errno
import socket
import ssl

from agentguard.policy import network
from agentguard.policy.hosts import Target
from agentguard.policy.network import Refusal, Route
from agentguard.proxy.peer import READ_BYTES, Peer, Rejection

CONNECT_SECONDS = 10
_MAX_ADDRESSES = 6


def is_own_address(address: str) -> bool:
    """Whether this machine has the address. Binding sends nothing."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
            if not _may_bind_anything(probe.family):
                return True
            # Then ask the routing table, which sends nothing either: it picks an own address as the source.
            with socket.socket(probe.family, socket.SOCK_DGRAM) as route:
                route.connect((address, 9))
                return bool(route.getsockname()[0] == address)
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.ENETUNREACH)


def _may_bind_anything(family: int) -> bool:
    with open(f"/proc/sys/net/ipv{6 if family == socket.AF_INET6 else 4}/ip_nonlocal_bind") as setting:
        return setting.read().strip() != "0"


async def addresses(target: Target, route: Route) -> list[str] | Refusal:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(*route.connect_to, type=socket.SOCK_STREAM)
    except OSError as error:
        raise Rejection(502, f"cannot resolve {route.connect_to.host}: {error.strerror}.") from None
    candidates = list(dict.fromkeys(str(info[4][0]) for info in found))
    if not route.named:
        candidates = [address for address in candidates if network.is_public(address) and not is_own_address(address)]
    return candidates[:_MAX_ADDRESSES] or network.private_address_refusal(target)


async def connect(target: Target, candidates: list[str], port: int, tls: ssl.SSLContext | None) -> Peer:
    problem = ""
    for address in candidates:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                name = target.host if tls else None
                streams = await asyncio.open_connection(address, port, ssl=tls, server_hostname=name, limit=READ_BYTES)
                return Peer(*streams, we_serve=False)
        except ssl.SSLCertVerificationError as error:
            raise Rejection(
                502,
                f"the certificate of {target} is not trusted: {error.verify_message}. "
                "If it comes from a private CA, the user can add that to network.extra_ca.",
            ) from None
        except OSError as error:
            problem = error.strerror or "no answer in time"
    raise Rejection(502, f"cannot connect to {target}: {problem}.")
