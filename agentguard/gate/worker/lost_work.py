"""Finds a kept checkpoint with commits or lines that the task's final work lacks."""

from agentguard.gate import worker_messages as messages
from agentguard.gate.worker.link import Link
from agentguard.git.command import Git, lines
from agentguard.git.objects import changed_lines
from agentguard.protocol.frames import EMPTY_TREE

_MAX_COMPARED = 200  # files of one checkpoint whose lines are looked for; the rest count as lost


def find(link: Link, request: messages.FindLostWork) -> tuple[int, str | None] | None:
    git, base, final = link.git, request.base, request.final
    # A branch that was squashed goes with the task, and so does all that only its earlier commits have.
    lasting = f"{final}^{{tree}}" if request.squashed_start else final
    span = lines([*filter(None, [lasting]), *([f"^{base}"] if base else [])])
    objects = set(git.run("rev-list", "--objects", "--no-object-names", "--stdin", stdin=span).split())
    for one in request.checkpoints:
        if one.head and one.head != base and not (final and git.is_ancestor(one.head, final)):
            return one.number, None
        since = request.squashed_start or one.head or EMPTY_TREE
        if path := _lost_file(git, since, one.tip, final or EMPTY_TREE, objects):
            return one.number, path
    return None


def _lost_file(git: Git, since: str, tip: str, final: str, objects: set[str]) -> str | None:
    """Find a file that `tip` has changed, whose content is not among `objects`, and whose new lines `final` lacks."""

    def changed(start: str) -> dict[str, str]:
        fields = git.run("diff-tree", "-r", "-z", "--no-renames", "--diff-filter=d", start, tip).split("\0")[:-1]
        return {path: meta.split()[3] for meta, path in zip(fields[::2], fields[1::2], strict=True)}

    differing = changed(final)
    suspects = [path for path, blob in changed(since).items() if path in differing and blob not in objects]
    for number, path in enumerate(suspects):
        lacking = changed_lines(git, "+", final, tip, path) - changed_lines(git, "-", final, tip, path)
        if number >= _MAX_COMPARED or lacking & changed_lines(git, "+", since, tip, path):
            return path
    return None
