"""Has a coordinator agent draft a plan. Its draft is hostile text, of which only the known keys' values are kept."""

import os
from typing import Any

import msgspec
import tomlkit

from agentguard.errors import AgentGuardError
from agentguard.orchestration import plan_file, plan_prompts
from agentguard.orchestration.group import Group, ending
from agentguard.orchestration.plan_file import Plan, PlanFileError
from agentguard.sdk.tasks.operations import StartOptions

_TRIES = 3


def draft(group: Group, goal: str, agent: str, options: StartOptions) -> Plan:
    """Run the coordinator in a task that keeps nothing, again with the fault if its draft is not valid."""
    client, text, fault = group.client, None, None
    check = next(iter(client.policy(options.get("profile")).get("check", ())), None)
    for number in range(1, _TRIES + 1):
        command = client.agent_command(agent, plan_prompts.for_coordinator(goal, check, text, fault))
        own: StartOptions = {"name": f"{group.name}.{number}", "title": f"Draft a plan: {goal}", "keep": False}
        name = group.start(command, **options | own).name
        group.note(f"{os.path.basename(command[0])} is reading the repository, in the task {name}.")
        [task] = client.wait(name, end=True)
        if not task.succeeded:
            raise AgentGuardError(f"{name} {ending(task)}, with no plan.", f"See why: agentguard logs {name}")
        text = plan_prompts.read_draft(client.output(name, limit=plan_file.MAX_BYTES))
        try:
            plan = admit(text, os.path.basename(command[0]))
        except PlanFileError as failure:
            text, fault = text or "(none)", plan_prompts.plain(f"{failure.message} {failure.fix}")
            group.note(f"its draft is refused: {failure.message}")
            continue
        for used in client.tasks(group=group.name):
            client.remove(used.name)
        return plan
    raise AgentGuardError(f"none of {_TRIES} drafts was a valid plan.", f"To read the last: agentguard logs {name}")


def admit(text: str | None, agent: str) -> Plan:
    """Parse a draft. It may name no other agent than its own, since each agent has its own hosts and keys."""
    if text is None:
        raise PlanFileError("it has no plan.", 'Put one between a line "BEGIN PLAN" and a line "END PLAN".')
    plan = plan_file.parse(text)
    for named in (plan.agent, plan.verifier, *(step.agent for step in plan.steps)):
        if named not in (None, agent):
            raise PlanFileError(f"it names the agent {named}, which is for the user to choose.", "Leave that key out.")
    return plan_file.parse(as_toml(msgspec.structs.replace(plan, agent=agent)))


def as_toml(plan: Plan) -> str:
    """Write a plan so that an editor shows all of it: every character is printable, and nothing is a comment."""

    def table(values: dict[str, Any]) -> dict[str, Any]:
        texts = {key: plan_prompts.plain(value) for key, value in values.items() if isinstance(value, str)}
        return values | {key: _string(text) for key, text in texts.items()}

    values = msgspec.to_builtins(plan)
    steps = [table(step) for step in values.pop("steps")]
    return tomlkit.dumps({"version": plan_file.VERSION, **table(values), "steps": steps})


def _string(text: str) -> object:
    return tomlkit.string(f"\n{text}\n", multiline=True) if "\n" in text else text
