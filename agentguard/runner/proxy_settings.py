"""Builds the proxy's settings in a runner. Whatever needs the user's files or programs is a call to the daemon."""

import asyncio
import contextlib
import functools
import math
import ssl

import msgspec

from agentguard.credentials.secrets import Secret
from agentguard.credentials.sources import COMMAND_SECONDS, SecretNotFoundError, Source
from agentguard.errors import AgentGuardError
from agentguard.policy.schema import NetworkPolicy, Policy
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.proxy import dial
from agentguard.proxy.context import ProxySettings
from agentguard.proxy.tls.ca import CertificateAuthority
from agentguard.proxy.upstream_proxy import Upstream, Upstreams
from agentguard.runner.daemon_link import DaemonLink
from agentguard.toolchains.host_env import UnusableSettingError
from agentguard.toolchains.index_finder import IndexFinder
from agentguard.toolchains.settings import PackageIndex
from agentguard.util import timeouts

_LOOKUP_SECONDS = timeouts.scaled(5)  # after which the daemon is taken to be suspended


class _DaemonSource(Source):
    """A secret's source, which only the daemon can read. While there is none, the last value stays in use."""

    def __init__(self, secret: messages.SecretValue, daemon: DaemonLink) -> None:
        self.lasts, self.exposed = math.inf if secret.lasts is None else secret.lasts, secret.exposed
        self._name, self._daemon, self._loop = secret.name, daemon, asyncio.get_running_loop()

    def read(self) -> str:
        return self._ask(None)

    def renew(self, refused: str) -> str:
        return self._ask(refused)

    def _ask(self, refused: str | None) -> str:
        call = asyncio.wait_for(
            self._daemon.call(messages.ReadSecret(self._name, refused), str | None), 2 * COMMAND_SECONDS
        )
        with contextlib.suppress(ChannelClosedError, AgentGuardError, TimeoutError):
            if value := asyncio.run_coroutine_threadsafe(call, self._loop).result():
                return str(value)
        raise SecretNotFoundError("the daemon did not read it", "")


class _Trust:
    def __init__(self, config: messages.ProxyConfig) -> None:
        self.roots, self._pem = config.roots, config.authority

    @functools.cached_property
    def _authority(self) -> CertificateAuthority:
        assert self._pem is not None
        return CertificateAuthority(self._pem)

    def server_context(self, host: str) -> ssl.SSLContext:
        return self._authority.server_context(host)


def build(policy: Policy, config: messages.ProxyConfig, daemon: DaemonLink) -> ProxySettings:
    def secret(given: messages.SecretValue) -> Secret:
        source = None if given.lasts is None else _DaemonSource(given, daemon)
        return Secret(given.name, given.value, source, given.placeholder)

    def upstream(given: messages.UpstreamProxy | None) -> Upstream | None:
        if not given:
            return None
        return Upstream(given.address, given.tls, given.user, secret(given.password) if given.password else None)

    upstreams = Upstreams(NetworkPolicy(no_proxy=tuple(config.no_proxy)), {})
    upstreams.for_tls, upstreams.for_plain = upstream(config.upstream_for_tls), upstream(config.upstream_for_plain)
    finder = None
    if packages := config.packages:
        finder = IndexFinder(
            msgspec.convert(packages.indexes, list[PackageIndex]),
            packages.at_defaults,
            {one.name: secret(one) for one in packages.secrets},
            packages.secret_hosts,
            functools.partial(_default_index, daemon),
        )
    secrets = {one.name: secret(one) for one in config.secrets}
    return ProxySettings(policy, secrets, _Trust(config), upstreams, finder, frozenset(config.remotes))


async def _default_index(daemon: DaemonLink, tool: str) -> str | None:
    try:
        url: str | None = await daemon.call(messages.FindDefaultIndex(tool), str | None)
    except ChannelClosedError:
        raise ConnectionError from None
    except AgentGuardError as failure:
        raise UnusableSettingError(failure.message) from None
    return url


async def resolve(daemon: DaemonLink, host: str) -> list[str] | str:
    """Have the daemon look a host up, since NSS modules use Unix sockets. Without a daemon, use DNS and /etc/hosts."""
    with contextlib.suppress(ChannelClosedError, AgentGuardError, TimeoutError):
        async with asyncio.timeout(_LOOKUP_SECONDS):
            found: list[str] | str = await daemon.call(messages.LookUp(host), list[str] | str)
            return found
    return await dial.resolve(host)
