"""Mounts a host directory copy-on-write, with the changes in the sandbox's storage.

What must stay hidden has a whiteout in a layer between the two. That goes by name, so unlike a mount it holds when the
host replaces the file.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterable

from agentguard.sandbox import syscalls
from agentguard.sandbox.spec import Mount


def mount(entry: Mount, hidden: Iterable[str], storage: str, attributes: int) -> int:
    """Return a detached overlay of the entry's source, without the paths in `hidden`."""
    name = hashlib.sha256(os.fsencode(f"{entry.path}\0{entry.source}")).hexdigest()[:16]
    upper = os.path.join(storage, "overlays", name)
    # These two are new at each run: what is hidden changes, and a volatile mount's work directory serves only once.
    whiteouts, work = (f"{upper}.{os.urandom(4).hex()}" for _ in range(2))
    for folder in (upper, whiteouts, work):
        os.makedirs(folder, 0o755, exist_ok=True)
    _make_whiteouts(whiteouts, entry.source, hidden)
    with contextlib.ExitStack() as opened:

        def by_descriptor(path: str) -> str:  # so that no character of a path needs escaping
            opened.callback(os.close, fd := os.open(path, os.O_PATH | os.O_DIRECTORY))
            return f"/proc/self/fd/{fd}"

        mounted = syscalls.fsmount(
            "overlay",
            attributes,
            "userxattr",
            "volatile",  # or else the end of each task would flush the whole file system
            lowerdir=f"{by_descriptor(whiteouts)}:{by_descriptor(entry.source)}",
            upperdir=by_descriptor(upper),
            workdir=by_descriptor(work),
        )
    # The kernel makes these with no permission, and the task's disk usage could not be measured.
    for path in ("work", "work/incompat", "work/incompat/volatile"):
        os.chmod(os.path.join(work, path), 0o700)
    return mounted


def _make_whiteouts(layer: str, source: str, hidden: Iterable[str]) -> None:
    first, made = None, dict[str, bool]()
    for path in sorted(hidden, key=len):
        folder = os.path.dirname(path)
        if folder not in made:
            # In a directory that only this layer has, a whiteout would be listed.
            made[folder] = os.path.isdir(os.path.join(source, folder))
            try:
                os.makedirs(os.path.join(layer, folder) if made[folder] else layer, 0o755, exist_ok=True)
            except (FileExistsError, NotADirectoryError):  # all of it is hidden already
                made[folder] = False
        if made[folder] and first:
            os.link(first, os.path.join(layer, path))  # which takes no inode
        elif made[folder]:
            os.mknod(first := os.path.join(layer, path), stat.S_IFCHR, 0)
