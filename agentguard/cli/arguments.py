"""The arguments and flags of the commands. Each function adds a group of them to a parser."""

from argparse import REMAINDER, ArgumentParser

BACKENDS = ("jail", "gvisor", "microvm", "container")


def json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def task(parser: ArgumentParser) -> None:
    parser.add_argument("task", metavar="TASK")


def tasks(parser: ArgumentParser) -> None:
    parser.add_argument("tasks", metavar="TASK", nargs="+")


def detach_key(parser: ArgumentParser) -> None:
    parser.add_argument("--detach-key", metavar="KEY", default="ctrl-]", help="ctrl-] unless given; or none")


def yes(parser: ArgumentParser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")


def session(parser: ArgumentParser) -> None:
    """Add the flags that `run`, `resume` and `fork` share."""
    parser.add_argument("-d", "--detach", action="store_true", help="run in the background, and print the task's name")
    _each_run(parser)
    detach_key(parser)


def _each_run(parser: ArgumentParser) -> None:
    parser.add_argument("--rm", action="store_true", help="remove the task at its end, unless work would be lost")
    parser.add_argument("--record", metavar="FILE", help="store its HTTP exchanges, with no secret")
    parser.add_argument("--replay", metavar="FILE", help="answer from a recording, with no network and no key")


def _allow(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--allow", metavar="HOST[:PORT]", action="append", default=[], help="allow a host; may be repeated")


def _budget(parser: ArgumentParser) -> None:
    parser.add_argument("--budget", metavar="USD", type=float, help="ask before it spends more than this on models")


def _preset(parser: ArgumentParser) -> None:
    parser.add_argument("--preset", metavar="NAME", action="append", default=[], help="allow github or registries")


def sandbox(parser: ArgumentParser) -> None:
    """Add the flags that choose the sandbox's profile, back end, allowed hosts and limits."""
    add = parser.add_argument
    add("--profile", metavar="P", help="a threat level such as readonly, or a profile of your own")
    add("--backend", metavar="B", help="the kind of sandbox: jail, gvisor, microvm or container")
    add("--image", metavar="IMAGE", help="use an image as its system, and not this machine's; or none")
    add("--gpu", action="store_true", help="let it use the GPUs, which exposes their kernel driver")
    add("--docker", action="store_true", help="start a Docker engine inside; needs --backend microvm")
    _allow(parser)
    add("--memory", metavar="2G", help="the most memory that it may have: a size, or a share such as 50%%")
    add("--pids", metavar="N", type=int, help="the most processes and threads")
    add("--cpus", metavar="N", type=float, help="the most processors")
    add("--disk", metavar="10G", help="the most disk, for its worktree, HOME and /tmp")


def _dirty(parser: ArgumentParser) -> None:
    parser.add_argument("--dirty", action="store_true", help="start from your uncommitted changes")


def _inputs(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-e", "--env", metavar="NAME[=VALUE]", action="append", default=[], help="pass a variable of yours, or set one")
    add("--read", metavar="PATH", action="append", default=[], help="show a path of this machine, read-only")
    add("--carry", metavar="PATH", action="append", default=[], help="bring a copy of an ignored file or directory")
    _preset(parser)


def run(parser: ArgumentParser) -> None:
    parser.usage = "agentguard run [OPTIONS] [--] COMMAND..."
    add = parser.add_argument
    add("--name", metavar="TASK", help="the task's name; its branch is agentguard/TASK")
    add("--title", metavar="TEXT", help="what it is about; else the first line of its first prompt")
    sandbox(parser)
    add("--from", metavar="REV", dest="start", help="start from this commit, not from HEAD")
    _dirty(parser)
    _inputs(parser)
    add("--publish", metavar="[HOST_PORT:]PORT", action="append", default=[], help="put a port on your localhost")
    add("--timeout", metavar="10m", help="stop the task after this long")
    _budget(parser)
    add("--group", metavar="NAME", help="put it in a group of tasks")
    add("--group-budget", metavar="USD", type=float, help="for all tasks of a new group together")
    add("command", metavar="COMMAND", nargs=REMAINDER, help="the agent or any program, with its arguments")


def acp(parser: ArgumentParser) -> None:
    run(parser)
    _each_run(parser)
    parser.usage = "agentguard acp [OPTIONS] (AGENT | -- COMMAND...)"
    parser.epilog = "An editor starts this. Each of its sessions is a task, with these options."
    parser.set_defaults(detach=False)


def resume(parser: ArgumentParser) -> None:
    parser.usage = "agentguard resume [OPTIONS] TASK... [-- COMMAND...]"
    parser.epilog = "Without a command, an agent goes on with its conversation; any other command runs again."
    _allow(parser)
    _preset(parser)
    _budget(parser)


def send(parser: ArgumentParser) -> None:
    parser.add_argument("text", metavar="TEXT", nargs="?", help="the prompt; - reads standard input")
    parser.add_argument("--clear", action="store_true", help="drop the prompts that are queued")


def wait(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("tasks", metavar="TASK", nargs="+")
    add("--any", action="store_true", help="return for the first of them")
    add("--end", action="store_true", help="only an end counts")
    add("--timeout", metavar="10m", help="then exit with 124")


def execute(parser: ArgumentParser) -> None:
    parser.usage = "agentguard exec [OPTIONS] TASK -- COMMAND..."
    add = parser.add_argument
    add("-e", "--env", metavar="NAME=VALUE", action="append", default=[], help="set a variable; may be repeated")
    add("--cwd", metavar="DIR", help="run it there, and not where the task began")
    add("--timeout", metavar="10m", help="then kill it, with all that it has started")


def mcp(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--repo", metavar="PATH", help="work on a copy of this repository; else in an empty directory")
    add("--python", metavar="PROGRAM", default="python3", help="the interpreter of run_python")
    add("--node", metavar="PROGRAM", default="node", help="the interpreter of run_code for JavaScript")
    sandbox(parser)


def diff(parser: ArgumentParser) -> None:
    parser.add_argument("--stat", action="store_true", help="only the files, and how much each has changed")
    parser.add_argument("--color", choices=("auto", "always", "never"), default="auto")
    parser.add_argument("--no-pager", action="store_true")


def number(parser: ArgumentParser) -> None:
    parser.add_argument("number", metavar="N", type=int, nargs="?", help="a checkpoint; 0 is the task's start")


def checkpoints(parser: ArgumentParser) -> None:
    parser.add_argument("--take", action="store_true", help="take one now, and print its number")
    parser.add_argument("-m", "--message", metavar="TEXT", help="the same, with a label")
    parser.add_argument("--since", metavar="N", type=int, help="for a diff: against this one, not the one before")


def rewind(parser: ArgumentParser) -> None:
    parser.add_argument("--undo", action="store_true", help="go to what it had before the last rewind")


def fork(parser: ArgumentParser) -> None:
    parser.usage = "agentguard fork [OPTIONS] TASK [N] [-- COMMAND...]"
    parser.epilog = "Without N it starts from the present state; without a command it runs the task's own."
    parser.add_argument("--name", metavar="TASK", help="the new task's name")


def release(parser: ArgumentParser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a held file, or a directory of them")


def merge(parser: ArgumentParser) -> None:
    parser.add_argument("--squash", action="store_true", help="as one commit")
    parser.add_argument("--check", action="store_true", help="only those that pass the check, each on top of the last")
    parser.add_argument("-m", "--message", metavar="MESSAGE", help="for the merge commit or the squash")
    parser.add_argument("tasks", metavar="TASK", nargs="+")


def fix(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--fix",
        metavar="N",
        type=int,
        choices=range(11),
        default=0,
        help="send a failure or a conflict back to the agent, up to N times",
    )


def check(parser: ArgumentParser) -> None:
    parser.usage = "agentguard check [OPTIONS] TASK [-- COMMAND...]"
    parser.epilog = "Without a command it runs the `check` of your config, or of a trusted .agentguard.toml."


def compare(parser: ArgumentParser) -> None:
    parser.add_argument("tasks", metavar="TASK", nargs="+")


def _each_task(parser: ArgumentParser) -> None:
    """Add the flags that a race and a plan pass on to their tasks."""
    add = parser.add_argument
    add("--budget", metavar="USD", type=float, help="ask before all its tasks together spend more on models")
    add("--from", metavar="REV", dest="start", help="start from this commit, not from HEAD")
    sandbox(parser)
    _inputs(parser)
    add("--timeout", metavar="10m", help="stop each task after this long")


def race(parser: ArgumentParser) -> None:
    parser.usage = "agentguard race [OPTIONS] (PROMPT | -- COMMAND...)"
    parser.epilog = "With --name alone it waits for that race, and checks and ranks it again."
    add = parser.add_argument
    add("prompt", metavar="PROMPT", nargs="?", help="what each agent is to do")
    add("--name", metavar="RACE", help="its tasks are RACE-1, RACE-2 and so on")
    add("-n", metavar="N", dest="number", type=int, help="the number of attempts: 2, or one for each agent")
    add("--agent", metavar="AGENT", action="append", default=[], help="with any options of its own; they take turns")
    add("--check", metavar="LINE", help="for sh, in place of the project's check")
    _dirty(parser)
    _each_task(parser)


def pick(parser: ArgumentParser) -> None:
    parser.add_argument("winner", metavar="TASK", help="an attempt; or a race, for its best")
    parser.add_argument("--squash", action="store_true", help="as one commit")
    parser.add_argument("-m", "--message", metavar="MESSAGE", help="for the merge commit or the squash")


def plan(parser: ArgumentParser) -> None:
    parser.usage = "agentguard plan [OPTIONS] (new GOAL | run FILE | show [PLAN] | accept|reject PLAN N | rm PLAN)"
    add = parser.add_argument
    actions = ("new", "run", "show", "accept", "reject", "rm")
    add("action", choices=actions, help="run also goes on with a plan that was cut short or has failed")
    add("subject", metavar="FILE", nargs="?", help="the file; or the goal, or the plan's name")
    add("number", metavar="N", type=int, nargs="?", help="a step's proposal for the spec")
    add("--name", metavar="PLAN", help="its result is agentguard/PLAN; else after the file, or the goal")
    add("-o", "--output", metavar="FILE", help="for new: PLAN.plan.toml unless given")
    add("--agent", metavar="AGENT", action="append", default=[], help="with any options; for steps that name none")
    add("-j", "--jobs", metavar="N", type=int, default=3, help="how many steps run at once: 3 unless given")
    add("--fix", metavar="N", type=int, choices=range(11), default=2, help="how often a step goes back: 2 unless given")
    add("-f", "--force", action="store_true", help="for rm: also discard work that is not in the result")
    _each_task(parser)


def pull_request(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--branch", metavar="NAME", help="its name on the remote; else by pr_branch, or agentguard/TASK")
    add("--base", metavar="BRANCH", help="what it is to be merged into; else the branch that the task began on")
    add("--remote", metavar="NAME", help="where to push; else where git would push the base")
    add("--title", metavar="TEXT", help="else the task's title, or its first commit's subject")
    add("--body", metavar="TEXT", help="else a list of its commits")
    add("--draft", action="store_true", help="open it as a draft")
    add("--program", choices=("gh", "glab"), help="else glab if the host's name has gitlab in it, or gh")


def gc(parser: ArgumentParser) -> None:
    parser.add_argument("-n", "--dry-run", action="store_true", help="only say what would go")


def policy(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=("show", "check", "explain"),
        help="each value with its origin, each file's faults, or what decides on a URL or a path",
    )
    parser.add_argument("url", metavar="URL-OR-PATH", nargs="?", help="for explain")
    parser.add_argument("-X", "--method", default="GET", help="for explain: GET unless given")
    parser.add_argument("--profile", metavar="P", help="with this profile, such as claude")


def publish(parser: ArgumentParser) -> None:
    parser.add_argument("ports", metavar="[HOST_PORT:]PORT", help="a host port of 0 is any free one")
    parser.add_argument("--remove", action="store_true", help="take it off again")


def approval(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="as `agentguard approvals` lists it")


def scope(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--scope", choices=("once", "task", "always"), default="once", help="always adds it to your config"
    )


def audit(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=("show", "verify", "rm"), help="rm deletes the logs of a removed task")
    parser.add_argument("task", metavar="TASK", nargs="?", help="verify checks all logs without one")
    parser.add_argument("--all", action="store_true", help="for show: earlier tasks of that name too")


def alerts(parser: ArgumentParser) -> None:
    parser.add_argument("task", metavar="TASK", nargs="?", help="all tasks without one")
    parser.add_argument("-f", "--follow", action="store_true", help="go on with new ones")


def secret(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=("set", "rm"), help="set asks for the value, or reads standard input")
    parser.add_argument("name", metavar="NAME", help='what a credential names as source = "keyring:NAME"')


def login(parser: ArgumentParser) -> None:
    parser.add_argument("agent", metavar="AGENT")
    parser.add_argument("--remove", action="store_true", help="forget the login")


def logs(parser: ArgumentParser) -> None:
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the task ends")
    parser.add_argument("--text", action="store_true", help="as its terminal showed it; an agent's default")
    parser.add_argument("--raw", action="store_true", help="in the order in which it was printed")


def ls(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--state", metavar="WORD", action="append", default=[], help="only those in this state; may be repeated")
    add("--needs-me", action="store_true", help="only those that are idle, ask, or wait for an approval")
    add("--here", action="store_true", help="only those of this repository")
    add("--merged", action="store_const", const=True, help="only those whose work is all in a branch of yours")
    add("--unmerged", action="store_const", const=False, dest="merged", help="only those with work to land")
    add("--group", metavar="NAME", help="only those of this group, and what it has spent")


def rm(parser: ArgumentParser) -> None:
    parser.add_argument("-f", "--force", action="store_true", help="stop it, and discard what is not on its branch")
    parser.add_argument("tasks", metavar="TASK", nargs="+")


def doctor(parser: ArgumentParser) -> None:
    parser.add_argument("--project", action="store_true", help="compare what a task gets here with what you have")
    parser.add_argument("--profile", metavar="P", help="for --project")
    parser.add_argument("--self-test", action="store_true", help="prove each promise here, with real tasks")
    parser.add_argument("--backend", choices=BACKENDS, help="for the self-test, or --project")
    parser.add_argument(
        "--install-apparmor-profile", action="store_true", help="as root: let agentguard make user namespaces"
    )


def image(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=("pull", "build", "ls", "rm"), help="pull and build make only what has changed")
    add("reference", metavar="REFERENCE", nargs="?", help="for pull, as in python:3.13; for rm, any name")
    add("--name", metavar="IMAGE", help="for pull, a second name; else that of microvm.image unless given")
    add("--from", metavar="PATH", dest="source", help="an image, a root directory or a tarball; else this host's tools")
    add("--run", metavar="LINE", action="append", default=[], help="for sh, as root in a copy; may be repeated")
    _allow(parser)
    add("--kernel", metavar="PATH", help="for microVMs: a kernel, or an unpacked package of one; else this host's")
    add("--without", metavar="PATH", action="append", default=[], help="leave a path out; may be repeated")


def daemon(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=("run", "start", "restart", "stop", "status", "install", "uninstall"),
        help="restart lets tasks go on; stop ends and exports them; install sets up systemd's units and D-Bus",
    )


def completions(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
