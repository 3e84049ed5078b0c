"""A plan's stored record, from which a killed run goes on, and the user's answers to proposals."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import msgspec

from agentguard import paths
from agentguard.errors import AgentGuardError, NewerFormatError
from agentguard.orchestration.plan_file import Plan, check_name
from agentguard.util import atomic

VERSION = 1
_LOCK_TRIES = 20  # a reader holds the lock for a moment

_T = TypeVar("_T")

# waiting -> running -> checking -> verifying -> queued -> merging -> done. After a setback: returning -> running.
StepState = Literal["waiting", "running", "checking", "verifying", "queued", "merging", "done", "returning", "failed"]


class Setback(msgspec.Struct, frozen=True):
    """One reason why a step went back, or failed."""

    kind: Literal["exit", "check", "rejected", "conflict", "interrupted", "budget"]
    summary: str


class StepRecord(msgspec.Struct, frozen=True):
    """How far one step has come."""

    state: StepState = "waiting"
    tasks: tuple[str, ...] = ()  # the last is the one that counts
    verifiers: tuple[str, ...] = ()
    runs: int = 0
    returns: int = 0  # since the user last ran it afresh
    setbacks: tuple[Setback, ...] = ()
    feedback: str = ""  # for its next run
    ended: str | None = None  # when the run did that the feedback is about
    commit: str | None = None  # the work that is being checked and merged; None if it changed nothing
    checked: str | None = None  # its branch when that passed, with any commits of the user's
    head: str | None = None  # the result's commit on which it passed
    tree: str | None = None  # the tree that passed
    token: str = ""  # by which the last verifier marks its verdict
    report: str = ""
    held: tuple[str, ...] = ()
    costs: dict[str, float | None] = {}  # by task
    error: str | None = None  # what keeps it in its state


class Proposal(msgspec.Struct, frozen=True):
    """A change to the spec that a step has asked for."""

    step: str
    text: str


class PlanRecord(msgspec.Struct, kw_only=True):
    """All that is known of a plan. Only the process that has its lock writes it."""

    version: int = VERSION
    name: str
    directory: str  # from which it was first run
    file: str
    plan: Plan  # as the user has confirmed it
    options: dict[str, Any] = {}  # the flags for its tasks
    agents: list[str] = []  # the user's own commands for them
    budget: float | None = None
    start: str | None = None
    base: str | None = None
    steps: dict[str, StepRecord] = {}  # those that the file no longer has, too
    proposals: list[Proposal] = []  # they are only added to, and counted from 1


class _Answers(msgspec.Struct):
    version: int = VERSION
    accepted: dict[int, bool] = {}


class _Versioned(msgspec.Struct):
    version: int


def _plans() -> str:
    return os.path.join(paths.data_dir(os.environ), "plans")


def names() -> list[str]:
    """Return the names of all plans that have been run."""
    listed = os.listdir(_plans()) if os.path.isdir(_plans()) else []
    return sorted(name for name in listed if os.path.exists(os.path.join(_plans(), name, "record.json")))


def _read(path: str, kind: type[_T]) -> _T | None:
    try:
        with open(path, "rb") as file:
            content = file.read()
        if (version := msgspec.json.decode(content, type=_Versioned).version) > VERSION:
            raise NewerFormatError(path, version, VERSION)
        return msgspec.json.decode(content, type=kind)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        fix = "The work is on its branches. To start afresh, delete that file and use another --name."
        raise AgentGuardError(f"{path} is damaged: {error}.", fix) from None


class PlanStore:
    """The directory of one plan."""

    def __init__(self, name: str) -> None:
        self.name = check_name(name)
        self._directory = os.path.join(_plans(), name)
        self._record, self._answers, self._lock = (
            os.path.join(self._directory, file) for file in ("record.json", "answers.json", "lock")
        )

    def find(self) -> PlanRecord | None:
        return _read(self._record, PlanRecord)

    def load(self) -> PlanRecord:
        if record := self.find():
            return record
        fix = f"The plans are {', '.join(names())}." if names() else "Start one: agentguard plan run FILE"
        raise AgentGuardError(f"no plan named {self.name} has been run.", fix)

    def save(self, record: PlanRecord) -> None:
        atomic.replace(self._record, msgspec.json.encode(record), durable=True)

    def delete(self) -> None:
        os.unlink(self._record)
        shutil.rmtree(self._directory)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the one process that runs the plan. The kernel frees the lock when it dies."""
        for directory in (os.path.dirname(_plans()), _plans(), self._directory):
            os.makedirs(directory, 0o700, exist_ok=True)
        with open(self._lock, "ab") as lock:
            for _ in range(_LOCK_TRIES):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.05)
            else:
                raise AgentGuardError(f"{self.name} is being run already.", f"See `agentguard plan show {self.name}`.")
            yield

    def is_running(self) -> bool:
        try:
            with open(self._lock, "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def answers(self) -> dict[int, bool]:
        """Return whether the user has accepted each proposal that they have answered."""
        return (_read(self._answers, _Answers) or _Answers()).accepted

    def answer(self, number: int, *, accept: bool) -> None:
        directory = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(directory, fcntl.LOCK_EX)
            answers = _Answers(accepted=self.answers() | {number: accept})
            atomic.replace(self._answers, msgspec.json.encode(answers), durable=True)
        finally:
            os.close(directory)

    def accepted(self, record: PlanRecord) -> list[Proposal]:
        answers = self.answers()
        return [proposal for number, proposal in enumerate(record.proposals, 1) if answers.get(number)]
