"""Putting vetted commits on a task's branch, without overwriting what the user has built on it."""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from agentguard.errors import Failure
from agentguard.workspace import branch, gate
from agentguard.workspace.combine import combine
from agentguard.workspace.git import Git, lines, object_count
from agentguard.workspace.mirror import history_refs
from agentguard.workspace.scratch import Scratch, scratch
from agentguard.workspace.store import Store

_UNPACK_LIMIT = 100  # below this many objects git keeps a fetch loose, and so do we


class Delivered(NamedTuple):
    vetted: str
    tip: str  # what the branch was set to: `vetted`, or a merge of it with what was there


def send(source: Git, user: Git, tip: str, maybe_shared: Iterable[str | None]) -> None:
    """Copy what `tip` reaches into the user's repository. What the gate took out never goes there."""
    # The user may have rewritten and pruned history since the task began.
    shared = user.types(filter(None, maybe_shared))
    with tempfile.TemporaryFile(dir=source.directory, buffering=0) as pack:
        revisions = lines([tip, *(f"^{oid}" for oid in shared)])
        source.run("pack-objects", "--revs", "--stdout", "--quiet", stdin=revisions, stdout=pack)
        pack.seek(0)
        few = object_count(pack) < _UNPACK_LIMIT
        user.run(*(("unpack-objects", "-q") if few else ("index-pack", "--stdin")), stdin=pack)
    user.run("rev-list", "--objects", "--quiet", "--missing=allow-promisor", tip, "--not", "--all")


def deliver(store: Store, user: Git, name: str, vetted: str, last: Delivered | None, terms: gate.Terms) -> str:
    """The branch's new tip. `last` is the earlier delivery, if the task was resumed or a path released."""
    current = user.commit(f"refs/heads/{name}")
    if last and current and vetted == last.vetted:
        return last.tip
    if current and user.is_ancestor(vetted, current) and not (last and user.is_ancestor(vetted, last.tip)):
        return vetted  # delivered already, by a daemon that was killed before it could say so
    if current and not last:
        raise Failure(f"the branch {name} exists, with other commits", f"Rename it: git branch -m {name} NAME")
    send(store.git, user, vetted, [*history_refs(store.history).values(), terms.base])
    tip = vetted
    if last and (onto := _to_keep(user, name, current, last)) and not user.is_ancestor(onto, vetted):
        with scratch(user, os.path.dirname(store.directory), store.directory, store.history) as bench:
            tip = _join(bench, name, onto, vetted, last, terms)
            send(bench.git, user, tip, [onto, vetted])
    branch.move(user, name, current, tip)
    return tip


def _to_keep(user: Git, name: str, current: str | None, last: Delivered) -> str | None:
    """The commit that the new tip must descend from, since the user has added to it or is using it."""
    if current and (current != last.vetted or branch.checkout_of(user, name)):
        return current
    return last.vetted if set(branch.holders(user, last.vetted)) - {f"refs/heads/{name}"} else None


def _join(bench: Scratch, name: str, onto: str, vetted: str, last: Delivered, terms: gate.Terms) -> str:
    tree, conflicts = combine(bench, onto, vetted, since=last.vetted)
    joined = tree and bench.commit(
        tree, [onto, vetted], "Merge the task's newer work\n\nagentguard made this commit.\n"
    )
    if joined and not (conflicts := list(planted(bench.git, onto, joined, vetted, vetted, terms))):
        return joined
    raise Failure(
        f"it cannot be merged with your own commits on {name}, in {', '.join(conflicts[:10])}",
        f"Keep yours under another name: git branch -m {name} NAME",
    )


def planted(git: Git, ours: str | None, result: str, theirs: str, vetted: str, terms: gate.Terms) -> dict[str, str]:
    """What the gate holds of a merge's result. A rename on our side can carry their edit into a hook.

    `theirs` is the branch: `vetted`, with any commits of the user's on top.
    """
    strict = replace(terms, trusted=(), released={})
    # The user's own commits under the work may be new to this checkout.
    beneath = None if ours and terms.base and git.is_ancestor(terms.base, ours) else terms.base
    if not (held := gate.would_hold(git, result, replace(strict, base=ours), beneath)):
        return {}
    # The branch changes these protected paths too, and by right: released, the upstream's or the user's.
    accepted = gate.would_hold(git, theirs, strict).keys() - gate.would_hold(git, vetted, terms).keys()
    return {path: why for path, why in held.items() if path not in accepted}
