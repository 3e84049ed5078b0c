"""The daemon's side of the container back end."""

import asyncio
import contextlib
import logging
import os
import shlex
import weakref
from collections.abc import Collection, Iterator

import msgspec

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.protocol.channel import ChannelClosedError
from agentguard.sandbox.container import engine as engines
from agentguard.sandbox.container import layout, loader, removal
from agentguard.sandbox.container.arguments import PLACE, STORAGE_LABEL, ContainerSpec
from agentguard.sandbox.container.engine import Engine, EngineError
from agentguard.sandbox.container.engine_images import EngineImage
from agentguard.sandbox.container.environment import OF_SESSION
from agentguard.sandbox.container.handle import ContainerSandbox
from agentguard.sandbox.container.launch import ContainerLauncher
from agentguard.sandbox.container.layout import COPIES, Layout
from agentguard.sandbox.container.records import ContainerRecords, StorageRecord, engine_key
from agentguard.sandbox.jail.child.rlimits import SPARE_PROCESSES
from agentguard.sandbox.mounts.builder import OWN
from agentguard.sandbox.spec import Mount, MountKind, SandboxSpec
from agentguard.sandbox.transport import host_end
from agentguard.sandbox.transport.python_bundle import PythonBundle
from agentguard.util import atomic, timeouts

EXAMPLE_IMAGE = "buildpack-deps:bookworm"  # one that has git, compilers and Python

_MUCH_BYTES = 256 * 1024 * 1024
_OWN_MEMORY = 32 * 1024 * 1024  # the supervisor's and the guest's
_RUNTIME_THREADS, _THREADS_FOR_ONE = 1024, 4  # of the host, under a runtime with a kernel of its own
_CLOSING_SECONDS = timeouts.scaled(20)
_NONCE = f"{PLACE}/nonce"

_log = logging.getLogger(__name__)


class ContainerBackend:
    """Starts sandboxes in containers, and keeps track of their volumes."""

    def __init__(self, data_dir: str) -> None:
        self._records = ContainerRecords(data_dir)
        self._runtime = PythonBundle(data_dir, "agentguard.guest.supervisor.container_init")
        self._launcher = ContainerLauncher()
        # One for each storage directory, and one for the images of each engine.
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._removals: set[asyncio.Task[object]] = set()

    def _lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    async def start(self, spec: SandboxSpec) -> ContainerSandbox:
        placed = layout.of(spec)
        record = await self._record(spec)
        engine = record.engine
        if not spec.image and not engine.is_this_machine:
            raise _needs_image(engine, "is on another machine")
        async with self._lock(record.id):
            image = await asyncio.to_thread(
                EngineImage, record.owner, spec.image, placed.layer, await self._runtime.directory()
            )
            record.loader, record.copied = _loader_spec(record, spec, image.name), loader.host_paths(placed)
            os.makedirs(spec.storage, 0o700, exist_ok=True)
            await asyncio.to_thread(self._records.save, record)  # before anything is made that it would have to find
            await self._provide_volumes(record)
            await image.provide(engine, self._lock(engine_key(engine)))
            try:
                return await self._start_containers(record, spec, placed)
            except Exception:
                with contextlib.suppress(EngineError):
                    await removal.remove_containers(record)
                raise

    async def _record(self, spec: SandboxSpec) -> StorageRecord:
        """Return the record of the spec's storage: with the engine that it began on, or else with the caller's."""
        options = spec.host.container
        if not (record := self._records.find(spec.storage)):
            return self._records.new(spec.storage, await engines.describe(engines.find(options, spec.host.path)))
        client, replace = record.engine.client, msgspec.structs.replace
        env = client.env | {name: value for name, value in options.env if name in OF_SESSION}
        record.engine = replace(record.engine, client=replace(client, env=env))
        return record

    async def _provide_volumes(self, record: StorageRecord) -> None:
        engine = record.engine
        present = await removal.volumes(engine, f"{STORAGE_LABEL}={record.id}")
        missing = [name for name in map(record.volume, layout.VOLUMES) if name not in present]
        if record.has_volumes and (lost := next((one for one in missing if one != record.volume(COPIES)), None)):
            raise AgentGuardError(
                f"{engine.client} does not have the task's volume {lost}.",
                "Restore it. If it was pruned, what had been exported is on the task's branch: remove the task.",
            )
        if present:
            await removal.remove_containers(record)
        labels = [f"--label={key}={value}" for key, value in record.labels.items()]
        for name in missing:
            await engine.client.run("volume", "create", *labels, name, purpose="create a volume")

    async def _start_containers(self, record: StorageRecord, spec: SandboxSpec, placed: Layout) -> ContainerSandbox:
        engine, launcher = record.engine, self._launcher
        async with contextlib.AsyncExitStack() as undo:
            sent = await self._load(record, spec, placed)
            wanted = _task_spec(record, spec, placed)
            name = await launcher.create(engine, wanted, _settings(engine, spec, wanted))
            container, report = await launcher.start(engine, wanted, name)
            undo.push_async_callback(container.destroy)
            try:
                container.relay.supervisor.send_message({"op": "start"})
                await host_end.expect(container.relay.supervisor, host_end.SupervisorDone)
            except ChannelClosedError as error:
                fix = "Run `agentguard doctor`."
                raise AgentGuardError(f"the guest did not start on {engine.client}: {error}.", fix) from None
            if not record.has_volumes:
                record.has_volumes = True
                await asyncio.to_thread(self._records.save, record)
            undo.pop_all()
        hard = {"open_files", *(engine.controllers - {"pids"}), *["pids"] * (engine.keeps_id or report.gvisor)}
        enforced = ["container", "podman" if engine.is_podman else "docker", *filter(None, [wanted.runtime])]
        enforced += ["rootless"] * engine.rootless + ["namespaces", "no-capabilities", "no-new-privs", "seccomp"]
        enforced += ["cgroup"] * bool(engine.controllers)
        sandbox = ContainerSandbox(container, enforced, frozenset(hard), network=spec.network)
        sandbox.missing_protections += _notices(engine, spec, sent)
        return sandbox

    async def _load(self, record: StorageRecord, spec: SandboxSpec, placed: Layout) -> int:
        """Run the loader. Without an image, it first shows that the engine sees this machine's files."""
        assert record.loader is not None
        engine, wanted, nonce = record.engine, record.loader, None
        if not spec.image:
            nonce = os.urandom(16).hex()
            atomic.replace(path := os.path.join(spec.storage, "nonce"), nonce.encode(), mode=0o644)
            wanted = msgspec.structs.replace(wanted, mounts=[*wanted.mounts, Mount(MountKind.RO_BIND, _NONCE, path)])
        try:
            name = await self._launcher.create(engine, wanted, {"role": "loader"})
            container, report = await self._launcher.start(engine, wanted, name)
        except EngineError as failure:
            if nonce and path[-100:] in failure.message:
                raise _needs_image(engine, "does not see this machine's files") from None
            raise
        try:
            if report.nonce != nonce:
                raise _needs_image(engine, "does not see this machine's files")
            return await loader.load(container, placed, spec.storage, only_these=spec.network)
        finally:
            await container.destroy()

    async def refresh(self, storage: str, source: str) -> None:
        """Make the changes in a copied host directory visible to the container that has this storage."""
        if not (record := self._records.find(storage)) or not record.loader:
            return
        mounts = [one for one in record.loader.mounts if one.kind != MountKind.VOLUME or one.path.endswith(COPIES)]
        wanted = msgspec.structs.replace(record.loader, mounts=mounts)
        async with self._lock(record.id):
            name = await self._launcher.create(record.engine, wanted, {"role": "loader"})
            container, _ = await self._launcher.start(record.engine, wanted, name)
            try:
                await loader.update(container, {k: v for k, v in record.copied.items() if paths.is_within(v, source)})
            finally:
                await container.destroy()

    async def remove(self, storage: str) -> None:
        """Remove the volumes of a storage directory. If that raises AgentGuardError, its record stays."""
        if record := self._records.find(storage):
            await self._remove(record)

    async def _remove(self, record: StorageRecord) -> None:
        async with self._lock(record.id):
            await removal.remove_storage(record)
            self._records.delete(record)

    def remove_abandoned(self) -> None:
        """Begin to remove the volumes whose storage directories have gone."""

        async def remove(record: StorageRecord) -> None:
            try:
                await self._remove(record)
            except EngineError as failure:
                _log.warning("volumes are left for `agentguard gc`: %s", failure.message)

        for record in filter(self._records.is_abandoned, self._records.all()):
            self._removals.add(job := asyncio.create_task(remove(record)))
            job.add_done_callback(self._removals.discard)

    async def collect(self, digests: Collection[str]) -> list[str]:
        """Remove all that no task uses, but the roots of `digests`. Return a sentence for each engine that fails."""
        await self.removed()

        async def clean(engine: Engine) -> str:
            try:
                for record in filter(self._records.is_abandoned, self._records.all()):
                    if engine_key(record.engine) == engine_key(engine):
                        await self._remove(record)
                async with self._lock(engine_key(engine)):
                    await removal.remove_leftovers(engine, self._records, digests)
            except EngineError as failure:
                return " ".join(failure.message.split())
            return ""

        return list(filter(None, await asyncio.gather(*map(clean, self._records.engines()))))

    async def removed(self) -> None:
        """Wait for the removals that `remove_abandoned` has begun."""
        await asyncio.shield(asyncio.gather(*self._removals))

    async def close(self) -> None:
        """Give the removals a moment. The next daemon takes up those that are cut short."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._removals), _CLOSING_SECONDS)


def _needs_image(engine: Engine, why: str) -> AgentGuardError:
    pull = shlex.join(["agentguard", "image", "pull", EXAMPLE_IMAGE])
    return AgentGuardError(
        f"{engine.client} {why}, so the task cannot use this machine's tools, and needs an image.",
        f"Pull one that has git, as with `{pull}`, and name it with --image.",
    )


def _unavoidable(engine: Engine, *more: str) -> list[Mount]:
    """Ask for the mounts in memory that gVisor, or Podman for Docker's client, would add where there is none."""
    return [Mount(MountKind.TMPFS, path) for path in (*more, *["/run"] * (engine.is_podman != engine.is_podman_client))]


def _loader_spec(record: StorageRecord, spec: SandboxSpec, image: str) -> ContainerSpec:
    mounts = [Mount(MountKind.VOLUME, f"{PLACE}/volumes/{name}", record.volume(name)) for name in layout.VOLUMES]
    mounts += _unavoidable(record.engine, "/tmp", "/var/tmp")
    return ContainerSpec(image=image, labels=record.labels, mounts=mounts, runtime=spec.host.container.runtime)


def _task_spec(record: StorageRecord, spec: SandboxSpec, placed: Layout) -> ContainerSpec:
    assert record.loader is not None
    limits, can = spec.limits, record.engine.controllers
    mounts = [*_unavoidable(record.engine), Mount(MountKind.VOLUME, OWN, COPIES), *placed.mounts]
    pids = limits.pids and limits.pids + SPARE_PROCESSES
    if pids and record.loader.runtime:
        pids = _THREADS_FOR_ONE * pids + _RUNTIME_THREADS
    return msgspec.structs.replace(
        record.loader,
        mounts=[
            one._replace(source=record.volume(one.source)) if one.kind == MountKind.VOLUME else one for one in mounts
        ],
        read_only=[OWN],
        memory=limits.memory + _OWN_MEMORY if limits.memory and "memory" in can else None,
        cpus=limits.cpus if "cpus" in can else None,
        pids=pids if "pids" in can else None,
    )


def _settings(engine: Engine, spec: SandboxSpec, wanted: ContainerSpec) -> dict[str, object]:
    """Return what the supervisor of a task's container is told."""
    return {
        "role": "task",
        "limits": spec.limits,
        "volumes": [one.path for one in wanted.mounts if one.kind == MountKind.VOLUME and one.path != OWN],
        "tmpfs": [one.path for one in wanted.mounts if one.kind == MountKind.TMPFS],
        "controllers": sorted(engine.controllers),
        "own_user": engine.keeps_id,
    }


def _notices(engine: Engine, spec: SandboxSpec, sent: int) -> Iterator[str]:
    if not engine.is_this_machine:
        yield f"The task runs on {engine.client}. That machine sees its files and its traffic, but no credential."
    if spec.limits.memory and "memory" not in engine.controllers:
        yield f"{engine.client} has no cgroup for memory, so limits.memory is sampled, and can be passed briefly."
    if engine.selinux and not spec.image:
        yield "The container has no SELinux label, since it could not read your tools with one. With --image it has."
    if sent > _MUCH_BYTES:
        yield f"{sent >> 20} MiB were copied to the engine. Tools and data need no copy if they are in the image."
