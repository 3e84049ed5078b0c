"""Which connections a policy allows. Pure decisions: nothing here resolves a name or opens a socket."""

import ipaddress
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from agentguard.policy import api_effects, requests
from agentguard.policy.hosts import WEB_PORTS, HostPattern, Target, is_address, is_loopback, parse_target
from agentguard.policy.requests import RequestFacts
from agentguard.policy.schema import ACTIONS, NetworkPolicy, RequestRule
from agentguard.policy.values import as_table
from agentguard.policy.verdicts import Question, Verdict, strictest

LOCALHOST = "localhost"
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


class Route(NamedTuple):
    """Where to connect for a target."""

    connect_to: Target
    named: bool  # the user wrote this very address, so it may be a private one


def is_public(address: str) -> bool:
    """Tell whether an address is public: not loopback, private, link-local, metadata, multicast or reserved."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if ip.ipv4_mapped or ip in _NAT64:
            ip = ipaddress.IPv4Address(ip.packed[-4:])
        elif ip not in _GLOBAL_UNICAST:
            return False
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _SPECIAL)


def is_private(target: Target) -> bool:
    """Tell whether the host is this machine or a private address, as far as is known without a look-up."""
    return target.host == LOCALHOST or (is_address(target.host) and not is_public(target.host))


def private_address_refusal(target: Target) -> Verdict:
    if is_loopback(target.host):
        return Verdict(
            "deny",
            "it is a private address, which only a server inside the task may answer",
            f"run with --allow {target}, which opens that port of the machine outside the task"
            if target.host in (LOCALHOST, "127.0.0.1", "::1")
            else "start the server in the task, on localhost or 0.0.0.0 and on another port than 80 or 443",
        )
    fix = f'add to config.toml, if that is as it should be: network.resolve = {{ "{target}" = "{target}" }}'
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
        self._unknown = network.unknown
        self._rules = [(HostPattern.parse(rule.host), rule) for rule in network.rules]
        self._resolve = {parse_target(name): parse_target(to) for name, to in network.resolve.items()}
        # Package indexes, which are read-only, and whether the user's own settings name each.
        self.indexes: dict[Target, bool] = {}

    def _allowed(self, target: Target) -> Verdict | None:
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

    def denies(self, target: Target) -> str | None:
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
        return Route(target, named=written or self.indexes.get(target, False))

    def credentials_for(self, target: Target) -> list[str]:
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
