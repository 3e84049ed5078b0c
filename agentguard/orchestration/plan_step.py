"""Takes one step of a plan from its stored state to its end.

Each state's method may be cut short anywhere and run again: a task's name is stored before it is started, and the
task's own record tells whether a prompt has reached it.
"""

import os
from collections.abc import Collection
from typing import Any

from agentguard.errors import AgentGuardError
from agentguard.orchestration import plan_prompts
from agentguard.orchestration.group import ending, was_refused_by_budget
from agentguard.orchestration.plan_file import Step
from agentguard.orchestration.plan_record import Setback, StepRecord
from agentguard.orchestration.plan_state import PlanState, agent_of
from agentguard.sdk.tasks.operations import StartOptions
from agentguard.sdk.tasks.results import DaemonLostError, TaskInfo

_MAX_INTERRUPTIONS = 5  # of one step in one `plan run`
_VERIFIER_TRIES = 2
_OUTPUT_BYTES = 16_000


class StepRunner:
    """`fixes` bounds how often the step goes back. `earlier` has the ends of runs from before this `plan run`."""

    def __init__(self, state: PlanState, step: Step, fixes: int, earlier: Collection[tuple[str, str | None]]) -> None:
        self._state, self._step, self._fixes, self._earlier = state, step, fixes, earlier
        self._group, self._client, self._plan = state.group, state.client, state.record.plan
        self._interruptions = self._missing_verdicts = 0

    @property
    def _own(self) -> StepRecord:
        return self._state.record.steps[self._step.name]

    def _update(self, **fields: Any) -> None:
        self._state.update(self._step.name, **fields)

    def _note(self, text: str) -> None:
        self._group.note(f"{self._step.name}: {text}")

    def run(self) -> None:
        """Go on until the step is done or has failed, or needs a model when the budget is spent."""
        actions = {
            "waiting": self._name_task,
            "running": self._run,
            "returning": self._send_back,
            "checking": self._check,
            "verifying": self._verify,
            "queued": self._merge,
            "merging": self._merge,
        }
        while action := actions.get(state := self._own.state):
            if self._group.is_over_budget and state in ("waiting", "returning", "verifying"):
                return
            try:
                action()
            except DaemonLostError:
                self._count_interruption()
                self._client.reconnect()

    def _count_interruption(self) -> None:
        self._interruptions += 1
        if self._interruptions > _MAX_INTERRUPTIONS:
            raise AgentGuardError(f"it was cut short {self._interruptions} times.", "Run `agentguard doctor`.")

    def _name_task(self) -> None:
        tasks = self._own.tasks
        name = f"{self._state.record.name}-{self._step.name}" + (f".{len(tasks) + 1}" if tasks else "")
        self._update(state="running", tasks=(*tasks, name), runs=self._own.runs + 1, commit=None, held=())

    def _start(self, name: str) -> None:
        state, step, own = self._state, self._step, self._own
        first_line = (step.prompt or step.command or "").strip().partition("\n")[0]
        options: StartOptions = {"name": name, "title": f"{step.name}: {first_line}", "start": state.tip}
        if step.command:
            command = ["/bin/sh", "-c", f"exec </dev/null\n{step.command}"]
            options["env"] = {
                "PLAN_SPEC": state.context(step),
                "PLAN_RUN": str(own.runs),
                "PLAN_FEEDBACK": own.feedback,
            }
        else:
            prompt = plan_prompts.for_step(step, state.context(step), state.check_of(step), own.feedback)
            command = self._client.agent_command(agent_of(self._plan, step, state.record.agents), prompt)
        self._group.start(command, **state.options | options)
        self._note(f"started, in the task {name}.")

    def _run(self) -> None:
        if not (task := self._group.find(name := self._own.tasks[-1])):
            self._start(name)
            [task] = self._client.wait(name, end=True)
        if task.state == "failed" and (task := self._client.stop(name)).state == "failed":  # which exports it again
            raise AgentGuardError(f"{name} {ending(task)}.", f"See `agentguard show {name}`.")
        said = task.last_message if self._step.prompt else self._client.output(name, limit=_OUTPUT_BYTES)
        report = plan_prompts.read_report(said or "")
        self._update(costs=self._own.costs | {name: task.cost}, ended=task.ended, held=tuple(task.held))
        if not task.succeeded:
            self._after_bad_end(task)
        elif task.unfinished:
            self._set_back(Setback("exit", f"It has left an unfinished {task.unfinished}."))
        else:
            if report.proposal:
                self._state.propose(self._step.name, report.proposal)
            self._update(state="checking", commit=task.tip, report=report.text)

    def _is_interrupted(self, task: TaskInfo) -> bool:
        """Tell whether a run's end says nothing of its work: a crash, or a stop from before this `plan run`."""
        was_stopped = task.ended_by == "stop" or was_refused_by_budget(task)
        return task.ended_by == "crash" or (was_stopped and (task.name, task.ended) in self._earlier)

    def _after_bad_end(self, task: TaskInfo) -> None:
        summary = f"Its run {ending(task)}."
        if self._is_interrupted(task):
            self._count_interruption()
            self._set_back(Setback("interrupted", summary), counts=False)
        elif was_refused_by_budget(task) or (self._group.is_over_budget and task.ended_by == "stop"):
            self._group.stop_at_budget()
            self._set_back(Setback("budget", "It was stopped at the plan's budget."), is_final=True)
        else:
            output = self._client.output(task.name, stderr=True, limit=plan_prompts.MAX_REPORT)
            self._set_back(Setback("exit", summary), output, is_final=task.ended_by == "stop")

    def _set_back(self, setback: Setback, evidence: str = "", *, counts: bool = True, is_final: bool = False) -> None:
        own = self._own
        fails = is_final or (counts and own.returns >= self._fixes)
        returns = own.returns + (counts and not fails)
        self._update(
            state="failed" if fails else "returning",
            returns=returns,
            setbacks=(*own.setbacks, setback),
            feedback=plan_prompts.feedback(setback.summary, evidence),
        )
        then = "It has failed." if fails else f"It goes back ({returns} of {self._fixes})." if counts else "It goes on."
        self._note(f"{setback.summary} {then}")

    def _send_back(self) -> None:
        """Continue the agent's conversation. A command, or an agent with no work, starts afresh."""
        state, own = self._state, self._own
        task = self._group.find(own.tasks[-1])
        if self._step.command or not task or not (task.branch or task.ended != own.ended):
            self._name_task()
            return
        if task.ended == own.ended:
            if branch := state.branch:
                self._client.sync(task.name, state.record.name)
            accepted = state.store.accepted(state.record)
            self._client.send(task.name, plan_prompts.for_return(own.feedback, accepted, branch and f"user/{branch}"))
        self._update(state="running", runs=own.runs + 1)

    def _passes(self) -> bool:
        """Check the step's work on top of the result so far. If it does not pass, change the step's state."""
        state, own = self._state, self._own
        if not (task := self._group.find(own.tasks[-1])):
            self._update(state="waiting")
            return False
        if task.tip != own.commit or task.ended != own.ended:  # the user has had it go on
            self._update(state="running")
            return False
        if line := state.check_of(self._step):
            outcome = self._client.check(task.name, line, onto=state.tip)
        else:
            outcome = self._client.preview(task.name, onto=state.tip)
        if outcome.conflicts:
            paths = ", ".join(outcome.conflicts[:20])
            self._set_back(Setback("conflict", f"Its work conflicts with that of other steps in {paths}."))
        elif not outcome.passed:
            how = "at a limit" if outcome.status is None else f"with status {outcome.status}"
            self._set_back(Setback("check", f"The check `{line}` fails {how}."), outcome.output)
        else:
            self._update(head=outcome.head, tree=outcome.tree, checked=outcome.commit if own.commit else None)
        return outcome.passed

    def _check(self) -> None:
        if not self._passes():
            return
        if self._step.accept:
            self._name_verifier()
        else:
            self._update(state="queued")

    def _name_verifier(self) -> None:
        verifiers = self._own.verifiers
        name = f"{self._state.record.name}-{self._step.name}.v{len(verifiers) + 1}"
        self._update(state="verifying", verifiers=(*verifiers, name), token=os.urandom(4).hex())

    def _start_verifier(self, name: str, judged: TaskInfo) -> None:
        state, step, own = self._state, self._step, self._own
        prompt = plan_prompts.for_verifier(step, state.context(step), own.commit and judged.base, own.token)
        command = self._client.agent_command(agent_of(self._plan, step, state.record.agents, verifying=True), prompt)
        options: StartOptions = {"name": name, "title": f"Verify {step.name}", "keep": False}
        options["start"] = own.checked or judged.base
        self._group.start(command, **state.options | options)
        self._note(f"is being verified, in the task {name}.")

    def _verify(self) -> None:
        own = self._own
        if not (task := self._group.find(name := own.verifiers[-1])):
            if not (judged := self._group.find(own.tasks[-1])):
                self._update(state="waiting")
                return
            self._start_verifier(name, judged)
            [task] = self._client.wait(name, end=True)
        self._update(costs=own.costs | {name: task.cost})
        output = self._client.output(name, limit=_OUTPUT_BYTES) if task.succeeded else ""
        if not (verdict := plan_prompts.read_verdict(output, own.token)):
            self._without_verdict(task)
        elif verdict.accepted:
            self._update(state="queued")
        else:
            reason = " ".join(verdict.reasons.split())
            summary = f"The verifier rejects it: {reason if len(reason) <= 200 else reason[:197] + '...'}"
            self._set_back(Setback("rejected", summary if reason else "The verifier rejects it."), verdict.reasons)

    def _without_verdict(self, task: TaskInfo) -> None:
        """Have another verifier try. No verdict is never a yes, and is not the step's fault."""
        self._name_verifier()
        if self._is_interrupted(task):
            self._count_interruption()
        elif was_refused_by_budget(task) or self._group.is_over_budget:
            self._group.stop_at_budget()
        else:
            self._missing_verdicts += 1
            if self._missing_verdicts >= _VERIFIER_TRIES or task.ended_by == "stop":
                raise AgentGuardError(
                    f"its verifier {ending(task)}, and gave no verdict.", f"See why: agentguard logs {task.name}"
                )

    def _merge(self) -> None:
        """Merge the step, one at a time. If the result has moved since its check, check it again first."""
        state = self._state
        with state.merge_lock:
            if self._own.commit and not self._group.find(self._own.tasks[-1]):
                self._update(state="waiting")
                return
            if self._own.commit and self._own.state == "queued":
                if self._has_result_moved() and not self._passes():
                    return
                self._update(state="merging")
            if self._own.commit and not state.merge(self._step.name):
                if self._has_result_moved():
                    self._update(state="queued")
                else:
                    self._set_back(Setback("conflict", "Merging its work does not give the tree that was checked."))
                return
            self._update(state="done", feedback="")
        own = self._own
        held = f" Held in {own.tasks[-1]}, and so not merged: {', '.join(own.held[:5])}." if own.held else ""
        self._note(f"done{'' if own.commit else ', with no change'}.{held}")

    def _has_result_moved(self) -> bool:
        own = self._own
        return self._client.preview(own.tasks[-1], onto=self._state.tip).head != own.head
