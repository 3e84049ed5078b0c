"""Finds a project's Python environments, and what they import from outside the repository."""

import os
import re

from agentguard.toolchains.project import is_environment, listing, text_of
from agentguard.toolchains.toolchain import TaskSetup

_ACTIVATED = ("VIRTUAL_ENV", "CONDA_PREFIX")
# setuptools' and hatch's editable installs keep their paths as strings in a module.
_FINDER = re.compile(r"__editable__.*_finder\.py|_editable_impl_.*\.py")
_QUOTED_PATH = re.compile(r"""['"](/[^'"\n]+)['"]""")


def add_environments(setup: TaskSetup) -> None:
    """Add the activated environments, and each that git ignores, whatever its name."""
    project = setup.project
    for path in (setup.outside.env.get(name, "") for name in _ACTIVATED):
        if os.path.isabs(path):
            setup.add_environment(path)
    # Compiled files can be most of what git ignores.
    for name in sorted(name for name in project.ignored if not name.endswith(("__pycache__", ".pyc", ".o"))):
        if is_environment(path := f"{project.root}/{name}"):
            setup.add_environment(path)


def find_references(setup: TaskSetup) -> None:
    """Note the directories that the environments' editable installs and `.pth` files name."""
    for environment in setup.environments:
        for version in listing(f"{environment}/lib").folders:
            packages = f"{environment}/lib/{version}/site-packages"
            for name in listing(packages).names if version.startswith(("python", "pypy")) else ():
                if name.endswith((".pth", ".egg-link")):
                    lines = text_of(f"{packages}/{name}").splitlines()
                    targets = [line.strip() for line in lines if line.strip() and not line.startswith(("#", "import"))]
                elif name[0] == "_" and _FINDER.fullmatch(name):
                    targets = _QUOTED_PATH.findall(text_of(f"{packages}/{name}"))
                else:
                    continue
                for target in targets:
                    setup.refer(f"{packages}/{name}", target)
