"""Chooses the upstream (corporate) proxy through which ours connects. Its password never enters a sandbox."""

import base64
import contextlib
import ipaddress
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from agentguard.credentials import secrets
from agentguard.credentials.secrets import Secret
from agentguard.credentials.sources import SecretNotFoundError
from agentguard.errors import AgentGuardError
from agentguard.policy.hosts import Target, is_address, parse_target
from agentguard.policy.network import LOCALHOST
from agentguard.policy.schema import NetworkPolicy
from agentguard.proxy.http.messages import Headers

PASSWORD = "the proxy's password"  # its name as a secret


class Upstream(NamedTuple):
    """An upstream proxy's address and login."""

    address: Target
    tls: bool
    user: str | None
    password: Secret | None

    async def authorization(self) -> Headers:
        if self.user is None:
            return []
        pair = f"{self.user}:{await self.password.fresh() if self.password else ''}"
        return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(pair.encode(errors="surrogateescape")))]


def _parse(text: str) -> Upstream:
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https"):
        raise ValueError("only http:// and https:// proxies are supported")
    address = parse_target(url.netloc.rpartition("@")[2], 443 if url.scheme == "https" else 80)
    password = Secret(PASSWORD, unquote(url.password), None, None) if url.password else None
    return Upstream(address, url.scheme == "https", url.username and unquote(url.username), password)


def is_exempt(target: Target, entries: Iterable[str]) -> bool:
    """Tell whether NO_PROXY exempts a target.

    As in curl and Go, an entry is `*`, a domain with all below it, an address or a range, and maybe a port.
    """
    for entry in entries:
        if is_address(target.host):
            with contextlib.suppress(ValueError):
                if ipaddress.ip_address(target.host) in ipaddress.ip_network(entry.strip("[]"), strict=False):
                    return True
        name = entry.lower().removesuffix(f":{target.port}").lstrip("*.").rstrip(".")
        if entry == "*" or (name and f".{target.host}".endswith(f".{name}")):
            return True
    return False


class Upstreams:
    """The upstream proxies of a task: `network.proxy`, or else what the caller's variables name."""

    def __init__(self, network: NetworkPolicy, env: Mapping[str, str]) -> None:
        self.notices: list[str] = []
        self.exempt = [*network.no_proxy, *re.findall(r"[^\s,]+", env.get("no_proxy") or env.get("NO_PROXY", ""))]
        if network.proxy is not None:
            self.for_tls = self.for_plain = _parse(network.proxy) if network.proxy else None
        else:
            self.for_tls = self._named_by(env, "https_proxy", "all_proxy")
            self.for_plain = self._named_by(env, "http_proxy") or self.for_tls
        if network.proxy_password and (self.for_tls or self.for_plain):
            try:
                password = secrets.read(PASSWORD, network.proxy_password, env, None, None)
            except SecretNotFoundError as error:
                raise AgentGuardError(
                    f"no password for the proxy: {error.why}.", f"{error.fix}, and run again."
                ) from None
            self.for_tls, self.for_plain = (
                one and one._replace(user=one.user or "", password=password) for one in (self.for_tls, self.for_plain)
            )

    def _named_by(self, env: Mapping[str, str], *names: str) -> Upstream | None:
        for variable in (one for name in names for one in (name, name.upper()) if env.get(one)):
            try:
                return _parse(env[variable].strip())
            except ValueError:
                self.notices.append(f"{variable} is not the URL of an http:// or https:// proxy, and is not used.")
        return None

    @property
    def secrets(self) -> list[Secret]:
        return [one.password for one in (self.for_tls, self.for_plain) if one and one.password]

    def to(self, target: Target, *, plain_http: bool) -> Upstream | None:
        """Return the upstream proxy for a target, or None to connect directly."""
        local = target.host == LOCALHOST or (is_address(target.host) and ipaddress.ip_address(target.host).is_loopback)
        if local or is_exempt(target, self.exempt):
            return None
        return self.for_plain if plain_http else self.for_tls
