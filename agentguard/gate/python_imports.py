"""Tells which files Python would import from a directory on its search path."""

import functools
import os
import re
import sys
from typing import NamedTuple

_MODULE = re.compile(r"(?:__pycache__/)?(\w+)(?:/__init__|/__pycache__/__init__)?(?:\.[\w-]+)*?\.(?:py|pyc|so)")
# importlib.metadata takes plug-ins from these.
_METADATA = re.compile(r"[^/]+\.(?:dist|egg)-info/entry_points\.txt")
_AT_START = frozenset({"sitecustomize", "usercustomize"})
# Projects have these, and no tool imports them.
_PROJECT_NAMES = re.compile(r"setup|conftest|noxfile|manage|main|app|tests|test_\w+|\w+_test")


class ImportRoot(NamedTuple):
    """A directory of the repository that comes before the installed packages in `sys.path`."""

    directory: str  # empty for the repository's root
    source: str  # what puts it there
    # A tool runs with it automatically. Which modules that tool will try to import cannot be known.
    unattended: bool

    def reason(self, path: str, *, is_new: bool, is_link: bool) -> str | None:
        """Return the reason to hold a path that could shadow a standard or installed module, if there is one."""
        prefix = f"{self.directory}/" if self.directory else ""
        if not path.startswith(prefix):
            return None
        inner = path.removeprefix(prefix)
        name = inner if is_link and inner.isidentifier() else module_name(inner)
        if name and (is_standard(name) or (is_new and name in installed_modules())):
            return f"{self.source} would import it in place of the module {name}"
        may_be_imported = (name and not _PROJECT_NAMES.fullmatch(name)) or _METADATA.fullmatch(inner)
        if self.unattended and is_new and (may_be_imported or inner.startswith("org/python/")):  # `copy` tries that
            return f"{self.source} runs Python, which would import this new module before an installed one"
        return None


def module_name(path: str) -> str | None:
    """Return the top-level module that a path defines, if it does."""
    return found[1] if (found := _MODULE.fullmatch(path)) else None


def is_standard(name: str) -> bool:
    """Tell whether the standard library has a module of this name, or looks for one at every start."""
    return name in _AT_START or (name in sys.stdlib_module_names and not name.startswith("__"))


@functools.cache
def installed_modules() -> frozenset[str]:
    """Return the top-level modules of agentguard's own installation, which its command line imports."""
    folders = (folder for folder in sys.path if folder.endswith("-packages") and os.path.isdir(folder))
    names = {entry.partition(".")[0] for folder in folders for entry in os.listdir(folder) if "-info" not in entry}
    return frozenset(name for name in (*names, "agentguard") if not _PROJECT_NAMES.fullmatch(name))
