"""The commands and their flags."""

from __future__ import annotations

import argparse

from agentguard import __version__
from agentguard.errors import Failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

_EXAMPLES = """examples:
  agentguard run claude                        work with an agent, in a worktree of its own
  agentguard run -d codex exec "fix the tests" leave one working in the background
  agentguard run --allow example.com -- make   run anything, with one host allowed
"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # With a width given, argparse does not import shutil to find one.
        def formatter(prog: str) -> argparse.HelpFormatter:
            return argparse.RawDescriptionHelpFormatter(prog, max_help_position=28, width=100)

        super().__init__(formatter_class=formatter, allow_abbrev=False, **options)

    def format_help(self) -> str:
        from agentguard.cli import examples

        return super().format_help() + examples.section(self.prog.removeprefix("agentguard "))

    def error(self, message: str) -> NoReturn:
        raise Failure(f"{message}.", f"See `{self.prog} --help`.")


def _json(parser: _Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _task(parser: _Parser) -> None:
    parser.add_argument("task", metavar="TASK")


def _detach_key(parser: _Parser) -> None:
    parser.add_argument("--detach-key", metavar="KEY", default="ctrl-]", help="ctrl-] unless given; or none")


def _yes(parser: _Parser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")


def _session(parser: _Parser) -> None:
    parser.add_argument("-d", "--detach", action="store_true", help="run in the background, and print the task's name")
    parser.add_argument("--rm", action="store_true", help="remove the task at its end, unless work would be lost")
    parser.add_argument("--record", metavar="FILE", help="store its HTTP exchanges, with no secret")
    parser.add_argument("--replay", metavar="FILE", help="answer from a recording, with no network and no key")
    _detach_key(parser)


def _sandbox(parser: _Parser) -> None:
    add = parser.add_argument
    add("--profile", metavar="P", help="a threat level such as readonly, or a profile of your own")
    add("--backend", metavar="B", help="the kind of sandbox: jail, gvisor or microvm")
    add("--allow", metavar="HOST[:PORT]", action="append", default=[], help="allow a host; may be repeated")
    add("--memory", metavar="2G", help="the most memory that it may have: a size, or a share such as 50%%")
    add("--pids", metavar="N", type=int, help="the most processes and threads")
    add("--cpus", metavar="N", type=float, help="the most processors")
    add("--disk", metavar="10G", help="the most disk, for its worktree, HOME and /tmp")


def _run(parser: _Parser) -> None:
    parser.usage = "agentguard run [OPTIONS] [--] COMMAND..."
    add = parser.add_argument
    add("--name", metavar="TASK", help="the task's name; its branch is agentguard/TASK")
    _sandbox(parser)
    add("--from", metavar="REV", dest="start", help="start from this commit, not from HEAD")
    add("--dirty", action="store_true", help="start from your uncommitted changes")
    add("--preset", metavar="NAME", action="append", default=[], help="allow a kind of traffic: github")
    add("--publish", metavar="[HOST_PORT:]PORT", action="append", default=[], help="put a port on your localhost")
    add("--timeout", metavar="10m", help="stop the task after this long")
    add("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="the agent or any program, with its arguments")


def _resume(parser: _Parser) -> None:
    parser.usage = "agentguard resume [OPTIONS] TASK [-- COMMAND...]"
    parser.epilog = "Without a command, an agent goes on with its conversation; any other command runs again."


def _exec(parser: _Parser) -> None:
    parser.usage = "agentguard exec [OPTIONS] TASK -- COMMAND..."
    add = parser.add_argument
    add("-e", "--env", metavar="NAME=VALUE", action="append", default=[], help="set a variable; may be repeated")
    add("--cwd", metavar="DIR", default="", help="run it there, and not where the task began")
    add("--timeout", metavar="10m", help="then kill it, with all that it has started")


def _mcp(parser: _Parser) -> None:
    add = parser.add_argument
    add("--repo", metavar="PATH", help="work on a copy of this repository; else in an empty directory")
    add("--python", metavar="PROGRAM", default="python3", help="the interpreter of run_python")
    _sandbox(parser)


def _diff(parser: _Parser) -> None:
    parser.add_argument("--stat", action="store_true", help="only the files, and how much each has changed")
    parser.add_argument("--color", choices=("auto", "always", "never"), default="auto")
    parser.add_argument("--no-pager", action="store_true")


def _number(parser: _Parser) -> None:
    parser.add_argument("number", metavar="N", type=int, nargs="?", help="a checkpoint; 0 is the task's start")


def _checkpoints(parser: _Parser) -> None:
    parser.add_argument("--take", action="store_true", help="take one now, and print its number")
    parser.add_argument("-m", "--message", metavar="TEXT", help="the same, with a label")
    parser.add_argument("--since", metavar="N", type=int, help="for a diff: against this one, not the one before")


def _rewind(parser: _Parser) -> None:
    parser.add_argument("--undo", action="store_true", help="go to what it had before the last rewind")


def _fork(parser: _Parser) -> None:
    parser.usage = "agentguard fork [OPTIONS] TASK [N] [-- COMMAND...]"
    parser.epilog = "Without N it starts from the present state; without a command it runs the task's own."
    parser.add_argument("--name", metavar="TASK", help="the new task's name")


def _release(parser: _Parser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a held file, or a directory of them")


def _merge(parser: _Parser) -> None:
    parser.add_argument("--squash", action="store_true", help="as one commit")


def _gc(parser: _Parser) -> None:
    parser.add_argument("-n", "--dry-run", action="store_true", help="only say what would go")


def _policy(parser: _Parser) -> None:
    parser.add_argument(
        "action",
        choices=("show", "check", "explain"),
        help="each value with its origin, each file's faults, or what decides on a URL or a path",
    )
    parser.add_argument("url", metavar="URL-OR-PATH", nargs="?", help="for explain")
    parser.add_argument("-X", "--method", default="GET", help="for explain: GET unless given")
    parser.add_argument("--profile", metavar="P", help="with this profile, such as claude")


def _publish(parser: _Parser) -> None:
    parser.add_argument("ports", metavar="[HOST_PORT:]PORT", help="a host port of 0 is any free one")
    parser.add_argument("--remove", action="store_true", help="take it off again")


def _approval(parser: _Parser) -> None:
    parser.add_argument("id", metavar="ID", help="as `agentguard approvals` lists it")


def _scope(parser: _Parser) -> None:
    parser.add_argument(
        "--scope", choices=("once", "task", "always"), default="once", help="always adds it to your config"
    )


def _audit(parser: _Parser) -> None:
    parser.add_argument("action", choices=("show", "verify", "rm"), help="rm deletes the logs of a removed task")
    parser.add_argument("task", metavar="TASK", nargs="?", help="verify checks all logs without one")
    parser.add_argument("--all", action="store_true", help="for show: earlier tasks of that name too")


def _alerts(parser: _Parser) -> None:
    parser.add_argument("task", metavar="TASK", nargs="?", help="all tasks without one")
    parser.add_argument("-f", "--follow", action="store_true", help="go on with new ones")


def _secret(parser: _Parser) -> None:
    parser.add_argument("action", choices=("set", "rm"), help="set asks for the value, or reads standard input")
    parser.add_argument("name", metavar="NAME", help='what a credential names as source = "keyring:NAME"')


def _login(parser: _Parser) -> None:
    parser.add_argument("agent", metavar="AGENT")
    parser.add_argument("--remove", action="store_true", help="forget the login")


def _logs(parser: _Parser) -> None:
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the task ends")


def _rm(parser: _Parser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="stop it, and discard what is not on its branch")
    parser.add_argument("tasks", metavar="TASK", nargs="+")


def _doctor(parser: _Parser) -> None:
    parser.add_argument("--self-test", action="store_true", help="prove each promise here, with real tasks")
    parser.add_argument("--backend", choices=("jail", "gvisor", "microvm"), help="for the self-test")
    parser.add_argument(
        "--install-apparmor-profile", action="store_true", help="as root: let agentguard make user namespaces"
    )


def _image(parser: _Parser) -> None:
    add = parser.add_argument
    add("action", choices=("build", "ls", "rm"), help="build makes only what has changed")
    add("--name", metavar="IMAGE", help="that of microvm.image unless given")
    add("--from", metavar="PATH", dest="source", help="a root directory, or a tarball of one; else this host's tools")
    add("--kernel", metavar="PATH", help="a kernel, or an unpacked package of one; else this host's")
    add("--without", metavar="PATH", action="append", default=[], help="leave a path out; may be repeated")


def _daemon(parser: _Parser) -> None:
    parser.add_argument(
        "action",
        choices=("run", "start", "stop", "status", "install", "uninstall"),
        help="stop also ends and exports all tasks; install sets up systemd's user units and D-Bus activation",
    )


def _completions(parser: _Parser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


_COMMANDS: dict[str, tuple[str, str, tuple[Callable[[_Parser], None], ...]]] = {
    "run": ("run:run", "run a command in a sandbox, on its own copy of this repository", (_run, _session)),
    "resume": ("run:resume", "go on with a task, in a fresh sandbox", (_task, _resume, _session)),
    "ls": ("tasks:ls", "list the tasks", (_json,)),
    "show": ("tasks:show", "tell all about a task", (_task, _json)),
    "logs": ("logs:logs", "print a task's output", (_task, _logs)),
    "attach": ("run:attach", "connect this terminal to a running task", (_task, _detach_key)),
    "exec": ("execute:execute", "run a further command in a running task", (_task, _exec)),
    "stop": ("tasks:stop", "end a task and export its work", (_task, _json)),
    "diff": ("review:diff", "show a task's changes, held ones first; also while it runs", (_task, _diff)),
    "release": ("review:release", "let a held change through to the branch", (_task, _release, _yes)),
    "merge": ("review:merge", "merge a task's branch into your checkout", (_task, _merge, _json)),
    "apply": ("review:apply", "put a task's changes into your checkout, uncommitted", (_task, _json)),
    "open": ("review:open_worktree", "check a task's branch out for your editor, and print the path", (_task,)),
    "sync": ("review:sync", "bring your newer commits into a task's refs", (_task, _json)),
    "checkpoints": (
        "checkpoints:checkpoints",
        "list a task's checkpoints, show what changed in one, or take one",
        (_task, _number, _checkpoints, _diff, _json),
    ),
    "rewind": ("checkpoints:rewind", "set a task's worktree back to a checkpoint", (_task, _number, _rewind, _json)),
    "fork": ("run:fork", "start a new task from a checkpoint", (_task, _number, _fork, _session)),
    "rm": ("tasks:rm", "remove a task's worktree and output; an unmerged branch stays", (_rm,)),
    "gc": ("tasks:gc", "remove merged and empty tasks, and show the disk used", (_gc, _json)),
    "publish": ("tasks:publish", "put a running task's port on your localhost", (_task, _publish, _json)),
    "approvals": ("approvals:approvals", "list what waits for your answer", (_json,)),
    "approve": ("approvals:approve", "answer yes", (_approval, _scope, _json)),
    "deny": ("approvals:deny", "answer no", (_approval, _json)),
    "alerts": ("alerts:alerts", "list what tasks were refused, and the limits that they met", (_alerts, _json)),
    "audit": ("audit:audit", "show what a task did, or check that its log is whole", (_audit, _json)),
    "secret": ("secret:secret", "keep a key in your keyring", (_secret,)),
    "login": ("login:login", "sign an agent in to its subscription, for later tasks", (_login,)),
    "tui": ("tui:tui", "watch and steer all tasks, and answer their questions", ()),
    "mcp": ("mcp:mcp", "offer a sandbox to a model, as MCP tools on standard input and output", (_mcp,)),
    "policy": ("policy:policy", "show, check or explain the policy that a task would get here", (_policy, _json)),
    "trust": ("policy:trust", "review and accept what this repository's .agentguard.toml widens", (_yes,)),
    "doctor": ("doctor:doctor", "build a real jail and say what it enforces here", (_json, _doctor)),
    "image": ("image:image", "build, list or remove the images that microVMs boot", (_image, _json)),
    "completions": ("completions:completions", "print the script that lets your shell complete these", (_completions,)),
    "daemon": (
        "daemon:daemon",
        "run, stop or ask after the daemon, which starts by itself",
        (_daemon, _json),
    ),
}


def summaries() -> dict[str, str]:
    return {name: summary for name, (_, summary, _) in _COMMANDS.items()}


def parser_of(command: str) -> argparse.ArgumentParser:
    _, summary, parts = _COMMANDS[command]
    parser = _Parser(prog=f"agentguard {command}", description=f"{summary[0].upper()}{summary[1:]}.")
    for add in parts:
        add(parser)
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    if words and words[0] in _COMMANDS:
        parser, known = parser_of(words[0]), argparse.Namespace(handler=_COMMANDS[words[0]][0])
        if words[0] == "completions":
            # A shell's script passes the line that is being completed.
            end = words.index("--") if "--" in words else len(words)
            words, known.words = words[:end], words[end + 1 :]
        if words[0] in ("resume", "fork", "exec"):
            # Its options may follow the task's name, so only `--` tells where the command begins.
            end = words.index("--") if "--" in words else len(words)
            words, known.command = words[:end], words[end + 1 :]
        if words[0] in ("policy", "audit", "checkpoints", "rewind", "fork"):
            # The last argument is optional, and argparse would give up on it at the first flag.
            return parser.parse_intermixed_args(words[1:], known)
        return parser.parse_args(words[1:], known)
    listing = "".join(f"  {name:11} {summary}\n" for name, summary in summaries().items())
    parser = _Parser(
        prog="agentguard",
        usage="agentguard COMMAND ...",
        description=f"Run coding agents unattended, without trusting them.\n\ncommands:\n{listing}",
        epilog=_EXAMPLES,
    )
    parser.add_argument("--version", action="version", version=f"agentguard {__version__}")
    if words and not words[0].startswith("-") and words[0] != "help":
        import difflib

        close = difflib.get_close_matches(words[0], _COMMANDS, n=1)
        fix = (
            f"Did you mean `agentguard {close[0]}`?" if close else f"To run it in a sandbox: agentguard run {words[0]}"
        )
        raise Failure(f"{words[0]} is not an agentguard command.", fix)
    parser.parse_args(words if words and words[0] != "help" else ["--help"])
    return parser.error("a command is missing")
