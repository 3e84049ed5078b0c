"""All that the daemon and the gate's worker say to each other.

The daemon sends a *request*. The worker may send data frames and *queries*, each of which the daemon answers with a
`Result`. It ends with a `Result` or a `Failure`. Every frame from the worker is bounded, and must fit these types.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

from agentguard.gate.path_lists import MAX_PATHS
from agentguard.gate.rules import GateRules

INPUT = "/run/agentguard/input"  # in the worker: the files that the daemon gives it, read-only
MEMORY_BYTES = 3 * 1024**3  # of each of its processes; with a cgroup, of all together
# A path list is zlib over lines of JSON. The first has this version, and each other a path and a value.
LIST_FORMAT = 1
MAX_QUERY_CHARACTERS = 64_000  # JSON may take twelve bytes for one, and a frame holds a mebibyte

Oid = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{40}\Z")]
ContentId = Annotated[str, msgspec.Meta(pattern=r"\A(absent|(cleaned from )?1[0-7]{5} [0-9a-f]{40})\Z")]
# Relative, and with no name that is empty, `.`, `..` or `.git`.
Path = Annotated[str, msgspec.Meta(max_length=4096, pattern=r"(?s)\A(?!(.*/)?(|\.|\.\.|\.git)(/|\Z))[^\x00]+\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Text = Annotated[str, msgspec.Meta(max_length=8192)]
# All releases of each path that has a new one. Those for which the record has no room come as data: a new path list.
Releases = dict[Path, Annotated[list[ContentId], msgspec.Meta(min_length=1)]]
Reasons = Annotated[dict[Text, Text], msgspec.Meta(max_length=MAX_PATHS)]


class Message(msgspec.Struct, tag=True, frozen=True):
    """The base of all messages."""


class Result(Message, frozen=True):
    """The answer to a request or a query. Whoever asked checks the value's type."""

    value: Any


class Failure(Message, frozen=True):
    """A request has failed."""

    message: Text
    fix: Text


class Ignored(Message, frozen=True):
    """Asks at which of these paths the user's checkout ignores files."""

    paths: list[Path]


class HasCommit(Message, frozen=True):
    """Asks whether the user's submodule at a path has a commit."""

    path: Path
    oid: Oid


class FilterNames(Message, frozen=True):
    """Asks for each path's `filter` attribute in the user's checkout."""

    paths: list[Path]


class Clean(Message, frozen=True):
    """Asks for the id of what a clean filter makes of the data that came before. Only a release may ask this."""

    path: Path
    name: Text


Query = Ignored | HasCommit | FilterNames | Clean


class DiffStat(NamedTuple):
    files: Count
    insertions: Count
    deletions: Count


class Verdict(NamedTuple):
    """The outcome of a check: the vetted tip, and the paths that are held or flagged, folded if they are many."""

    tip: Oid
    start: Oid  # the tree that the work builds on: the base's, with what it has merged of trusted commits
    commits: Count
    held: Reasons
    held_count: Count
    flagged: Reasons
    flagged_count: Count


class CommitSummary(NamedTuple):
    tree: Oid
    parents: list[Oid]
    time: Text
    subject: Text  # its first 200 characters
    is_leftover: bool = False  # its message says that it has what the task left uncommitted


class Held(NamedTuple):
    """All the held paths of a task: those of its record, or the name of the list that has them."""

    reasons: dict[str, str]
    path_list: str | None


class Hello(Message, frozen=True):
    """Names git. It is the first request, and may be repeated to see whether the worker is alive."""

    git: str
    search_path: str


class IndexPack(Message, frozen=True):
    """Check the pack `name` of the input and add its objects. Unless it is thin, its index is sent as data."""

    name: str
    strict: bool = True
    thin: bool = False
    tip: str | None = None  # a commit that must be there afterwards


class PackObjects(Message, frozen=True):
    """Send a pack of what `wants` reach and `haves` do not. Missing objects among either are passed over."""

    wants: Sequence[str]
    haves: Sequence[str]


class Missing(Message, frozen=True):
    """List those of these objects that are missing."""

    oids: Sequence[str]


class Summarize(Message, frozen=True):
    """Return a CommitSummary."""

    commit: str


class Check(Message, frozen=True):
    """Return the Verdict on the commits up to `tip`."""

    tip: str
    rules: GateRules
    wants_list: bool  # if the held paths are folded, send their list as data


class WouldHold(Message, frozen=True):
    """Return the paths that the gate would hold in one commit's tree, whatever history led to it."""

    commit: str
    rules: GateRules


class CheckMerge(Message, frozen=True):
    """Return the paths that the gate holds in `result`, the merge of `theirs` into `ours`."""

    ours: str | None
    result: str
    theirs: str  # the branch: `vetted`, with any commits of the user's on top
    vetted: str
    rules: GateRules


class ListSubjects(Message, frozen=True):
    """Return the short id and the subject of the newest commits that `tip` reaches and `known` do not."""

    tip: str
    known: Sequence[str]
    most: int


class CheckPush(Message, frozen=True):
    """Return how a push changes a ref, and the paths that the gate holds in it."""

    old: str | None
    new: str | None
    accepted: Sequence[str]  # commits of the remote that may be built on, besides the user's own
    rules: GateRules


class Describe(Message, frozen=True):
    """Return the DiffStat between two commits or trees."""

    start: str
    tip: str


class CountFiles(Message, frozen=True):
    """Count the files of a commit or tree."""

    tree: str


class Diff(Message, frozen=True):
    """Send the whole diff, or its diffstat, starting with the selections in `first`."""

    start: str
    tip: str
    first: Sequence[str]
    stat: bool
    context: int = 3  # unchanged lines around each change


class HeldDiff(Message, frozen=True):
    """Send the diff of the selected held paths, as text whatever they hold.

    Return True with the reason for each path, or, if they are too many, False with those for the first selections.
    """

    vetted: str
    exported: str
    held: Held
    selections: Sequence[str]
    most: int | None = None  # bytes, after which the diff is cut off


class SelectHeld(Message, frozen=True):
    """List the indexes of those `selections` that include a held path."""

    held: Held
    selections: Sequence[str]


class Release(Message, frozen=True):
    """Return the Releases that let the selected held paths through, as the commit `exported` has them."""

    exported: str
    start: str
    held: Held
    selections: Sequence[str]
    rules: GateRules


class ReleaseOwn(Message, frozen=True):
    """Return the Releases that let through what the user's own `commits`, up to `tip`, have at protected paths."""

    tip: str
    commits: Sequence[str]
    vetted: str
    rules: GateRules


class ReleasedText(Message, frozen=True):
    """Send a file's latest released content, if it has at most `most` bytes."""

    path: str
    most: int
    rules: GateRules


class LargeFiles(Message, frozen=True):
    """Send the hashes of the LFS files that the commits from `start` to `tip` point to, one a line."""

    start: str | None
    tip: str


class MergeTrees(Message, frozen=True):
    """Merge two commits, and return the tree or else the paths that conflict."""

    ours: str
    theirs: str


class ReapplyHeld(Message, frozen=True):
    """Return `onto`, or a commit on it with the changes from `vetted` to `exported`; None if they conflict."""

    exported: str
    vetted: str
    onto: str
    identity: str  # as in a commit's `author` line


class KeptCheckpoint(NamedTuple):
    number: int
    tip: str
    head: str | None


class FindLostWork(Message, frozen=True):
    """Return the number of a checkpoint with work that `final` lacks, and the file if it is not a commit."""

    checkpoints: Sequence[KeptCheckpoint]
    base: str | None
    final: str | None
    squashed_start: str | None  # the tree that the work builds on, if its branch was squashed
