"""Chooses a task's image, which it keeps for good, and fits the task to it."""

import os

from agentguard.daemon.state.task import Task
from agentguard.daemon.state.task_config import TaskConfig
from agentguard.errors import AgentGuardError
from agentguard.policy.schema import Policy
from agentguard.sandbox.images.store import ImageStore, StoredImage
from agentguard.sandbox.spec import ImageRoot

_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # Docker's, for an image that names none


def choose(policy: Policy, data_dir: str) -> StoredImage | None:
    """Return the image that the policy names, if it names one."""
    return ImageStore(data_dir).load(policy.image) if policy.image else None


def of(task: Task, frozen: TaskConfig) -> tuple[StoredImage, ImageRoot] | None:
    """Return the image that a task began with, if it has one."""
    if not frozen.image:
        return None
    store = ImageStore(os.path.dirname(os.path.dirname(task.directory)))
    if not (image := store.get(frozen.image)):
        raise AgentGuardError(
            f"the image of {task.name} is gone from {store.directory}.",
            f"Pull or build {task.image} again, as it was: its digest is {frozen.image}.",
        )
    return image, store.root(image.digest)


def variables(image: StoredImage) -> dict[str, str]:
    """Return the image's variables, with its PATH."""
    return image.env | {"PATH": image.env.get("PATH") or _USUAL_PATH}
