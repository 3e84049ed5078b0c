"""The queue of questions that wait for the user's approval. No answer means no."""

import asyncio
import datetime
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from agentguard.daemon.state.events import Events
from agentguard.daemon.state.task import now
from agentguard.errors import InvalidArgumentError, NoSuchApprovalError
from agentguard.policy.verdicts import SAID_NO, Question
from agentguard.protocol.events import ApprovalChanged, ApprovalResolved

MAX_OPEN = 16  # questions of one task
NO_STANDS_SECONDS = 30  # so that a program's own retries do not ask again

SCOPES = ("once", "task", "always")

# Carries an answer out, given whether it is a yes, and its scope. If it raises, the question stays open.
Effect = Callable[[bool, str], Awaitable[None]]
_Key = tuple[str, str, str, str]


class DeclinedError(Exception):
    """An approval was not granted. The message says why."""


@dataclass
class Approval:
    """One open question of a task."""

    task: str
    question: Question
    effect: Effect
    expires: datetime.datetime | None  # None if no connection ever waits for it
    notify: bool
    id: str = field(default_factory=lambda: os.urandom(3).hex())
    created: datetime.datetime = field(default_factory=now)
    waiting: int = 0
    timed_out: bool = False
    answering: bool = False
    outcome: "asyncio.Future[str | None]" = field(default_factory=asyncio.Future)  # None, or why not

    @property
    def scopes(self) -> tuple[str, ...]:
        return SCOPES if self.question.covers else SCOPES[:1]

    def public(self) -> dict[str, Any]:
        question = self.question
        return {
            "id": self.id,
            "task": self.task,
            "kind": question.kind,
            "subject": question.subject,
            "detail": question.detail,
            "why": question.why,
            "covers": question.covers,
            "scopes": list(self.scopes),
            "waiting": self.waiting > 0,
            "notify": self.notify,
            "created": self.created.isoformat(),
            "expires": self.expires and self.expires.isoformat(),
        }


def _key(task: str, question: Question) -> _Key:
    return task, question.kind, question.subject, question.detail


class Approvals:
    """The open questions of all tasks."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._open: dict[_Key, Approval] = {}
        self._next_try: set[_Key] = set()  # "once" approvals that came when nothing waited
        self._refused: dict[_Key, float] = {}  # when each denial expires

    def pending(self) -> list[Approval]:
        """List the open approvals: first those that something waits for, and then the oldest."""
        return sorted(self._open.values(), key=lambda one: (not one.waiting, one.expires is None))

    async def ask(self, task: str, question: Question, effect: Effect, *, seconds: float, notify: bool) -> None:
        """Ask the user and wait. Return if they approve, and raise DeclinedError otherwise."""
        key = _key(task, question)
        if key in self._next_try:
            self._next_try.remove(key)
            return
        if self._refused.get(key, 0) > time.monotonic():
            raise DeclinedError(SAID_NO)
        if new := key not in self._open:
            self._make_room(task)
            expires = now() + datetime.timedelta(seconds=min(seconds, 1e9))
            self._open[key] = approval = Approval(task, question, effect, expires, notify)
            timer = asyncio.get_running_loop().call_later(min(seconds, 1e9), self._time_out, approval)
            approval.outcome.add_done_callback(lambda _: timer.cancel())
        approval = self._open[key]
        if not approval.timed_out:
            await self._wait(approval, new=new)
        if why_not := approval.outcome.result():
            raise DeclinedError(why_not)

    async def _wait(self, approval: Approval, *, new: bool) -> None:
        approval.waiting += 1
        if approval.waiting == 1:
            self._events.emit(ApprovalChanged(approval.public(), new=new))
        try:
            await asyncio.shield(approval.outcome)
        finally:
            approval.waiting -= 1
            if not approval.waiting and self._is_open(approval):
                self._events.emit(ApprovalChanged(approval.public(), new=False))

    def _is_open(self, approval: Approval) -> bool:
        return self._open.get(_key(approval.task, approval.question)) is approval

    def _time_out(self, approval: Approval) -> None:
        if not approval.outcome.done():
            approval.timed_out = True
            approval.outcome.set_result("nobody answered in time; the question is still open for the next try")

    def _make_room(self, task: str) -> None:
        own = [one for one in self._open.values() if one.task == task and one.expires]
        if len(own) >= MAX_OPEN:
            # Drop only one that has timed out, or a task could push questions past the user without end.
            if not (old := next((one for one in own if one.timed_out and not one.answering), None)):
                raise DeclinedError(f"the task has {MAX_OPEN} questions open already")
            self._close(old, "it was withdrawn")

    def offer(self, task: str, questions: dict[Question, Effect], *, notify: bool) -> None:
        """Replace the task's non-blocking questions, which nothing waits for and which never time out."""
        wanted = {_key(task, question): question for question in questions}
        for key, approval in list(self._open.items()):
            if approval.task == task and not approval.expires and key not in wanted and not approval.answering:
                self._close(approval, "it was withdrawn")
        for key, question in wanted.items():
            if key in self._open:
                self._open[key].effect = questions[question]
            else:
                self._open[key] = approval = Approval(task, question, questions[question], None, notify)
                self._events.emit(ApprovalChanged(approval.public(), new=True))

    async def resolve(
        self, identifier: str, *, allow: bool, scope: str = "once", by: str = "a client"
    ) -> dict[str, Any]:
        """Answer an approval and carry out its effect. `by` names who answered, for the audit log."""
        approval = next((one for one in self._open.values() if one.id == identifier and not one.answering), None)
        if not approval and (own := next((one for one in self.pending() if one.task == identifier), None)):
            raise NoSuchApprovalError(
                f"{identifier} is a task, not an approval.", f"Its own is {own.id}: see `agentguard approvals`."
            )
        if not approval:
            raise NoSuchApprovalError(
                f"there is no open approval {identifier}: it was answered, or its task has ended.",
                "See `agentguard approvals`.",
            )
        if scope not in (approval.scopes if allow else SCOPES):
            raise InvalidArgumentError(
                f"{identifier} cannot be answered for {scope!r}.", f"Use the scope {' or '.join(approval.scopes)}."
            )
        shown = approval.public()
        approval.answering = True
        try:
            await approval.effect(allow, scope)
        finally:
            approval.answering = False
        if self._is_open(approval):
            key = _key(approval.task, approval.question)
            if approval.expires and not allow:
                self._refused = {k: until for k, until in self._refused.items() if until > time.monotonic()}
                self._refused[key] = time.monotonic() + NO_STANDS_SECONDS
            elif approval.expires and scope == "once" and (approval.timed_out or not approval.waiting):
                self._next_try.add(key)
            self._close(approval, None if allow else SAID_NO, scope, by)
        return shown

    def _close(self, approval: Approval, why_not: str | None, scope: str | None = None, by: str | None = None) -> None:
        del self._open[_key(approval.task, approval.question)]
        if not approval.outcome.done():
            approval.outcome.set_result(why_not)
        self._events.emit(ApprovalResolved(approval.id, approval.public(), why_not is None, scope, by))

    def withdraw_matching(self, matches: Callable[[Question], bool]) -> None:
        """Close the questions of any task that the answer to another has settled."""
        for approval in [one for one in self._open.values() if matches(one.question) and not one.answering]:
            self._close(approval, "the user has answered the same question of another task")

    def withdraw(self, task: str) -> None:
        """Close a task's blocking questions and forget their answers, since its command has ended."""
        for approval in [one for one in self._open.values() if one.task == task and one.expires]:
            self._close(approval, "the task has ended")
        self._next_try = {key for key in self._next_try if key[0] != task}
        self._refused = {key: until for key, until in self._refused.items() if key[0] != task}
