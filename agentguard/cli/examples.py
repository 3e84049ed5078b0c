"""The examples at the end of each command's `--help`."""

EXAMPLES: dict[str, dict[str, str]] = {
    "run": {
        "claude": "work with an agent, in a worktree of its own",
        '-d codex exec "fix the tests"': "leave one working in the background",
        "--allow example.com -- make": "run anything, with one host allowed",
        "--name fix-login --dirty claude": "name the task, and bring your edits",
    },
    "resume": {
        "fix-login": "go on with the agent's conversation",
        "fix-login -- bash": "look around in its worktree",
    },
    "ls": {"": "every task, with its state", "--needs-me --here": "those of this repository that wait for you"},
    "show": {"fix-login": "what it changed, and what was held or refused"},
    "logs": {"fix-login": "what it has printed", "-f fix-login": "and what it prints from now on"},
    "attach": {
        "fix-login": "take over its terminal; ctrl-] leaves it",
        "--detach-key ctrl-q fix-login": "leave it with another key",
    },
    "send": {
        'fix-login "add a test for it"': "typed when the agent is idle; an ended one is resumed",
        "fix-login -": "the prompt is on standard input",
    },
    "wait": {
        "fix-login": "until it is idle, asks, needs an approval or ends",
        "--any --timeout 10m api docs": "for the first of two",
    },
    "exec": {
        "fix-login -- bash": "a shell beside the agent",
        "fix-login --timeout 5m -- make test": "run the tests on its work so far",
    },
    "stop": {"fix-login": "its work goes to agentguard/fix-login"},
    "diff": {"fix-login": "read all that it changed", "--stat fix-login": "only the files"},
    "release": {
        "fix-login .envrc": "read one held change, and confirm it",
        "fix-login .github": "all that is held in a directory",
    },
    "merge": {
        "fix-login": "with the agent's own commits",
        '--squash -m "Fix the login" fix-login': "as one commit",
        "--check --fix 2 api docs ui": "each that passes; its agent gets two tries",
    },
    "check": {"fix-login": "would the tests pass after the merge?", "fix-login -- make lint": "another command"},
    "rebase": {"fix-login": "nothing changes if it conflicts", "--fix 1 fix-login": "then the agent resolves that"},
    "compare": {"try-1 try-2": "their checks, sizes and files"},
    "race": {
        '--agent claude --agent codex "fix the login"': "one attempt each, ranked by the project's check",
        '--name login -n 4 --budget 10 "fix the login"': "four attempts, for ten dollars in all",
    },
    "pick": {"login": "compare its best two, merge the first and clear the rest", "login-3": "take that one"},
    "plan": {
        'new --name pages "paginate the API"': "an agent drafts pages.plan.toml",
        "run pages.plan.toml": "read and confirm it; the result is agentguard/pages",
        "show pages": "its steps, with their state and cost",
    },
    "pr": {
        "fix-login": "read what it will open, and confirm",
        "--branch ada/login fix-login": "under another name",
    },
    "apply": {"fix-login": "then stage and commit what you like"},
    "open": {"fix-login": "prints a directory to open in your editor"},
    "alerts": {"": "those of every task's last run", "--follow --json": "a line for each, as it happens"},
    "audit": {"show fix-login": "its commands, connections and approvals", "verify": "check every log"},
    "sync": {"fix-login": "then the agent can rebase on your main"},
    "checkpoints": {
        "fix-login": "list them",
        "fix-login 3": "what changed in that one",
        'fix-login -m "tests pass"': "take one now",
    },
    "rewind": {"fix-login 3": "its commits and files as they were then", "fix-login --undo": "and forward again"},
    "fork": {
        "fix-login": "try the same again from where it is",
        "fix-login 3 -- codex": "let another go on from there",
    },
    "rm": {"fix-login try-2": "refuses if work would be lost", "--force fix-login": "discard it all the same"},
    "gc": {"--dry-run": "see what would go", "": "remove it"},
    "publish": {
        "fix-login 3000": "its dev server, at localhost:3000",
        "fix-login 8080:3000": "the same at localhost:8080",
        "--remove fix-login 3000": "take it off again",
    },
    "approvals": {"": "each question, with its id", "--json": "the same for a script"},
    "approve": {
        "3fa9c1": "this once",
        "3fa9c1 --scope task": "for the rest of that task",
        "3fa9c1 --scope always": "for every task, through your config",
    },
    "deny": {"3fa9c1": "what waits for it fails at once"},
    "secret": {"set openai": 'for a credential with source = "keyring:openai"', "rm openai": "forget it"},
    "login": {"claude": "sign in once, for every later task", "--remove claude": "forget the login"},
    "tui": {"": "leave it open beside your agents"},
    "acp": {
        "claude": "the command to put into Zed, JetBrains, Neovim or Emacs",
        "--dirty --budget 5 codex": "each session starts from your uncommitted changes",
        "-- my-agent --stdio": "any program that speaks ACP",
    },
    "mcp": {
        "": "an empty directory, under your config",
        "--repo . --allow example.com": "a task on this repository, with one host allowed",
    },
    "policy": {
        "show --profile claude": "each value, and where it comes from",
        "check": "find faults in your files",
        "explain -X POST https://example.com/a": "which rule decides this request",
    },
    "trust": {"": "read what the files ask for, and confirm it"},
    "image": {
        "pull python:3.13": "then: agentguard run --image python:3.13 claude",
        "build --name dev --from alpine --run 'apk add make'": "add system packages",
        "build": "for microVMs, from this host's tools and kernel",
    },
    "doctor": {"": "what is enforced here, and how to mend the rest", "--project": "what a task lacks here"},
    "daemon": {
        "status": "whether it runs, and its release",
        "install": "let systemd and D-Bus start it",
        "restart": "after an upgrade; tasks go on",
        "stop": "export every task, and end it",
    },
    "completions": {
        "bash": "in ~/.bashrc: source <(agentguard completions bash)",
        "zsh": "in ~/.zshrc, after compinit: source <(agentguard completions zsh)",
        "fish": "in config.fish: agentguard completions fish | source",
    },
}


def section(command: str) -> str:
    """Return the examples section of a command's help, or "" if it has none."""
    lines = {f"agentguard {command} {words}": what for words, what in EXAMPLES.get(command, {}).items()}
    width = max(map(len, lines), default=0)
    return "\nexamples:\n" * bool(lines) + "".join(f"  {line:{width}}  {what}\n" for line, what in lines.items())
