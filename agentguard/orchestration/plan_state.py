"""The state that a plan's steps share while it runs: its record, its agents, and the task that has its result."""

import os
import shlex
import threading
from typing import Any, cast

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.orchestration import plan_prompts
from agentguard.orchestration.group import Group, default_agent, ending
from agentguard.orchestration.plan_file import Plan, Step
from agentguard.orchestration.plan_record import PlanRecord, PlanStore, Proposal, StepRecord
from agentguard.sdk.tasks.operations import StartOptions
from agentguard.sdk.tasks.results import TaskInfo

_MAX_PROPOSALS = 3  # of each step
_MISMATCH = 3
_CLEAN = """set -e
git() { command git -c core.hooksPath=/dev/null -c commit.gpgSign=false "$@"; }
git reset -q --hard
git clean -qfd
"""
# Arguments: the result's tip, the step's commit, the tree that passed its check, and the message.
_MERGE = f"""{_CLEAN}git reset -q --hard "$1"
git merge-base --is-ancestor "$2" HEAD && exit
if git merge -q --no-ff --no-commit "$2" && [ "$(git write-tree)" = "$3" ]; then
    git commit -q -m "$4"
else
    git reset -q --hard
    exit {_MISMATCH}
fi
"""


def agent_of(plan: Plan, step: Step, given: list[str], *, verifying: bool = False) -> str:
    """Return the command of a step's agent or its verifier, with the options that the user has given that agent."""
    name = (plan.verifier if verifying else None) or step.agent or plan.agent
    if not name:
        return given[0] if given else default_agent()
    return next((one for one in given if [os.path.basename(word) for word in shlex.split(one)[:1]] == [name]), name)


def agents_of(plan: Plan, given: list[str]) -> list[str]:
    """Return the commands of all agents that a plan would start."""
    workers = (agent_of(plan, step, given) for step in plan.steps if step.prompt)
    verifiers = (agent_of(plan, step, given, verifying=True) for step in plan.steps if step.accept)
    return list(dict.fromkeys((*workers, *verifiers)))


class PlanState:
    """Each change to the record is stored before it is acted on."""

    def __init__(self, store: PlanStore, record: PlanRecord, group: Group, default_check: str | None) -> None:
        self.store, self.record, self.group, self.client = store, record, group, group.client
        self.options = cast(StartOptions, record.options)
        self.merge_lock = threading.Lock()
        self._default_check = default_check
        self._saving = threading.Lock()
        self._has_branch = False

    def update(self, step: str, **fields: Any) -> None:
        with self._saving:
            self.record.steps[step] = msgspec.structs.replace(self.record.steps.get(step, StepRecord()), **fields)
            self.store.save(self.record)

    def propose(self, step: str, text: str) -> None:
        with self._saving:
            own = [one.text for one in self.record.proposals if one.step == step]
            if text in own or len(own) >= _MAX_PROPOSALS:
                return
            self.record.proposals.append(Proposal(step, text))
            self.store.save(self.record)
            name, number = self.record.name, len(self.record.proposals)
        self.group.note(f"{step} proposes a change to the spec. To read it: agentguard plan accept {name} {number}")

    def check_of(self, step: Step) -> str | None:
        return step.check or self.record.plan.check or self._default_check

    def context(self, step: Step) -> str:
        """Return the spec, and the reports of the steps whose work this one has or builds on."""
        record = self.record
        done = (one.name for one in record.plan.steps if record.steps[one.name].state == "done" and one != step)
        reports = {name: record.steps[name].report for name in done}
        return plan_prompts.context(record.plan, self.store.accepted(record), reports)

    @property
    def branch(self) -> str | None:
        """Return the result's branch, once a step has been merged into it."""
        return f"agentguard/{self.record.name}" if self._has_branch else None

    @property
    def tip(self) -> str:
        """Return the revision that has the merged work so far."""
        return self.branch or str(self.record.base)

    def open_result(self) -> TaskInfo:
        """Return the task that has the result, at rest. Start it if that is not there and no work is lost by that."""
        record, name = self.record, self.record.name
        if not (task := self.group.find(name)):
            if any(step.state == "done" and step.commit for step in record.steps.values()):
                raise AgentGuardError(
                    f"the task {name}, which had the plan's result, has been removed.",
                    f"Run the plan under another --name, or forget it: agentguard plan rm {name}",
                )
            own: StartOptions = {"name": name, "title": f"Plan {name}", "start": record.base or record.start}
            own["group_budget"] = record.budget
            self.group.start(_CLEAN, **self.options | own)
            [task] = self.client.wait(name, end=True)
            if not task.succeeded or not task.base:
                output = plan_prompts.plain(self.client.output(name, stderr=True, limit=1000))
                self.client.remove(name, force=True)
                if not task.base:
                    raise AgentGuardError("a plan needs a commit to start from.", "Make one: git commit")
                raise AgentGuardError(
                    f"the plan's first task {ending(task)}.\n{output}", "Mend that, and run it again."
                )
        if task.state == "failed" and (task := self.client.stop(name)).state == "failed":  # which exports it again
            raise AgentGuardError(f"{name} {ending(task)}.", "Mend that, and run the plan again.")
        if not task.record["keeps_work"]:
            self.client.remove(name)
            raise AgentGuardError("under this policy nothing that a task writes is kept.", "Use another profile.")
        with self._saving:
            record.base, self._has_branch = record.base or task.base, task.branch is not None
            self.store.save(record)
        return task

    def merge(self, step: str) -> bool:
        """Merge a step's commit inside the result's sandbox, unless it is there already.

        Return False if that does not give the tree that passed. The result leaves through the gate, as any task's work.
        """
        name, own = self.record.name, self.record.steps[step]
        self.open_result()
        self.client.sync(name, own.tasks[-1], *[name] * self._has_branch)
        tip = f"refs/remotes/user/{self.branch}" if self.branch else self.tip
        arguments = (tip, str(own.checked), str(own.tree), f"Merge the step {step}")
        self.client.resume(name, ["/bin/sh", "-c", _MERGE, "merge", *arguments])
        task = self.open_result()
        if not task.succeeded and (task.ended_by, task.exit_code) != ("exit", _MISMATCH):
            raise AgentGuardError(f"the merge of {step} {ending(task)}.", f"See why: agentguard logs {name}")
        return task.succeeded
