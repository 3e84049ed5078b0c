"""The daemon's side of a microVM's Docker engine: what the VM needs for one, and the request that starts it."""

import asyncio
import os
import shlex
from typing import Annotated, Any, Literal

import msgspec

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.guest.supervisor.microvm_init import COPIES_DIR
from agentguard.protocol import channel, docker
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.sandbox.microvm import docker_modules
from agentguard.sandbox.microvm.image import Image
from agentguard.sandbox.spec import DockerOptions, Mount, MountKind, SandboxSpec, inside_id
from agentguard.sandbox.transport import file_sync, host_end, python_bundle

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_INSTALL = "apt-get update && apt-get install -y docker.io"
_OWN_MOUNTS = (
    Mount(MountKind.SYMLINK, "/var/run", "/run"),
    Mount(MountKind.TMPFS, docker.STORE),  # only the engine has the store there
    Mount(MountKind.TMPFS, docker.CONFIG_DIR),
    Mount(MountKind.FILE, "/etc/resolv.conf", f"nameserver {docker.VM_ADDRESS}\n"),
)
_OWN_PATHS = (*(mount.path for mount in _OWN_MOUNTS), "/run/docker.sock", "/run/docker", "/run/containerd")


class ProgramsMissing(host_end.Message, tag="missing"):
    """The VM lacks these programs of the engine."""

    programs: Annotated[list[Literal["dockerd", "containerd", "runc", "iptables"]], msgspec.Meta(max_length=4)]


def with_mounts(entries: list[Mount]) -> list[Mount]:
    """Return `entries` with the engine's own places, and without anything of the host's engine."""
    return [*_OWN_MOUNTS, *(one for one in entries if not any(paths.is_within(one.path, own) for own in _OWN_PATHS))]


def modules(options: DockerOptions, found: Image, kernel: str) -> dict[str, str]:
    """Return the copy that brings the engine's modules from the directory of an image's kernel into the VM."""
    try:
        with open(os.path.join(kernel, docker_modules.LACKING)) as file:
            lacking = file.read().split()
    except FileNotFoundError:
        raise AgentGuardError(
            f"the image {options.image or found.recipe.name} was built without the kernel modules that Docker needs.",
            "Pull or build it again, with --kernel." if options.image else found.recipe.command(),
        ) from None
    if lacking:
        raise AgentGuardError(
            f"the kernel {found.release} lacks modules that Docker needs: {', '.join(lacking)}.",
            "Build the image with another --kernel, such as Debian's for clouds.",
        )
    return {docker_modules.DIRECTORY: os.path.join(kernel, docker_modules.DIRECTORY)}


def _request(spec: SandboxSpec, options: DockerOptions) -> dict[str, Any]:
    config = {
        **options.config,
        "storage-driver": "overlay2",
        "group": str(inside_id(os.getgid())),
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "default-address-pools": [{"base": docker.CONTAINER_ADDRESSES, "size": 24}],
        "ip6tables": False,
        "log-level": "warn",
    }
    return {
        "op": "docker",
        "modules": f"{COPIES_DIR}/{docker_modules.DIRECTORY}",
        "pids": spec.limits.pids,
        "runtime": python_bundle.PLACE,
        "python": shlex.join((*python_bundle.VARIABLES, *python_bundle.COMMAND[:2])),
        "env": {**options.env, "PATH": f"{options.env['PATH']}:{_SYSTEM_PATH}"},
        "config": config,
        "containers": options.containers,
    }


async def start_engine(supervisor: Channel, spec: SandboxSpec, options: DockerOptions, found: Image) -> None:
    """Start the engine beside a guest, and wait until it answers."""
    supervisor.send_message(_request(spec, options))
    try:
        async with asyncio.timeout(file_sync.STEP_SECONDS):
            payload = (await supervisor.receive())[1]
        answer = channel.decode(payload, host_end.SupervisorDone | host_end.SupervisorFailed | ProgramsMissing)
        if isinstance(answer, host_end.SupervisorFailed):
            raise ChannelClosedError(" ".join(answer.reason.removeprefix("EngineError: ").split()))
    except (ChannelClosedError, TimeoutError) as error:
        raise AgentGuardError(
            f"the Docker engine did not start: {str(error) or 'it does not answer'}.",
            "It needs Docker 20.10 or newer, 256M of limits.memory, and some room in limits.disk.",
        ) from None
    if isinstance(answer, ProgramsMissing):
        raise AgentGuardError(
            f"--docker needs Docker's engine in the VM, which lacks {', '.join(answer.programs)}.",
            _how_to_get(options.image, found),
        )


def _how_to_get(stored: str | None, found: Image) -> str:
    if stored:
        build = ["agentguard", "image", "build", "--name", "with-docker", "--from", stored, "--run", _INSTALL]
        return f"{shlex.join(build)}, or the like for its system; then --image with-docker"
    if found.recipe.source:
        return f"Install docker.io in {found.recipe.source}, and then: {found.recipe.command()}"
    return f"sudo apt install docker.io && {found.recipe.command()}"
