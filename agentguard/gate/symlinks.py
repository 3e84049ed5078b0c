"""The symbolic links in a tree. Listing a large one is slow, and every pass of the gate needs its base's."""

from agentguard.git.command import Git

_MAX_TREES = 32
_MAX_LINKS = 1000  # of a tree that is remembered

_known: dict[str, tuple[str, ...]] = {}


def links_in(git: Git, tree: str) -> tuple[str, ...]:
    """`tree` is an id, and so means the same in every repository."""
    if (links := _known.get(tree)) is None:
        rows = f"\0{git.run('ls-tree', '-r', '-z', tree)}".split("\x00120000 ")[1:]
        links = tuple(row.partition("\0")[0].partition("\t")[2] for row in rows)
        if len(_known) >= _MAX_TREES:
            _known.clear()
        if len(links) <= _MAX_LINKS:
            _known[tree] = links
    return links
