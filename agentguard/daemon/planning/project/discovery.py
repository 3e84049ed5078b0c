"""Gathers a project's set-up for a new task."""

import msgspec

from agentguard.daemon.planning.project import dotenv, drivers, hooks, large_files, preferences
from agentguard.daemon.planning.project.setup import Project, ProjectSetup
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.git.gitconfig import ignore_pattern


def discover(project: Project) -> ProjectSetup:
    """Read the set-up. It runs none of it, and runs git only where there are hooks or drivers."""
    setup = ProjectSetup()
    for part in (hooks, drivers, preferences, dotenv, large_files):
        part.add(project, setup)
    return setup


def frozen_with(frozen: TaskConfig, setup: ProjectSetup) -> TaskConfig:
    """Add what later runs and exports need of the set-up to a task's config."""
    exclude = frozen.git_files["info/exclude"] + "".join(f"{ignore_pattern(path)}\n" for path in setup.untracked)
    return msgspec.structs.replace(
        frozen,
        git_files=frozen.git_files | {"info/exclude": exclude},
        programs=[*frozen.programs, *setup.programs],
        filters=setup.filters,
        hook_environments=setup.environments,
    )
