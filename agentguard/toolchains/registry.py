"""Lists the toolchains, and applies those that a repository uses to a task."""

import os

from agentguard.toolchains import bun, bundler, cargo, conda, go, gradle, maven, npm, pip, pnpm, poetry, uv, venv, yarn
from agentguard.toolchains.host_env import UnusableSettingError
from agentguard.toolchains.project import ProjectTree
from agentguard.toolchains.settings import MALFORMED
from agentguard.toolchains.toolchain import TaskSetup, Toolchain

TOOLCHAINS: dict[str, Toolchain] = {
    module.TOOLCHAIN.name: module.TOOLCHAIN
    for module in (pip, uv, poetry, conda, npm, pnpm, yarn, bun, go, cargo, maven, gradle, bundler)
}


def used_in(project: ProjectTree) -> dict[str, list[str]]:
    """Return the names of the tools that a repository uses, each with the directories that do."""
    return {name: folders for name, tool in TOOLCHAINS.items() if (folders := project.having(*tool.markers))}


def set_up(setup: TaskSetup) -> None:
    """Add the environments, caches and variables of the tools that the repository uses."""
    venv.add_environments(setup)
    env = setup.outside.env
    for name, folders in used_in(setup.project).items():
        tool = TOOLCHAINS[name]
        setup.variables |= {variable: env[variable] for variable in tool.variables if variable in env}
        for path in (os.path.join(folder, one) for folder in folders for one in tool.carried):
            setup.carry(path)
        try:
            for cache in tool.caches:
                setup.add_cache(cache)
            if tool.set_up:
                tool.set_up(setup, folders)
        except UnusableSettingError as error:
            setup.leave_out(f"{name}'s environment and cache", str(error), "correct that file")
        except MALFORMED:
            setup.leave_out(f"{name}'s environment and cache", "one of its settings has the wrong form")
    venv.find_references(setup)
