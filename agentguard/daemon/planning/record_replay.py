"""Sets up `--record` and `--replay`: the checks before a run, dummy credentials, and the recording's header."""

import os
import secrets
from collections.abc import Mapping
from typing import NamedTuple

from agentguard import __version__
from agentguard.credentials.cloud.aws import AwsPlaceholder
from agentguard.credentials.cloud.google import GooglePlaceholder
from agentguard.credentials.logins import claude, codex
from agentguard.credentials.secrets import Secret, public_start
from agentguard.credentials.sources import Source
from agentguard.daemon.state.task import Task, now
from agentguard.errors import AgentGuardError
from agentguard.policy.load import digest
from agentguard.policy.schema import Policy
from agentguard.proxy.recording import format


class RecordReplayPlan(NamedTuple):
    """The file that a run records to or replays from."""

    path: str
    replayed: format.Recording | None


def plan(cwd: str, record: str | None, replay: str | None) -> RecordReplayPlan:
    """Check the two options, and load the recording for a replay. Blocks, and changes nothing."""
    if record is not None and replay is not None:
        raise AgentGuardError("a run cannot be both recorded and replayed.", "Use --record or --replay.")
    path = os.path.normpath(os.path.join(cwd, record or replay or ""))
    if replay is not None:
        return RecordReplayPlan(path, format.Recording(path))
    if os.path.lexists(path):
        raise AgentGuardError(f"{path} exists already.", "Delete it, or record to another file.")
    return RecordReplayPlan(path, None)


def dummy_secrets(
    policy: Policy, env: Mapping[str, str], recording: format.Recording, placeholders: Mapping[str, str]
) -> dict[str, Secret]:
    """Make up a key for each credential that the recorded task had. No source is read."""
    found = {}
    for name, start in recording.header.credentials.items():
        if credential := policy.credentials.get(name):
            source: Source | None = None
            if credential.sources == ("login:claude",):
                source = claude.ClaudePlaceholder(name, {})
            elif credential.sources == ("login:codex",):
                source = codex.CodexPlaceholder(env)
            elif credential.signs or credential.is_google:
                source = AwsPlaceholder() if credential.signs else GooglePlaceholder()
            value = public_start(start) + secrets.token_hex(24)
            found[name] = Secret(name, value, source, placeholders.get(name))
    return found


def _text(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")


def header(task: Task, policy: Policy, known: Mapping[str, Secret]) -> format.Header:
    """Return the first line of a recording, which describes the task."""
    return format.Header(
        format.NAME,
        format.VERSION,
        __version__,
        now(),
        _text(os.path.basename(task.command[0])),
        _text(task.repository),
        task.base,
        digest(policy),
        {name: public_start(secret.value()) for name, secret in known.items()},
    )


def notices(recording: format.Recording, task: Task, policy: Policy) -> list[str]:
    """List the reasons why this replay may diverge from the recorded run."""
    header, found = recording.header, []
    if header.base != task.base:
        found.append(f"The recording was made on another commit. To start there: --from {header.base}")
    if header.repository != _text(task.repository):
        found.append(f"The recording was made in {header.repository}, and an agent tells its model where it works.")
    if header.policy_hash != digest(policy):
        found.append("The recording was made under another policy.")
    if recording.is_cut:
        found.append(f"The recording is cut short. Its {len(recording.exchanges)} whole exchanges are replayed.")
    if recording.gaps:
        found.append(f"The recording lacks what was not HTTP/1.1: {', '.join(recording.gaps[:5])}.")
    return found
