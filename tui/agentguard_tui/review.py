"""What the user has begun about a task and not yet sent: comments on its diff, a prompt, a check's result."""

from dataclasses import dataclass, field

from agentguard.terminal.ansi import visible
from agentguard_tui.diff import Comment
from agentguard_tui.formatting import Record

_KEPT_OUTPUT = 256 * 1024
_QUOTED_LINES = 12
_QUOTED_WIDTH = 200


@dataclass
class Review:
    """The user's review of one task. It lasts as long as the TUI."""

    comments: list[Comment] = field(default_factory=list)
    draft: str = ""  # of a prompt
    checking: bool = False
    output: bytearray = field(default_factory=bytearray)  # of the last check that was begun here
    outcome: Record | None = None  # of that check
    failure: tuple[str, str] | None = None  # the commit that has failed or conflicts, and the prompt that says so

    def add_output(self, data: bytes) -> None:
        self.output += data
        del self.output[:-_KEPT_OUTPUT]

    def fix_prompt(self, task: Record) -> str | None:
        """Return the prompt for the last failure, unless the task's branch has moved since."""
        return self.failure[1] if self.failure and self.failure[0] == task["tip"] else None


def quoted(comment: Comment, most: int = _QUOTED_LINES) -> list[str]:
    """Return the lines of the diff that a comment is on. Of many, only the first and the last."""
    lines = [f"{row.sign}{visible(row.text[:_QUOTED_WIDTH].expandtabs(4))}" for row in comment.rows]
    return lines if len(lines) <= most else [*lines[: most - 2], " …", lines[-1]]


def as_prompt(text: str, comments: list[Comment]) -> str:
    """Return one prompt with the text and then each comment, under its place and the lines that it is on."""
    parts = [text] if text else []
    parts += ["Address these review comments on your changes."] if comments else []
    for comment in sorted(comments, key=lambda one: (one.path, one.rows[0].number or 0 if one.rows else 0)):
        parts.append("\n".join([visible(comment.where), *(f"> {line}" for line in quoted(comment)), comment.text]))
    return "\n\n".join(parts)
