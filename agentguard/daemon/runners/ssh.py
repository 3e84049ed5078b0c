"""Runs the user's ssh for a task's fetch or push. The command is built here, from the task's own record."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping
from typing import IO

from agentguard import paths
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.git import ssh_remotes
from agentguard.git.repository import user_git
from agentguard.policy import ssh
from agentguard.policy.network import NetworkRules
from agentguard.protocol import runner as messages
from agentguard.protocol.loopback import ready
from agentguard.sandbox import syscalls
from agentguard.util import coredumps

_KEPT_BYTES = 1000  # of the end of ssh's error output
_PIPE_BYTES = 64 * 1024


def _allowed(frozen: TaskConfig, call: messages.RunSsh) -> ssh.SshRepository:
    network = frozen.policy.network
    if not frozen.ssh_pushes and call.service != "git-upload-pack":
        raise AgentGuardError("a check cannot push.")
    with contextlib.suppress(ValueError):
        asked = ssh.parse_destination(call.destination, str(call.port or ""), call.path)
        repository = ssh.find(asked, frozen.ssh_remotes, network.ssh)
        if repository and not NetworkRules(network, {}).denies(repository.target):
            return repository
    raise AgentGuardError("the task's policy does not name that repository.")


async def run(task: Task, frozen: TaskConfig, env: Mapping[str, str], call: messages.RunSsh, stream: IO[bytes]) -> str:
    """Run ssh with `stream` as its input and output, and return why it ended. Cancelling this ends it."""
    repository = _allowed(frozen, call)
    directory = task.repository if frozen.common_dir and os.path.isdir(task.repository) else paths.home(env)
    git = await asyncio.to_thread(user_git, env, directory, frozen.umask)
    command = await asyncio.to_thread(
        ssh_remotes.command, git, repository, call.service, has_version=bool(call.version)
    )
    version = {"GIT_PROTOCOL": f"version={call.version}"} if call.version else {}
    with subprocess.Popen(
        command,
        cwd=directory,
        env={**git.env, "PATH": git.search_path or os.defpath, **version},
        stdin=stream,
        stdout=stream,
        stderr=subprocess.PIPE,
        umask=frozen.umask,
        start_new_session=True,  # so it has no terminal to ask on
    ) as process:
        try:
            stream.close()
            coredumps.restore_in(process.pid)
            said = await _error_output(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # with any ProxyCommand; a ControlMaster has left the group
    return said or f"it ended with status {process.returncode}"


async def _error_output(process: "subprocess.Popen[bytes]") -> str:
    """Wait until a process exits, and return the end of what it said. Its children may keep the pipe open."""
    assert process.stderr is not None
    pipe, kept = process.stderr.fileno(), bytearray()
    os.set_blocking(pipe, False)

    def read() -> None:
        with contextlib.suppress(BlockingIOError):
            if not (data := os.read(pipe, _PIPE_BYTES)):
                loop.remove_reader(pipe)
            kept[:] = (kept + data)[-_KEPT_BYTES:]

    loop, pidfd = asyncio.get_running_loop(), syscalls.pidfd_open(process.pid)
    loop.add_reader(pipe, read)
    try:
        await ready(pidfd)
        read()
    finally:
        loop.remove_reader(pipe)
        os.close(pidfd)
    lines = kept.decode(errors="replace").splitlines()[len(kept) == _KEPT_BYTES :]
    # A verbose ssh quotes the user's config, ProxyCommand included.
    return " ".join(line.strip() for line in lines if line.strip() and not line.startswith("debug"))
