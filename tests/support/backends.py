"""Fixtures that put a user on each back end. The microVM is emulated, and on Firecracker where that can run."""

import functools
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from support import engines, isolation, roots
from support.user import QUIET_DEFAULTS, SYSTEM_PATH, User, descendants, need


def _firecracker():
    """Its path, if the user whom tests run as can use KVM."""
    usable = os.access("/dev/kvm", os.R_OK | os.W_OK)
    if usable and isolation.STARTED_AS_ROOT:
        usable = os.stat("/dev/kvm").st_mode & 0o006 == 0o006
    return shutil.which("firecracker") if usable else None


BUILT = ("images", "runtimes")  # what `image build` leaves in the data directory
FIRECRACKER = _firecracker()
VMS = ["qemu", *["firecracker"] * bool(FIRECRACKER)]
OWN_KERNEL = ["gvisor", *VMS]
CONTAINERS = list(engines.KINDS)
EVERY = ["jail", *OWN_KERNEL, *CONTAINERS]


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
def image_or_skip(request):
    """A function that gives the image or skips the test, so that the other back ends can do without it."""
    users = [item for item in request.session.items if "image_or_skip" in item.fixturenames]
    if all(hasattr(item, "callspec") and item.callspec.params.get("backend") in CONTAINERS for item in users):
        yield None
        return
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


@pytest.fixture(scope="session")
def small_root():
    """A function that gives the small image's files, which it makes at its first call."""
    places = []

    @functools.cache
    def made():
        places.append(Path(tempfile.mkdtemp(prefix="agentguard-root-", dir="/var/tmp")))
        return roots.make(places[0] / "root")

    yield made
    for place in places:
        isolation.remove_tree(place)


def choose(user, kind, image=None, pool=0, more="", snapshot=False):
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
    how = f"vmm = '{kind}', emulate = {json.dumps(kind == 'qemu')}, pool = {pool}, snapshot = {json.dumps(snapshot)}"
    user.defaults(f'backend = "microvm"\nmicrovm = {{ {how} }}\n{more}\n{QUIET_DEFAULTS}')
    if image:
        user.data.mkdir(parents=True, exist_ok=True)
        for name in BUILT:
            shutil.rmtree(user.data / name, ignore_errors=True)
            shutil.copytree(image.data / name, user.data / name, copy_function=os.link)


def on(kinds, slow=(), quick=()):
    """Marks a test that takes the fixture `backend`. It is slow on `slow`, and on engines not in `quick`."""
    slow = {*slow, *engines.KINDS} - {*quick}
    cases = [
        pytest.param(kind, marks=[pytest.mark.slow] * (kind in slow) + [pytest.mark.root] * (kind in engines.KINDS))
        for kind in kinds
    ]
    return pytest.mark.parametrize("backend", cases, indirect=True)


@pytest.fixture
def backend(image_or_skip, small_root, user, request):
    if request.param in engines.KINDS:
        with engines.chosen(user, request.param, small_root) as user.engine:
            yield request.param
    else:
        choose(user, request.param, image_or_skip() if request.param in VMS else None)
        yield request.param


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
