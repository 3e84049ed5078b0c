"""The table of commands, and the command-line parser that is built from it."""

from __future__ import annotations

import argparse

from agentguard import __version__
from agentguard.cli import arguments as args
from agentguard.errors import AgentGuardError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn


def _not_blank(text: str) -> str:
    """Reject a blank argument, such as an unset shell variable leaves, so that it is not taken for the default."""
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty; give it a value, or leave it out")
    return text


def _not_empty(text: str) -> str:
    """Reject an empty argument, but allow a blank one, since a file's name may be a space."""
    return text or _not_blank(text)


def _task_name(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty, and so cannot be a task's name")
    return text


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # With a width given, argparse does not import shutil to find one.
        def formatter(prog: str) -> argparse.HelpFormatter:
            return argparse.RawDescriptionHelpFormatter(prog, max_help_position=28, width=100)

        super().__init__(formatter_class=formatter, allow_abbrev=False, **options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        if options.get("action") in (None, "append") and options.get("nargs") != argparse.REMAINDER:
            if options.get("metavar") == "TASK":
                options.setdefault("type", _task_name)
            options.setdefault("type", _not_empty if names == ("paths",) else _not_blank)
        return super().add_argument(*names, **options)

    def format_help(self) -> str:
        from agentguard.cli import examples

        return super().format_help() + examples.section(self.prog.partition(" ")[2] or "run")

    def error(self, message: str) -> NoReturn:
        raise AgentGuardError(f"{message}.", f"See `{self.prog} --help`.")


# Each with its handler, its summary, and its groups of arguments.
_COMMANDS: dict[str, tuple[str, str, tuple[Callable[[argparse.ArgumentParser], None], ...]]] = {
    "run": ("run:run", "run a command in a sandbox, on its own copy of this repository", (args.run, args.session)),
    "resume": ("run:resume", "go on with a task, in a fresh sandbox", (args.tasks, args.resume, args.session)),
    "ls": ("tasks:ls", "list the tasks", (args.ls, args.json)),
    "show": ("tasks:show", "show all about a task", (args.task, args.json)),
    "logs": ("logs:logs", "print a task's output", (args.task, args.logs)),
    "attach": ("run:attach", "connect this terminal to a running task", (args.task, args.detach_key)),
    "send": ("prompts:send", "give a task's agent a prompt, now or when it is idle", (args.task, args.send, args.json)),
    "wait": ("prompts:wait", "wait until tasks are idle, need you or have ended", (args.wait, args.json)),
    "exec": ("execute:execute", "run a further command in a running task", (args.task, args.execute)),
    "stop": ("tasks:stop", "end tasks and export their work", (args.tasks, args.json)),
    "diff": ("review:diff", "show a task's changes, held ones first; also while it runs", (args.task, args.diff)),
    "release": ("review:release", "let a held change through to the branch", (args.task, args.release, args.yes)),
    "merge": ("merge:merge", "merge tasks' branches into your checkout, in turn", (args.merge, args.fix, args.json)),
    "check": (
        "merge:check",
        "run the project's check on the result of merging a task, in a fresh sandbox",
        (args.task, args.check, args.fix, args.json),
    ),
    "rebase": ("merge:rebase", "rebase a task onto the branch that it began on", (args.task, args.fix, args.json)),
    "compare": ("compare:compare", "show several tasks' changes side by side", (args.compare, args.json)),
    "race": ("race:race", "give one prompt to several agents, and rank their work", (args.race, args.json)),
    "pick": ("race:pick", "merge a race's winner, and clear the rest", (args.pick, args.yes, args.json)),
    "plan": ("plan:plan", "draft, run or show a change of many steps", (args.plan, args.yes, args.json)),
    "pr": (
        "pull_request:pull_request",
        "push a task's branch and open a pull request, with your gh or glab",
        (args.task, args.pull_request, args.yes, args.json),
    ),
    "apply": ("review:apply", "put a task's changes into your checkout, uncommitted", (args.task, args.json)),
    "open": ("review:open_worktree", "check a task's branch out for your editor, and print the path", (args.task,)),
    "sync": ("review:sync", "bring your newer commits into a task's refs", (args.task, args.json)),
    "checkpoints": (
        "checkpoints:checkpoints",
        "list a task's checkpoints, show what changed in one, or take one",
        (args.task, args.number, args.checkpoints, args.diff, args.json),
    ),
    "rewind": (
        "checkpoints:rewind",
        "set a task's worktree back to a checkpoint",
        (args.task, args.number, args.rewind, args.json),
    ),
    "fork": ("run:fork", "start a new task from a checkpoint", (args.task, args.number, args.fork, args.session)),
    "rm": ("tasks:rm", "remove a task's worktree and output; an unmerged branch stays", (args.rm,)),
    "gc": ("tasks:gc", "remove merged and empty tasks, and show the disk used", (args.gc, args.json)),
    "publish": ("tasks:publish", "put a running task's port on your localhost", (args.task, args.publish, args.json)),
    "approvals": ("approvals:approvals", "list what waits for your answer", (args.json,)),
    "approve": ("approvals:approve", "answer yes", (args.approval, args.scope, args.json)),
    "deny": ("approvals:deny", "answer no", (args.approval, args.json)),
    "alerts": ("alerts:alerts", "list what tasks were refused, and the limits that they met", (args.alerts, args.json)),
    "audit": ("audit:audit", "show what a task did, or check that its log is whole", (args.audit, args.json)),
    "secret": ("secret:secret", "keep a key in your keyring", (args.secret,)),
    "login": ("login:login", "sign an agent in to its subscription, for later tasks", (args.login,)),
    "tui": ("tui:tui", "watch and steer all tasks, and answer their questions", ()),
    "acp": ("acp:acp", "serve an editor's agent panel, with the agent in a task", (args.acp,)),
    "mcp": ("mcp:mcp", "offer a sandbox to a model, as MCP tools on standard input and output", (args.mcp,)),
    "policy": (
        "policy:policy",
        "show, check or explain the policy that a task would get here",
        (args.policy, args.json),
    ),
    "trust": (
        "policy:trust",
        "review and accept this repository's .agentguard.toml and devcontainer.json",
        (args.yes,),
    ),
    "doctor": ("doctor:doctor", "build a real jail and say what it enforces here", (args.json, args.doctor)),
    "image": ("image:image", "pull, build, list or remove the images that tasks run in", (args.image, args.json)),
    "completions": (
        "completions:completions",
        "print the script that lets your shell complete these",
        (args.completions,),
    ),
    "daemon": (
        "daemon:daemon",
        "restart, stop or ask after the daemon, which starts by itself",
        (args.daemon, args.yes, args.json),
    ),
}
_GROUPS = {
    "Every day": "run tui ls send wait attach diff merge",
    "Review and land": "release check rebase compare pr apply open sync",
    "Look after tasks": "show logs exec publish stop resume checkpoints rewind fork rm gc",
    "Many agents on one job": "race pick plan",
    "Questions and records": "approvals approve deny alerts audit",
}
# Where the words after `--` go. Options may follow a task's name, so nothing else tells where a command begins.
# A shell's script passes the line that is being completed.
_AFTER_DASHES = {**dict.fromkeys(("check", "resume", "fork", "exec", "race"), "command"), "completions": "words"}


def summaries() -> dict[str, str]:
    return {name: summary for name, (_, summary, _) in _COMMANDS.items()}


def _listing() -> str:
    """List the commands by purpose. Those that `_GROUPS` does not name come last."""
    rest, lines = summaries(), []
    for heading, names in (*_GROUPS.items(), ("Set-up, editors and programs", None)):
        lines += [f" {heading}", *(f"  {name:11} {rest.pop(name)}" for name in (names.split() if names else [*rest]))]
    return "\n".join(lines) + "\n"


def takes_command(command: str) -> bool:
    """Tell whether the words after `--` are a command to run."""
    return _AFTER_DASHES.get(command) == "command"


def parser_of(command: str) -> argparse.ArgumentParser:
    _, summary, parts = _COMMANDS[command]
    parser = _Parser(prog=f"agentguard {command}", description=f"{summary[0].upper()}{summary[1:]}.")
    for add in parts:
        add(parser)
    return parser


def _parse_command(command: str, words: list[str]) -> argparse.Namespace:
    parser, known = parser_of(command), argparse.Namespace(handler=_COMMANDS[command][0])
    if command in _AFTER_DASHES:
        end = words.index("--") if "--" in words else len(words)
        setattr(known, _AFTER_DASHES[command], words[end + 1 :])
        words = words[:end]
    if command in (
        "policy",
        "audit",
        "checkpoints",
        "rewind",
        "fork",
        "send",
        "wait",
        "stop",
        "resume",
        "plan",
        "image",
    ):
        # The last argument is optional, and argparse would give up on it at the first flag.
        return parser.parse_intermixed_args(words, known)
    return parser.parse_args(words, known)


_SYNONYMS = {"status": "ls", "ps": "ls", "list": "ls", "kill": "stop", "remove": "rm", "prune": "gc", "start": "run"}


def _unknown(word: str) -> AgentGuardError:
    import difflib

    close = [_SYNONYMS[word]] if word in _SYNONYMS else difflib.get_close_matches(word, _COMMANDS, n=1)
    fix = f"Did you mean `agentguard {close[0]}`?" if close else f"To run it in a sandbox: agentguard run {word}"
    return AgentGuardError(f"{word} is not an agentguard command.", fix)


def parse(words: list[str]) -> argparse.Namespace:
    if not words or words[0] == "help":
        words = [*(word for word in words[1:2] if word in _COMMANDS), "--help"]
    if words[0] in _COMMANDS:
        return _parse_command(words[0], words[1:])
    if not words[0].startswith("-"):
        raise _unknown(words[0])
    parser = _Parser(
        prog="agentguard",
        usage="agentguard COMMAND ...",
        description=f"Run coding agents unattended, without trusting them.\n\ncommands:\n{_listing()}",
    )
    parser.add_argument("--version", action="version", version=f"agentguard {__version__}")
    parser.parse_args(words)
    return parser.error("a command is missing")
