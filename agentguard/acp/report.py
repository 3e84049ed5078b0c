"""What the bridge itself tells the user. A report is a message, since some editors show a tool call only by name."""

import os
import re
from collections.abc import Sequence
from typing import Any

from agentguard.acp import markdown
from agentguard.acp.jsonrpc import Json
from agentguard.client import connection, cost, formatting
from agentguard.errors import AgentGuardError
from agentguard.terminal.ansi import visible
from agentguard.util import wording

_MAX_ROWS = 10  # of each kind


def update(headline: str, details: Sequence[str] = ()) -> Json:
    """Return a report, as a message of its own. Any of its text may quote the agent."""
    text = re.sub(r"[\\`\[<]", r"\\\g<0>", visible(headline))
    block = markdown.code_block("\n".join(map(visible, details))) + "\n\n" if details else ""
    return {
        "sessionUpdate": "agent_message_chunk",
        "messageId": f"agentguard:{os.urandom(8).hex()}",
        "content": {"type": "text", "text": markdown.inert(f"\n\n**agentguard:** {text}\n\n{block}")},
    }


def end_of_turn(name: str) -> Json:
    """Bring the task's branch and its vetted files up to date, and return the report on them."""
    try:
        task, vetted = connection.ask("update-branch", name=name), None
        if task["branch"]:
            vetted = connection.ask("open", name=name)
    except AgentGuardError as failure:
        fix = [f"Fix: {failure.fix}"] if failure.fix else []
        return update(f"the branch of {name} is not up to date: {failure.message}", fix)
    return update(*describe(task, vetted))


def describe(task: dict[str, Any], vetted: str | None) -> tuple[str, list[str]]:
    """Return a headline and details on what is on a running task's branch, and what is not."""
    name, parts = task["name"], ["nothing is on its branch yet"]
    if task["branch"]:
        parts = [f"{wording.changes(task)}, on {task['branch']}"]
    elif not task["keeps_work"]:
        parts = ["as its policy asks, nothing of it is kept"]
    groups = {
        "held": formatting.folded(task["held_reasons"]),
        "flagged": formatting.folded(task["flagged"]),
        "refused": list(map(wording.refused, task["refused"])),
    }
    counts = {"held": task["held_count"], "flagged": task["flagged_count"], "refused": len(task["refused"])}
    parts += (f"{number} {kind}" for kind, number in counts.items() if number)
    details = [f"{kind}: {row}" for kind, rows in groups.items() for row in rows[:_MAX_ROWS]]
    if any(rows[_MAX_ROWS:] for rows in groups.values()) or task["refused"]:
        details.append(f"more: agentguard show {name}")
    if task["uncommitted"]:
        parts.append("uncommitted changes")
        details.append("uncommitted: they pass the gate when the agent commits them, or the task stops")
    elif task["uncommitted"] is None and task["keeps_work"]:
        parts.append("its work passes the gate when it stops")
    details += [f"cost: {cost.line(task)}"] if task["models"] else []
    details += [f"files: {vetted}"] if vetted else []
    details.append(f"review: agentguard diff {name}")
    details += [f"release: agentguard stop {name}; agentguard release {name} PATH..."] if task["held"] else []
    details += [f"merge: agentguard {'apply' if task['from_edits'] else 'merge'} {name}"] if task["branch"] else []
    return f"{name}: {'; '.join(parts)}.", details
