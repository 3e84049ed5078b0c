"""Fixtures that put a user on each back end. The microVM is emulated, and on Firecracker where that can run."""

import functools
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from support import isolation, roots
from support.user import QUIET_DEFAULTS, SYSTEM_PATH, User, descendants, need


def _firecracker():
    """Its path, if the user whom tests run as can use KVM."""
    usable = os.access("/dev/kvm", os.R_OK | os.W_OK)
    if usable and isolation.STARTED_AS_ROOT:
        usable = os.stat("/dev/kvm").st_mode & 0o006 == 0o006
    return shutil.which("firecracker") if usable else None


FIRECRACKER = _firecracker()
VMS = ["qemu", *["firecracker"] * bool(FIRECRACKER)]
OWN_KERNEL = ["gvisor", *VMS]
EVERY = ["jail", *OWN_KERNEL]


def _copy_image(data):
    """Take the image in another data directory, since an emulated machine would need minutes to build it."""
    with isolation.unprivileged():
        builder = User(Path(tempfile.mkdtemp(prefix="agentguard-image-", dir="/var/tmp")).resolve())
        shutil.copytree(data, builder.data)
    return builder


def _build_image():
    if built := os.environ.get("BUILT_IMAGE"):
        return _copy_image(built)
    for program in ("mksquashfs", "/usr/bin/python3", "curl"):
        need(program, SYSTEM_PATH)
    kernel = roots.kernel()
    with isolation.unprivileged():
        builder = User(Path(tempfile.mkdtemp(prefix="agentguard-image-", dir="/var/tmp")).resolve())
        builder.kernel, builder.root = kernel, roots.make(builder.place / "root")
        builder.ag("image", "build", "--from", builder.root, "--kernel", kernel)
        builder.finish()
    return builder


@pytest.fixture(scope="session")
def image_or_skip():
    """A function that gives the image or skips the test, so that the other back ends can do without it."""
    try:
        builder = _build_image()
    except pytest.skip.Exception as skipped:
        yield functools.partial(pytest.skip, skipped.msg)
        return
    yield lambda: builder
    isolation.remove_tree(builder.place)


@pytest.fixture(scope="session")
def image(image_or_skip):
    """A user who has built the small image, from the directory `root` in their place."""
    return image_or_skip()


def choose(user, kind, image=None, pool=0, more=""):
    """Make it this user's default. Their own config stays free for the test."""
    if kind not in VMS:
        if kind == "gvisor" and (runsc := need("runsc")) != shutil.which("runsc", path=user.env["PATH"]):
            user.add_to_path(Path(runsc).parent)
        user.defaults(f'backend = "{kind}"\n{more}\n{QUIET_DEFAULTS}')
        return
    if kind == "firecracker":
        user.env["PATH"] += f":{Path(FIRECRACKER).parent}"
    else:
        need("qemu-system-x86_64")
    how = f"vmm = '{kind}', emulate = {json.dumps(kind == 'qemu')}, pool = {pool}"
    user.defaults(f'backend = "microvm"\nmicrovm = {{ {how} }}\n{more}\n{QUIET_DEFAULTS}')
    if image:
        user.data.mkdir(parents=True, exist_ok=True)
        shutil.copytree(image.data / "images", user.data / "images", copy_function=os.link, dirs_exist_ok=True)


def on(kinds, slow=()):
    """Marks a test that takes the fixture `backend`. On the kinds in `slow` it is a slow one."""
    cases = [pytest.param(kind, marks=[pytest.mark.slow] * (kind in slow)) for kind in kinds]
    return pytest.mark.parametrize("backend", cases, indirect=True)


@pytest.fixture
def backend(image_or_skip, user, request):
    choose(user, request.param, image_or_skip() if request.param in VMS else None)
    return request.param


def vmms(user):
    """The ids of the daemon's QEMUs and Firecrackers."""
    found = []
    for pid in descendants(user.daemon_pid()):
        try:
            if Path(f"/proc/{pid}/comm").read_text().startswith(("qemu", "firecracker")):
                found.append(pid)
        except OSError:
            pass
    return found
