"""The rules against which the gate checks a task's commits, as data, and what follows from a path's name alone."""

from collections.abc import Mapping, Sequence

import msgspec

from agentguard.gate.protected_paths import Patterns, Rule
from agentguard.gate.python_imports import ImportRoot
from agentguard.git.objects import EXECUTABLE, LINK


class GateRules(msgspec.Struct, frozen=True):
    """The base, trusted commits, protected paths and releases against which a task's commits are checked."""

    base: str | None
    # The base's upstream, the default branch, and what `sync` has brought of them.
    # Their ancestors, like the base's, are never rewritten.
    trusted: Sequence[str] = ()
    rules: Sequence[Rule] = ()
    released: Mapping[str, Sequence[str]] = {}  # path -> content ids, the latest last
    released_list: str | None = None  # the path list with earlier content ids, if there were too many for `released`
    released_selections: Sequence[str] = ()  # the selections that hold every path of that list
    imports: Sequence[ImportRoot] = ()
    root_is_on_path: bool = False
    hold_ignored: bool = False  # new paths at which a merge would silently overwrite an ignored file of the user's
    filter_drivers: Sequence[str] | None = None  # the user's clean filters; None if unfiltered content may pass
    # The symlinks of the base and the trusted commits, where the daemon has them cached: a worker lives for one job.
    links: Mapping[str, Sequence[str]] = {}

    def without_releases(self) -> "GateRules":
        return msgspec.structs.replace(self, released={}, released_list=None, released_selections=())

    def reason(self, protected: Patterns, path: str, old: int | None, new: int | None) -> str | None:
        """Return the reason to hold a change that follows from its path and its old and new modes, if there is one."""
        if reason := protected.reason(path):
            return reason
        if LINK in (old, new) and protected.leads_to_match(path):
            return "it is a link that decides where protected paths lead"
        if new is None:
            return None
        if self.root_is_on_path and "/" not in path and new in (EXECUTABLE, LINK):
            return "your PATH runs or loads it"
        reasons = (root.reason(path, is_new=old is None, is_link=new == LINK) for root in self.imports)
        return next(filter(None, reasons), None)


def cleaned_from(content: str) -> str:
    """Return the entry that precedes a filter's output in a path's releases. It equals no content id."""
    return f"cleaned from {content}"
