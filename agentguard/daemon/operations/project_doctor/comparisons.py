"""Compares inside with outside, one area at a time."""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Literal

import msgspec

from agentguard import paths
from agentguard.agents.inventory import Inventory
from agentguard.daemon.operations.project_doctor.probe import ProgramSeen
from agentguard.protocol.left_out import LeftOut
from agentguard.toolchains.preset import Packages

# Variables that change what a build or a test does.
_BUILD_VARIABLE = re.compile(
    r"PYTHON(PATH|WARNINGS)|PYTEST_(ADDOPTS|PLUGINS)|DJANGO_SETTINGS_MODULE|NODE_(ENV|OPTIONS|PATH)|(RAILS|RACK|MIX)_ENV"
    r"|RUBY(OPT|LIB)|PERL5LIB|CLASSPATH|JAVA_TOOL_OPTIONS|RUSTFLAGS|RUSTC_WRAPPER|GOFLAGS|CGO_\w+|CC|CXX|(C|CXX|CPP|LD)FLAGS"
    r"|(LD_)?LIBRARY_PATH|CPATH|PKG_CONFIG_PATH|CMAKE_PREFIX_PATH|DATABASE_URL|ANDROID_HOME|CUDA_HOME"
)
_MAX_NAMED = 6


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """One row of the comparison. One that differs has the reason as its `detail`, and a `fix` if there is one."""

    status: Literal["same", "differs"]
    area: str
    name: str
    detail: str = ""
    fix: str = ""
    outside: str | None = None
    inside: str | None = None


def _same(area: str, name: str, detail: str) -> Comparison:
    return Comparison(status="same", area=area, name=name, detail=detail)


def _differs(area: str, name: str, why: str, fix: str) -> Comparison:
    return Comparison(status="differs", area=area, name=name, detail=why, fix=fix)


def _described(seen: ProgramSeen | None) -> str | None:
    return seen and " at ".join(filter(None, (seen.version, seen.path)))


def of_program(name: str, outside: ProgramSeen | None, inside: ProgramSeen | None, root: str) -> Comparison | None:
    """Compare one program. Return None if neither side has it."""
    if not outside:
        found = inside and _differs("tools", name, f"only a task has it: {_described(inside)}", "")
    elif not inside or inside.path != outside.path:
        why = f"a task runs {_described(inside)}, and you" if inside else "a task lacks it, and you run"
        found = _differs("tools", name, f"{why} {_described(outside)}", _to_bring(outside.path, root))
    elif inside.failure and (outside.version or paths.is_within(outside.path, root)):
        found = _differs("tools", name, f"it fails in a task: {inside.failure}", _to_show(inside.failure))
    elif outside.version and outside.version != inside.version:
        why = f"{outside.path} is {inside.version or 'of no known version'} in a task, and {outside.version} for you"
        found = _differs("tools", name, why, "pass what chooses its version: -e NAME for a variable, --read for a file")
    else:
        chosen = inside.project_version != inside.version and inside.project_version
        found = _same("tools", name, f"{_described(inside)}" + f"; {chosen} in this project" * bool(chosen))
    return found and msgspec.structs.replace(found, outside=_described(outside), inside=_described(inside))


def _to_bring(program: str, root: str) -> str:
    folder = os.path.dirname(program)
    if not paths.is_within(program, root):
        return f"--read {shlex.quote(program)}"
    top = os.path.dirname(folder) if os.path.basename(folder) in ("bin", ".bin") else folder
    return f"--carry {shlex.quote(os.path.relpath(program if top == root else top, root))}"


def _to_show(failure: str) -> str:
    """Return the flag for the path of this machine that an error names, or else general advice."""
    named = (word.rstrip(".") for word in reversed(re.findall(r"/[^\s:'\"`]+", failure)))
    path = next((one for one in named if os.path.exists(one)), None)
    return f"--read {shlex.quote(path)}" if path else "show what it needs with --read, or pass it with -e"


def of_directories(wanted: Mapping[str, str], inside: Collection[str], root: str) -> Iterator[Comparison]:
    """Compare the environments. `wanted` has each directory by its name, which may be a variable's."""
    for name, path in wanted.items():
        if path in inside:
            yield _same("environments", name, path)
        elif paths.is_within(path, root):
            fix = f"--carry {shlex.quote(os.path.relpath(path, root))}"
            yield _differs("environments", name, f"{path} is neither committed nor carried", fix)
        else:
            yield _differs("environments", name, f"{path} is not shown", f"--read {shlex.quote(path)}")


def of_variables(outside: Mapping[str, str], inside: Collection[str], more: Collection[str]) -> Iterator[Comparison]:
    for name in sorted(outside):
        if outside[name] and name not in inside and (name in more or _BUILD_VARIABLE.fullmatch(name)):
            yield _differs("environments", name, "you have set it, and a task gets only listed variables", f"-e {name}")


def of_indexes(packages: Packages | None, used: Iterable[str]) -> Iterator[Comparison]:
    for tool in used:
        if not packages:
            yield _differs("indexes", tool, "the policy allows no package index", "--preset packages")
        elif problems := [text for text in packages.notices if text.startswith(f"{tool}: ")]:
            fix = f"correct that in {tool}'s settings"
            yield from (_differs("indexes", tool, text.removeprefix(f"{tool}: ").rstrip("."), fix) for text in problems)
        else:
            own = [str(index.target) for index in packages.by_tool.get(tool, ())]  # a path may hold a token
            named = [*dict.fromkeys(own), *["its default"] * (tool in packages.at_defaults)]
            yield from [_same("indexes", tool, ", ".join(named))] if named else []


def of_hooks(outside: Iterable[str], inside: Collection[str], left_out: Collection[LeftOut]) -> Iterator[Comparison]:
    """Compare git's hooks. One that `left_out` accounts for gets its row from there."""
    for name in sorted(outside):
        if name in inside:
            yield _same("hooks", name, "it runs in a task")
        elif not any(item.what.endswith((f"/{name}", "git hooks")) for item in left_out):
            yield _differs("hooks", name, "it is not committed as an executable file", "commit it, or use --dirty")


def of_filters(names: Iterable[str]) -> Iterator[Comparison]:
    return (_same("filters", name, "it runs in a task") for name in sorted(names))


def of_agent(command: str, inventory: Inventory) -> Iterator[Comparison]:
    kinds: dict[str, list[str]] = {}
    for part in inventory.arrives:
        kinds.setdefault(part.kind, []).append(part.name)
    for kind, names in kinds.items():
        more = f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
        yield _same(command, kind, ", ".join(names[:_MAX_NAMED]) + more)
    yield from of_left_out(inventory.left_out, command)


def of_left_out(items: Iterable[LeftOut], area: str = "") -> Iterator[Comparison]:
    return (_differs(area or _area(item), item.what, item.why, item.fix) for item in items)


def _area(item: LeftOut) -> str:
    areas = {"hook": "hooks", "git filter|git \\w+ driver": "filters", "index|mirror|registry": "indexes"}
    areas |= {"PATH|snap": "tools", r"\.env|environment|cache|leads there": "environments"}
    return next((area for words, area in areas.items() if re.search(words, f"{item.what} {item.why}")), "files")
