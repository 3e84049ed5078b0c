"""Which refs a task may push, and where."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from agentguard.policy import globs
from agentguard.policy.hosts import HostPattern, Target
from agentguard.policy.network import describe
from agentguard.policy.schema import PushRule
from agentguard.policy.verdicts import Question, Verdict, strictest

Change = Literal["create", "update", "overwrite", "delete"]

MAX_SUBJECTS = 20


class Update(NamedTuple):
    """One ref's change in a push."""

    ref: str
    old: str
    new: str
    change: Change
    subjects: tuple[str, ...] = ()  # of its new commits, the newest first; each is one line

    @property
    def destroys(self) -> bool:
        return self.change in ("overwrite", "delete")

    def __str__(self) -> str:
        ids = {"create": f"at {self.new}", "delete": f"at {self.old}"}
        return f"{self.change} {self.ref} {ids.get(self.change, f'from {self.old} to {self.new}')}"


class Push(NamedTuple):
    """A push, as the rules see it."""

    target: Target
    path: str  # of the repository, as the URL has it
    updates: Sequence[Update]
    options: Sequence[str] = ()

    @property
    def repository(self) -> str:
        return f"{self.target.as_allowed}/{_bare(self.path)}"


def _bare(path: str) -> str:
    return path.strip("/").removesuffix(".git")


def _is_for(rule: PushRule, push: Push) -> bool:
    host, _, path = rule.repository.partition("/")
    # Forges take a repository's name in any case.
    return HostPattern.parse(host).matches(push.target, None) and globs.matches(
        _bare(path.lower()), _bare(push.path.lower())
    )


def _by_rules(rules: Sequence[PushRule], update: Update) -> Verdict:
    for rule in rules:
        if rule.refs and not any(globs.matches(pattern, update.ref) for pattern in rule.refs):
            continue
        # `force` widens a rule that allows, and narrows one that does not.
        if (rule.force or not update.destroys) if rule.action == "allow" else (update.destroys or not rule.force):
            return Verdict(rule.action, f"network.push has {describe(rule)}", "change that rule")
    return Verdict("ask", f"no rule of network.push lets it {update.change} {update.ref}", "add one")


def decide(rules: Sequence[PushRule], push: Push) -> Verdict:
    rules = [rule for rule in rules if _is_for(rule, push)]
    verdicts = [_by_rules(rules, update) for update in push.updates]
    if push.options:
        verdicts.append(Verdict("ask", "it has push options, which no rule covers", "approve it"))
    verdict = strictest(verdicts)
    return verdict._replace(question=_question(push)) if verdict.action == "ask" else verdict


def _question(push: Push) -> Question:
    refs = [update.ref for update in push.updates]
    destroys = any(update.destroys for update in push.updates)
    listed = dict.fromkeys(subject for update in push.updates for subject in update.subjects)
    subjects = [f"commit: {subject}" for subject in list(listed)[:MAX_SUBJECTS]]
    subjects += ["and earlier commits"] if len(listed) > MAX_SUBJECTS else []
    question = Question(
        "push",
        f"{push.repository} {', '.join(refs[:3])}{f' and {len(refs) - 3} more' if len(refs) > 3 else ''}",
        "\n".join([*map(str, push.updates), *(f"option: {option}" for option in push.options), *subjects]),
        "Commits that are there now may be lost." if destroys else "Others can fetch it, and CI may run it.",
    )
    if destroys or push.options or "*" in push.path:
        return question
    rule = {"repository": f"{push.target}/{_bare(push.path)}", "refs": refs, "action": "allow"}
    covers = f"pushes that add commits to {', '.join(refs)} of {push.repository}"
    return question._replace(covers=covers, grant={"push": [rule]})
