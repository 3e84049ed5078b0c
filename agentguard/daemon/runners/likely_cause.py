"""Guesses which part of the user's set-up a failed run has missed, from its command and the end of its output.

The output is the task's own word. It only chooses among the items of `left_out`, which the daemon has written,
root's privileges, which every task lacks, and Docker.
"""

import os
import re
from collections.abc import Iterator

from agentguard.daemon.planning.project import dotenv
from agentguard.daemon.planning.project.setup import read_small
from agentguard.daemon.state.task import Task
from agentguard.protocol.left_out import LeftOut
from agentguard.runner import output_log

_TAIL_BYTES = 16384
_NOT_TEXT = re.compile(rb"\x1b\[[0-9;]*m|.\0\0..", re.DOTALL)
_WORD = re.compile(r"[\w~./@+-]+")
_NAMED = re.compile(r"(?:git filter|driver|plugin|MCP server|submodule) ([\w./@-]+)|^([\w-]+)'s |\((.+)\)")
_VARIABLE = re.compile(r"[A-Z][A-Z0-9]*_[A-Z0-9_]+")
# What an item says, and what a program prints when it lacks that.
_SYMPTOMS = (
    (r"\.env|\.dev\.vars", r"dotenv|(environment|env) var\w*[^\n]{0,60}(not set|missing|required|undefined)"),
    (r"leads there", r"ModuleNotFoundError|ImportError|Cannot find (module|package)|ERR_MODULE_NOT_FOUND"),
    (r"LFS", r"git-lfs\.github\.com/spec|invalid load key, 'v'|UnidentifiedImageError|not a (zip|gzip)"),
    (r"git filter", r"GITCRYPT|ENC\[AES|smudge filter|clean filter"),
    (r"pre-commit's", r"Initializing environment|pre-commit\.log"),
    (r"index|mirror|registry", r"left-out\.invalid"),
    (r"^root privileges", r"\bsudo: |are you root\?|requires superuser privilege|run with superuser privileges"),
    (
        r"^a Docker engine",
        r"connect to the Docker (daemon|API)|Error while fetching server API version"
        r"|Could not find a (valid Docker environment|working container runtime)",
    ),
)
_DOCKER = LeftOut("a Docker engine", "a task is never given the socket of yours", "--backend microvm --docker")
_ROOT = LeftOut(
    "root privileges",
    "a task has none, so sudo and the system's package manager cannot work",
    "install the package on the host, or into an image with `agentguard image build --from IMAGE --run COMMAND`",
)


def of_run(task: Task) -> LeftOut | None:
    """Return the likely item after a run that has failed by itself."""
    if not task.exit_code or task.ended_by != "exit":
        return None
    tail = output_log.raw_tail(output_log.directory_in(task.directory), _TAIL_BYTES)
    # Take out escape sequences and frames' headers, either of which may stand right before a name.
    tail = _NOT_TEXT.sub(b" ", tail)
    items = task.left_out if task.docker else [*task.left_out, _DOCKER]
    return choose(items, "\n".join((*task.command, tail.decode(errors="replace"))), task.repository)


def choose(items: list[LeftOut], text: str, root: str) -> LeftOut | None:
    """Return the item of which `text` has the longest clue, or else a symptom. The later in the text, the likelier."""

    def score(item: LeftOut) -> tuple[int, int]:
        found = (
            (len(clue), match.start())
            for clue in _clues(item, root)
            for match in re.finditer(rf"(?<![\w.-]){re.escape(clue)}(?![\w-]|\.\w)", text)
        )
        symptoms = (
            (1, match.start())
            for about, symptom in _SYMPTOMS
            if re.search(about, f"{item.what} {item.why}")
            for match in re.finditer(symptom, text, re.IGNORECASE)
        )
        return max((*found, *symptoms), default=(0, 0))

    best, item = max(((score(item), item) for item in (*items, _ROOT)), key=lambda one: one[0])
    return item if best[0] else None


def _clues(item: LeftOut, root: str) -> Iterator[str]:
    """Yield the names that an item is about: paths, variables and tools."""
    is_list = all(" " not in one for one in item.what.split(", "))
    for word in _WORD.findall(item.what):
        if is_list or "/" in word or "." in word.rstrip(".") or _VARIABLE.fullmatch(word):
            path = word.removeprefix("~/").rstrip("/")
            yield from (one for one in {path, os.path.basename(path)} if len(one) > 2)
    for found in _NAMED.finditer(item.what):
        yield from (name for name in "".join(filter(None, found.groups())).split(", ") if len(name) > 1)
    if dotenv.is_redacted(root, item.what):
        yield from (name for name in dotenv.names(read_small(os.path.join(root, item.what)) or "") if len(name) > 3)
