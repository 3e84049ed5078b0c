"""Chooses a task's image, which it keeps for good, and fits the task to it."""

import dataclasses
import os
import shlex
import stat
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from agentguard import errors, paths
from agentguard.agents import arguments
from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.git.command import locate
from agentguard.policy import image_reference
from agentguard.policy.schema import Policy
from agentguard.protocol.left_out import LeftOut
from agentguard.proxy.tls import ca_bundle, jks
from agentguard.sandbox.images import host_programs
from agentguard.sandbox.images.store import ImageStore, StoredImage
from agentguard.sandbox.microvm import image as vm_image
from agentguard.sandbox.mounts import etc, image_root
from agentguard.sandbox.mounts.builder import OWN, SCRATCH, MountRequest
from agentguard.sandbox.spec import ImageRoot, Mount, MountKind
from agentguard.util.search_path import SearchPath

_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # Docker's, for an image that names none
_OF_ITS_USER = ("HOME", "USER", "LOGNAME", "HOSTNAME", "PWD")
# They name where a tool writes, which in an image is read-only. Without them it writes in HOME or the project.
WRITE_VARIABLES = (
    *("CARGO_HOME", "GOPATH", "GOMODCACHE", "GOCACHE", "GEM_HOME", "BUNDLE_APP_CONFIG", "GRADLE_USER_HOME"),
    *("NPM_CONFIG_CACHE", "npm_config_cache", "UV_CACHE_DIR", "XDG_CACHE_HOME"),
)


def choose(policy: Policy, data_dir: str) -> tuple[Policy, StoredImage | None]:
    """Return the stored image that a policy names, if any, and the policy with that name in the key for its kind.

    A name may be that of a stored image, which `image` names, or of a microVM's own, which `microvm.image` names.
    """
    is_vm, replace = policy.backend == "microvm", msgspec.structs.replace
    if policy.image == image_reference.NONE:
        policy = replace(policy, image="")
    if not (name := policy.image or (is_vm and policy.microvm.image)):
        return policy, None
    store = ImageStore(data_dir)
    of_vm = vm_image.read(vm_image.directory(data_dir, name)) if image_reference.is_local_name(name) else None
    named = store.lookup(name)
    if not policy.image:
        is_newer = named and named.name == name and (not of_vm or of_vm.recipe.command() != named.command)
        return (replace(policy, image=name), store.load(name)) if is_newer else (policy, None)
    if not of_vm or (named and named.name == name):
        return policy, store.load(name)
    if is_vm:
        return replace(policy, image=None, microvm=replace(policy.microvm, image=name)), None
    raise AgentGuardError(
        f"the image {name} is only for microVMs.",
        f"Build it again: {of_vm.recipe.command()}" if of_vm.recipe.source else "Leave --image out: it has your tools.",
    )


def pinned(task: Task, frozen: TaskConfig, image: StoredImage | None) -> TaskConfig:
    """Record a new task's image. Its forks and checks get the same one, by the flags."""
    if not image:
        return frozen
    asked = frozen.policy.image
    task.image, task.image_digest = image.name if asked == image.digest else asked, image.digest
    return msgspec.structs.replace(frozen, image=image.digest, flags=frozen.flags | {"image": image.digest})


class TaskImage(NamedTuple):
    """The image of one task."""

    name: str
    stored: StoredImage
    root: ImageRoot

    @property
    def search_path(self) -> str:
        return self.stored.env.get("PATH") or _USUAL_PATH

    def has(self, program: str) -> bool:
        return bool(image_root.which(self.root.root, program, self.search_path))

    def variables(self) -> dict[str, str]:
        """Return the image's variables, with the programs that have come along last on its PATH."""
        shell = etc.shell(self.root)
        own = {name: value for name, value in self.stored.env.items() if name not in _OF_ITS_USER + WRITE_VARIABLES}
        if gems := self.stored.env.get("GEM_HOME"):  # Ruby's default is read-only too; a last colon adds its own gems
            own |= {"GEM_HOME": f"{SCRATCH}/gems", "GEM_PATH": f"{gems}:{own.get('GEM_PATH', '')}"}
        # Agents look for bash or zsh in SHELL.
        return {
            "SHELL": shell if shell.endswith("bash") or self.has("bash") else f"{host_programs.BIN}/bash",
            **own,
            "PATH": f"{self.search_path}:{host_programs.BIN}",
        }

    def guest_programs(self, env: Mapping[str, str], *, for_command: bool = False) -> tuple[Mount, ...]:
        """Return the host's git and cp, by which the worktree is made and exported, whatever the image has."""
        git = host_programs.git(locate(env), whole=for_command and not self.has("git"))
        return (*git, *host_programs.tool(SearchPath(env).which("cp"), host_programs.FOR_GUEST))

    def trust_files(self, of_host: Mapping[str, str]) -> dict[str, str]:
        """Map the image's CA bundles to the task's own, as `of_host` does with the host's, or add the usual one."""
        if not (own := {path: file for path, file in of_host.items() if paths.is_within(path, OWN)}):
            return {}
        folder = os.path.dirname(own[f"{OWN}/{ca_bundle.BUNDLE}"])
        keystores = jks.places({"JAVA_HOME": self.stored.env.get("JAVA_HOME", "")})
        places = dict.fromkeys(ca_bundle.SYSTEM_BUNDLES, ca_bundle.BUNDLE) | dict.fromkeys(
            keystores, ca_bundle.KEYSTORE
        )
        for place, name in places.items():
            real, mode = image_root.resolve(self.root.root, place)
            is_free = not mode and real == place == ca_bundle.SYSTEM_BUNDLES[0]
            if (stat.S_ISREG(mode) or is_free) and not image_root.is_reserved(real):
                own[real] = os.path.join(folder, name)
        return own

    def equip(
        self, needs: MountRequest, task: Task, frozen: TaskConfig, argv: list[str], caller: Mapping[str, str]
    ) -> MountRequest:
        """Add the host's programs that `argv` needs and the image lacks. Refuse an image that cannot run it."""
        self._refuse_if_it_has((task.repository, *frozen.hidden))
        if not self.has("/bin/sh"):
            raise AgentGuardError(
                f"the image {self.name} has no /bin/sh, which every task needs.", "Use an image that has a shell."
            )
        search = SearchPath(caller, None if task.scratch else task.repository)
        mounts = [*self.guest_programs(frozen.env, for_command=True), *self._agent(task, frozen, argv, search)]
        if not self.has("bash"):
            mounts += host_programs.tool(search.which("bash"), host_programs.BIN)
        what = "the tools of this machine, also for your hooks and MCP servers"
        task.leave_out([LeftOut(what, f"the image {self.name} has its own", self._to_add("COMMAND"))])
        return dataclasses.replace(needs, covers=self.trust_files(needs.covers), host_programs=tuple(mounts))

    def _agent(self, task: Task, frozen: TaskConfig, argv: list[str], search: SearchPath) -> list[Mount]:
        """Bring the profile's agent, and its ACP adapter if that is what runs."""
        agent, mounts = frozen.policy.agent, list[Mount]()
        word = arguments.split(argv)[0][-1]
        may_get_it = "PATH" in frozen.policy.env.set or frozen.policy.setup or frozen.devcontainer
        for name in filter(None, (agent.command, word if word == agent.acp.adapter else None)):
            runs = name == word or (name == agent.command and arguments.is_agent(agent, argv))
            by_path = runs and word == argv[0] and os.path.isabs(word) and not paths.is_within(word, task.worktree)
            if self.has(word if by_path else name) or (runs and word != name and not by_path):
                continue  # it is the image's or the repository's, or a launcher fetches it
            program = word if by_path and os.path.isfile(word) else search.which(name)
            brought = host_programs.agent(name, program, search.which("node"), self.root.root) if program else []
            mounts += brought
            if brought and by_path:
                mounts.append(Mount(MountKind.SYMLINK, os.path.normpath(word), f"{host_programs.BIN}/{name}"))
            elif not brought and runs and not may_get_it:
                why = f"{program} is neither a native program nor a script for Node" if program else "nor is it on PATH"
                raise AgentGuardError(
                    f"{name} is not in the image {self.name}, and cannot come along: {why}.",
                    f"Install it there: {self._to_add('COMMAND')}",
                    errors.NOT_FOUND,
                )
        return mounts

    def _to_add(self, command: str) -> str:
        name = self.name if image_reference.is_local_name(self.name) else "NAME"
        return shlex.join(["agentguard", "image", "build", "--name", name, "--from", self.name, "--run", command])

    def _refuse_if_it_has(self, withheld: Iterable[str]) -> None:
        if not (source := self.stored.host_source):
            return
        for path in map(os.path.realpath, withheld):
            inside = "/" + os.path.relpath(path, source)
            if paths.is_within(path, source) and image_root.resolve(self.root.root, inside)[1]:
                raise AgentGuardError(
                    f"the image {self.name} holds {path}, which this task must not see.",
                    f"Build it again, with --without {shlex.quote(inside)}",
                )


def of(task: Task, frozen: TaskConfig) -> TaskImage | None:
    """Return the image that a task began with, if it has one."""
    if not frozen.image:
        return None
    store = ImageStore(os.path.dirname(os.path.dirname(task.directory)))
    if not (image := store.get(frozen.image)):
        raise AgentGuardError(
            f"the image of {task.name} is gone from {store.directory}.",
            f"Pull or build {task.image} again, as it was: its digest is {frozen.image}.",
        )
    return TaskImage(task.image or image.name, image, store.root(image.digest))
