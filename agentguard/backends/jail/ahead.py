"""A whole jail built ahead of time, for a caller who starts one task after another. It is used once, or never.

It is built on empty stand-ins for the task's own files. A mount follows a rename, so they then move into place.
"""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Awaitable, Callable

from agentguard import paths
from agentguard.backends.jail.building import Jail
from agentguard.backends.plan import Kind, Plan
from agentguard.errors import Failure

AFTER_SECONDS = 0.05  # the task that has just started needs the processors

_KEPT_SECONDS = 60
_OF_THE_HOST = (Kind.SHOW, Kind.DEVICE)


def is_for_a_new_task(plan: Plan) -> bool:
    return plan.network and not plan.nests and not os.path.exists(os.path.join(plan.storage, "home"))


def moved(plan: Plan, directory: str) -> Plan:
    """The same plan for a task in another directory, with no machine id."""
    own = os.path.dirname(plan.storage)
    entries = tuple(
        entry._replace(source=directory + entry.source.removeprefix(own))
        if entry.kind == Kind.SHOW and entry.source.startswith(f"{own}/")
        else entry
        for entry in plan.entries
    )
    return with_machine_id(plan._replace(entries=entries, storage=directory + plan.storage.removeprefix(own)), "")


def with_machine_id(plan: Plan, text: str) -> Plan:
    """Each sandbox has its own, so that is no difference between two plans."""
    entries = (entry._replace(source=text) if entry.path == "/etc/machine-id" else entry for entry in plan.entries)
    return plan._replace(entries=tuple(entries))


def _own(plan: Plan) -> list[str]:
    """Its volumes, and what it is shown of its own directory."""
    top = os.path.dirname(plan.storage)
    shown = (one.source for one in plan.entries if one.kind == Kind.SHOW and paths.is_within(one.source, top))
    volumes = (os.path.join(plan.storage, one.source) for one in plan.entries if one.kind == Kind.VOLUME)
    return list(dict.fromkeys((*shown, *volumes)))


def of_the_host(plan: Plan) -> list[object]:
    """If this has changed, the jail's mounts show what is no longer there."""
    top = os.path.dirname(plan.storage) + "/"
    found = (
        os.lstat(one.source) for one in plan.entries if one.kind in _OF_THE_HOST and not one.source.startswith(top)
    )
    with open("/proc/self/mountinfo", "rb") as mounts:
        return [mounts.read(), *((status.st_dev, status.st_ino) for status in found)]


def stand_ins(like: Plan) -> list[tuple[str, bool]]:
    """Each one's path from the task's directory, and whether it is a file."""
    top = os.path.dirname(like.storage)
    return [(os.path.relpath(path, top), os.path.isfile(path)) for path in _own(like)]


def make(directory: str, wanted: list[tuple[str, bool]]) -> None:
    for name, is_file in wanted:
        path = os.path.join(directory, name)
        os.makedirs(os.path.dirname(path) if is_file else path, 0o700, exist_ok=True)
        if is_file:
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))


def hand_over(built: Plan, wanted: Plan) -> None:
    """Each stand-in takes what the task has there so far, and then its place. Raises OSError."""
    for stand_in, real in zip(_own(built), _own(wanted), strict=True):
        if os.path.isfile(real):
            # With no truncation and no rename over a file, either of which has ext4 write it out at once.
            with open(real, "rb") as source, open(stand_in, "ab") as sink:
                sink.write(source.read())
            os.unlink(real)
        elif os.path.isdir(real):
            for name in os.listdir(real):
                os.rename(os.path.join(real, name), os.path.join(stand_in, name))
        else:
            os.makedirs(os.path.dirname(real), 0o700, exist_ok=True)
        os.rename(stand_in, real)


class Ahead:
    """Keeps one jail ready, once two tasks in a row have had the same plan."""

    def __init__(self, directory: str, build: Callable[[Plan], Awaitable[Jail]]) -> None:
        self._directory, self._build = directory, build
        self._last: Plan | None = None
        self._turn = asyncio.Lock()
        self._ready: tuple[Jail, Plan, list[object]] | None = None
        self._keeping: asyncio.Task[None] | None = None

    async def take(self, plan: Plan) -> Jail | None:
        if not self._ready:
            return None
        jail, built, seen = self._ready
        try:
            fits = jail.lives and moved(plan, self._directory) == built and of_the_host(plan) == seen
        except OSError:
            fits = False
        if not fits:
            return None
        self._ready = None
        try:
            hand_over(built, plan)
        except OSError as error:
            await jail.destroy()
            raise Failure(f"cannot give the jail its files: {error}.", "Check that the disk has room.") from None
        jail.meter.storage = plan.storage
        return jail

    def note(self, plan: Plan) -> None:
        like, last = moved(plan, self._directory), self._last
        self._last = like
        if self._keeping:
            self._keeping.cancel()
        self._keeping = asyncio.create_task(self._keep(like, stand_ins(plan))) if like == last else None

    async def _keep(self, like: Plan, wanted: list[tuple[str, bool]]) -> None:
        async with self._turn:
            await self._build_and_wait(like, wanted)

    async def _build_and_wait(self, like: Plan, wanted: list[tuple[str, bool]]) -> None:
        await asyncio.sleep(AFTER_SECONDS)
        try:
            with contextlib.suppress(Failure, OSError):
                shutil.rmtree(self._directory, ignore_errors=True)  # no command has ever been in there
                make(self._directory, wanted)
                seen = of_the_host(like)
                jail = await self._build(with_machine_id(like, f"{os.urandom(16).hex()}\n"))
                self._ready = jail, like, seen
                await asyncio.sleep(_KEPT_SECONDS)
        finally:
            unused, self._ready = self._ready, None
            if unused:
                await unused[0].destroy()

    async def close(self) -> None:
        if self._keeping:
            self._keeping.cancel()
        async with self._turn:
            shutil.rmtree(self._directory, ignore_errors=True)
