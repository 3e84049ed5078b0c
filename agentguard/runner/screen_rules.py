"""Reads an agent's activity off its screen and its terminal's title, by the rules in its profile."""

import re
import textwrap
from collections.abc import Iterable
from typing import NamedTuple

from agentguard.policy.agent import ActivityRules
from agentguard.protocol.run_state import MAX_MESSAGE, MAX_QUESTION, AgentActivity

# A rule runs on text that the task wrote, so that is kept small.
_MAX_LINES = 100
_MAX_COLUMNS = 400
_QUESTION_LINES = 16
_BORDER = re.compile("[\u2500-\u259f]")
_CHOICE = re.compile(r"\W{0,4}\d{1,2}[.)] ")


class Reading(NamedTuple):
    """What a screen shows. `activity` is None if no rule matches."""

    activity: AgentActivity | None
    question: str | None = None
    message: str | None = None
    has_draft: bool = False


def read(rules: ActivityRules, lines: list[str], title: str, cursor: tuple[int, int] = (0, 0)) -> Reading:
    """Apply the rules. A question counts before work, and work before a prompt, which stays in view meanwhile."""
    row, column = cursor
    before_cursor = "\n".join(_bounded([*lines[:row], "".join(lines[row : row + 1])[:column]]))
    lines = _bounded(lines)
    text = "\n".join(lines).rstrip()
    if found := _search(rules.asking, text):
        return Reading("asking", _question(lines[: text.count("\n", 0, found.end()) + 1]))
    if _search(rules.asking_title, title):
        return Reading("asking", _question(lines))
    if _search(rules.working, text) or _search(rules.working_title, title):
        return Reading("working")
    if _search(rules.idle, text):
        return Reading("idle", None, _last_message(rules, text), bool(_search(rules.draft, before_cursor)))
    return Reading(None)


def _bounded(lines: list[str]) -> list[str]:
    return [line[:_MAX_COLUMNS].replace("\u00a0", " ").rstrip() for line in lines[-_MAX_LINES:]]


def _search(patterns: Iterable[str], text: str) -> re.Match[str] | None:
    return next((found for pattern in patterns if (found := re.search(pattern, text, re.MULTILINE))), None)


def _question(lines: list[str]) -> str | None:
    """Return a dialog's text, from the last line that has a question mark, or else from its top."""
    shown = [text for line in lines if (text := " ".join(_BORDER.sub(" ", line).split()))][-_QUESTION_LINES:]
    asks = [index for index, line in enumerate(shown) if "?" in line and not _CHOICE.match(line)]
    choices = [index for index, line in enumerate(shown) if _CHOICE.match(line)]
    above = [index for index in asks if not choices or index < choices[-1]]
    start = above[-1] if above else max(choices[0] - 1, 0) if choices else -3
    return "\n".join(shown[start:])[:MAX_QUESTION] or None


def _last_message(rules: ActivityRules, text: str) -> str | None:
    found = [match for pattern in rules.message for match in re.finditer(pattern, text, re.MULTILINE) if match[1]]
    if not found:
        return None
    first, _, rest = max(found, key=re.Match.start)[1].strip().partition("\n")
    return f"{first}\n{textwrap.dedent(rest)}".strip()[:MAX_MESSAGE] or None
