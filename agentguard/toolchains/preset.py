"""The `packages` preset of one task: which hosts are indexes, and what the tools inside need to use them."""

import asyncio
import functools
import logging
import os
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from agentguard import paths
from agentguard.credentials.secrets import Secret
from agentguard.policy.hosts import Target, is_address
from agentguard.proxy.context import Fetch
from agentguard.proxy.tls.ca_bundle import SYSTEM_BUNDLES
from agentguard.toolchains import cache, cargo, download_hosts, npm, pip, uv
from agentguard.toolchains.host_env import HostEnv, NotCachedError, UnusableSettingError
from agentguard.toolchains.settings import IndexSettings, Kind, PackageIndex, locate

RECENT_PAGES = 8
FETCH_TIMEOUT = 10
KEEP_PAGE = 3600  # seconds until a page is read again
KEEP_FAILURE = 5

_TOOLS: dict[str, tuple[Kind, Callable[[IndexSettings], None], Callable[[HostEnv], str | None]]] = {
    "pip": ("python", pip.read, pip.default),
    "uv": ("python", uv.read, uv.default),
    "npm": ("npm", npm.read, npm.default),
    "cargo": ("cargo", cargo.read, cargo.default),
}

_Page = tuple[PackageIndex, str]
_log = logging.getLogger(__name__)


def _read(outside: HostEnv, placeholders: Mapping[str, str], tool: str) -> IndexSettings:
    kind, read, _ = _TOOLS[tool]
    settings = IndexSettings(tool, kind, outside, placeholders)
    try:
        read(settings)
        settings.ca_files = [path for file in settings.ca_files if (path := _private_ca(settings, file))]
        return settings
    except UnusableSettingError as error:
        reason = str(error)
    except (ValueError, TypeError, LookupError, AttributeError, SyntaxError):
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
    if not settings.outside.holds(path):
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
        self._outside = HostEnv(env, repo, cache_dir)
        try:
            # Threads would cost more than all the rest, so they are started only if a tool must be run.
            at_hand = HostEnv(env, repo, cache_dir, may_run=False)
            tools = [_read(at_hand, placeholders, tool) for tool in _TOOLS]
        except NotCachedError:
            with ThreadPoolExecutor(len(_TOOLS)) as pool:
                tools = list(pool.map(functools.partial(_read, self._outside, placeholders), _TOOLS))

        self.home_files = {path: text for tool in tools for path, text in tool.files.items()}
        if netrc := {host: line for tool in tools for host, line in tool.netrc.items()}:
            self.home_files[".netrc"] = "".join(netrc.values())
        secrets = {name: entry for tool in tools for name, entry in tool.secrets.items()}
        self.secrets: dict[str, Secret] = {name: secret for name, (secret, _) in secrets.items()}
        self.secret_hosts = {name: [str(target)] for name, (_, target) in secrets.items()}
        self.ca_files = list(dict.fromkeys(path for tool in tools for path in tool.ca_files))
        self.notices = list(dict.fromkeys(notice for tool in tools for notice in tool.notices))
        indexes = [index for tool in tools for index in tool.indexes]
        # If two tools name one index, either's credential serves to read its pages.
        self._indexes = list(dict.fromkeys(sorted(indexes, key=lambda index: not index.authorization)))
        self.configured = list(dict.fromkeys(index.target for index in indexes))

        self._at_defaults = [tool.tool for tool in tools if tool.uses_default]
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._recent: deque[_Page] = deque(maxlen=RECENT_PAGES)
        # Not shared between tasks, since one task's policy can send an index's name to another server.
        self._reading: dict[_Page, asyncio.Task[None]] = {}
        self._read_again: dict[_Page, float] = {}
        self._file_hosts: set[Target] = set()

    async def find(self, host: str, fetch: Fetch) -> dict[Target, bool]:
        """Return the host's targets that are indexes or serve their files, and whether the user configured each."""
        # What the user has not named must be public, so there is nothing to learn about these.
        if not self._known(host) and "." in host and not is_address(host) and not host.endswith(".localhost"):
            for tool in self._at_defaults:
                if tool not in self._asking:
                    self._asking[tool] = asyncio.create_task(self._ask_default(tool))
            await self._until_known(host, self._asking.values())
            if not self._known(host):
                await self._until_known(host, self._read_pages(fetch))
        return self._known(host)

    def saw(self, target: Target, path: str) -> None:
        """Note a project page that the task has requested, to read it later for download hosts."""
        for index in self._indexes:
            if (
                index.target == target
                and download_hosts.is_project_page(index, path)
                and (index, path) not in self._recent
            ):
                self._recent.append((index, path))

    def _known(self, host: str) -> dict[Target, bool]:
        targets = (*self._file_hosts, *(index.target for index in self._indexes))
        return {target: target in self.configured for target in targets if target.host == host}

    async def _until_known(self, host: str, work: Iterable[asyncio.Task[None]]) -> None:
        """Wait until the host is known or all the work is done.

        A slow tool or index does not hold up another's answer, and a caller that leaves cancels nothing.
        """
        pending = {task for task in work if not task.done()}
        while pending and not self._known(host):
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)

    async def _ask_default(self, tool: str) -> None:
        kind, _, default = _TOOLS[tool]
        try:
            if (url := await asyncio.to_thread(default, self._outside)) and locate(kind, url) not in self._indexes:
                self._indexes.append(locate(kind, url))
        except (UnusableSettingError, ValueError) as error:
            reason = error if isinstance(error, UnusableSettingError) else "its answer is not a URL"
            _log.warning("%s did not name its default index: %s", tool, reason)
            asyncio.get_running_loop().call_later(cache.KEEP_FAILURE, self._asking.pop, tool)

    def _read_pages(self, fetch: Fetch) -> list[asyncio.Task[None]]:
        pages = [(index, path) for index in self._indexes if (path := download_hosts.first_page(index))] + [
            *self._recent
        ]
        self._read_again = {page: when for page, when in self._read_again.items() if page in pages}
        for page in pages:
            due = page not in self._reading and self._read_again.get(page, 0) <= time.monotonic()
            # A task that asks for ever more pages cannot make the daemon read them all at once.
            if due and len(self._reading) < len(pages):
                self._reading[page] = asyncio.create_task(self._read_page(page, fetch))
        return list(self._reading.values())

    async def _read_page(self, page: _Page, fetch: Fetch) -> None:
        index, path = page
        keep = KEEP_FAILURE
        try:
            async with asyncio.timeout(FETCH_TIMEOUT):
                status, body = await fetch(index.target, index.tls, path, download_hosts.headers(index))
            if status == 200:
                found = await asyncio.to_thread(download_hosts.hosts, index, body)
                self._file_hosts |= found
            if status < 500 and status != 429:
                keep = KEEP_PAGE
        except OSError:
            pass  # the host stays unknown, and so is refused
        finally:
            self._read_again[page] = time.monotonic() + keep
            del self._reading[page]
