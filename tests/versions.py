"""Run the tests on the oldest and on the newest Python, git and dependencies that agentguard claims to work with.

Python and git come from conda-forge, by micromamba, unless the system has the oldest Python. uv installs the
dependencies. Each end stays in .venv/versions. Further arguments go to pytest.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from support.isolation import CHECKOUT

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]


class End(NamedTuple):
    python: str  # a package of conda-forge's, or the path of a program
    git: str
    resolution: str


# Debian 12's is 3.11.2. conda-forge built its older ones for a C library without O_PATH, and agentguard refuses those.
OLDEST_PYTHON = shutil.which("python3.11", path="/usr/bin") or "python==3.11.10"
ENDS = {
    "oldest": End(OLDEST_PYTHON, "git==2.31.0", "lowest-direct"),
    "newest": End("python", "git", "highest"),
}


def run(*command, **options):
    return subprocess.run(command, cwd=CHECKOUT, check=True, text=True, **options).stdout


def from_conda(package, prefix):
    """Install a package in a prefix of its own, and give the program that is named as the prefix is."""
    options = ("--quiet", "--yes", "--always-copy", "--override-channels", "--channel=conda-forge")
    run("micromamba", "create", *options, f"--prefix={prefix}", package)
    return prefix / "bin" / prefix.name


def install(end, place):
    """Make the end's environment, or bring its packages up to date, and give its Python."""
    if not (python := place / "venv/bin/python").exists():
        base = end.python if os.path.isabs(end.python) else from_conda(end.python, place / "python")
        run("uv", "venv", "--quiet", f"--python={base}", place / "venv")
    options = ("--quiet", "--upgrade", "--exact", "--compile-bytecode", f"--resolution={end.resolution}")
    run("uv", "pip", "install", *options, f"--python={python}", "--editable", ".[dev]")
    run(python, "-m", "compileall", "-q", "agentguard", "tui")
    # git alone goes on PATH, without the curl, OpenSSL and Perl that came with it.
    if not (place / "bin/git").exists():
        (place / "bin").mkdir(exist_ok=True)
        (place / "bin/git").symlink_to(from_conda(end.git, place / "git"))
    return python


def untried_bounds(python):
    """Name each package whose lower bound in pyproject.toml is not the version that is installed."""
    listed = run("uv", "pip", "list", "--quiet", "--format=json", f"--python={python}", stdout=subprocess.PIPE)
    installed = {canonicalize_name(one["name"]): Version(one["version"]) for one in json.loads(listed)}
    extras = [text for group in PROJECT["optional-dependencies"].values() for text in group]
    for wanted in map(Requirement, sorted({*PROJECT["dependencies"], *extras})):
        version = installed[canonicalize_name(wanted.name)]
        if version not in [Version(one.version) for one in wanted.specifier if one.operator == ">="]:
            yield f"{wanted}: the oldest that can be installed is {version}"


def main():
    parser = argparse.ArgumentParser("tests/run versions", description=__doc__, allow_abbrev=False)
    parser.add_argument("--end", choices=ENDS, help="only this one")
    parser.add_argument("--fresh", action="store_true", help="install Python and git again, to get today's newest")
    options, arguments = parser.parse_known_args()
    if not shutil.which("micromamba"):
        sys.exit("tests/run versions: micromamba is not installed. It brings Python and git from conda-forge.")
    outcomes = {}
    for name in [options.end] if options.end else ENDS:
        place = CHECKOUT / ".venv/versions" / name
        if options.fresh:
            shutil.rmtree(place, ignore_errors=True)
        python, git = install(ENDS[name], place), place / "bin/git"
        versions = ", ".join(run(program, "--version", stdout=subprocess.PIPE).strip() for program in (python, git))
        print(f"== {name}: {versions}", flush=True)
        for line in (untried := list(untried_bounds(python)) if name == "oldest" else []):
            print(f"pyproject.toml has a bound that no test tries. {line}", flush=True)
        env = {"PATH": f"{python.parent}:{git.parent}:{os.environ['PATH']}", "GIT_UNDER_TEST": str(git)}
        done = subprocess.run([python, "-m", "pytest", "-q", *arguments], cwd=CHECKOUT, env=os.environ | env)
        outcomes[f"{name}: {versions}"] = "FAILED" if done.returncode or untried else "passed"
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return 1 if "FAILED" in outcomes.values() else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except subprocess.CalledProcessError as error:
        sys.exit(f"tests/run versions: {Path(error.cmd[0]).name} has failed.")
