"""Runs the self-test's checks, and prints the results."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from agentguard.cli import output
from agentguard.client.connection import ask, caller
from agentguard.errors import AgentGuardError
from agentguard.selftest.canaries import Canaries
from agentguard.selftest.checks import Checks, Result


def _settings(backend: str) -> dict[str, object]:
    """Return the back end's settings from the user's config. The self-test uses nothing else of it."""
    values = ask("policy", caller=caller(), profile=None)["values"]
    found = {one["key"]: one["value"] for one in values if one["key"].partition(".")[0] in ("backend", "microvm")}
    found |= {"microvm.pool": 0} | ({"backend": backend} if backend else {})
    if found["backend"] == "container":  # an engine elsewhere needs the user's image
        found |= {one["key"]: one["value"] for one in values if one["key"].partition(".")[0] in ("container", "image")}
    return {key: value for key, value in found.items() if value is not None}


def _run(settings: dict[str, object]) -> list[Result]:
    with contextlib.ExitStack() as stack:
        place = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agentguard-"))).resolve()
        checks = Checks(
            Canaries(place, [f"{key} = {json.dumps(value)}" for key, value in settings.items()], stack), stack
        )
        results = [
            result for check in (checks.reach, checks.fork, checks.allocate, checks.refuse) for result in check()
        ]
    return sorted(results, key=lambda result: result.promise)


def main() -> int:
    """Run the self-test. The arguments are the back end and `json`; either may be empty."""
    try:
        results = _run(settings := _settings(sys.argv[1]))
    except AgentGuardError as failure:
        output.failure(failure)
        return 1
    except KeyboardInterrupt:
        return 128 + 2
    broken = sorted({result.promise for result in results if result.status == "failed"})
    if sys.argv[2]:
        output.as_json({"ok": not broken, "backend": settings["backend"], "checks": [one._asdict() for one in results]})
    else:
        rows = [(one.promise, "FAILED" if one.status == "failed" else one.status, one.detail) for one in results]
        outcome = f"does not keep {', '.join(broken)} here. Do not rely on it" if broken else "keeps its promises here"
        output.out(*output.table(rows), "", f"The {settings['backend']} back end {outcome}.")
    return 1 if broken else 0
