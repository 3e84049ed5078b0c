"""What a desktop notification says about a question, and which answers it offers."""

import html
from typing import NamedTuple

from agentguard.daemon.state.approvals import Approval
from agentguard.terminal.ansi import visible

# Desktops cut a long body short without saying so, and a yes must cover only what was shown.
MAX_SHOWN_CHARACTERS = 200
MAX_SHOWN_LINES = 3

_WANTS = {
    "host": "connect to a host",
    "request": "send a request",
    "push": "push",
    "command": "run a command",
    "budget": "spend more",
}


class Notice(NamedTuple):
    """The text and buttons of one desktop notification."""

    summary: str  # never quotes a sandbox
    body: str
    buttons: dict[str, str]  # answer -> label; an answer is a scope or "deny"


def notice(approval: Approval, *, markup: bool, buttons: bool) -> Notice:
    """Build the notification for an approval, offering "Allow" only if the whole question fits."""
    question, task = approval.question, approval.task
    if question.kind == "release":
        return Notice(f"{task} has changes that are held", f"To review them: agentguard diff {task}", {})
    # Each line of the detail is prefixed with a bar, so that none can pass for a line of ours.
    detail = question.detail.removesuffix("\n").split("\n") if question.detail else []
    lines = [visible(line) for line in (question.subject, *(f"| {line}" for line in detail))]
    answers = {"deny": "Deny"}
    if len(lines) > MAX_SHOWN_LINES or sum(map(len, lines)) > MAX_SHOWN_CHARACTERS:
        lines = ["It is too long to show here. See: agentguard approvals"]
    else:
        lines.append(visible(question.why))
        answers = {"once": "Allow", **answers}
        # For any other kind, the scope "task" would cover more than the subject says.
        if question.kind == "host" and "task" in approval.scopes:
            answers["task"] = "Allow for this task"
        if not buttons:
            lines.append(f"To allow it: agentguard approve {approval.id}")
    body = "\n".join(lines)
    summary = f"{task} asks to {_WANTS.get(question.kind, 'go on')}"
    return Notice(summary, html.escape(body, quote=False) if markup else body, answers if buttons else {})
