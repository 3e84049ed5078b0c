"""Words a conflict or a failed check twice: as a `summary` for the user, and as a `prompt` for the task's agent."""

import re
from collections.abc import Sequence

from agentguard.terminal.ansi import visible
from agentguard.util.wording import first_few

_MAX_NAMED = 20
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")


def for_conflict(name: str, target: str, paths: Sequence[str]) -> dict[str, str]:
    named = visible(first_few(paths, _MAX_NAMED))
    return {
        "summary": f"{name} conflicts with {target} in {named}.",
        "prompt": f"Your work conflicts with {target} in {named}. Commit what you have, run `git rebase {target}`, "
        "resolve the conflicts so that both sides' changes are kept, and finish the rebase.",
    }


def for_failure(name: str, target: str, command: str, status: int | None, output: str) -> dict[str, str]:
    how = "at a limit" if status is None else f"with status {status}"
    shown = "\n".join(visible(line.expandtabs()) for line in _COLOURS.sub("", output).splitlines())
    return {
        "summary": f"{name} fails `{command}` {how} when merged into {target}.",
        "prompt": f"With your work merged into {target}, the check `{command}` fails {how}. If {target} has moved, "
        f"rebase onto it. Fix the cause, and commit. The output ends:\n\n{shown}",
    }
