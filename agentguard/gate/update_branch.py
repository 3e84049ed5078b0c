"""Puts vetted commits on a task's branch, without overwriting what the user has built on it."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from agentguard.errors import AgentGuardError
from agentguard.gate import branch, check, checkout_update
from agentguard.gate.cherry_pick import MADE_BY_AGENTGUARD, Commit, list_commits, rebuild, without
from agentguard.gate.merge_tree import merge_bases, merge_trees
from agentguard.gate.quarantine import Quarantine
from agentguard.gate.trees import Trees
from agentguard.git import working_copy
from agentguard.git.command import Git, lines, object_count
from agentguard.git.mirror import history_refs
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
    shared = user.types(filter(None, maybe_shared))
    with tempfile.TemporaryFile(dir=source.directory, buffering=0) as pack:
        revisions = lines([tip, *(f"^{oid}" for oid in shared)])
        source.run("pack-objects", "--revs", "--stdout", "--quiet", stdin=revisions, stdout=pack)
        pack.seek(0)
        few = object_count(pack) < _UNPACK_LIMIT
        user.run(*(("unpack-objects", "-q") if few else ("index-pack", "--stdin")), stdin=pack)
    user.run("rev-list", "--objects", "--quiet", "--missing=allow-promisor", tip, "--not", "--all")


def deliver(
    quarantine: Quarantine, user: Git, name: str, vetted: str, last: Delivered | None, gate_rules: check.GateRules
) -> str:
    """Put `vetted` on the branch `name`, and return the branch's new tip.

    `last` is the earlier delivery, if the task was resumed or a path released.
    """
    current = user.commit(f"refs/heads/{name}")
    if last and current and vetted == last.vetted:
        return last.tip
    if current and user.is_ancestor(vetted, current) and not (last and user.is_ancestor(vetted, last.tip)):
        return vetted  # delivered already, by a daemon that was killed before it could record that
    if current and not last:
        raise AgentGuardError(f"the branch {name} exists, with other commits", f"Rename it: git branch -m {name} NAME")
    send(quarantine.git, user, vetted, [*history_refs(quarantine.history).values(), gate_rules.base])
    tip = vetted
    if last and not user.is_ancestor(current or last.tip, vetted):
        with temp_repo(
            user, os.path.dirname(quarantine.directory), quarantine.directory, quarantine.history
        ) as scratch:
            tip = _Update(scratch, user, name, vetted, last, gate_rules).tip(current)
            send(scratch.git, user, tip, [current, vetted])
    _move(quarantine, user, name, current, tip)
    return tip


@dataclass(frozen=True)
class _Update:
    """Works out a branch's tip when the task's new work does not descend from it. No commit may come twice."""

    scratch: TempRepo
    user: Git
    name: str
    vetted: str
    last: Delivered
    gate_rules: check.GateRules

    def tip(self, current: str | None) -> str:
        git, vetted, old = self.scratch.git, self.vetted, self.last.vetted
        beneath = (self.gate_rules.base, *self.gate_rules.trusted)
        dropped = list_commits(git, [old], [vetted, self.gate_rules.base])
        caught_up = merge_bases(git, vetted, self.gate_rules.trusted)
        stays = self._is_in_use(list_commits(git, [old], [vetted, *beneath]))
        onto = current if current and current != old else old
        if onto == old and not stays:
            return vetted
        if git.is_ancestor(onto, vetted):
            return vetted
        tree, conflicts = merge_trees(self.scratch, onto, vetted, since=old)
        if not tree:
            raise self._conflict(conflicts)
        added = list_commits(git, [onto], [vetted, old, *beneath])
        task_rewrote = any(not one.is_automatic for one in dropped)
        if not git.is_ancestor(old, onto) or (task_rewrote and stays):
            new = without(list_commits(git, [vetted], [onto, old, *beneath]), [*dropped, *added])
            tip = rebuild(self.scratch, new, onto, tree, merged=caught_up)
        elif task_rewrote and all(len(one.parents) == 1 for one in added):
            tip = rebuild(self.scratch, added, vetted, tree)
        else:
            tip = self.scratch.commit(tree, [onto, vetted], f"Merge the task's newer work\n\n{MADE_BY_AGENTGUARD}.\n")
        if held := held_after_merge(git, onto, tip, vetted, vetted, self.gate_rules):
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


def _move(quarantine: Quarantine, user: Git, name: str, old: str | None, new: str) -> None:
    """Move the branch from `old` to `new`, failing if it has left `old`. If it is checked out, update the files too."""
    if old and branch.is_being_rebased(user, name):
        raise AgentGuardError(f"{name} is in the middle of a rebase", "Finish or abort that")
    update_ref = ("update-ref", "-m", "agentguard: the task's work", f"refs/heads/{name}", new, old or "")
    if not old or not (place := branch.checkout_of(user, name)):
        user.run(*update_ref)
        return
    opened, directory = (
        replace(user, directory=place),
        os.path.join(os.path.dirname(quarantine.directory), "branch-update"),
    )
    if operation := working_copy.unfinished_operation(opened):
        raise AgentGuardError(f"{name} is in the middle of a {operation} in {place}", "Finish or abort that")
    with checkout_update.workspace(opened, directory, quarantine.directory, quarantine.history) as scratch:
        if (journal := checkout_update.interrupted(directory)) and journal.checkout == place:
            checkout_update.roll_back(scratch, journal)
        trees = Trees(directory)
        before = trees.of_commit(old)
        edited = {path for path, _ in trees.changes(before, trees.of_tree(scratch.snapshot()))}
        if blocked := sorted(checkout_update.in_the_way(opened, trees, before, trees.of_commit(new), edited)):
            raise AgentGuardError(
                f"{name} is checked out in {place}, where your edits are in the way: {', '.join(blocked[:10])}",
                "Commit or stash the edits there",
            )
        commands = (("update-index", "-q", "--refresh"), ("read-tree", "-m", "-u", old, new), update_ref)
        checkout_update.run(scratch, opened, *commands, before=old, after=new, record={})
        checkout_update.finish(directory)


def keep_dropped(quarantine: Quarantine, user: Git, name: str, commits: Sequence[str], vetted: str) -> str | None:
    """Make a branch for those of the user's `commits` that the task has neither kept nor rebased. Return its name."""
    lacking = [one for one in list_commits(quarantine.git, commits, [vetted]) if one.oid in commits] if commits else []
    if not lacking or not (dropped := without(lacking, list_commits(quarantine.git, [vetted], lacking[0].parents))):
        return None
    if branch.is_merged(user, newest := dropped[-1].oid) or not user.commit(newest):
        return None
    user.run("update-ref", "-m", "agentguard: your commits", f"refs/heads/{name}-yours-{newest[:8]}", newest)
    return f"{name}-yours-{newest[:8]}"


def held_after_merge(
    git: Git, ours: str | None, result: str, theirs: str, vetted: str, gate_rules: check.GateRules
) -> dict[str, str]:
    """Return the paths that the gate holds in a merge's result: a rename on our side can carry their edit into a hook.

    `theirs` is the branch: `vetted`, with any commits of the user's on top.
    """
    strict = replace(gate_rules, trusted=(), released={})
    # The user's own commits under the work may be new to this checkout.
    beneath = None if ours and gate_rules.base and git.is_ancestor(gate_rules.base, ours) else gate_rules.base
    if not (held := check.would_hold(git, result, replace(strict, base=ours), beneath)):
        return {}
    # Allow the protected paths that the branch changes legitimately: by a release, the upstream or the user.
    accepted = check.would_hold(git, theirs, strict).keys() - check.would_hold(git, vetted, gate_rules).keys()
    return {path: why for path, why in held.items() if path not in accepted}
