"""Finds the editable installs of the project that uv takes to be current, and that a task need not build again.

uv records the ctime of a project's manifest, which no copy can keep. So the guest records that of its own copy.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

from agentguard.toolchains.project import ProjectTree, listing, text_of
from agentguard.toolchains.settings import MALFORMED

# A build with one of these may write files that git ignores, which the task lacks until it builds.
_GENERATES = re.compile(
    r"cache-keys|\.hooks\b|setuptools[_-]scm|cmdclass|ext-modules|poetry\.build|pdm\.(build|version)"
)


def current(project: ProjectTree, environment: str) -> Iterator[tuple[str, str, str]]:
    """Yield the path of each one's record, its project's directory, and the text of its manifest."""
    for version in listing(f"{environment}/lib").folders:
        packages = f"{environment}/lib/{version}/site-packages"
        for info in (f"{packages}/{name}" for name in listing(packages).folders if name.endswith(".dist-info")):
            if os.access(f"{info}/direct_url.json", os.F_OK):
                with contextlib.suppress(OSError, *MALFORMED):
                    yield from _if_current(project, info)


def _if_current(project: ProjectTree, info: str) -> Iterator[tuple[str, str, str]]:
    origin, record = (json.loads(text_of(f"{info}/{name}")) for name in ("direct_url.json", "uv_cache.json"))
    folder = unquote(origin["url"].removeprefix("file://"))
    if not origin["dir_info"]["editable"] or not (folder == project.root or project.relative(folder)):
        return
    manifest = text_of(f"{folder}/pyproject.toml")
    is_plain = listing(folder).names.isdisjoint(("setup.py", "setup.cfg")) and not _GENERATES.search(manifest)
    changed = record["timestamp"]["secs_since_epoch"] * 10**9 + record["timestamp"]["nanos_since_epoch"]
    if (
        is_plain
        and "-none-any" in text_of(f"{info}/WHEEL")
        and changed == os.stat(f"{folder}/pyproject.toml").st_ctime_ns
    ):
        yield f"{info}/uv_cache.json", folder, manifest
