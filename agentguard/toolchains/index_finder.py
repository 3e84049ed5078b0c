"""Finds out, while a task runs, which hosts are package indexes or serve an index's files."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable

from agentguard.credentials.secrets import Secret
from agentguard.policy.hosts import Target, is_address
from agentguard.proxy.context import Fetch
from agentguard.toolchains import cache, download_hosts, preset
from agentguard.toolchains.host_env import UnusableSettingError
from agentguard.toolchains.preset import Packages
from agentguard.toolchains.registry import TOOLCHAINS
from agentguard.toolchains.settings import PackageIndex, locate
from agentguard.util import timeouts

RECENT_PAGES = 8
FETCH_TIMEOUT = timeouts.scaled(10)
KEEP_PAGE = 3600  # seconds until a page is read again
KEEP_FAILURE = 5

_Page = tuple[PackageIndex, str]
_log = logging.getLogger(__name__)


class IndexFinder:
    """One task's package indexes, as its proxy knows them."""

    def __init__(
        self,
        indexes: list[PackageIndex],
        at_defaults: list[str],
        secrets: dict[str, Secret],
        secret_hosts: dict[str, list[str]],
        default_index: Callable[[str], Awaitable[str | None]],
    ) -> None:
        """`default_index` asks one of the tools `at_defaults`. It raises ConnectionError if it cannot ask now."""
        self.secrets, self.secret_hosts = secrets, secret_hosts
        self.configured = list(dict.fromkeys(index.target for index in indexes))
        self._indexes, self._default_index = list(indexes), default_index
        self._at_defaults = at_defaults
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._recent: deque[_Page] = deque(maxlen=RECENT_PAGES)
        # Not shared between tasks, since one task's policy can send an index's name to another server.
        self._reading: dict[_Page, asyncio.Task[None]] = {}
        self._read_again: dict[_Page, float] = {}
        self._file_hosts: set[Target] = set()

    @classmethod
    def in_daemon(cls, packages: Packages) -> "IndexFinder":
        """Make a finder that runs the tools itself, which a runner cannot."""

        async def ask(tool: str) -> str | None:
            return await asyncio.to_thread(preset.default_index, tool, packages.outside)

        return cls(packages.indexes, packages.at_defaults, packages.secrets, packages.secret_hosts, ask)

    async def find(self, host: str, fetch: Fetch) -> dict[Target, bool]:
        """Return the host's targets that are indexes or serve their files, and whether the user configured each."""
        # What the user has not named must be public, so there is nothing to learn about these.
        if not self._known(host) and "." in host and not is_address(host) and not host.endswith(".localhost"):
            self.ask_defaults()
            await self._until_known(host, self._asking.values())
            if not self._known(host):
                await self._until_known(host, self._read_pages(fetch))
        return self._known(host)

    def ask_defaults(self) -> None:
        """Begin to ask each tool for its default index, unless that is done."""
        for tool in self._at_defaults:
            if tool not in self._asking:
                self._asking[tool] = asyncio.create_task(self._ask_default(tool))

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
        kind = TOOLCHAINS[tool].kind
        try:
            urls = (await self._default_index(tool) or "").split()
            self._indexes += [index for url in urls if (index := locate(kind, url)) not in self._indexes]
        except ConnectionError:
            del self._asking[tool]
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
            # A task that asks for ever more pages cannot have us read them all at once.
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
