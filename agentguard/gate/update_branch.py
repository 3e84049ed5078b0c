"""Puts vetted commits on a task's branch, without overwriting what the user has built on it."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from agentguard.errors import AgentGuardError
from agentguard.gate import branch, checkout_update
from agentguard.gate.cherry_pick import MADE_BY_AGENTGUARD, Commit, list_commits, rebuild, without
from agentguard.gate.merge_tree import TreeMerger
from agentguard.gate.session import Gate
from agentguard.gate.vetted_store import VettedStore
from agentguard.git import working_copy
from agentguard.git.command import Git, lines, object_count, submit
from agentguard.git.mirror import history_refs
from agentguard.git.objects import TreeReader
from agentguard.git.temp_repo import TempRepo, temp_repo

_UNPACK_LIMIT = 100  # below this many objects git keeps a fetch loose, and so do we


class Delivered(NamedTuple):
    """The record of a delivery to a task's branch."""

    vetted: str
    tip: str  # what the branch was set to: `vetted`, or that together with what was there
    same_work: bool  # the task has done nothing since, and only the gate's verdict has changed


def send(source: Git, user: Git, tip: str, maybe_shared: Iterable[str | None]) -> None:
    """Copy what `tip` reaches into the user's repository. What the gate took out never goes there."""
    # The user may have rewritten and pruned history since the task began.
    _send(source, user, tip, user.types(filter(None, maybe_shared)))


def _send(source: Git, user: Git, tip: str, shared: Iterable[str]) -> None:
    shared = list(shared)
    asking = submit(lambda: user.attempt("rev-list", "-n1", "--stdin", "--not", "--all", stdin=lines(shared)))
    with tempfile.TemporaryFile(dir=source.directory, buffering=0) as pack:
        revisions = lines([tip, *(f"^{oid}" for oid in shared)])
        source.run("pack-objects", "--revs", "--stdout", "--quiet", "--window=0", stdin=revisions, stdout=pack)
        pack.seek(0)
        few = object_count(pack) < _UNPACK_LIMIT
        user.run(*(("unpack-objects", "-q") if few else ("index-pack", "--stdin")), stdin=pack)
    # What the pack leaves out is complete if a ref reaches it. The full check reads every tree of the base.
    if (unreached := asking.result()).returncode or unreached.stdout:
        user.run("rev-list", "--objects", "--quiet", "--missing=allow-promisor", tip, "--not", "--all")


def deliver(gate: Gate, store: VettedStore, name: str, vetted: str, last: Delivered | None) -> str:
    """Put `vetted` on the branch `name`, and return the branch's new tip.

    `last` is the earlier delivery, if the task was resumed or a path released.
    """
    user = gate.user
    maybe_shared = filter(None, [*history_refs(store.history).values(), gate.rules.base])
    current, *shared = user.resolve([f"refs/heads/{name}^{{commit}}", *maybe_shared])
    if last and current and vetted == last.vetted:
        return last.tip
    if current and user.is_ancestor(vetted, current) and not (last and user.is_ancestor(vetted, last.tip)):
        return vetted  # delivered already, by a daemon that was killed before it could record that
    if current and not last:
        raise AgentGuardError(f"the branch {name} exists, with other commits", f"Rename it: git branch -m {name} NAME")
    _send(store.git, user, vetted, filter(None, shared))
    tip = vetted
    if last and not user.is_ancestor(current or last.tip, vetted):
        with temp_repo(user, os.path.dirname(store.directory), store.directory, store.history) as scratch:
            tip = _Update(scratch, user, name, vetted, last, gate).tip(current)
            send(scratch.git, user, tip, [current, vetted])
    _move(store, user, name, current, tip)
    return tip


@dataclass(frozen=True)
class _Update:
    """Works out a branch's tip when the task's new work does not descend from it. No commit may come twice."""

    scratch: TempRepo
    user: Git
    name: str
    vetted: str
    last: Delivered
    gate: Gate

    def tip(self, current: str | None) -> str:
        git, vetted, old = self.scratch.git, self.vetted, self.last.vetted
        beneath = (self.gate.rules.base, *self.gate.rules.trusted)
        dropped = list_commits(git, [old], [vetted, self.gate.rules.base])
        caught_up = git.merge_bases(vetted, self.gate.rules.trusted)
        stays = self._is_in_use(list_commits(git, [old], [vetted, *beneath]))
        onto = current if current and current != old else old
        if onto == old and not stays:
            return vetted
        if git.is_ancestor(onto, vetted):
            return vetted
        merger = TreeMerger(self.scratch, self.gate.merge_with_libgit2)
        tree, conflicts = merger.merge(onto, vetted, since=old)
        if not tree:
            raise self._conflict(conflicts)
        added = list_commits(git, [onto], [vetted, old, *beneath])
        task_rewrote = any(not one.is_automatic for one in dropped)
        if not git.is_ancestor(old, onto) or (task_rewrote and stays):
            new = without(list_commits(git, [vetted], [onto, old, *beneath]), [*dropped, *added])
            tip = rebuild(merger, new, onto, tree, merged=caught_up)
        elif task_rewrote and all(len(one.parents) == 1 for one in added):
            tip = rebuild(merger, added, vetted, tree)
        else:
            tip = self.scratch.commit(tree, [onto, vetted], f"Merge the task's newer work\n\n{MADE_BY_AGENTGUARD}.\n")
        if held := self.gate.held_after_merge(git, onto, tip, vetted, vetted):
            raise self._conflict(list(held))
        return tip

    def _is_in_use(self, dropped: Sequence[Commit]) -> bool:
        """Tell whether the old commits must stay: they are merged, or pushed and the task has not rewritten them."""
        old = self.last.vetted
        if any(branch.is_merged(self.user, oid) for oid in {old, *(one.oid for one in dropped[:1])}):
            return True
        is_pushed = any(not ref.startswith("refs/heads/") for ref in branch.refs_containing(self.user, old))
        return is_pushed and (self.last.same_work or all(one.is_automatic for one in dropped))

    def _conflict(self, paths: Sequence[str]) -> AgentGuardError:
        task = self.name.partition("/")[2]
        return AgentGuardError(
            f"it cannot be merged with your own commits on {self.name}, in {', '.join(paths[:10])}",
            f"Have the agent merge them from {branch.USER_REMOTE}/{self.name} (agentguard resume {task}), "
            f"or keep yours under another name: git branch -m {self.name} NAME",
        )


def _move(store: VettedStore, user: Git, name: str, old: str | None, new: str) -> None:
    """Move the branch from `old` to `new`, failing if it has left `old`. If it is checked out, update the files too."""
    if old and branch.is_being_rebased(user, name):
        raise AgentGuardError(f"{name} is in the middle of a rebase", "Finish or abort that")
    update_ref = ("update-ref", "-m", "agentguard: the task's work", f"refs/heads/{name}", new, old or "")
    if not old or not (place := branch.checkout_of(user, name)):
        user.run(*update_ref)
        return
    opened, directory = (
        replace(user, directory=place),
        os.path.join(os.path.dirname(store.directory), "branch-update"),
    )
    if operation := working_copy.unfinished_operation(opened):
        raise AgentGuardError(f"{name} is in the middle of a {operation} in {place}", "Finish or abort that")
    with checkout_update.workspace(opened, directory, store.directory, store.history) as scratch:
        if (journal := checkout_update.interrupted(directory)) and journal.checkout == place:
            checkout_update.roll_back(scratch, journal)
        trees = TreeReader(scratch.git)
        edited = trees.changes(old, scratch.snapshot())
        if blocked := sorted(checkout_update.in_the_way(opened, trees, old, new, edited)):
            raise AgentGuardError(
                f"{name} is checked out in {place}, where your edits are in the way: {', '.join(blocked[:10])}",
                "Commit or stash the edits there",
            )
        commands = (("update-index", "-q", "--refresh"), ("read-tree", "-m", "-u", old, new), update_ref)
        checkout_update.run(scratch, opened, *commands, before=old, after=new, record={})
        checkout_update.finish(directory)


def keep_dropped(store: VettedStore, user: Git, name: str, commits: Sequence[str], vetted: str) -> str | None:
    """Make a branch for those of the user's `commits` that the task has neither kept nor rebased. Return its name."""
    lacking = [one for one in list_commits(store.git, commits, [vetted]) if one.oid in commits] if commits else []
    if not lacking or not (dropped := without(lacking, list_commits(store.git, [vetted], lacking[0].parents))):
        return None
    if branch.is_merged(user, newest := dropped[-1].oid) or not user.commit(newest):
        return None
    user.run("update-ref", "-m", "agentguard: your commits", f"refs/heads/{name}-yours-{newest[:8]}", newest)
    return f"{name}-yours-{newest[:8]}"
