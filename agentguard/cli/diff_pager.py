"""Shows a diff in a pager. Control characters are escaped, so that it can hide nothing and only we colour it."""

import codecs
import contextlib
import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from typing import Any

from agentguard import errors
from agentguard.client import connection
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.terminal.ansi import visible
from agentguard.util.search_path import SearchPath

_STAT_BAR = re.compile(r"(?<=[0-9] )(\+*)(-*)$")


def _lines(link: frames.BlockingChannel) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    pieces: list[str] = []  # of the line that has not ended yet
    for _, data in connection.data_frames(link):
        *ended, rest = decoder.decode(data).split("\n")
        for end in ended:
            yield "".join([*pieces, end])
            pieces.clear()
        pieces.append(rest)


def _coloured(lines: Iterator[str]) -> Iterator[str]:
    part = "stat"
    for line in lines:
        part = "header" if line.startswith("diff --git ") else "hunk" if line.startswith("@@ ") else part
        if part == "stat":
            yield _STAT_BAR.sub("\x1b[32m\\1\x1b[31m\\2\x1b[0m", line)
        elif code := "1" if part == "header" else {"+": "32", "-": "31", "@": "36"}.get(line[:1]):
            yield f"\x1b[{code}m{line}\x1b[0m"
        else:
            yield line


@contextlib.contextmanager
def _output(*, paged: bool) -> Iterator[int]:
    search = SearchPath.of_process() if paged and os.isatty(1) else None
    if not search or not (command := os.environ.get("PAGER", shlex.join(filter(None, [search.which("less")])))):
        yield 1
        return
    env = {"LESS": "FRX", **search.environment()}
    # Not in the repository, from which an interpreter would import.
    with subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, cwd="/", env=env) as pager:
        assert pager.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # the user has quit the pager
            yield pager.stdin.fileno()
    if pager.returncode in (errors.NOT_RUNNABLE, errors.NOT_FOUND):
        raise AgentGuardError(f"nothing was shown, since the pager `{command}` cannot run.", "Correct or unset PAGER.")


def held(notes: dict[str, Any]) -> list[str]:
    """Return a heading line for each held path."""
    return [f"held: {path}: {reason}" for path, reason in notes["held"].items()]


def show(link: frames.BlockingChannel, heading: list[str], *, colour: str, paged: bool) -> bool:
    """Print the heading and the diff that the daemon sends. Return whether there was anything to show."""
    use_colour = colour == "always" or (colour == "auto" and os.isatty(1) and not os.environ.get("NO_COLOR"))
    top = [f"\x1b[1;33m# {visible(line)}\x1b[0m" if use_colour else f"# {visible(line)}" for line in heading]
    lines: Iterator[str] = (visible(line, keep="\t") for line in _lines(link))
    shown = bool(top)
    with _output(paged=paged) as fd, open(fd, "w", encoding="utf-8", closefd=False) as out:
        out.writelines(f"{line}\n" for line in (*top, *[""] * shown))
        for line in _coloured(lines) if use_colour else lines:
            shown = True
            out.write(f"{line}\n")
    return shown
