"""Runs a plan's steps in their order, several at a time, each in a thread."""

import queue
import threading

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.orchestration.group import Group
from agentguard.orchestration.plan_file import Plan, Step
from agentguard.orchestration.plan_record import PlanRecord, PlanStore, StepRecord
from agentguard.orchestration.plan_state import PlanState, agents_of
from agentguard.orchestration.plan_step import StepRunner
from agentguard.sdk.tasks.client import TaskClient
from agentguard.sdk.tasks.results import TaskInfo

_ANSWER_SECONDS = 0.5  # between looks at the answers to proposals


def check_agents(client: TaskClient, plan: Plan, given: list[str]) -> list[str]:
    """Return the commands of the agents that a plan would start. Raise AgentGuardError if one is no agent."""
    for agent in dict.fromkeys((*given, *(agents := agents_of(plan, given)))):
        client.agent_command(agent, "")
    return agents


def check_names_are_free(client: TaskClient, name: str, plan: Plan) -> None:
    """Refuse a new plan whose group or tasks exist, so that it never takes another's task for its own."""
    wanted = {name, *(f"{name}-{step.name}" for step in plan.steps)}
    if taken := [task.name for task in client.tasks() if task.name.partition(".")[0] in wanted or task.group == name]:
        raise AgentGuardError(f"the name {name} is in use, by the task {taken[0]}.", "Choose another with --name.")


def revise(client: TaskClient, record: PlanRecord, plan: Plan) -> list[str]:
    """Put a changed plan into the record. An unfinished step that has changed starts afresh. Return notices."""
    old, new = ({step.name: step for step in one.steps} for one in (record.plan, plan))
    running = {task.name for task in client.tasks(group=record.name) if task.state == "running"}
    notices, replace = [], msgspec.structs.replace
    for name, own in record.steps.items():
        before, now = old.get(name), new.get(name)
        if before == now and plan.check == record.plan.check:
            continue
        if own.state in ("done", "merging"):
            notices += [f"{name} is done, and its work stays as it is."] * (before != now)
        elif before and now and replace(before, check=now.check, accept=now.accept) == now:
            # Only the judgement has changed, so its work is judged again.
            if own.state in ("verifying", "queued", "failed") and own.tasks:
                record.steps[name] = replace(own, state="running", returns=0)
        else:
            for task in running.intersection((*own.tasks, *own.verifiers)):
                client.stop(task)
            record.steps[name] = replace(own, state="waiting", returns=0, feedback="")
    record.plan = plan
    return notices


class PlanRunner:
    """`jobs` steps run at a time. With `asks`, steps wait until the user has answered the proposals before them."""

    def __init__(
        self, store: PlanStore, record: PlanRecord, group: Group, *, jobs: int, fixes: int, asks: bool
    ) -> None:
        configured = group.client.policy(record.options.get("profile")).get("check", ())
        self._state = PlanState(store, record, group, next(iter(configured), None))
        self._record, self._group = record, group
        self._jobs, self._fixes, self._asks = jobs, fixes, asks
        self._earlier = {(task.name, task.ended) for task in group.client.tasks(group=record.name)}
        self._ended: queue.SimpleQueue[tuple[str, Exception | None]] = queue.SimpleQueue()
        self._told: set[int] = set()

    def run(self) -> None:
        """Return when no step can go on. The record says how far each has come."""
        state, steps = self._state, self._record.steps
        for step in self._record.plan.steps:
            has_failed = steps.get(step.name, StepRecord()).state == "failed"
            state.update(step.name, error=None, **({"state": "returning", "returns": 0} if has_failed else {}))
        if not (pending := [step for step in self._record.plan.steps if steps[step.name].state != "done"]):
            return
        if unchecked := [step.name for step in pending if not state.check_of(step)]:
            self._group.note(f"there is no check for {', '.join(unchecked)}. Put one in the plan, or in your config.")
        self._group.follow()
        state.open_result()
        pending.sort(key=lambda step: (steps[step.name].state != "merging", steps[step.name].state == "waiting"))
        active = 0
        while True:
            ready = [step for step in pending if all(steps[name].state == "done" for name in step.after)]
            for step in [step for step in ready if not self._awaits_answer(step)][: self._jobs - active]:
                pending.remove(step)
                ready.remove(step)
                threading.Thread(target=self._run_step, args=(step,), daemon=True).start()
                active += 1
            if not active and not ready:
                return
            try:
                name, failure = self._ended.get(timeout=_ANSWER_SECONDS)
            except queue.Empty:
                continue
            active -= 1
            if isinstance(failure, AgentGuardError):
                state.update(name, error=(error := f"{failure.message} {failure.fix}".strip()))
                self._group.note(f"{name}: {error}")
            elif failure:
                raise failure

    def _run_step(self, step: Step) -> None:
        try:
            StepRunner(self._state, step, self._fixes, self._earlier).run()
        except Exception as failure:
            self._ended.put((step.name, failure))
        else:
            self._ended.put((step.name, None))

    def _awaits_answer(self, step: Step) -> bool:
        record = self._record
        if not self._asks or not record.proposals or record.steps[step.name].state != "waiting":
            return False
        before, answers = record.plan.before(step.name), self._state.store.answers()
        numbered = enumerate(list(record.proposals), 1)
        unanswered = {number for number, one in numbered if one.step in before and number not in answers}
        for number in sorted(unanswered - self._told):
            how = f"agentguard plan accept {record.name} {number}, or agentguard plan reject {record.name} {number}"
            self._group.note(f"{step.name} waits for your answer to proposal {number}: {how}")
        self._told |= unanswered
        return bool(unanswered) and not self._group.is_over_budget


def remove(client: TaskClient, store: PlanStore, *, force: bool) -> list[TaskInfo]:
    """Forget a plan, and remove its steps' tasks. Return their last records, which name the branches that stay.

    Its result stays. Without `force`, so does the branch of each earlier try at a step, whose work is not in that.
    """
    record = store.load()
    with store.locked():
        own = {name for step in record.steps.values() for name in (*step.tasks, *step.verifiers)}
        unfinished = {step.tasks[-1] for step in record.steps.values() if step.tasks and step.state != "done"}
        merged = {step.tasks[-1]: step.commit for step in record.steps.values() if step.tasks and step.state == "done"}
        tasks = [task for task in client.tasks(group=record.name) if task.name in own]
        has_result = record.name in client.names()
        for task in () if force else tasks:
            is_unmerged = task.branch and not task.merged and (task.name in unfinished or not has_result)
            has_gone_on = task.name in merged and task.tip != merged[task.name]
            if task.state != "finished" or task.held or task.record["left"] or is_unmerged or has_gone_on:
                raise AgentGuardError(
                    f"{task.name} is running, or has work that is not in the plan's result.",
                    f"See `agentguard show {task.name}`. To discard it: agentguard plan rm --force {record.name}",
                )
        removed = [client.remove(task.name, force=True, branch=force or task.name in merged) for task in tasks]
        store.delete()
    return removed
