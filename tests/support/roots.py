"""A small root file system for a microVM, from this machine's own programs, and a kernel to go with it."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import isolation
from support.requirements import USUAL_PATH
from support.user import SYSTEM_PATH, need

_KERNEL = isolation.CHECKOUT / ".venv/guest-kernel"
_NO_KERNEL = "needs a kernel for microVMs: set GUEST_KERNEL, or on Debian run apt-get update"
_PROGRAMS = """
sh bash git curl cat chmod cp cut dd df env grep head id ln ls mkdir mkfifo mv nproc readlink rm sed seq sha256sum sleep
stty sync tail tee touch tr true uname unshare wc
"""
_PYTHON_EXTRAS = ("test", "config-*", "lib2to3", "distutils", "ensurepip", "idlelib", "pydoc_data")


def kernel():
    """An unpacked kernel package: that of GUEST_KERNEL, or Debian's for clouds. Call it outside `place`."""
    if named := os.environ.get("GUEST_KERNEL"):
        return Path(named)
    if not _KERNEL.exists():
        needs = subprocess.getoutput("LC_ALL=C apt-cache depends linux-image-cloud-amd64")
        package = re.search(r"Depends: (linux-image-\S+)", needs) or pytest.skip(_NO_KERNEL)
        download = ["apt-get", "-qq", "download", package[1]]
        _KERNEL.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_KERNEL.parent) as work:
            if isolation.with_network(subprocess.run, download, cwd=work).returncode:
                pytest.skip(_NO_KERNEL)
            subprocess.run(["dpkg", "-x", *Path(work).glob("*.deb"), f"{work}/all"], check=True)
            with contextlib.suppress(OSError):  # another worker was quicker
                Path(work, "all").rename(_KERNEL)
    return _KERNEL


def add(root, *programs):
    """Each at its own path, with its libraries."""
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for path in {*map(str, programs), *re.findall(r"(/\S+) \(0x", listed)}:
        place = root / os.path.realpath(os.path.dirname(path))[1:] / os.path.basename(path)
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, place)


def make(root):
    for name in ("bin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    python = Path("/usr/bin/python3").resolve()
    library = Path("/usr/lib", python.name)
    shutil.copytree(library, root / str(library)[1:], symlinks=True, ignore=shutil.ignore_patterns(*_PYTHON_EXTRAS))
    add(
        root,
        *(need(name, f"{USUAL_PATH}:{SYSTEM_PATH}") for name in _PROGRAMS.split()),
        "/usr/bin/python3",
        *library.glob("*/*.so"),
    )
    (root / "etc").mkdir(exist_ok=True)
    (root / "etc/os-release").write_text("ID=test-image\n")
    return root
