"""Runs the commands of `image build --run`: in a jail, as its root, on a copy of an image."""

import asyncio
import dataclasses
import os

from agentguard import paths
from agentguard.daemon.operations.cleanup import Cleanup
from agentguard.daemon.operations.temporary_task import TemporaryTask
from agentguard.daemon.planning.task_image import WRITE_VARIABLES
from agentguard.daemon.runners.startup import Startup
from agentguard.daemon.state import trash
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.policy import values
from agentguard.policy.schema import ImagesPolicy
from agentguard.protocol import control, daemon_requests
from agentguard.protocol.channel import Channel
from agentguard.proxy.tls import ca_bundle
from agentguard.sandbox.images.store import StoredImage
from agentguard.sandbox.mounts.builder import OWN, SCRATCH
from agentguard.sandbox.spec import Mount, MountKind
from agentguard.util.aio import run_until

# The copy must lack these, so that the jail's own can be mounted there. Every task has its own too.
NETWORK_FILES = ("/etc/hosts", "/etc/resolv.conf")

_HOME, _APT_CONFIG = f"{OWN}/home", f"{OWN}/apt.conf"
_MEASURE_SECONDS = 5
_EACH = 'cd /; umask 022; for line; do /bin/sh -c "$line" || exit; done'


async def run(
    manager: TaskManager,
    client: Channel,
    request: daemon_requests.Image,
    base: StoredImage,
    root: str,
    limits: ImagesPolicy,
) -> None:
    """Run the request's commands with `root`, a copy of `base`. Raise if one fails."""
    caller = request.caller
    start = control.StartRequest(
        cwd="/",
        env=caller.env,
        umask=0o022,
        argv=["/bin/sh", "-c", _EACH, "agentguard", *request.run],
        name=f"image-{os.urandom(3).hex()}",
        title="Build of an image",
        scratch=True,
        policy={
            "backend": "jail",
            "image": base.digest,
            "network": {"allow": [*limits.build_allow, *request.allow]},
            "limits": {"timeout": limits.timeout},
        },
    )
    task = TemporaryTask("the build", start, lambda startup: _as_root(startup, base, root), 1, client)
    too_large = AgentGuardError(
        f"the image has grown past {limits.max_size}, which is images.max_size.", "Raise that in your config."
    )
    status, _ = await run_until(task.run(manager, Cleanup(manager)), _outgrown(root, limits), too_large)
    if status is None:
        raise AgentGuardError("a limit has ended the build.", "See images.timeout and [limits] in your config.")
    if status:
        raise AgentGuardError(
            f"a command of the build failed with status {status}, so no image was made or changed.",
            "If a host was refused, pass --allow HOST.",
        )


async def _outgrown(root: str, limits: ImagesPolicy) -> None:
    await asyncio.sleep(_MEASURE_SECONDS)
    while await asyncio.to_thread(trash.disk_used, root) <= values.size(limits.max_size):
        await asyncio.sleep(_MEASURE_SECONDS)


def _as_root(startup: Startup, base: StoredImage, root: str) -> None:
    """Put the writable copy in place of the image, and take out each mount that would leave a trace in it."""
    launch, spec = startup.launch, startup.launch.mounts.spec
    if spec.backend != "jail":
        raise AgentGuardError(
            f"a build runs in the jail, and your profile asks for {spec.backend}.", "Build elsewhere."
        )
    assert launch.first is not None
    # apt gives up root for another user, which a jail lacks, and reads no variable for its roots.
    apt = 'APT::Sandbox::User "root";\n'
    apt += f'Acquire::https::CaInfo "{OWN}/{ca_bundle.BUNDLE}";\n' * launch.proxy.trust.adds
    entries = [Mount(MountKind.VOLUME, _HOME, "home"), Mount(MountKind.FILE, _APT_CONFIG, apt)]
    for entry in spec.entries:
        is_own = paths.is_within(entry.path, OWN) and entry.path != _HOME
        if is_own or entry.path in (*NETWORK_FILES, SCRATCH, "/dev/shm"):
            entries.append(entry)
    spec = spec._replace(entries=tuple(entries), image=None, writable_root=root)
    launch.first.prepare["home"] = _HOME
    env = {"DEBIAN_FRONTEND": "noninteractive", **launch.run["env"], "APT_CONFIG": _APT_CONFIG}
    env |= {"HOME": _HOME, "USER": "root", "LOGNAME": "root"}
    env |= {name: base.env[name] for name in WRITE_VARIABLES if name in base.env}
    mounts = dataclasses.replace(launch.mounts, spec=spec, home=_HOME)
    startup.launch = dataclasses.replace(launch, mounts=mounts, run=launch.run | {"env": env})
