"""Which connections a policy allows. Pure decisions: nothing here resolves a name or opens a socket."""

import ipaddress
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from agentguard.policy.hosts import WEB_PORTS, HostPattern, Target, is_address, parse_target
from agentguard.policy.schema import Network

# Ranges that carry an IPv4 address in their last four bytes, for a gateway to translate.
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
# Not for public servers, though some releases of `ipaddress` call them global.
_SPECIAL = tuple(
    ipaddress.ip_network(network)
    for network in (
        "168.63.129.16/32",  # Azure's host agent
        "192.0.0.0/24",  # protocol assignments
        "2001::/32",  # Teredo
        "2002::/16",  # 6to4
    )
)


class Refusal(NamedTuple):
    reason: str
    fix: str
    quiet: bool = False  # an agent's optional traffic: not worth the user's attention


class Route(NamedTuple):
    connect_to: Target
    named: bool  # the user wrote this very address, so it may be a private one


def is_public(address: str) -> bool:
    """False for loopback, private, link-local, metadata, multicast and reserved addresses."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if ip.ipv4_mapped or ip in _NAT64:
            ip = ipaddress.IPv4Address(ip.packed[-4:])
        elif ip not in _GLOBAL_UNICAST:
            return False
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _SPECIAL)


def private_address_refusal(target: Target) -> Refusal:
    return Refusal(
        "it leads to a private address or to this machine",
        f'name the address in the config: network.resolve = {{ "{target}" = "ADDRESS:{target.port}" }}',
    )


def _patterns(texts: Iterable[str]) -> tuple[HostPattern, ...]:
    return tuple(HostPattern.parse(text) for text in texts)


class NetworkRules:
    def __init__(self, network: Network, credential_hosts: Mapping[str, Iterable[str]]) -> None:
        self._credentials = {name: _patterns(hosts) for name, hosts in credential_hosts.items()}
        self._allow = _patterns(network.allow) + sum(self._credentials.values(), ())
        self._deny = _patterns(network.deny)
        self._quiet = _patterns(network.quiet)
        self._resolve = {parse_target(name): parse_target(to) for name, to in network.resolve.items()}

    def decide(self, target: Target) -> Route | Refusal:
        if any(pattern.matches(target, None) for pattern in self._deny):
            return Refusal("network.deny names it", "take it out of network.deny")
        allowed = [pattern for pattern in self._allow if pattern.matches(target, WEB_PORTS)]
        if not allowed:
            return Refusal(
                "it is not an allowed host",
                f"run with --allow {target.as_allowed} or add it to network.allow",
                quiet=any(pattern.matches(target, None) for pattern in self._quiet),
            )
        if target in self._resolve:
            return Route(self._resolve[target], named=True)
        return Route(target, named=is_address(target.host) and any(p.host == target.host for p in allowed))

    def credentials_for(self, target: Target) -> list[str]:
        """The credentials that a TLS connection to `target` may carry."""
        return [
            name
            for name, patterns in self._credentials.items()
            if any(pattern.matches(target, (443,)) for pattern in patterns)
        ]
