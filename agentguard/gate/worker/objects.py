"""Handles the requests that take in, describe and send out objects."""

import os
import re
import tempfile
from collections.abc import Sequence

from pygit2.enums import ObjectType

from agentguard.errors import AgentGuardError
from agentguard.gate import worker_messages as messages
from agentguard.gate.cherry_pick import MADE_BY_AGENTGUARD
from agentguard.gate.merge_tree import merge_trees
from agentguard.gate.worker.link import Link
from agentguard.git import lfs, packs
from agentguard.git.command import lines
from agentguard.protocol import frames

MAX_COUNTED_FILE = "2m"  # the lines of a larger file are not counted: that takes about 40 bytes of memory for each

_MAX_FIRST = 500  # git tries each of them on each path
_MAX_CONFLICTS = 100
_HELD_MESSAGE = f"{frames.LEFTOVER_SUBJECT}\n\n{MADE_BY_AGENTGUARD} of the task's held changes.\n"


def index_pack(link: Link, request: messages.IndexPack) -> None:
    with open(source := os.path.join(link.input_dir, request.name), "rb") as pack:
        if os.path.getsize(source) and request.thin:
            packs.index(link.git, "--stdin", "--fix-thin", pack=pack, strict=request.strict)
        elif os.path.getsize(source):
            # The index must be beside the pack, which may be too large to copy into memory.
            stem = os.path.join(link.git.directory, "objects/pack", f"pack-{request.name}")
            os.symlink(source, f"{stem}.pack")
            packs.index(link.git, f"{stem}.pack", pack=pack, strict=request.strict)
            with open(f"{stem}.idx", "rb") as index:
                link.send_data(iter(lambda: index.read(frames.CHUNK), b""))
    if (tip := request.tip) and not (re.fullmatch("[0-9a-f]{40}", tip) and link.trees().kind(tip) == ObjectType.COMMIT):
        raise AgentGuardError("its pack lacks the commit that it names")


def pack_objects(link: Link, request: messages.PackObjects) -> None:
    trees = link.trees()
    haves = {oid: kind for oid in request.haves if (kind := trees.kind(oid))}
    wants = {oid: kind for oid in request.wants if (kind := trees.kind(oid))}
    excluded = list(haves)
    if ObjectType.TREE in wants.values():
        # git leaves out a commit's files only where a wanted commit builds on it.
        known = [str(trees.of_commit(oid).oid) for oid in excluded[:4] if haves[oid] == ObjectType.COMMIT]
        wants = {oid: kind for oid, kind in wants.items() if oid not in known}
        excluded += known if ObjectType.TREE in wants.values() else []
    options = ("--revs", "--stdout", "--quiet", "--non-empty", "--delta-base-offset", "--window=0")
    link.send_data(link.git.stream("pack-objects", *options, stdin=lines([*wants, *(f"^{oid}" for oid in excluded)])))


def missing(link: Link, request: messages.Missing) -> list[str]:
    trees = link.trees()
    return [oid for oid in request.oids if not trees.kind(oid)]


def summarize(link: Link, request: messages.Summarize) -> messages.CommitSummary:
    line, _, body = link.git.run("log", "-1", "--format=%T;%P;%ct;%s%n%b", request.commit).partition("\n")
    tree, parents, time, subject = line.split(";", 3)
    is_leftover = frames.is_leftover(subject, body)
    return messages.CommitSummary(tree, parents.split()[:1000], time[:20], subject[:200], is_leftover)


def describe(link: Link, request: messages.Describe) -> messages.DiffStat:
    compare = ("diff-tree", "-r", "-z", "--no-renames", "--raw", "--shortstat", request.start, request.tip)
    fields, totals = 0, b""
    for data in link.git.stream("-c", f"core.bigFileThreshold={MAX_COUNTED_FILE}", *compare):
        fields, totals = fields + data.count(b"\0"), (totals + data).rpartition(b"\0")[2]
    counts = {word: int(number) for number, word in re.findall(rb"([0-9]+) (insertion|deletion)", totals)}
    return messages.DiffStat(fields // 2, counts.get(b"insertion", 0), counts.get(b"deletion", 0))


def count_files(link: Link, request: messages.CountFiles) -> int:
    return sum(data.count(b"\0") for data in link.git.stream("ls-tree", "-rz", "--name-only", request.tree))


def diff(link: Link, request: messages.Diff) -> None:
    with tempfile.NamedTemporaryFile(dir=link.git.directory) as order:
        order.writelines(_order_patterns(request.first))
        order.flush()
        form = ("--stat=110", "--stat-graph-width=24") if request.stat else ("--patch", f"--unified={request.context}")
        options = ("-r", *form, "--find-renames", f"-O{order.name}")
        link.send_data(link.git.stream("diff-tree", *options, request.start, request.tip))


def _order_patterns(selections: Sequence[str]) -> list[bytes]:
    """Return the lines of git's order file. Each is a pattern, in which `?` stands in for what a line cannot hold."""
    return [re.sub(rb"[^\w/.-]", b"?", os.fsencode(one.rstrip("/"))) + b"\n" for one in selections[:_MAX_FIRST]]


def large_files(link: Link, request: messages.LargeFiles) -> None:
    link.send_data([lines(lfs.pointed_to(link.git, request.start, request.tip))])


def merge(link: Link, request: messages.MergeTrees) -> tuple[str | None, list[str]]:
    tree, conflicts = link.trees().merge(request.ours, request.theirs)
    return tree, conflicts[:_MAX_CONFLICTS]


def reapply_held(link: Link, request: messages.ReapplyHeld) -> str | None:
    trees = link.trees()
    tree, _ = merge_trees(
        link.git, lambda _, ours, theirs: trees.merge(ours, theirs), request.exported, request.onto, request.vetted
    )
    if not tree or tree == str(trees.of_commit(request.onto).oid):
        return tree and request.onto
    people = f"author {request.identity}\ncommitter {request.identity}\n"
    return trees.write_commit(os.fsencode(f"tree {tree}\nparent {request.onto}\n{people}\n{_HELD_MESSAGE}"))
