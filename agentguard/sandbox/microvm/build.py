"""The program behind `image build`. It is a process of its own, so that it slows no running task's proxy."""

import contextlib
import datetime
import fcntl
import os
import time
from collections.abc import Iterable, Iterator

import msgspec

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.sandbox.microvm import image, kernel, squashfs
from agentguard.sandbox.microvm.image import Image, Recipe
from agentguard.sandbox.mounts.builder import OWN, MountRequest, build_mounts
from agentguard.sandbox.mounts.path_resolver import LISTS
from agentguard.sandbox.spec import MountKind
from agentguard.sandbox.transport import jailed_process, walk

_PROGRESS_SECONDS = 0.5


class BuildRequest(msgspec.Struct, kw_only=True):
    """What the daemon tells the build process."""

    recipe: Recipe
    folder: str
    env: dict[str, str]  # only the variables by which tools are found
    checkout: str | None
    hidden: list[str]

    def left_out(self) -> set[str]:
        """Return the real paths of the host that the image must not hold."""
        secrets = (*(f"{paths.home(self.env)}/{name}" for name in LISTS["home_secrets"]), *LISTS["system_secrets"])
        named = (*self.recipe.without, *self.hidden, *filter(None, [self.checkout]))
        return set(map(os.path.realpath, (*named, *secrets * bool(self.recipe.source))))


def main() -> int:
    """Read a BuildRequest from stdin, a socket, and build it. Send progress, and then a result or an error."""
    with contextlib.suppress(ConnectionError, EOFError):  # the daemon no longer wants it
        link = frames.BlockingChannel(0)
        order = msgspec.convert(link.receive_message(), BuildRequest)
        try:
            link.send_message(event="result", value=_Build(order, link).run())
        except AgentGuardError as failure:
            link.send_message(**failure.to_message())
        except OSError as error:
            link.send_message(
                **AgentGuardError(f"cannot build the image: {error}.", "Check that the disk has room.").to_message()
            )
    return 0


class _Build:
    def __init__(self, order: BuildRequest, link: frames.BlockingChannel) -> None:
        self._order, self._link = order, link
        self._told = 0.0
        self._made: list[str] = []
        self._sandbox_spec = build_mounts(
            MountRequest(order.env, order.checkout or f"{OWN}/worktree", "", backend="microvm")
        ).spec

    def _tell(self, step: str, done: int = 0, total: int = 0) -> None:
        if done in (0, total) or time.monotonic() > self._told + _PROGRESS_SECONDS:
            self._told = time.monotonic()
            self._link.send_message(event="progress", step=step, done=done, total=total)

    def run(self) -> list[str]:
        """Build the image. Return the parts that were made, as opposed to found in the cache."""
        recipe, folder = self._order.recipe, self._order.folder
        if not (mksquashfs := jailed_process.find("mksquashfs", self._sandbox_spec.host.path)):
            raise AgentGuardError(
                "an image is made with mksquashfs, which is not installed.", "sudo apt install squashfs-tools"
            )
        if recipe.source and not os.path.exists(recipe.source):
            raise AgentGuardError(f"there is no {recipe.source}.", "Name a root directory, or a tarball of one.")
        found = kernel.find(recipe.kernel)
        os.makedirs(folder, exist_ok=True)
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
        old = image.read(folder)
        try:
            new = self._make(found, mksquashfs)
            image.write(folder, new)
            old = new
        finally:
            image.tidy(folder, old)
        return self._made

    def _make(self, found: kernel.Kernel, mksquashfs: str) -> Image:
        order, recipe = self._order, self._order.recipe
        kernel_part = self._kernel(found)
        lacks = order.left_out()
        holds = [] if recipe.source else self._tools(lacks)
        marks = (
            {recipe.source: image.mark(recipe.source)}
            if recipe.source
            else image.marks_of(holds, self._sandbox_spec.host.path)
        )
        root = self._root(*self._contents(holds, lacks, marks), mksquashfs, found.compression())
        return Image(
            recipe=recipe,
            built=datetime.datetime.now(datetime.UTC),
            release=found.release,
            kernel=kernel_part,
            root=root,
            holds=tuple(holds),
            lacks=tuple(sorted(lacks)),
            compression=tuple(found.compression()),
            marks=marks,
        )

    def _contents(
        self, holds: list[str], lacks: set[str], marks: dict[str, str]
    ) -> tuple[Iterable[squashfs.Member], object]:
        """Return the root's files, and a cache key that changes when they do."""
        source, without = self._order.recipe.source, self._order.recipe.without
        self._tell("listing files")
        if not source:
            items = [item for path in holds for item in walk.walk(path, path[1:], lacks)]
        elif os.path.isdir(source):
            top = os.path.realpath(source)
            inner = (top.rstrip("/") + path for path in (*without, "/proc", "/sys", "/dev"))
            items = list(walk.walk(top, "", {*inner, *(path for path in lacks if path != top)}))
        else:
            status = os.stat(source)
            members = squashfs.of_tarball(source, without, lambda at: self._tell("root", at, status.st_size))
            return members, (source, marks, status.st_ctime_ns, without)
        return squashfs.of_files(self._counted(items)), items

    def _root(self, members: Iterable[squashfs.Member], key: object, mksquashfs: str, compression: list[str]) -> str:
        name = f"root-{image.digest((key, compression))}"
        if not os.path.exists(path := os.path.join(self._order.folder, name)):
            squashfs.write(members, f"{path}.new", mksquashfs, compression)
            _settle(f"{path}.new")
            os.rename(f"{path}.new", path)
            self._made.append("root")
        return name

    def _tools(self, lacks: set[str]) -> list[str]:
        """Return the system and tool paths that a jail would mount, whichever repository it was in."""
        env = {**self._order.env, "PATH": ":".join(self._sandbox_spec.host.path)}
        sandbox_spec = build_mounts(MountRequest(env, f"{OWN}/worktree", "", backend="microvm")).spec
        tools = set(sandbox_spec.host.tools)
        shown = (
            entry.path for entry in sandbox_spec.entries if entry.kind == MountKind.RO_BIND and entry.path in tools
        )
        return [path for path in shown if not any(paths.is_within(path, other) for other in ("/sys", *lacks))]

    def _kernel(self, found: kernel.Kernel) -> str:
        if not os.path.isdir(os.path.join(self._order.folder, kernel.folder_name(found))):
            self._tell(f"kernel {found.release}")
            self._made.append("kernel")
        return kernel.install(found, self._order.folder, self._sandbox_spec.host.path)

    def _counted(self, items: list[walk.Item]) -> Iterator[walk.Item]:
        done, total = 0, sum(item.size for item in items)
        for item in items:
            yield item
            if item.size:
                self._tell("root", done := done + item.size, total)


def _settle(path: str) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
