"""Has a worker work out a release, and adds it to a task's record. All calls block."""

from collections.abc import Collection
from typing import IO

import msgspec

from agentguard.daemon.export.gate_rules import held_of
from agentguard.daemon.state.task import Task
from agentguard.errors import AgentGuardError
from agentguard.gate import clean_filters, path_lists
from agentguard.gate import worker_messages as messages
from agentguard.gate.quarantine import Quarantine
from agentguard.gate.session import Gate
from agentguard.git.command import Git
from agentguard.git.objects import TreeReader, content_id


class NewReleases(msgspec.Struct, frozen=True, kw_only=True):
    """What a release adds to a task's GateState."""

    released: dict[str, list[str]]  # each chosen path, with all of its releases
    path_list: str | None = None  # takes the place of the task's list
    selections: list[str] = []  # hold the paths that are new in that list

    def add_to(self, task: Task) -> None:
        gate_state = task.gate_state
        selections = dict.fromkeys([*gate_state.released_selections, *self.selections], "")
        gate_state.released |= self.released
        gate_state.released_list = self.path_list or gate_state.released_list
        gate_state.released_selections = list(path_lists.fold(selections))


def of_held(gate: Gate, task: Task, store: Git, selections: list[str]) -> NewReleases:
    """Return the releases of the selected held paths. A file passes through its clean filter first, into `store`."""
    gate_state, quarantine, chosen = task.gate_state, Quarantine(task.quarantine), set(selections)
    assert gate_state.exported
    request = messages.Release(gate_state.exported, gate_state.start, held_of(task), selections, gate.rules)
    with quarantine.new_list() as data:

        def answer(query: messages.Query) -> object:
            if isinstance(query, messages.Clean) and query.name in (gate.rules.filter_drivers or ()):
                require_selected([query.path], chosen)
                return _clean(gate.user, store, query, data)
            return gate.answer(query)

        found = gate.worker.call(request, messages.Releases, out=data, answer=answer)
        require_selected(found, chosen)
        path_list = quarantine.keep_list("released", data)
    return NewReleases(released=found, path_list=path_list, selections=selections if path_list else [])


def of_own_commits(gate: Gate, task: Task, git: Git, tip: str, commits: list[str]) -> NewReleases:
    """Return the releases of what the user's own commits, which `git` has, hold at protected paths."""
    quarantine, trees, vetted = Quarantine(task.quarantine), TreeReader(git), str(task.gate_state.vetted)
    with quarantine.new_list() as data:
        found = gate.call(messages.ReleaseOwn(tip, commits, vetted, gate.rules), messages.Releases, data)
        path_list = quarantine.keep_list("released", data)
    theirs: dict[str, set[str]] = {}
    for commit in dict.fromkeys((*commits, tip)) if found or path_list else ():
        for path, entry in trees.changes(vetted, commit).items():
            theirs.setdefault(path, set()).add(content_id(entry))
    for path, contents in found.items():
        is_listed = path_lists.is_selected(path, gate.rules.released_selections)
        if not is_listed and set(contents).difference(theirs.get(path, ()), gate.rules.released.get(path, ())):
            raise AgentGuardError(f"the gate's worker takes content of {path[:200]} for yours that is not.")
    selections = list(path_lists.fold(dict.fromkeys(theirs, ""))) if path_list else []
    return NewReleases(released=found, path_list=path_list, selections=selections)


def require_selected(paths: Collection[str], selections: Collection[str]) -> None:
    """Raise AgentGuardError if a worker has named a path that the user has not selected."""
    if not all(path_lists.is_selected(path, selections) for path in paths):
        raise AgentGuardError("the gate's worker has named a path that you did not. Nothing was released.")


def _clean(user: Git, store: Git, query: messages.Clean, data: IO[bytes]) -> str:
    """Filter the data that came before the query, and empty that file."""
    with open(data.name, "rb") as unfiltered:
        oid = clean_filters.clean(user, store, query.path, query.name, unfiltered)
    data.seek(0)
    data.truncate()
    return oid
