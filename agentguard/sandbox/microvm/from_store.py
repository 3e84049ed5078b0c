"""Makes what a microVM needs to boot a stored image, when that is first needed: a squashfs, and a kernel."""

import contextlib
import datetime
import fcntl
import glob
import os
import shutil
import subprocess
from collections.abc import Iterator

from agentguard.errors import AgentGuardError
from agentguard.sandbox.microvm import image, kernel
from agentguard.sandbox.microvm.image import Image, Recipe
from agentguard.sandbox.spec import HostPaths, ImageRoot, inside_id
from agentguard.sandbox.transport import jailed_process

_FOLDER, _ROOT = "microvm", "root"


def folder_of(stored: ImageRoot) -> str:
    return os.path.join(os.path.dirname(stored.root), _FOLDER)


def made(data_dir: str, stored: ImageRoot, host: HostPaths, named_kernel: str | None = None) -> tuple[Image, str]:
    """Return the image for a VM and its directory, making them if need be. This blocks.

    Without `named_kernel` it takes the kernel of an earlier image, or else this machine's.
    """
    folder = folder_of(stored)
    with _locked(folder):
        old = image.read(folder)
        if old and not named_kernel and all(os.path.exists(f"{folder}/{part}") for part in (old.kernel, old.root)):
            return old, folder
        if not (mksquashfs := jailed_process.find("mksquashfs", host.path)):
            raise AgentGuardError(
                "a microVM's root is made with mksquashfs, which is not installed.", "sudo apt install squashfs-tools"
            )
        if not named_kernel and (earlier := _earlier(data_dir, host.microvm.image)):
            release, name, compression = earlier[0].release, earlier[0].kernel, earlier[0].compression
            if not os.path.isdir(f"{folder}/{name}"):
                shutil.rmtree(draft := f"{folder}/{name}.new", ignore_errors=True)
                shutil.copytree(f"{earlier[1]}/{name}", draft, copy_function=os.link)
                os.rename(draft, f"{folder}/{name}")
        else:
            found = _find_kernel(named_kernel)
            release, compression = found.release, tuple(found.compression())
            name = kernel.install(found, folder, host.path)
        root = f"{_ROOT}-{image.digest(compression)}"
        if not os.path.exists(f"{folder}/{root}"):
            _pack(mksquashfs, stored.root, f"{folder}/{root}", compression)
        now = datetime.datetime.now(datetime.UTC)
        recipe = Recipe(name=stored.digest, source=stored.digest)
        new = Image(recipe=recipe, built=now, release=release, kernel=name, root=root, compression=compression)
        image.write(folder, new)
        image.tidy(folder, new)
        return new, folder


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
        with open(os.path.join(os.path.dirname(folder), "lock"), "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise AgentGuardError(f"cannot prepare the image for a microVM: {error}.", "Check the disk's room.") from None


def _find_kernel(named: str | None) -> kernel.Kernel:
    try:
        return kernel.find(named)
    except AgentGuardError as failure:
        hint = "" if named else " `agentguard image pull` and `agentguard image build` take that flag."
        raise AgentGuardError(failure.message, failure.fix + hint) from None


def _earlier(data_dir: str, preferred: str) -> tuple[Image, str] | None:
    """Find an image that has a kernel: the one of that name, or else the newest."""
    patterns = ("images/*", f"image-store/roots/*/{_FOLDER}")
    folders = (one for pattern in patterns for one in glob.glob(f"{glob.escape(data_dir)}/{pattern}"))
    found = [(one, folder) for folder in folders if (one := image.read(folder))]
    usable = (pair for pair in found if os.path.isdir(f"{pair[1]}/{pair[0].kernel}"))
    return max(usable, key=lambda pair: (pair[0].recipe.name == preferred, pair[0].built), default=None)


def _pack(mksquashfs: str, root: str, destination: str, compression: tuple[str, ...]) -> None:
    """Pack a root, whose files become the guest's user's. mksquashfs follows no link."""
    owner = ["-force-uid", str(inside_id(os.getuid())), "-force-gid", str(inside_id(os.getgid()))]
    options = ["-noappend", "-no-xattrs", "-exit-on-error", "-mem", "256M", "-quiet", "-no-progress"]
    command = [mksquashfs, root, draft := f"{destination}.new", *owner, *options, *compression]
    if (done := subprocess.run(command, env={}, stdin=subprocess.DEVNULL, capture_output=True)).returncode:
        why = " ".join(done.stderr[:300].decode(errors="replace").split())
        raise AgentGuardError(f"mksquashfs failed: {why}", "Check that the disk has room.")
    with open(draft, "rb") as file:
        os.fsync(file.fileno())
    os.rename(draft, destination)
