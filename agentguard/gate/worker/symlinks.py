"""Lists the symlinks in a git tree."""

from agentguard.git.command import Git

_known: dict[str, tuple[str, ...]] = {}


def links_in(git: Git, tree: str) -> tuple[str, ...]:
    """Return the paths of a tree's symlinks. `tree` must be an object id. A large tree is slow to list."""
    if tree not in _known:
        rows = f"\0{git.run('ls-tree', '-r', '-z', tree)}".split("\x00120000 ")[1:]
        _known[tree] = tuple(row.partition("\0")[0].partition("\t")[2] for row in rows)
    return _known[tree]
