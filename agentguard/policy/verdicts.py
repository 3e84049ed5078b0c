"""The result of a policy decision, and the question to ask when policy leaves it to the user."""

from typing import Any, Literal, NamedTuple

from agentguard.policy.schema import ACTIONS, Action

Kind = Literal["host", "request", "push", "command", "release", "budget"]

SAID_NO = "the user said no"


class Question(NamedTuple):
    """A request for the user's approval.

    Any of its text may quote a sandbox. Two with the same kind, subject and detail count as one.
    """

    kind: Kind
    subject: str
    detail: str
    why: str  # what a yes would let happen
    covers: str = ""  # what a yes for the task, or for always, allows; empty if there can be only a yes for once
    grant: dict[str, Any] | None = None  # the same, as lists to add to a table of the policy
    table: str = "network"


class Verdict(NamedTuple):
    """A decision to allow, ask or deny, with its reason."""

    action: Action
    reason: str
    fix: str = ""  # how the user can allow it
    quiet: bool = False  # an agent's optional traffic: not worth the user's attention
    question: Question | None = None
    unknown: bool = False  # nothing in the policy matches it
    setting: tuple[str, object] | None = None  # the key and the value that decided


def strictest(verdicts: list[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: ACTIONS.index(verdict.action))
