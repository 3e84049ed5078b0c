"""Follows Python's command line and imports into a repository's modules."""

import glob
import itertools
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from agentguard.gate.host_setup.context import MAX_MATCHES, Context, read_text

if TYPE_CHECKING:
    from agentguard.gate.host_setup.tracer import Tracer

_SPACE = r"(?:[ \t]|\\\r?\n)"
_IMPORT = re.compile(
    rf"(?:^|[;:])[ \t]*(?:from{_SPACE}+\.*(\w*)[\w.]*{_SPACE}+)?import\b{_SPACE}*(\([^()]*|(?:[\w.,*]|{_SPACE})+)",
    re.MULTILINE,
)


def follow_command(tracer: "Tracer", program: str, arguments: list[str], context: Context) -> None:
    """Follow Python's command line, as python(1) describes it."""
    is_safe, words = False, iter(arguments)
    for word in words:
        if not (option := re.fullmatch(r"-([^-cmWX]*)(?:([cmWX])(.*))?", word, re.DOTALL)):
            if word.startswith("--"):
                continue
            tracer.operand(word, context, language="python")
            return
        is_safe = is_safe or bool({"I", "P"} & set(option[1]))
        value = option[3] or (next(words, "") if option[2] else "")
        if option[2] in ("c", "m") or word == "-":
            folders = [] if is_safe else tracer.places(".", context)
            for folder in folders if option[2] == "m" else ():
                tracer.hold(os.path.join(folder, value.partition(".")[0] or "__main__"), context.source)
            code = f"import {value}" if option[2] == "m" else value
            follow_code(tracer, code, folders, program, context)
            return


def follow_code(tracer: "Tracer", code: str, folders: list[str], interpreter: str, context: Context) -> None:
    """Follow the imports of Python code that runs with `folders` first on its search path."""
    search = context.variables.get("PYTHONPATH", tracer.env.get("PYTHONPATH"))
    folders = [*folders, *(os.path.join(context.cwd, entry) for entry in (search.split(":") if search else ()))]
    for folder in folders:
        tracer.import_root(folder, context)
    editable = [folder for place in tracer.which(interpreter, context) for folder in _editable_installs(place)]
    names = {
        name
        for package, imported in _IMPORT.findall(code)
        for name in ([package] if package else re.findall(r"(?:^|[,(\n])[ \t]*(\w+)", imported))
    }
    for folder in editable:
        tracer.hold(folder, context.source, "sitecustomize*")
    for folder in filter(tracer.relative, (*folders, *editable)):
        for name in names:
            _follow_module(tracer, os.path.join(folder, name), folder, context)


def _follow_module(tracer: "Tracer", stem: str, folder: str, context: Context) -> None:
    name = os.path.basename(stem)
    files = [
        f"{stem}.py",
        *itertools.islice(glob.iglob(f"{glob.escape(stem)}/**/*.py", recursive=True), MAX_MATCHES),
    ]
    if any(map(os.path.isfile, files)):
        tracer.hold(stem, context.source)
    for pattern in (f"{name}.py", f"{name}.*so", f"{name}/__init__.*", f"__pycache__/{name}.*"):
        tracer.hold(folder, context.source, pattern)
    for file in files:
        if tracer.is_first_visit(f"{file}\0import", context):
            for text in tracer.texts(file):
                follow_code(tracer, text, [folder], "", context)


def _editable_installs(interpreter: str) -> Iterator[str]:
    """Yield the directories that the `.pth` files of a Python's environment add to its search path."""
    prefix = glob.escape(os.path.dirname(os.path.dirname(interpreter)))
    for file in glob.glob(f"{prefix}/lib/python*/site-packages/*.pth"):
        yield from (line for line in read_text(file).splitlines() if line.startswith("/"))
