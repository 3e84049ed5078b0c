"""Finds the user's Podman or Docker, asks what it can do, and runs its client."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.sandbox.spec import ContainerOptions
from agentguard.sandbox.transport.jailed_process import last_lines
from agentguard.util.fds import memory_file
from agentguard.util.search_path import SearchPath

SLOW_SECONDS = 3600  # for a command that copies an image

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")
_ENDING_SECONDS = 2
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_ADDRESSES = {"podman": ("CONTAINER_HOST", "CONTAINER_CONNECTION"), "docker": ("DOCKER_HOST", "DOCKER_CONTEXT")}


class EngineError(AgentGuardError):
    """The engine's client has failed, or the engine does not answer."""


class EngineClient(msgspec.Struct, frozen=True):
    """An engine's client, with the variables that lead it to one engine."""

    program: str
    env: dict[str, str]
    timeout: float  # seconds

    def __str__(self) -> str:
        name = "podman" if "podman" in os.path.basename(self.program) else "docker"
        address = next((self.env[one] for one in _ADDRESSES[name] if self.env.get(one, "default") != "default"), None)
        return f"{name} at {address}" if address else name

    async def run(
        self, *words: str, purpose: str, timeout: float | None = None, write: Callable[[BinaryIO], None] | None = None
    ) -> str:
        """Run the client, and return its output. `write` produces its input, in a thread.

        Raise EngineError, with `purpose` as what could not be done, if it fails or takes too long.
        """
        seconds = timeout or self.timeout
        # Files and not pipes, which a process that the client leaves behind would hold open.
        with memory_file() as output, memory_file() as errors:
            try:
                process = await asyncio.to_thread(self._spawn, words, output, errors, piped=bool(write))
            except OSError as error:
                raise EngineError(f"cannot run {self.program}: {error.strerror}.", "Install it again.") from None
            try:
                async with asyncio.timeout(seconds):
                    status = await asyncio.to_thread(_finish, process, write)
                errors.seek(0)
                why = f"it ended with status {status}.{last_lines(errors.read(), 3)}" if status else ""
            except TimeoutError:
                why = f"it did not answer in {seconds:g} seconds (container.timeout)."
            finally:
                if process.returncode is None:
                    await asyncio.to_thread(_end, process)
            if why:
                fix = f"See that `{os.path.basename(self.program)} info` works for that engine, and try again."
                raise EngineError(f"{self} cannot {purpose}: {why}", fix)
            output.seek(0)
            return output.read().decode(errors="replace")

    def _spawn(
        self, words: Iterable[str], output: BinaryIO, errors: BinaryIO, *, piped: bool
    ) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [self.program, *words],
            stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            env=self.env,
            cwd="/",
            start_new_session=True,
        )

    async def query(self, *words: str, purpose: str) -> Any:
        """Run the client, and parse its output as JSON."""
        said = await self.run(*words, purpose=purpose)
        try:
            return json.loads(said)
        except ValueError:
            raise EngineError(f"{self} cannot {purpose}: its answer is not JSON.", "Use Podman or Docker.") from None


def _finish(process: "subprocess.Popen[bytes]", write: Callable[[BinaryIO], None] | None) -> int:
    if write and process.stdin:
        with contextlib.suppress(BrokenPipeError):  # its status tells why
            try:
                write(process.stdin)  # type: ignore[arg-type]
            except BrokenPipeError:
                pass
            except BaseException:
                _end(process)  # or it would take half an archive for a whole one
                raise
            finally:
                process.stdin.close()
    return process.wait()


def _end(process: "subprocess.Popen[bytes]") -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_ENDING_SECONDS)


class Engine(msgspec.Struct, frozen=True, kw_only=True):
    """An engine, and what it has said of itself."""

    client: EngineClient
    is_podman_client: bool
    is_podman: bool  # Docker's client can talk to Podman too
    is_service: bool  # the client talks to it through a socket
    is_this_machine: bool  # by its host name and its kernel's release, which does not prove that it sees our files
    rootless: bool
    selinux: bool
    memory: int  # bytes, of its machine
    controllers: frozenset[str]  # the fields of ResourceLimits for which it can make a cgroup

    @property
    def keeps_id(self) -> bool:
        """Tell whether each container gets a user namespace of its own, in which its user is the engine's."""
        return self.is_podman_client and self.rootless


def find(options: ContainerOptions, path: Iterable[str]) -> EngineClient:
    """Choose a client by `container.engine`. With `auto`, one whose variables are set comes first, then Podman."""
    env = dict(options.env)
    search = SearchPath({**env, "PATH": ":".join(dict.fromkeys((*path, *_SYSTEM_PATH)))})
    names = list(_ADDRESSES) if options.engine == "auto" else [options.engine]
    names.sort(key=lambda name: env.keys().isdisjoint(_ADDRESSES[name]))
    for name in names:
        if program := search.which(name) or (name == "podman" and search.which("podman-remote")):
            return EngineClient(program, env | {"PATH": search.reordered()}, options.timeout)
    raise AgentGuardError(
        f"the container back end needs {' or '.join(names)}, which is not on PATH.",
        "sudo apt install docker.io" if names == ["docker"] else "sudo apt install podman uidmap",
    )


async def describe(client: EngineClient) -> Engine:
    """Ask an engine about itself, and bind the client to it, whatever the user's default may become."""
    info = await client.query("info", "--format", "{{json .}}", purpose="describe its engine")
    try:
        engine, system = await (_podman if "host" in info else _docker)(client, info)
    except (KeyError, TypeError, AttributeError) as error:
        fix = "Use Podman 4.3 or Docker 20.10, or a later release."
        raise EngineError(f"{client} does not describe its engine as expected: {error!r}.", fix) from None
    if (system[0], _MACHINES.get(system[1], system[1])) != ("linux", os.uname().machine):
        raise AgentGuardError(
            f"{client} runs {'/'.join(system)}, and agentguard's guest is for linux/{os.uname().machine}.",
            "Use an engine on a machine like this one.",
        )
    return engine


def _is_this_machine(name: str, kernel: str) -> bool:
    return (name, kernel) == (os.uname().nodename, os.uname().release)


def _with(client: EngineClient, variables: Mapping[str, str]) -> EngineClient:
    return msgspec.structs.replace(client, env={**client.env, **variables})


async def _podman(client: EngineClient, info: dict[str, Any]) -> tuple[Engine, tuple[str, str]]:
    host = info["host"]
    if host["serviceIsRemote"] and client.env.keys().isdisjoint(_ADDRESSES["podman"]):
        listed = await client.query("system", "connection", "list", "--format=json", purpose="list its connections")
        if default := next((one["Name"] for one in listed or () if one["Default"]), None):
            client = _with(client, {"CONTAINER_CONNECTION": default})
    rootless = host["security"]["rootless"]
    usable = () if rootless and host["cgroupVersion"] != "v2" else host["cgroupControllers"] or ()
    engine = Engine(
        client=client,
        is_podman_client=True,
        is_podman=True,
        is_service=host["serviceIsRemote"],
        is_this_machine=_is_this_machine(host["hostname"], host["kernel"]),
        rootless=rootless,
        memory=host["memTotal"],
        selinux=host["security"]["selinuxEnabled"],
        controllers=frozenset({"cpus" if name == "cpu" else name for name in usable} & {"memory", "cpus", "pids"}),
    )
    return engine, (host["os"], host["arch"])


async def _docker(client: EngineClient, info: dict[str, Any]) -> tuple[Engine, tuple[str, str]]:
    if problems := info.get("ServerErrors"):  # with --format, the client exits with 0 all the same
        raise EngineError(
            f"{client} cannot reach its engine.{last_lines(' '.join(problems).encode())}",
            "Start the engine, or see DOCKER_HOST and `docker context ls`.",
        )
    if "DOCKER_HOST" not in client.env:
        client = _with(client, {"DOCKER_CONTEXT": info["ClientInfo"]["Context"]})
    server = await client.query("version", "--format", "{{json .Server}}", purpose="tell its version")
    security = {option.partition(",")[0] for option in info["SecurityOptions"] or ()}
    rootless = "name=rootless" in security
    limits = {"memory": info["MemoryLimit"], "cpus": info["CpuCfsQuota"], "pids": info["PidsLimit"]}
    is_podman = any("Podman" in one["Name"] for one in server.get("Components") or ())
    # Rootless, cgroup v1 is of no use. Podman 4.3 does not tell Docker's client whether it is rootless.
    has_cgroups = info["CgroupDriver"] != "none" and (info.get("CgroupVersion") == "2" or not (rootless or is_podman))
    engine = Engine(
        client=client,
        is_podman_client=False,
        is_podman=is_podman,
        is_service=True,
        is_this_machine=_is_this_machine(info["Name"], info["KernelVersion"]),
        rootless=rootless,
        memory=info["MemTotal"],
        selinux="name=selinux" in security,
        controllers=frozenset(name for name, has in limits.items() if has and has_cgroups),
    )
    return engine, (info["OSType"], info["Architecture"])
