"""Packages of any Debian release, downloaded and unpacked, and never installed.

They come from the mirror that this machine's apt uses, by a source list and a state directory of their own.
"""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import isolation
from support.user import need, write

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _mirror():
    listed = [need("apt-get"), "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    found = subprocess.check_output(listed, text=True).split()
    return found[0] if found else pytest.skip("needs Debian's apt, after apt-get update")


class Suite:
    """One release's index, such as trixie's, with its state in `directory`."""

    def __init__(self, name, directory):
        self._directory = directory
        sources = write(directory / "sources.list", f"deb [arch=amd64 signed-by={_KEYRING}] {_mirror()} {name} main\n")
        (directory / "lists/partial").mkdir(parents=True)
        settings = {
            "Dir::Etc::SourceList": sources,
            "Dir::Etc::SourceParts": "/dev/null",
            "Dir::Etc::Preferences": "/dev/null",
            "Dir::Etc::PreferencesParts": "/dev/null",
            "Dir::State": directory,
            "Dir::State::status": "/dev/null",
            "Dir::Cache": directory,
            "Dir::Cache::pkgcache": "pkgcache.bin",
            "Acquire::Languages": "none",
        }
        # The machine's hooks act on its own state. They are cleared in a file, which apt reads after its own.
        hooks = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success")
        lines = [f"#clear APT::Update::{hook};" for hook in hooks]
        lines += [f'{key} "{value}";' for key, value in settings.items()]
        self._config = write(directory / "apt.conf", "\n".join(lines))
        self._apt("apt-get", "update", "--error-on=any")

    def _apt(self, program, *words):
        command = ["env", "LC_ALL=C", program, "-q", "-c", self._config, *words]
        done = isolation.with_network(subprocess.run, command, cwd=self._directory, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def dependencies(self, package):
        return re.findall(r"Depends: (\S+)", self._apt("apt-cache", "depends", package))

    def unpack(self, packages, root):
        self._apt("apt-get", "download", *packages)
        for archive in self._directory.glob("*.deb"):
            subprocess.run(["dpkg", "-x", archive, root], check=True)
            archive.unlink()
        return root


def cached(name, suite, fill):
    """Give `.venv/debian/NAME`, which `fill(Suite, scratch, result)` makes once. Call it outside `place`."""
    kept = isolation.CHECKOUT / ".venv/debian" / name
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as work:
            fill(Suite(suite, Path(work, "apt")), Path(work, "scratch"), Path(work, "result"))
            with contextlib.suppress(OSError):  # another worker was quicker
                Path(work, "result").rename(kept)
    return kept
