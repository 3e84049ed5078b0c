"""Reads a plan's file, and names what is wrong with one. A plan has no key that reaches a policy."""

import codecs
import difflib
import graphlib
import os
import re
import tomllib
from typing import Any

import msgspec

from agentguard.errors import AgentGuardError

VERSION = 1
MAX_BYTES = 1024 * 1024
MAX_STEPS = 100
# With these, and the limits on reports, a step's whole prompt stays under the kernel's limit on one argument.
_MAX_TEXT = {"spec": 32_000, "prompt": 16_000, "command": 16_000, "accept": 8_000, "check": 4_000}

_PLAN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,29}")
_STEP_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,23}")
_AGENT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


class Step(msgspec.Struct, frozen=True, omit_defaults=True):
    """An entry of `steps`."""

    name: str
    prompt: str | None = None
    command: str | None = None
    agent: str | None = None
    after: tuple[str, ...] = ()
    check: str | None = None
    accept: str | None = None


class Plan(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A plan's file. `agent` and `check` are for the steps that have none of their own."""

    version: int = VERSION
    agent: str | None = None
    verifier: str | None = None
    check: str | None = None
    spec: str = ""
    steps: tuple[Step, ...]

    def step(self, name: str) -> Step:
        return next(step for step in self.steps if step.name == name)

    def before(self, name: str) -> set[str]:
        """Return the steps that one builds on, directly or not."""
        after, found, pending = {step.name: step.after for step in self.steps}, set[str](), [name]
        while pending:
            new = set(after[pending.pop()]) - found
            found |= new
            pending += new
        return found


class PlanFileError(AgentGuardError):
    """A plan's text is not valid."""


def check_name(name: str) -> str:
    if not _PLAN_NAME.fullmatch(name):
        raise AgentGuardError(
            f"{name!r} cannot be a plan's name.", "Use up to 30 letters, digits, dashes and underscores."
        )
    return name


def name_from(text: str) -> str:
    """Make a plan's name of a file's stem or a goal."""
    whole = re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-_")
    return (whole if len(whole) <= 30 else whole[:31].rpartition("-")[0] or whole[:30]) or "plan"


def name_of_file(path: str) -> str:
    return name_from(os.path.basename(path).removesuffix(".toml").removesuffix(".plan"))


def read(path: str) -> Plan:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        fix = 'Name a plan\'s file. To have one drafted: agentguard plan new "GOAL"'
        raise AgentGuardError(f"cannot read {path}: {error.strerror}.", fix) from None
    try:
        if len(content) > MAX_BYTES:
            raise PlanFileError(f"it is larger than {MAX_BYTES} bytes.", "Check that it is the right file.")
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return parse(content.decode("utf-16" if is_wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise PlanFileError(f"{path}: line {line} is not UTF-8.", "Save the file as UTF-8.") from None
    except PlanFileError as failure:
        raise PlanFileError(f"{path}: {failure.message}", failure.fix) from None


def parse(text: str) -> Plan:
    """Return the plan in a TOML text, or raise PlanFileError with its first fault."""
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise PlanFileError(f"it is not valid TOML: {error}.", "Correct that line.") from None
    if type(version := values.get("version", VERSION)) is not int or version != VERSION:
        raise PlanFileError(f"it has version {version!r:.20}; this release reads {VERSION}.", "Upgrade agentguard.")
    _check_keys(values, Plan, "")
    steps = values.get("steps")
    if not steps or not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise PlanFileError("it has no steps.", "Begin each with a line [[steps]], and give it a name and a prompt.")
    if len(steps) > MAX_STEPS:
        raise PlanFileError(f"it has {len(steps)} steps, and the most is {MAX_STEPS}.", "Split it into several plans.")
    for number, step in enumerate(steps, 1):
        _check_step(step, number)
    plan = msgspec.convert(values, Plan)
    _check_order(plan)
    return plan


def _suggestion(word: str, known: list[str]) -> str | None:
    return next((f"Did you mean {close}?" for close in difflib.get_close_matches(word[:100], known, n=1)), None)


def _check_keys(table: dict[str, Any], kind: type[msgspec.Struct], where: str) -> None:
    known = list(kind.__struct_fields__)
    for key, value in table.items():
        if key not in known:
            fix = f"The keys are {', '.join(known)}. Hosts, paths and limits go in your config, or in flags."
            raise PlanFileError(f"{where}there is no key {key!r:.60}.", _suggestion(key, known) or fix)
        if key == "after":
            if not isinstance(value, list) or not all(isinstance(one, str) for one in value):
                raise PlanFileError(f"{where}after is no list of names.", 'Write it as in after = ["schema"].')
        elif key not in ("steps", "version"):
            _check_text(key, value, where)


def _check_text(key: str, value: object, where: str) -> None:
    if not isinstance(value, str):
        raise PlanFileError(f"{where}{key} is not a string.", "Put it in quotes.")
    if not value.strip() and key != "spec":
        raise PlanFileError(f"{where}{key} is empty.", "Give it a value, or leave it out.")
    if "\0" in value:
        raise PlanFileError(f"{where}{key} has a NUL character.", "Remove that.")
    if len(value.encode()) > (most := _MAX_TEXT.get(key, MAX_BYTES)):
        raise PlanFileError(f"{where}{key} is over {most} bytes.", "Shorten it, and name a file that has the rest.")
    if key in ("agent", "verifier") and not _AGENT_NAME.fullmatch(value):
        raise PlanFileError(
            f"{where}{key} is not an agent's name: {value!r:.60}.",
            'Write a name alone, such as "claude". Its options go on the command line: --agent "claude --model opus"',
        )


def _check_step(step: dict[str, Any], number: int) -> None:
    name = step.get("name")
    is_named = isinstance(name, str) and _STEP_NAME.fullmatch(name)
    _check_keys(step, Step, where := f"step {name if is_named else number}: ")
    if not is_named:
        problem = "it has no name." if name is None else f"{name!r:.60} cannot be its name."
        raise PlanFileError(where + problem, "Use a letter, then up to 23 letters, digits, dashes and underscores.")
    if ("prompt" in step) == ("command" in step):
        problem = "both a prompt and a command" if "prompt" in step else "neither a prompt nor a command"
        raise PlanFileError(f"{where}it has {problem}.", "Give it a prompt for an agent, or else a command for sh.")


def _check_order(plan: Plan) -> None:
    names = [step.name for step in plan.steps]
    for number, step in enumerate(plan.steps):
        if step.name in names[:number]:
            raise PlanFileError(f"two steps are named {step.name}.", "Rename one.")
        if (unknown := next((one for one in step.after if one not in names), None)) is not None:
            fix = _suggestion(unknown, names) or f"The steps are {', '.join(names)}."
            raise PlanFileError(f"step {step.name} is after {unknown!r:.60}, which is no step.", fix)
    try:
        graphlib.TopologicalSorter({step.name: step.after for step in plan.steps}).prepare()
    except graphlib.CycleError as error:
        cycle = " after ".join(reversed(error.args[1]))
        raise PlanFileError(f"its steps form a cycle: {cycle}.", "Remove one of these from its `after`.") from None
