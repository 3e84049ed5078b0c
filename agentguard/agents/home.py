"""What an agent finds in its HOME at a task's first start."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from agentguard.policy.agent import Agent
from agentguard.proxy.credentials import Secret, disguise

_FIELD = re.compile(r"\$\{([^}]*)\}")


@dataclass
class Seed:
    files: dict[str, str] = field(default_factory=dict)  # by path in HOME; `os.fsdecode` of the content
    executable: list[str] = field(default_factory=list)  # which of the files are
    programs: list[str] = field(default_factory=list)  # host programs that the files name, to be shown
    notices: list[str] = field(default_factory=list)


def seed(agent: Agent, env: Mapping[str, str], secrets: Mapping[str, Secret], *, repo: str, cwd: str) -> Seed:
    """`env` is the caller's. Blocks on the disk, and changes nothing."""
    return Seed(_templates(agent, secrets, repo=repo, cwd=cwd))


def _templates(agent: Agent, secrets: Mapping[str, Secret], *, repo: str, cwd: str) -> dict[str, str]:
    """The profile's templates, filled in. Each value is escaped for a JSON or TOML string."""
    values = {"repo": repo, "cwd": cwd}
    for name, secret in secrets.items():
        values |= {name: secret.placeholder, f"last20:{name}": secret.placeholder[-20:]}

    def fill(field: re.Match[str]) -> str:
        return json.dumps(values[field[1]], ensure_ascii=False)[1:-1] if field[1] in values else field[0]

    return {path: disguise(_FIELD.sub(fill, text), secrets.values()) for path, text in agent.home.items()}
