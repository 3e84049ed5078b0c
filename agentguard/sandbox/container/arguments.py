"""Describes one container as data, and writes the arguments of the `create` command that makes it."""

import csv
import io
import os

import msgspec

from agentguard.protocol.loopback import RESOLVER
from agentguard.sandbox.container.engine import Engine
from agentguard.sandbox.spec import HOSTNAME, Mount, MountKind, inside_id
from agentguard.sandbox.transport import python_bundle

OWNER_LABEL, STORAGE_LABEL = "agentguard.owner", "agentguard.storage"

# The volume of copies covers the Python bundle's usual place.
PLACE = "/.agentguard"
RUNTIME = f"{PLACE}/runtime"
VARIABLES = tuple(one.replace(python_bundle.PLACE, RUNTIME) for one in python_bundle.VARIABLES)
# Podman on Fedora and RHEL mounts the host's subscriptions here, unless something else is.
COVERED = "/run/secrets"

_COMMAND = tuple(one.replace(python_bundle.PLACE, RUNTIME) for one in python_bundle.COMMAND)
_PROXY_VARIABLES = tuple(f"{scheme}_proxy" for scheme in ("http", "https", "ftp", "all", "no"))
_CPU_PERIOD = 100_000  # microseconds


class ContainerSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What one container is to be."""

    image: str
    labels: dict[str, str]
    mounts: list[Mount]  # VOLUME by the engine's name, TMPFS and RO_BIND
    read_only: list[str] = []  # the paths of the volumes that it cannot write
    runtime: str | None = None
    memory: int | None = None  # these three are set only where the engine can enforce them
    cpus: float | None = None
    pids: int | None = None


def user() -> tuple[int, int]:
    return inside_id(os.getuid()), inside_id(os.getgid())


def global_flags(engine: Engine, runtime: str | None) -> list[str]:
    """Return the flags that go before the command. Podman's service uses the runtime that its own config names."""
    return [f"--runtime={runtime}"] if runtime and engine.is_podman_client and not engine.is_service else []


def without_defaults(engine: Engine) -> list[str]:
    """Return the flags that keep the user's config from adding a network, variables or a log."""
    flags = ["--pull=never", "--network=none", "--log-driver=none", "--no-healthcheck"]
    if engine.is_podman_client:
        flags += ["--env-host=false"] * (not engine.is_service)
        return [*flags, "--unsetenv-all", "--http-proxy=false", "--image-volume=ignore"]
    return [*flags, *(f"--env={name}=" for lower in _PROXY_VARIABLES for name in (lower, lower.upper()))]


def create(engine: Engine, spec: ContainerSpec, name: str, settings: str) -> list[str]:
    """Return the client's arguments. `settings` is the supervisor's one argument."""
    uid, gid = user()
    words = [
        *(*global_flags(engine, spec.runtime), "create", f"--name={name}", "--rm", "--interactive"),
        *without_defaults(engine),
        *("--cap-drop=ALL", "--security-opt=no-new-privileges", "--read-only", f"--user={uid}:{gid}"),
        *("--ipc=private", "--cgroupns=private", "--init=false", f"--hostname={HOSTNAME}", "--workdir=/"),
        *("--stop-signal=SIGKILL", "--stop-timeout=0"),
        "--sysctl=net.ipv4.ip_unprivileged_port_start=0",  # for the resolver, and the listeners on 80 and 443
        f"--tmpfs={COVERED}:ro,size=4k",
        *(f"--label={key}={value}" for key, value in spec.labels.items()),
        *(f"--env={variable}" for variable in VARIABLES),
        *(_mount(engine, one, read_only=one.path in spec.read_only) for one in spec.mounts),
    ]
    if engine.is_podman_client:
        words += ["--pid=private", "--uts=private", "--read-only-tmpfs=false", "--systemd=false", "--no-hosts"]
        words += [f"--userns=keep-id:uid={uid},gid={gid}"] * engine.keeps_id
    else:
        words += [f"--add-host={HOSTNAME}:127.0.0.1", *[f"--dns={RESOLVER[0]}"] * (not engine.is_podman)]
        words += [f"--runtime={spec.runtime}"] * bool(spec.runtime)
    if engine.selinux and any(one.kind == MountKind.RO_BIND for one in spec.mounts):
        words.append("--security-opt=label=disable")  # the other way to read the user's tools is to relabel them
    if spec.memory:
        words += [f"--memory={spec.memory}", f"--memory-swap={spec.memory}"]
    if spec.cpus:
        words += [f"--cpu-period={_CPU_PERIOD}", f"--cpu-quota={cpu_quota(spec.cpus)}"]
    if spec.pids:
        words.append(f"--pids-limit={spec.pids}")
    return [*words, f"--entrypoint={_COMMAND[0]}", spec.image, *_COMMAND[1:], settings]


def cpu_quota(cpus: float) -> int:
    return round(cpus * _CPU_PERIOD)


def _mount(engine: Engine, mount: Mount, *, read_only: bool) -> str:
    if mount.kind == MountKind.TMPFS:
        return f"--tmpfs={mount.path}:rw,exec,mode=1777,size={engine.memory // 4}"
    is_bind = mount.kind == MountKind.RO_BIND
    fields = [f"type={'bind' if is_bind else 'volume'}", f"source={mount.source}", f"target={mount.path}"]
    # Both clients read this as one line of CSV, so a comma or a quote in a path starts no option.
    csv.writer(line := io.StringIO()).writerow([*fields, *["ro=true"] * (is_bind or read_only)])
    return "--mount=" + line.getvalue().removesuffix("\r\n")
