"""Which connections a policy allows. Pure decisions: nothing here resolves a name or opens a socket."""

import functools
import ipaddress
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from agentguard.policy import api_effects, requests
from agentguard.policy.hosts import WEB_PORTS, HostPattern, Target, is_address, is_loopback, parse_target
from agentguard.policy.requests import RequestFacts
from agentguard.policy.schema import ACTIONS, NetworkPolicy, RequestRule
from agentguard.policy.values import as_table
from agentguard.policy.verdicts import Question, Verdict, strictest

LOCALHOST = "localhost"
_CACHED_TARGETS = 64
# npm sends the list of what it has installed here, and gets the known flaws back.
_AUDIT_PATHS = ("/-/npm/v1/security/advisories/bulk", "/-/npm/v1/security/audits/quick")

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
_METADATA_NAMES = frozenset({"metadata.google.internal", "metadata.goog", "metadata.tencentyun.com", "instance-data"})
# No setting makes these public: this machine, its link, and the clouds' metadata services outside link-local.
_NEVER_PUBLIC = (
    *_SPECIAL,
    *map(
        ipaddress.ip_network,
        (
            *("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/4", "255.255.255.255/32"),
            *("::/8", "fe80::/10", "ff00::/8"),
            "100.100.100.200/32",  # Alibaba
            "fd00:ec2::/32",  # AWS
            "fd20:ce::254/128",  # Google
            "fd00:c1::a9fe:a9fe/128",  # Oracle
            "fd00:a9fe:a9fe::1/128",  # Akamai
            "fd00:42::42/128",  # Scaleway
        ),
    ),
)
# VPNs and resolvers that make addresses up spread their answers over the whole of one of these.
_MADE_UP = tuple(map(ipaddress.ip_network, ("198.18.0.0/15", "100.64.0.0/10", "240.0.0.0/4")))


class Route(NamedTuple):
    """Where to connect for a target."""

    connect_to: Target
    named: bool  # the user wrote this very address, so it may be a private one
    public_ranges: tuple[str, ...] = ()  # where else the name's address may lie


def _unwrapped(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    ip = ipaddress.ip_address(address)
    carries_ipv4 = isinstance(ip, ipaddress.IPv6Address) and (ip.ipv4_mapped or ip in _NAT64)
    return ipaddress.IPv4Address(ip.packed[-4:]) if carries_ipv4 else ip


def is_public(address: str, ranges: Iterable[str] = ()) -> bool:
    """Tell whether an address is public: not loopback, private, link-local, metadata, multicast or reserved.

    A private or reserved address in one of `ranges` counts as public.
    """
    ip = _unwrapped(address)
    if any(ip in network for network in _NEVER_PUBLIC):
        return False
    is_global = ip.is_global and (ip.version == 4 or ip in _GLOBAL_UNICAST)
    return is_global or any(ip in ipaddress.ip_network(text, strict=False) for text in ranges)


def _ranges_around(addresses: Iterable[str]) -> list[str]:
    """Return the entries of `network.public_ranges` that would make a resolver's answer count as public."""
    found = []
    for ip in map(_unwrapped, addresses):
        nearby = ipaddress.ip_network((int(ip), 24) if ip.version == 4 else (ip.packed, 64), strict=False)
        around = str(next((network for network in _MADE_UP if ip in network), nearby))
        found += [around] * (is_public(str(ip), [around]) and not is_public(str(ip)))
    return list(dict.fromkeys(found))


def is_private(target: Target) -> bool:
    """Tell whether the host is this machine or a private address, as far as is known without a look-up."""
    return target.host == LOCALHOST or (is_address(target.host) and not is_public(target.host))


def private_address_refusal(target: Target, addresses: Sequence[str] = ()) -> Verdict:
    """Explain the refusal of a target. `addresses` are those to which it resolves, but for this machine's."""
    if is_loopback(target.host):
        return Verdict(
            "deny",
            "it is a private address, which only a server inside the task may answer",
            f"run with --allow {target}, which opens that port of the machine outside the task"
            if target.host in (LOCALHOST, "127.0.0.1", "::1")
            else "start the server in the task, on localhost or 0.0.0.0 and on another port than 80 or 443",
        )
    if not is_address(target.host) and (ranges := _ranges_around(addresses)):
        return Verdict(
            "deny",
            f"the resolver gives it the private address {addresses[0]}",
            "add to config.toml, if a VPN, a cache or the company's network answers from there: "
            f"network.public_ranges = {msgspec.json.encode(ranges).decode()}",
        )
    if addresses and not is_address(target.host) and not any(map(is_loopback, addresses)):
        return Verdict("deny", f"the resolver gives it {addresses[0]}, a link-local, metadata or reserved address")
    fix = f'add to config.toml, to let that name lead to any address: network.resolve = {{ "{target}" = "{target}" }}'
    return Verdict(
        "deny",
        "it leads to a private address or to this machine",
        f"run with --allow {target}" if is_address(target.host) else fix,
    )


def _patterns(texts: Iterable[str]) -> tuple[HostPattern, ...]:
    return tuple(HostPattern.parse(text) for text in texts)


def describe(rule: msgspec.Struct) -> str:
    fields = msgspec.to_builtins(rule)
    return "{ " + ", ".join(f"{key} = {msgspec.json.encode(value).decode()}" for key, value in fields.items()) + " }"


class NetworkRules:
    """Gives the policy's verdicts on names, connections and requests."""

    def __init__(
        self,
        network: NetworkPolicy,
        credential_hosts: Mapping[str, Iterable[str]],
        index_credential_hosts: Mapping[str, Iterable[str]] | None = None,
    ) -> None:
        """Compile the rules. The hosts of `credential_hosts` are allowed; those of an index's stay read-only."""
        every = {**credential_hosts, **(index_credential_hosts or {})}
        self._credentials = {name: _patterns(hosts) for name, hosts in every.items()}
        self._allow = {
            HostPattern.parse(text): Verdict("allow", f"{key} has {text}", setting=(key, text))
            for key, texts in (
                *((f"credentials.{name}.hosts", hosts) for name, hosts in credential_hosts.items()),
                ("network.allow", network.allow),
            )
            for text in texts
        }
        self._deny = {HostPattern.parse(text): text for text in network.deny}
        self._quiet = _patterns(network.quiet)
        self._unknown, self._public_ranges = network.unknown, network.public_ranges
        self._rules = [(HostPattern.parse(rule.host), rule) for rule in network.rules]
        self._resolve = {parse_target(name): parse_target(to) for name, to in network.resolve.items()}
        # Each request asks these several times, and nothing that they depend on changes.
        self._allowed = functools.lru_cache(_CACHED_TARGETS)(self._find_allowed)
        self.denies = functools.lru_cache(_CACHED_TARGETS)(self._find_denial)
        self.credentials_for = functools.lru_cache(_CACHED_TARGETS)(self._find_credentials)
        # Package indexes, which are read-only, and whether the user's own settings name each.
        self.indexes: dict[Target, bool] = {}

    def _find_allowed(self, target: Target) -> Verdict | None:
        return next((verdict for pattern, verdict in self._allow.items() if pattern.matches(target, WEB_PORTS)), None)

    def _rules_for(self, target: Target) -> list[RequestRule]:
        """Return a target's request rules. One without a port holds on every allowed port, or else on 80 and 443."""
        ports = None if self._allowed(target) or target in self.indexes else WEB_PORTS
        return [rule for pattern, rule in self._rules if pattern.matches(target, ports)]

    def _otherwise(self, target: Target, question: Question) -> Verdict:
        quiet = any(pattern.matches(target, None) for pattern in self._quiet)
        return Verdict(
            "deny" if quiet else self._unknown,
            "it is not an allowed host",
            f"run with --allow {target.as_allowed} or add it to network.allow",
            quiet,
            question,
            unknown=True,
            setting=("network.unknown", self._unknown),
        )

    def _find_denial(self, target: Target) -> str | None:
        """Return the entry of `network.deny` that covers a target, if any."""
        return next((text for pattern, text in self._deny.items() if pattern.matches(target, None)), None)

    def connection(self, target: Target) -> Verdict:
        if text := self.denies(target):
            return Verdict(
                "deny", "network.deny names it", "take it out of network.deny", setting=("network.deny", text)
            )
        if allowed := self._allowed(target):
            return allowed
        if target in self.indexes:
            return Verdict("allow", "it is a package index")
        if any(rule.action != "deny" for rule in self._rules_for(target)):
            return Verdict("allow", "a request rule names it")
        if is_private(target) or (is_loopback(target.host) and target not in self._resolve):
            # Never a question: a yes in haste would open a database, or the cloud's metadata.
            return private_address_refusal(target)
        if target.host in _METADATA_NAMES:  # cloud SDKs try these by themselves
            return Verdict("deny", "it is a cloud's metadata service")
        why = "Anything that the task can read can be sent there."
        return self._otherwise(
            target, Question("host", str(target), "", why, f"all connections to {target}", {"allow": [str(target)]})
        )

    def name(self, host: str) -> Verdict:
        """Return the verdict on a DNS look-up: the mildest one on any port of the host."""
        verdicts = [self.connection(Target(host, port)) for port in (443, 80, *self.ports(host))]
        return min(verdicts, key=lambda verdict: ACTIONS.index(verdict.action))

    def ports(self, host: str) -> set[int]:
        """Return the ports that the policy names explicitly for a host."""
        patterns = (*self._allow, *(pattern for pattern, _ in self._rules), *self.indexes)
        return {port for name, port in patterns if port and HostPattern(name, port).covers(host)}

    def addresses(self) -> set[Target]:
        """Return the allowed targets that are reached with no look-up: localhost and IP addresses."""
        named = {*self._allow, *(pattern for pattern, _ in self._rules), *self.indexes}
        found = {Target(host, one) for host, port in named for one in ((port,) if port else WEB_PORTS)}
        direct = (target for target in found if is_address(target.host) or target.host == LOCALHOST)
        return {one for one in direct if self.connection(one).action == "allow" and self.route(one).named}

    def has_rules(self, target: Target) -> bool:
        """Tell whether the verdict on a target can differ from one request to another."""
        return bool(self._rules_for(target)) or (target in self.indexes and not self._allowed(target))

    def reads_bodies(self, target: Target) -> bool:
        return any(rule.graphql_query for rule in self._rules_for(target))

    def request(self, request: RequestFacts) -> Verdict:
        if (verdict := self.connection(request.target)).action == "deny":
            return verdict
        if not self._rules:
            return self._without_rule(request)
        rules = dict.fromkeys(requests.first_matches(self._rules_for(request.target), request))
        return strictest([_by_rule(rule, request) if rule else self._without_rule(request) for rule in rules])

    def _without_rule(self, request: RequestFacts) -> Verdict:
        target = request.target
        if allowed := self._allowed(target):
            return allowed
        if target not in self.indexes:
            verdict = self._otherwise(target, _question(request))
            return verdict._replace(reason="no rule allows this request, and it is not an allowed host")
        if (set(request.methods) <= {"GET", "HEAD"} and not request.has_body) or (
            request.methods == ("POST",) and request.path.endswith(_AUDIT_PATHS) and _is_plain(request.path)
        ):
            return Verdict("allow", "it reads a package index")
        return Verdict("deny", "a package index is read-only", f"run with --allow {target.as_allowed}")

    def route(self, target: Target) -> Route:
        if target in self._resolve:
            return Route(self._resolve[target], named=True)
        patterns = (*self._allow, *(pattern for pattern, rule in self._rules if rule.action != "deny"))
        if target.host == LOCALHOST:
            written = HostPattern(*target) in patterns
        else:
            written = is_address(target.host) and any(
                pattern.host == target.host and pattern.matches(target, WEB_PORTS) for pattern in patterns
            )
        ranges = () if is_address(target.host) else self._public_ranges
        return Route(target, written or self.indexes.get(target, False), ranges)

    def _find_credentials(self, target: Target) -> list[str]:
        """Return the names of the credentials that a TLS connection to `target` may carry."""
        return [
            name
            for name, patterns in self._credentials.items()
            if any(pattern.matches(target, (443,)) for pattern in patterns)
        ]


def _is_plain(path: str) -> bool:
    return requests.loosest(path) == path.lower()


def _by_rule(rule: RequestRule, request: RequestFacts) -> Verdict:
    question = _question(request) if rule.action == "ask" else None
    fix = "put a rule that allows it first in network.rules"
    setting = ("network.rules", as_table(rule))
    return Verdict(rule.action, f"network.rules has {describe(rule)}", fix, question=question, setting=setting)


def _question(request: RequestFacts) -> Question:
    question = Question(
        "request",
        str(request),
        f"query: {request.query}" if request.query else "",
        f"{api_effects.describe(request)} Its body is not shown.",
    )
    path = request.path.rstrip("/") or "/"
    if (
        "*" in path
        or requests.normalised(path) != path
        or not all(one.isascii() and one.isalpha() for one in request.methods)
    ):
        return question  # no rule could say just this
    rule = {"host": str(request.target), "methods": list(request.methods), "path": path, "action": "allow"}
    return question._replace(covers=f"every {request}, with any query and body", grant={"rules": [rule]})
