"""The `plan` command."""

import argparse
import os
from typing import Any

from agentguard import paths
from agentguard.cli import output
from agentguard.cli.race import note, task_options
from agentguard.errors import AgentGuardError
from agentguard.orchestration import plan_file, plan_record, plan_run, plan_view
from agentguard.orchestration.group import Group, default_agent
from agentguard.orchestration.plan_file import Plan
from agentguard.orchestration.plan_record import PlanRecord, PlanStore
from agentguard.sdk.tasks.client import TaskClient

_OPERANDS = {"new": "GOAL", "run": "FILE", "show": "[PLAN]", "accept": "PLAN N", "reject": "PLAN N", "rm": "PLAN"}


def plan(args: argparse.Namespace) -> int:
    wanted = _OPERANDS[args.action]
    if (args.subject is None and wanted != "[PLAN]") or (args.number is not None) != wanted.endswith(" N"):
        raise AgentGuardError(f"plan {args.action} takes {wanted}.", "See `agentguard plan --help`.")
    actions = {"new": _new, "run": _run, "show": _show, "accept": _answer, "reject": _answer, "rm": _remove}
    return actions[args.action](args)


def _barred(text: str) -> list[str]:
    """Put a bar before each line, so that none can pass for our own output."""
    return [f"  | {line.expandtabs()}" for line in text.strip("\n").split("\n")]


def _listing(plan: Plan) -> list[str]:
    """Return every value of a plan, for the user to read."""
    lines = ["spec:", *_barred(plan.spec)] if plan.spec.strip() else []
    for key in ("agent", "verifier", "check"):
        lines += [f"{key}:", *_barred(value)] if (value := getattr(plan, key)) else []
    for step in map(plan.step, plan_view.depths(plan)):
        after = f", after {', '.join(step.after)}" * bool(step.after)
        lines.append(f"step {step.name}{after}{f', by {step.agent}' * bool(step.agent)}")
        for key in ("prompt", "command", "check", "accept"):
            for number, line in enumerate(_barred(value) if (value := getattr(step, key)) else ()):
                lines.append(f"  {key * (not number):7}{line[1:]}")
    return lines


def _new(args: argparse.Namespace) -> int:
    from agentguard.orchestration import plan_draft

    name = plan_file.check_name(args.name) if args.name else plan_file.name_from(args.subject.lower())
    if os.path.lexists(path := args.output or f"{name}.plan.toml"):
        raise AgentGuardError(f"{path} exists already.", "Choose another --name, or another file with -o.")
    if not os.access(folder := os.path.dirname(path) or ".", os.W_OK):
        raise AgentGuardError(f"cannot write to the directory {folder}.", "Name another file with -o.")
    if args.agent[1:]:
        raise AgentGuardError("one agent drafts a plan.", "Give --agent once. You can name others in the draft.")
    group = Group(TaskClient(), f"draft-{os.urandom(3).hex()}", note)
    group.follow()
    options = task_options(args)
    options["start"], options["group_budget"] = args.start, args.budget
    draft = plan_draft.draft(group, args.subject, args.agent[0] if args.agent else default_agent(), options)
    with open(path, "x", encoding="utf-8") as file:
        file.write(plan_draft.as_toml(draft))
    if args.json:
        output.as_json({"file": path, "steps": [step.name for step in draft.steps]})
    else:
        output.note(*_listing(draft))
        output.out(path)
        note(f"an agent wrote that. Read it, change what you like, and then: agentguard plan run {path}")
    return 0


def _confirm(args: argparse.Namespace, name: str, plan: Plan, agents: list[str]) -> None:
    if not args.yes:
        output.note(*_listing(plan))
        using = f" with {', '.join(agents)}" * bool(agents)
        output.confirm(f"Run {output.count(len(plan.steps), 'step')}{using}, into agentguard/{name}?")


def _record(args: argparse.Namespace, store: PlanStore, plan: Plan, client: TaskClient) -> PlanRecord:
    """Return the plan's record, new or to go on from. The user confirms a plan that is new or has changed."""
    record = store.find()
    given = args.agent or (record.agents if record else [])
    agents = plan_run.check_agents(client, plan, given)
    if not record:
        plan_run.check_names_are_free(client, store.name, plan)
        _confirm(args, store.name, plan, agents)
        record = PlanRecord(name=store.name, directory=os.getcwd(), file="", plan=plan)
    elif (here := _checkout(os.getcwd())) != (there := _checkout(record.directory)):
        raise AgentGuardError(
            f"the plan {store.name} is of {there}, not of {here}.", "Run it there, or choose another --name."
        )
    elif record.base and (args.start not in (None, record.start) or args.budget not in (None, record.budget)):
        raise AgentGuardError(
            f"{store.name} has begun, so its start and its budget are set.",
            "Leave those flags out. When the budget is spent, you are asked whether to raise it.",
        )
    elif plan != record.plan:
        note(f"{args.subject} has changed since it was last run.")
        _confirm(args, store.name, plan, agents)
        for notice in plan_run.revise(client, record, plan):
            note(notice)
    if not record.base:
        record.start, record.budget = args.start, args.budget
    record.file, record.agents = os.path.abspath(args.subject), given
    record.options |= task_options(args)
    store.save(record)
    return record


def _checkout(directory: str) -> str:
    return next(iter(paths.work_trees(directory)), directory)


def _run(args: argparse.Namespace) -> int:
    if args.jobs < 1:
        raise AgentGuardError(f"--jobs {args.jobs} would run no step.", "Give 1 or more.")
    plan, store = plan_file.read(args.subject), PlanStore(args.name or plan_file.name_of_file(args.subject))
    client = TaskClient(_checkout(os.getcwd()))  # a plan's paths count from the root
    with store.locked():
        record = _record(args, store, plan, client)
        group = Group(client, record.name, note)
        try:
            plan_run.PlanRunner(store, record, group, jobs=args.jobs, fixes=args.fix, asks=not args.yes).run()
        except KeyboardInterrupt:
            note("the running steps go on, and no other starts. To go on with the plan, run it again.")
            raise
        except AgentGuardError:
            if not record.base and record.name not in client.names():
                store.delete()  # nothing has begun
            raise
    return int(_print(store, client, as_json=args.json)["state"] != "done")


def _show(args: argparse.Namespace) -> int:
    client = TaskClient()
    if args.subject:
        _print(PlanStore(args.subject), client, as_json=args.json)
        return 0
    tasks = {task.name: task.record for task in client.tasks()}
    plans = [plan_view.describe(store, store.load(), tasks) for store in map(PlanStore, plan_record.names())]
    if args.json:
        output.as_json(plans)
    else:
        output.out(*map(plan_view.heading, plans))
    return 0


def _print(store: PlanStore, client: TaskClient, *, as_json: bool) -> dict[str, Any]:
    record = store.load()
    shown = plan_view.describe(store, record, {task.name: task.record for task in client.tasks(group=store.name)})
    if as_json:
        output.as_json(shown)
        return shown
    rows = [["STEP", "STATE", "AFTER", "TASK", "COST", ""]]
    for step in shown["steps"]:
        cells = (step["state"], ", ".join(step["after"]), step["task"] or "", plan_view.amount(step["cost"]))
        rows.append([plan_view.label(step), *cells, output.cut(plan_view.remark(step), 160)])
    output.out(plan_view.heading(shown), *output.table(rows))
    for one in shown["proposals"]:
        answer = {None: "open", True: "accepted", False: "rejected"}[one["accepted"]]
        output.out(f"proposal {one['number']} of {one['step']}, {answer}:", *_barred(one["text"]))
    if shown["state"] in ("failed", "paused"):
        note(f"to go on: agentguard plan run --name {store.name} {output.short(record.file)}")
    elif shown["state"] == "done" and shown["branch"]:
        name = store.name
        note(
            f"the result is on {shown['branch']}. To read and take it: agentguard diff {name}; agentguard merge {name}"
        )
    return shown


def _answer(args: argparse.Namespace) -> int:
    store = PlanStore(args.subject)
    proposals, accept = store.load().proposals, args.action == "accept"
    if not 1 <= args.number <= len(proposals):
        raise AgentGuardError(
            f"{store.name} has no proposal {args.number}.", f"See `agentguard plan show {store.name}`."
        )
    if accept:
        proposal = proposals[args.number - 1]
        output.note(f"the step {proposal.step} proposes:", *_barred(proposal.text))
        if not args.yes:
            output.confirm("Add that to the spec, for the steps that start from now on?")
    store.answer(args.number, accept=accept)
    note(f"proposal {args.number} is {'in the spec' if accept else 'rejected'}.")
    return 0


def _remove(args: argparse.Namespace) -> int:
    removed = plan_run.remove(TaskClient(), PlanStore(args.subject), force=args.force)
    note(f"removed the plan {args.subject}, and {output.count(len(removed), 'task')} of its steps. Its result stays.")
    if kept := [task.branch for task in removed if task.branch]:
        note(f"so do the branches with work that it lacks. To delete them: git branch -D {' '.join(kept)}")
    return 0
