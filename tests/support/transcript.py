"""Runs agentguard's commands as a script would, and notes each one's exit status and the types in its JSON."""

import contextlib
import json
import shlex

from support.interface import differences
from support.servers import Server, hello
from support.user import write

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_PROFILES = "standard readonly hardened critical claude codex gemini opencode aider copilot"
_FETCH = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"


def fetch(url):
    return shlex.join(["python3", "-c", _FETCH, url])


def json_types(value):
    """Map the path of each value to its types, as in {".held[]": "string"}. An array's members share a path."""
    found = {}

    def visit(one, path):
        found.setdefault(path or ".", set()).add(_TYPES.get(type(one), "null"))
        if isinstance(one, dict):
            for key, member in one.items():
                visit(member, f"{path}.{key}")
        elif isinstance(one, list):
            for member in one:
                visit(member, f"{path}[]")

    visit(value, "")
    return {path: " ".join(sorted(names)) for path, names in found.items()}


def _type_differences(released, now):
    """List the keys that are gone or of another type. A null may have been given a value."""
    found = []
    for path, names in released.items():
        if path not in now:
            # Whether a list of texts, such as the notices, is empty depends on the machine.
            found += [] if path.endswith("[]") and names == "string" else [f"{path} is gone"]
        elif names != "null" and (set(names.split()) - {"null"}).isdisjoint(now[path].split()):
            found.append(f"{path} was {names} and is {now[path]}")
    return found


class Transcript:
    def __init__(self, user):
        self.user = user
        self.statuses, self.json = {}, {}

    def __call__(self, line, when="", **values):
        """Run a command line. `when` tells it from the same line in another state."""
        label = f"{line}  # {when}" if when else line
        assert label not in self.statuses
        done = self.user.ag(*shlex.split(line.format(**values)), status=None)
        self.statuses[label] = done.returncode
        if "--json" in line and done.stdout:
            self.json[label] = json_types(_parse(line, done.stdout))

    def result(self):
        return {"statuses": self.statuses, "json": self.json}


def _parse(line, output):
    if line.startswith("audit show"):
        records = list(map(json.loads, output.splitlines()))
        return {one["event"]: [other for other in records if other["event"] == one["event"]] for one in records}
    return json.loads(output)


def _review(user, run):
    work = f"echo 1 > work; echo x > .envrc; echo y > Makefile; {fetch('http://other.example.test/')}; exit 3"
    run("run --name t --timeout 10m --memory 1G --pids 200 --cpus 2 --disk 1G -- sh -c {work}", work=shlex.quote(work))
    for line in ("ls", "show t", "show absent", "alerts", "alerts t", "approvals", "stop t", "gc --dry-run"):
        run(f"{line} --json")
    for line in ("logs t", "logs -f t", "diff t", "diff --stat --color never --no-pager t", "attach t", "rm t"):
        run(line)
    run("checkpoints t --take -m first --json")
    run("resume t -- sh -c 'echo 2 > work'")
    run("checkpoints t --take --json")
    for line in ("checkpoints t", "rewind t 1", "rewind t --undo", "rewind t 99"):
        run(f"{line} --json")
    run("checkpoints t 2 --since 0")
    run("fork t 1 --name fork -- true")
    run("show fork --json")
    run("release t .envrc", "not answered with yes")
    run("release --yes t .envrc")
    user.commit({"later": "x"})
    run("sync t --json")
    run("open t")
    run("merge t --json")
    for name, how in (("squashed", "merge --squash"), ("applied", "apply")):
        run(f"run --name {name} -- touch {name}")
        run(f"{how} {name} --json")
    run("run --name dirty --dirty -- true")
    user.commit({"work": "the user's"})
    run("merge fork", "a conflict")
    run("rm --force fork applied")
    for line in ("audit show t", "audit verify", "audit verify t", "audit rm applied", "gc"):
        run(f"{line} --json")
    with next(user.data.glob("audit/**/fork*")).open("a") as log:
        log.write("damage\n")
    run("audit verify fork --json", "a damaged log")


def _running(user, run, server):
    user.defaults(f'[network]\npresets = []\nresolve = {{ "api.example.test:80" = "{server.address}" }}\n')
    run("run -d --name live -- sleep 600")
    run("run --name live -- true", "the name is taken")
    run("exec -e A=7 --cwd src live -- sh -c 'exit $A'")
    run("exec --timeout 1s live -- sleep 600")
    run("publish live 0:8000 --json")
    run("publish --remove live 8000 --json")
    run("show live --json")
    run("daemon status --json")
    for line, host in (("approve --scope task", "api.example.test"), ("deny", "other.example.test")):
        asking = user.start("exec", "live", "--", "sh", "-c", fetch(f"http://{host}/"))
        question = user.asked()
        run("approvals --json", host)
        run(line + " {id} --json", id=question["id"])
        asking.communicate()
    run("approve absent")
    run("stop live --json")
    run("audit show live --json")
    user.defaults()


def _statuses(user, run):
    for command in ("true", "sh -c 'kill -TERM $$'", "no-such-program", "./README"):
        run(f"run --rm -- {command}")
    run("run --rm --timeout 1s -- sleep 600")
    run("run --rm --from HEAD~1 --allow a.example.test --preset github --backend jail --detach-key none -- true")
    for line in ("--version", "run", "run --no-such-flag true", "no-such-command", "login claude --remove"):
        run(line)
    for shell in ("bash", "zsh", "fish"):
        run(f"completions {shell}")


def _policy(user, run):
    for name in _PROFILES.split():
        run(f"policy show --profile {name}")
    for line in ("show", "check", "explain -X POST https://a.example.test/", "explain .envrc"):
        run(f"policy {line} --json")
    write(user.repo / ".agentguard.toml", 'network.allow = ["a.example.test"]')
    run("trust", "not answered with yes")
    run("trust --yes")
    user.config("no_such_key = 1")
    run("policy check", "an unknown key")
    user.config("")


def record(user):
    run = Transcript(user)
    run("daemon status --json", "no daemon")
    run("daemon start --json")
    user.config("checkpoints.auto = false")
    _review(user, run)
    with contextlib.closing(Server(hello)) as server:
        _running(user, run, server)
    _statuses(user, run)
    _policy(user, run)
    run("doctor --json")
    run("doctor --self-test --backend jail --json")
    run("image ls --json")
    run("daemon stop --json")
    return run.result()


def record_images(user, kernel):
    """Do the same for the commands that need a guest's kernel."""
    run = Transcript(user)
    source = user.place / "root"
    for name in ("git", "sh"):
        write(source / "usr/bin" / name, name, 0o755)
    run("image build --name small --from {source} --kernel {kernel} --json", source=source, kernel=kernel)
    run("image ls --json")
    run("image rm --name small --json")
    return run.result()


def differences_from(released, now):
    found = differences(released["statuses"], now["statuses"], "the status of ")
    for label, types in released["json"].items():
        found += [f"{label}: {line}" for line in _type_differences(types, now["json"].get(label, {}))]
    return found
