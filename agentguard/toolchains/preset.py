"""The `packages` preset of one task: which hosts are indexes, and what the tools inside need to use them."""

import functools
import os
import ssl
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

from agentguard import paths
from agentguard.credentials.secrets import Secret
from agentguard.proxy.tls.ca_bundle import SYSTEM_BUNDLES
from agentguard.toolchains import cache
from agentguard.toolchains.host_env import HostEnv, NotCachedError, UnusableSettingError
from agentguard.toolchains.project import ProjectTree
from agentguard.toolchains.registry import TOOLCHAINS, used_in
from agentguard.toolchains.settings import MALFORMED, IndexSettings


def _read(outside: HostEnv, placeholders: Mapping[str, str], used: Collection[str], tool: str) -> IndexSettings:
    described = TOOLCHAINS[tool]
    kind = described.kind
    settings = IndexSettings(tool, kind, outside, placeholders, is_used=tool in used)
    try:
        described.read(settings)
        settings.uses_default &= described.everywhere or tool in used
        settings.ca_files = [path for file in settings.ca_files if (path := _private_ca(settings, file))]
        return settings
    except UnusableSettingError as error:
        reason = str(error)
    except MALFORMED:
        reason = "a setting has the wrong form"
    # Do not fall back on the default index: a private package's name may be a stranger's there.
    settings = IndexSettings(tool, kind, outside, placeholders)
    settings.uses_default = False
    settings.notice(f"its indexes are not allowed, because its settings are not known: {reason}.")
    return settings


def _private_ca(settings: IndexSettings, file: str) -> str | None:
    path = paths.expand(file, settings.outside.env)
    if path in SYSTEM_BUNDLES:
        return None
    if not settings.outside.is_outside_repo(path):
        settings.notice(
            f"the CA file {path} is not trusted, because it is not an absolute path outside the repository."
        )
    elif not os.path.isfile(path) or not _has_certificates(path, cache.stamp(path)):
        settings.notice(f"the CA file {path} is not trusted, because no certificate can be read from it.")
    else:
        return path
    return None


@functools.lru_cache(maxsize=16)
def _has_certificates(path: str, stamp: tuple[int, ...]) -> bool:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError:
        return False
    return True


class Packages:
    """One task's package indexes, with their credentials and the config files for its HOME."""

    def __init__(self, env: Mapping[str, str], repo: str, cache_dir: str, placeholders: Mapping[str, str]) -> None:
        """Read each tool's settings. `env` is the caller's. Blocks while a tool is asked for the first time."""
        self.outside = outside = HostEnv(env, repo, cache_dir)
        used = used_in(ProjectTree(repo))
        try:
            # Threads would cost more than all the rest, so they are started only if a tool must be run.
            at_hand = HostEnv(env, repo, cache_dir, may_run=False)
            tools = [_read(at_hand, placeholders, used, tool) for tool in TOOLCHAINS]
        except NotCachedError:
            with ThreadPoolExecutor(len(TOOLCHAINS)) as pool:
                tools = list(pool.map(functools.partial(_read, outside, placeholders, used), TOOLCHAINS))

        self.home_files = {path: text for tool in tools for path, text in tool.files.items()}
        self.variables = {name: value for tool in tools for name, value in tool.variables.items()}
        self.left_out = tuple(item for tool in tools for item in tool.left_out)
        self.by_tool = {tool.tool: tool.indexes for tool in tools}
        if netrc := {host: line for tool in tools for host, line in tool.netrc.items()}:
            self.home_files[".netrc"] = "".join(netrc.values())
        secrets = {name: entry for tool in tools for name, entry in tool.secrets.items()}
        self.secrets: dict[str, Secret] = {name: secret for name, (secret, _) in secrets.items()}
        self.secret_hosts = {name: [str(target)] for name, (_, target) in secrets.items()}
        self.ca_files = list(dict.fromkeys(path for tool in tools for path in tool.ca_files))
        self.notices = list(dict.fromkeys(notice for tool in tools for notice in tool.notices))
        indexes = [index for tool in tools for index in tool.indexes]
        # If two tools name one index, either's credential serves to read its pages.
        self.indexes = list(dict.fromkeys(sorted(indexes, key=lambda index: not index.authorization)))
        self.at_defaults = [tool.tool for tool in tools if tool.uses_default]


def default_index(tool: str, outside: HostEnv) -> str | None:
    """Ask a tool for the URLs of its default indexes, between spaces. This blocks, and raises UnusableSettingError."""
    return ask(outside) if (ask := TOOLCHAINS[tool].default) else None
