"""The part of a task's record that is frozen at its start."""

from typing import Any

import msgspec

from agentguard.gate.protected_paths import Rule
from agentguard.policy.devcontainer.settings import Devcontainer
from agentguard.policy.schema import Policy


class TaskConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The settings, frozen at the start, with which a later daemon can export or resume a task. It holds no secret."""

    policy: Policy
    command: list[str]
    cwd: str
    env: dict[str, str]  # only the variables by which git and the user's tools are found
    umask: int
    placeholders: dict[str, str]
    common_dir: str
    base_ref: str | None
    protected: list[Rule]
    programs: list[str]  # the interpreters of carried environments
    hidden: list[str]
    git_files: dict[str, str]
    filters: dict[str, dict[str, str]] = {}  # the commands of the user's git filters that run inside
    hook_environments: list[str] = []  # host directories that its git hooks need
    remotes: list[str] = []  # each HOST:PORT
    ssh_remotes: list[str] = []  # each an address as git writes it
    ssh_pushes: bool = True  # false for a check, which may only fetch
    ignored: list[str] = []  # the ignored paths on which its toolchains' set-up rests
    agent_files: dict[str, str] = {}  # the agent's files outside HOME and the worktree, by path
    agent_shown: list[str] = []  # the installed packages of its hooks, servers and plugins
    flags: dict[str, Any] = {}  # for a fork
    providers: dict[str, str] = {}  # by group, the URL of each that was set up from the user's settings
    image: str | None = None  # its digest
    devcontainer: Devcontainer | None = None
    engine_env: dict[str, str] = {}  # the variables by which its container engine is found
    acp: bool = False  # whether it began in an editor
    resumed: bool = False  # whether any run has followed the first

    def inherited_flags(self) -> dict[str, Any]:
        """Return the flags for a fork or a check: no published port, and no image or devcontainer that this lacks."""
        network = {key: value for key, value in self.flags.get("network", {}).items() if key != "publish"}
        without = {} if self.devcontainer else {"devcontainer": {"enabled": False}}
        return {"image": ""} | self.flags | without | {"network": network}
