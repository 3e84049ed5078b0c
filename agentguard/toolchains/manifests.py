"""Finds the path dependencies of a project's manifests that lie beside the repository."""

import os
import re
from collections.abc import Iterable

from agentguard.toolchains.project import listing, text_of
from agentguard.toolchains.toolchain import TaskSetup

_PATH = re.compile(r"""(?:^|(?<=[\s"'(:>]))((?:\.\./|/(?!/))[^\s"'),<\0]+)""", re.MULTILINE)
_MAX_PATHS = 64


def find_references(setup: TaskSetup, folders: Iterable[str], manifests: tuple[str, ...], marker: str) -> None:
    """Note each path in the manifests that has a `marker` file.

    Whoever wrote the repository wrote the manifest, so no other kind of directory is ever suggested to the user.
    """
    for path in (f"{folder}/{name}" for folder in folders for name in manifests):
        for target in _PATH.findall(text_of(path))[:_MAX_PATHS]:
            place = os.path.normpath(os.path.join(os.path.dirname(path), target))
            if not setup.project.relative(place) and any(name.endswith(marker) for name in listing(place).names):
                setup.refer(path, target)
