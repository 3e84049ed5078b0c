"""Host names: made canonical once, so that the matcher and the resolver read the same name."""

import functools
import ipaddress
import re
from typing import NamedTuple

WEB_PORTS = (80, 443)

_OWN_NAMES = ("localhost", "ip6-localhost", "agentguard")  # as in a sandbox's /etc/hosts
_LABEL = re.compile(r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?")
# The C library reads a name that ends in a number as an address in some other spelling.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_AUTHORITY = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f.]*:[0-9A-Fa-f:.]*)\]|(?P<name>[^:\[\]]+))(?::(?P<port>[0-9]{1,5}))?")


class Target(NamedTuple):
    """A canonical host and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def as_allowed(self) -> str:
        """Return the shortest entry of `network.allow` that covers this target."""
        return str(self).rpartition(":")[0] if self.port in WEB_PORTS else str(self)


def is_address(host: str) -> bool:
    """Tell whether a canonical host is an IP address."""
    return ":" in host or host.rpartition(".")[2].isdigit()


def is_loopback(host: str) -> bool:
    """Tell whether a canonical host means "this machine" to a program in a sandbox."""
    if is_address(host):
        return host in ("0.0.0.0", "::", "::1") or host.startswith("127.")
    return host in _OWN_NAMES or host.endswith(".localhost")


@functools.lru_cache(maxsize=256)
def canonical_host(text: str) -> str:
    if not text.isascii():
        raise ValueError("it is not ASCII; use the xn-- form of the name")
    if ":" in text:
        address = ipaddress.IPv6Address(text)
        return str(address.ipv4_mapped or address)
    name = text.lower().removesuffix(".")
    labels = name.split(".")
    if len(name) > 253 or not all(_LABEL.fullmatch(label) for label in labels):
        raise ValueError("it is not a host name")
    return str(ipaddress.IPv4Address(name)) if _NUMBER.fullmatch(labels[-1]) else name


def _split(text: str) -> tuple[str, int | None]:
    match = _AUTHORITY.fullmatch(text)
    if "/" in text or not match:
        raise ValueError("write HOST or HOST:PORT, with no scheme and no path")
    port = None if match["port"] is None else int(match["port"])
    if port is not None and not 0 < port < 65536:
        raise ValueError("a port is between 1 and 65535")
    return match["v6"] or match["name"], port


def parse_target(text: str, default_port: int | None = None) -> Target:
    host, port = _split(text)
    if (port := port or default_port) is None:
        raise ValueError("it needs a port, as in example.com:443")
    return Target(canonical_host(host), port)


def parse_ports(text: str) -> tuple[int | None, int]:
    """Parse `[HOST_PORT:]PORT`. A host port of 0 is any free one."""
    match = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text)
    if not match or not 0 < int(match[2]) < 65536 or int(match[1] or 0) > 65535:
        raise ValueError("write PORT or HOST_PORT:PORT, as in 3000 or 8080:3000")
    return int(match[1]) if match[1] else None, int(match[2])


class HostPattern(NamedTuple):
    """A host pattern: `example.com`, `*.example.com` (any depth, but not the name itself) or `*`; maybe a port."""

    host: str
    port: int | None

    @classmethod
    @functools.lru_cache(maxsize=256)
    def parse(cls, text: str) -> "HostPattern":
        host, port = _split(text)
        if host == "*":
            return cls(host, port)
        if not host.startswith("*."):
            return cls(canonical_host(host), port)
        if is_address(domain := canonical_host(host[2:])):
            raise ValueError("a wildcard covers names, not addresses")
        return cls("*." + domain, port)

    def matches(self, target: Target, default_ports: tuple[int, ...] | None) -> bool:
        """Tell whether a target matches. A pattern without a port covers `default_ports`, or all if that is None."""
        ports = default_ports if self.port is None else (self.port,)
        if ports is not None and target.port not in ports:
            return False
        return self.covers(target.host)

    def covers(self, host: str) -> bool:
        return host.endswith(self.host[1:]) if self.host[0] == "*" else host == self.host
