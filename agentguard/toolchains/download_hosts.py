"""Finds the hosts that serve an index's files, from the index's own pages.

Only the links to files count. Home pages, descriptions and npm's tarball addresses are written by a package's author,
who must not be able to open a host.
"""

import json
import re
from html.parser import HTMLParser
from urllib.parse import urljoin, urlsplit

from agentguard.policy.hosts import Target
from agentguard.toolchains.settings import PackageIndex, locate

MAX_HOSTS = 8  # from one page

_PROJECT = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,200}/")
_DISTRIBUTIONS = (".whl", ".tar.gz", ".zip", ".tar.bz2")
_FIRST_PAGE = {"python": "pip/", "cargo": "config.json"}


def first_page(index: PackageIndex) -> str | None:
    """Return the page to read when the task has asked for none, as in an install from a lock file."""
    return index.path + _FIRST_PAGE[index.kind] if index.kind in _FIRST_PAGE else None


def is_project_page(index: PackageIndex, path: str) -> bool:
    return index.kind == "python" and path.startswith(index.path) and bool(_PROJECT.fullmatch(path, len(index.path)))


def headers(index: PackageIndex) -> dict[str, str]:
    accept = "application/vnd.pypi.simple.v1+html, text/html, application/vnd.pypi.simple.v1+json;q=0.1"
    found = {"Accept": accept if index.kind == "python" else "application/json"}
    return found | ({"Authorization": index.authorization} if index.authorization else {})


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.base = ""
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = dict(attrs)
        if tag == "base":
            self.base = self.base or given.get("href") or ""
        # Older indexes add the author's links, and mark them with `rel`.
        elif tag == "a" and given.get("rel") in (None, "internal"):
            self.found.append(given.get("href") or "")


def _links(index: PackageIndex, text: str) -> list[str]:
    if index.kind == "cargo":
        return [json.loads(text)["dl"]]
    if text.lstrip().startswith("{"):
        links = [file["url"] for file in json.loads(text)["files"]]
    else:
        page = _Links()
        page.feed(text)
        links = [urljoin(page.base, link) for link in page.found]
    return [link for link in links if urlsplit(link).path.endswith(_DISTRIBUTIONS)]


def hosts(index: PackageIndex, body: bytes) -> set[Target]:
    """Return the hosts of the files that an index's page links to, up to MAX_HOSTS."""
    try:
        links = _links(index, body.decode(errors="replace"))
    except (ValueError, LookupError, TypeError, AttributeError, AssertionError, RecursionError):
        return set()
    found: set[Target] = set()
    for link in links:
        if isinstance(link, str) and len(found) < MAX_HOSTS:
            scheme = ("https:" if index.tls else "http:") if link.startswith("//") else ""
            try:
                found.add(locate(index.kind, scheme + link).target)
            except ValueError:
                continue  # a relative link, which stays on the index's host
    return found
