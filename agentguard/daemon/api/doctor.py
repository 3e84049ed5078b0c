"""Implements `doctor`: checks the host by starting real sandboxes and probing them from inside."""

import asyncio
import dataclasses
import os
import re
import shutil
import tempfile
from collections.abc import Mapping

import msgspec

from agentguard import paths
from agentguard.credentials.logins import selection
from agentguard.daemon.planning import recovery, task_image
from agentguard.daemon.planning.sandbox_request import amounts, bare_sandbox, container_of, engine_variables, microvm_of
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.git.command import locate
from agentguard.policy.load import DEFAULT_LEVEL, load, profile_names
from agentguard.policy.schema import Policy
from agentguard.protocol import frames, guest_messages
from agentguard.protocol.channel import ChannelClosedError
from agentguard.proxy.tls import ca_bundle
from agentguard.sandbox.base import SandboxHandle
from agentguard.sandbox.images.store import ImageStore
from agentguard.sandbox.mounts.builder import OWN, MountRequest
from agentguard.sandbox.spec import Watch
from agentguard.util import statvfs, timeouts
from agentguard.util.search_path import SearchPath

_ECRYPTFS_SUPER_MAGIC = 0xF15F
_NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
# Each line of its output is `name: value`.
_PROBE = f"""
cat /proc/self/status
for name in {" ".join(_NAMESPACES)}; do echo "$name: $(readlink /proc/self/ns/$name)"; done
echo "routes: $(tail -n +2 /proc/net/route | wc -l)"
echo "git: $("$1" --version)"
test -e "$2" && echo 'host files: visible' || echo 'host files: hidden'
"""
# What is missing with a git that is older than each version.
_OLD_GIT = {
    (2, 32): "ignored files in an untracked directory, as in uv's .venv, are neither carried nor named",
    (2, 38): "conflicts between tasks are not forecast, and a merge follows no renamed directory",
}
_OWN_KERNELS = {"gvisor": "gVisor", "microvm": "a microVM"}
_KERNEL_PROBE = 'echo "kernel: $(uname -r)"; echo "git: $(git --version)"'


class Check(msgspec.Struct):
    """The result of one check."""

    name: str
    status: str  # ok; warning: it works, but badly; missing: tasks run without it; failed: tasks cannot run
    detail: str
    fix: str = ""


def _failed(name: str, failure: AgentGuardError) -> Check:
    return Check(name, "failed", failure.message, failure.fix)


async def examine(manager: TaskManager, env: Mapping[str, str]) -> list[Check]:
    """Check the back ends, the daemon's state and the user's config."""
    scratch = tempfile.mkdtemp(prefix="doctor.", dir=manager.data_dir)
    try:
        checks = await _jail(manager, env, scratch)
        checks += await asyncio.gather(*(_own_kernel(manager, env, scratch, name) for name in _OWN_KERNELS))
        checks += await _container(manager, env, scratch)
    except AgentGuardError as failure:
        checks = [_failed("jail", failure)]
    except (ChannelClosedError, TimeoutError) as error:
        log = os.path.join(manager.data_dir, "daemon.log")
        checks = [Check("jail", "failed", f"its guest does not answer: {error}", f"See {log}.")]
    finally:
        manager.trash.put(scratch)
        manager.backend.remove_abandoned_volumes()
    return checks + _host(manager.data_dir) + _state(manager) + _images(manager.data_dir, env) + _config(env)


def _host(data_dir: str) -> list[Check]:
    """Report a file system or a lack of certificates that no sandbox's start shows."""
    checks = []
    if statvfs.type_of(data_dir) == _ECRYPTFS_SUPER_MAGIC:
        detail = f"{data_dir} is on eCryptfs, whose encrypted files Landlock keeps a task from opening"
        checks.append(Check("data directory", "warning", detail, "Set XDG_DATA_HOME to a place outside eCryptfs."))
    if not ca_bundle.system_roots():
        detail = "the system has no root certificate, so the proxy trusts no host that gets a credential"
        checks.append(Check("certificates", "warning", detail, "Install ca-certificates, or set network.extra_ca."))
    return checks


def _state(manager: TaskManager) -> list[Check]:
    """Report what the daemon has recovered, and the task directories that it could not."""
    checks = []
    if lines := recovery.read_log(manager.data_dir):
        fix = f"Look the tasks over with `agentguard ls`, then delete {manager.data_dir}/{recovery.LOG}."
        checks += [Check("state", "warning", line, fix if line is lines[-1] else "") for line in lines]
    for directory in recovery.orphans(manager.database):
        detail = f"{directory} belongs to no known task. agentguard does not delete it."
        checks.append(Check("state", "warning", detail, f"Copy what you need from {directory}/sandbox, and delete it."))
    return checks


async def _jail(manager: TaskManager, env: Mapping[str, str], scratch: str) -> list[Check]:
    git = locate(env)
    wanted = MountRequest(
        env, f"{OWN}/worktree", scratch, programs=(git,), hidden=(manager.data_dir,), watch=Watch.CALLS
    )
    async with bare_sandbox(manager.backend, wanted) as (sandbox, _), asyncio.timeout(timeouts.scaled(30)):
        seen = await _probe(sandbox, ["/bin/sh", "-c", _PROBE, "probe", git, scratch], env)

    enforced = sandbox.enforced + ["commands"] * bool(sandbox.calls)

    def check(name: str, holds: bool, detail: str) -> Check:
        if holds:
            return Check(name, "ok", detail)
        return Check(name, "failed", f"a real jail did not show this: {detail}", "Do not rely on the jail here.")

    def layer(name: str, detail: str, without: str, fix: str) -> Check:
        return Check(name, "ok", detail) if name in enforced else Check(name, "missing", without, fix)

    own = all(seen.get(name) not in (None, "", os.readlink(f"/proc/self/ns/{name}")) for name in _NAMESPACES)
    capabilities = {seen.get(f"Cap{kind}") for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")}
    return [
        check("namespaces", own, "its own user, mount, PID, network, IPC, UTS and cgroup namespaces"),
        check(
            "mounts",
            seen.get("host files") == "hidden",
            "an empty root; the host's other files are not there",
        ),
        check("network", own and seen.get("routes") == "0", "loopback only; no way out but the proxy"),
        check("no-capabilities", capabilities == {"0" * 16}, "none, not even in the bounding set"),
        check("no-new-privs", seen.get("NoNewPrivs") == "1", "setuid programs gain nothing"),
        check("seccomp", seen.get("Seccomp") == "2", "system calls are on an allowlist"),
        layer(
            "landlock",
            "file rules, on top of the mounts",
            "the mounts alone guard files",
            "Use Linux 5.19 or newer, with landlock in the lsm= boot option.",
        ),
        layer(
            "landlock-sockets",
            "no connection to a Unix socket made outside",
            "sockets found in read-only paths are masked; one made there later can be reached",
            "Use Linux 7.1 or newer, or keep sockets out of PATH's directories and filesystem.read.",
        ),
        layer(
            "commands",
            "programs are recorded, and can face rules",
            "another supervisor has seccomp's notifications: programs are not recorded, and rules for them are refused",
            "Run agentguard outside the container or sandbox that it is in.",
        ),
        layer(
            "cgroup",
            f"hard limits: {', '.join(sorted(sandbox.meter.hard))}; sampled: disk",
            f"the kernel holds {', '.join(sorted(sandbox.meter.hard))} and cpus (rounded up); other limits are sampled",
            "Let systemd start the daemon, with a cgroup of its own: agentguard daemon install",
        ),
        check("git", seen.get("git", "").startswith("git version"), f"{seen.get('git') or 'git'} runs inside"),
        *_old_git(seen.get("git", "")),
    ]


def _old_git(said: str) -> list[Check]:
    """Name what does not work with the version that `git --version` has printed."""
    version = tuple(map(int, re.findall(r"\d+", said)[:2]))
    return [
        Check("git", "warning", lack, "Install git {}.{} or newer.".format(*first))
        for first, lack in _OLD_GIT.items()
        if version and version < first
    ]


def _users_policy(env: Mapping[str, str]) -> Policy:
    try:
        return load(env, None, DEFAULT_LEVEL, None, {}).policy
    except AgentGuardError:
        return Policy()  # the config has a check of its own


def _request(backend: str, env: Mapping[str, str], scratch: str, data_dir: str) -> MountRequest:
    """Ask for a sandbox of that back end with git, and with its own folder in `scratch`."""
    storage = os.path.join(scratch, backend)
    return MountRequest(env, f"{OWN}/worktree", storage, programs=(locate(env),), hidden=(data_dir,), backend=backend)


async def _container(manager: TaskManager, env: Mapping[str, str], scratch: str) -> list[Check]:
    """Start a container if the config selects that back end. Otherwise no engine is asked: it may be far away."""
    policy, name = _users_policy(env), "container"
    if policy.backend != name:
        if not (program := next(filter(None, map(SearchPath(env).which, ("podman", "docker"))), None)):
            return [Check(name, "missing", "neither podman nor docker is on PATH", "sudo apt install podman uidmap")]
        return [Check(name, "ok", f"{program} is installed. To try it: agentguard doctor --self-test --backend {name}")]
    try:
        image = None
        if stored := task_image.choose(policy, manager.data_dir)[1]:
            image = task_image.TaskImage(stored.name, stored, ImageStore(manager.data_dir).root(stored.digest))
        wanted = dataclasses.replace(
            _request(name, env, scratch, manager.data_dir),
            container=container_of(policy, engine_variables(policy, env)),
            image=image and image.root,
            host_programs=image.guest_programs(env, for_command=True) if image else (),
            limits=amounts(policy.limits),
        )
        async with bare_sandbox(manager.backend, wanted) as (sandbox, _), asyncio.timeout(timeouts.scaled(60)):
            seen = await _probe(sandbox, ["/bin/sh", "-c", _KERNEL_PROBE], image.variables() if image else env)
    except AgentGuardError as failure:
        return [Check(name, "failed", " ".join(failure.message.split("\n")), failure.fix)]
    except (ChannelClosedError, TimeoutError) as error:
        return [Check(name, "failed", f"its guest does not answer: {error}", f"See {manager.data_dir}/daemon.log.")]
    if not seen.get("git", "").startswith("git version"):
        return [Check(name, "failed", "git does not run in a container", "Give it a git that does.")]
    detail = f"it starts ({', '.join(sandbox.enforced[1:])}); hard limits: {', '.join(sorted(sandbox.meter.hard))}"
    return [Check(name, "ok", detail), *(Check(name, "warning", one) for one in sandbox.missing_protections)]


async def _own_kernel(manager: TaskManager, env: Mapping[str, str], scratch: str, name: str) -> Check:
    """Check gVisor or the microVM by starting it. A fault counts as a failure only if the config selects it."""
    policy = _users_policy(env)
    status = "failed" if policy.backend == name else "missing"
    wanted = dataclasses.replace(_request(name, env, scratch, manager.data_dir), microvm=microvm_of(policy))
    try:
        if name == "microvm":
            wanted, env = await asyncio.to_thread(_with_image, wanted, policy, manager.data_dir)
        async with bare_sandbox(manager.backend, wanted) as (sandbox, _), asyncio.timeout(timeouts.scaled(60)):
            seen = await _probe(sandbox, ["/bin/sh", "-c", _KERNEL_PROBE], env)
    except AgentGuardError as failure:
        return Check(name, status, " ".join(failure.message.split("\n")), failure.fix)
    except (ChannelClosedError, TimeoutError) as error:
        return Check(name, status, f"its guest does not answer: {error}", f"See {manager.data_dir}/daemon.log.")
    if not seen.get("git", "").startswith("git version"):
        return Check(name, status, f"git does not run in {_OWN_KERNELS[name]}", "Give it a git that does.")
    if sandbox.missing_protections:
        return Check(name, "warning", " ".join(sandbox.missing_protections))
    kernel = seen.get("kernel", "")[:80]
    return Check(name, "ok", f"{_OWN_KERNELS[name]} starts ({', '.join(sandbox.enforced[:2])}), as Linux {kernel}")


def _with_image(wanted: MountRequest, policy: Policy, data_dir: str) -> tuple[MountRequest, Mapping[str, str]]:
    """Give a microVM's probe the image that the config names. Return it with its variables."""
    policy, stored = task_image.choose(msgspec.structs.replace(policy, backend="microvm"), data_dir)
    if not stored:
        return dataclasses.replace(wanted, microvm=microvm_of(policy)), wanted.env
    image = task_image.TaskImage(stored.name, stored, ImageStore(data_dir).root(stored.digest))
    git = image.guest_programs(wanted.env, for_command=True)
    return dataclasses.replace(wanted, image=image.root, host_programs=git), image.variables()


def _images(data_dir: str, env: Mapping[str, str]) -> list[Check]:
    """Report the image that the config names, and each name whose files are missing."""
    store, checks = ImageStore(data_dir), []
    try:
        policy = load(env, None, DEFAULT_LEVEL, None, {}).policy
    except AgentGuardError:
        return []  # the config has a check of its own
    try:
        for named in (one for one in store.names() if not store.get(one.digest)):
            checks.append(Check("image", "warning", f"files of the image {named.name} are missing", named.command))
        if policy.image and (stored := task_image.choose(policy, data_dir)[1]):
            checks.append(Check("image", "ok", f"tasks run in {policy.image} ({stored.digest[:19]})"))
    except AgentGuardError as failure:
        checks.append(_failed("image", failure))
    return checks


async def _probe(sandbox: SandboxHandle, argv: list[str], env: Mapping[str, str]) -> dict[str, str]:
    variables = {"PATH": env.get("PATH", os.defpath)}
    sandbox.channel.send_message(
        {
            "op": "run",
            "argv": argv,
            "env": variables,
            "cwd": "/",
            "umask": 0o022,
            "terminal": None,
            "joined": False,
        }
    )
    await guest_messages.expect(sandbox.channel, guest_messages.Started)
    text = b""
    while (frame := await sandbox.channel.receive())[0] != frames.MESSAGE:
        text = (text + frame[1])[: frames.CHUNK] if frame[0] == frames.STDOUT else text
    rows = (line.partition(":") for line in text.decode(errors="replace").splitlines())
    return {name: value.strip() for name, _, value in rows}


def _config(env: Mapping[str, str]) -> list[Check]:
    try:
        load(env, None, DEFAULT_LEVEL, None, {})
        path = os.path.join(paths.config_dir(env), "config.toml")
        checks = [
            Check(
                "config",
                "ok",
                f"{path} is valid" if os.path.exists(path) else f"none at {path}; the defaults apply",
            )
        ]
        agents = {name: load(env, None, name, None, {}).policy for name in profile_names(env)}
    except AgentGuardError as failure:
        return [_failed("config", failure)]
    for name, policy in agents.items():
        if policy.agent.command == name and (program := shutil.which(name, path=env.get("PATH", ""))):
            try:
                selection.gather(policy, env, {}, refresh=False)
                checks.append(Check(name, "ok", f"{program}, with a key or a login"))
            except AgentGuardError as failure:
                checks.append(Check(name, "missing", failure.message, failure.fix))
    return checks
