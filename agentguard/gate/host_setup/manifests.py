"""Follows a tool such as make or npm into the recipes of its manifest."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from agentguard.gate.host_setup import shell
from agentguard.gate.host_setup.context import PLACES, Context

if TYPE_CHECKING:
    from agentguard.gate.host_setup.tracer import Tracer

_DIRECTORY_OPTIONS = ("--directory", "--cwd", "--dir")
_MANIFEST_DIRECTORY_OPTIONS = (*_DIRECTORY_OPTIONS, "-C", "--prefix", "--project")
_RULE = re.compile(
    r"""^@?([\w./-](?:="[^"\n]*"|='[^'\n]*'|[^:=\n])*):(?!=)(.*)"""
    # Blank lines, comments and make's conditionals do not end a recipe.
    r"((?:\n(?:[ \t#].*|(?:ifn?eq|ifn?def|else|endif)(?![\w-]).*|$))*)",
    re.MULTILINE,
)


def changed_directory(arguments: list[str]) -> tuple[str, str] | None:
    """Return the word by which a tool such as uv is told to change its directory, and that directory."""
    for before, word in itertools.pairwise(["", *itertools.takewhile(lambda one: one != "--", arguments)]):
        option, has_value, value = word.partition("=")
        named = value if has_value and option in _DIRECTORY_OPTIONS else word if before in _DIRECTORY_OPTIONS else ""
        if os.path.isabs(named) and shell.UNKNOWN not in named:
            return word, os.path.normpath(named)
    return None


def follow(tracer: "Tracer", name: str, arguments: list[str], context: Context) -> None:
    """Hold the manifest that a tool reads, such as a Makefile, and follow the recipes that it would run."""
    if not context.unattended or name not in PLACES["manifests"]:
        return
    folders, targets = [], [name] if name == "lint-staged" else []
    for before, word in itertools.pairwise(["", *arguments]):
        option, _, value = word.partition("=")
        if before in _MANIFEST_DIRECTORY_OPTIONS or (value and option in _MANIFEST_DIRECTORY_OPTIONS):
            folders.append(value or word)
        elif not word.startswith("-"):
            targets.append(word)
    places = {os.path.normpath(place) for folder in folders for place in tracer.places(folder, context)}
    places = places or {os.path.normpath(place) for place in tracer.places(".", context)}
    for folder, file in itertools.product(filter(tracer.relative, places), PLACES["manifests"][name]):
        tracer.hold(path := os.path.join(folder, file), context.source)
        there = replace(context, cwd=folder, variables={**context.variables, "CHANGED_TO": ""})
        for text in tracer.texts(path):
            for recipe in _recipes(file, text, targets):
                if tracer.is_first_visit(f"{path}\0{recipe}", there):
                    tracer.command(recipe, there)


def _recipes(file: str, text: str, targets: list[str]) -> Iterator[str]:
    """Yield the commands that a manifest has for these targets."""
    if file == "package.json":
        with contextlib.suppress(ValueError, RecursionError, AttributeError):
            scripts = json.loads(text).get("scripts", {})
            yield from (str(scripts.get(when + target, "")) for target in targets for when in ("pre", "", "post"))
            for commands in json.loads(text).get("lint-staged", {}).values() if "lint-staged" in targets else ():
                yield from map(str, commands if isinstance(commands, list) else [commands])
    elif file.lower().endswith(("makefile", "justfile")):
        yield from _rule_recipes(text, targets, is_make=file.lower().endswith("makefile"))


def _rule_recipes(text: str, words: list[str], *, is_make: bool) -> Iterator[str]:
    """Yield the includes of a Makefile or a justfile, and the recipes of these targets and their prerequisites."""
    text = text.replace("\r\n", "\n").replace("\\\n", " ")
    rules = []
    for head, rest, recipe in _RULE.findall(text):
        prerequisites, _, first_line = rest.partition("#")[0].partition(";")
        # A rule of make may have several targets. In a justfile, parameters follow the name.
        rules.append((set(head.split()[: None if is_make else 1]), prerequisites.split(), first_line + recipe))
    targets = {word for word in words if not (word.isdigit() or "=" in word or shell.UNKNOWN in word)}
    pending = targets or {name for names, _, _ in rules for name in names}
    while wanted := [rule for rule in rules if rule[0] & pending]:
        rules = [rule for rule in rules if not rule[0] & pending]
        pending = {name for _, prerequisites, _ in wanted for name in prerequisites}
        yield from (re.sub(r"(?m)^[ \t]*[@+-]+", "", recipe) for _, _, recipe in wanted)
    for names in re.findall(r"^(?:[-s]?include|import\??)[ \t]+(.+)", text, re.MULTILINE):
        yield from (f"source {name}" for name in names.split())
