"""The Markdown files name only source and test paths that exist, and their relative links resolve."""

import re

import pytest

from support.isolation import CHECKOUT

PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")])
ROOTS = (CHECKOUT, CHECKOUT / "agentguard", CHECKOUT / "tests")
FILE_NAMES = {path.name for top in ("agentguard", "profiles", "tests", "tui") for path in (CHECKOUT / top).rglob("*.*")}

# These look like paths of the checkout, but are the user's files or those of the data directory.
USER_FILES = {"config.toml", "credentials.toml", "json.py", "sitecustomize.py", "uv.toml"}
DATA_DIRECTORIES = {"history/", "indexes/", "large-files/", "logins/", "mirrors/", "pool/", "reserve/", "roots/"}
DATA_DIRECTORIES |= {"output/", "run/", "runtimes/", "spares/", "store/", "vetted/", "workers/"}
DATA_DIRECTORIES |= {"containers/", "forecast/", "image-store/", "notices/"}

# A capital letter marks a placeholder, as in `profiles/NAME.toml`, so no pattern takes one.
QUOTED_PATH = re.compile(r"`([a-z_][a-z0-9_./-]*(?:\.py|\.toml|\.tcss|/))`")
PATH_IN_COMMAND = re.compile(r"(?<![\w./-])(?:tests|bench|examples|docs)/[a-z0-9_./-]*[a-z0-9_/](?![\w/*-])")
FIRST_CELL = re.compile(r"\| `([a-z_/]+/)` \|")
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))


def exists(path, row_directory):
    """Look from each root. A bare name may be anywhere, unless its table row starts with a directory of the package."""
    if row_directory and (directory := CHECKOUT / "agentguard" / row_directory).is_dir():
        return any((root / path).exists() for root in ((directory, *ROOTS) if "/" in path else (directory,)))
    return path in FILE_NAMES or any((root / path).exists() for root in ROOTS)


def missing_paths(text):
    missing = []
    for line in text.splitlines():
        row = FIRST_CELL.match(line)
        named = {*QUOTED_PATH.findall(line), *PATH_IN_COMMAND.findall(line)} - USER_FILES - DATA_DIRECTORIES
        missing += [path for path in sorted(named) if not exists(path, row and row[1])]
    return missing


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", FENCED.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@each_page
def test_every_source_and_test_path_exists(page):
    assert missing_paths(page.read_text()) == []


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_stale_path_is_noticed():
    assert missing_paths("`gate/merge.py`, `unit/gate/`, `profiles/NAME.toml`\n| `gate/` | `merge.py` |") == []
    stale = "`gate/gone.py`\n`gone/`\npytest tests/gone.py\n| `proxy/` | `check.py` |"
    assert missing_paths(stale) == ["gate/gone.py", "gone/", "tests/gone.py", "check.py"]


def test_a_stale_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `run`'s end\n[a](#a-runs-end) [b](page.md) [c](https://a.test) [d](page.md#gone) [e](gone.md)")
    assert broken_links(page) == ["page.md#gone", "gone.md"]
