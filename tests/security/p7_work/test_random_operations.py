"""A seeded, stateful property test of a user's day, with kills, and with the user committing and rewriting meanwhile.

Every line that anybody writes is a unique token. Two properties are checked after each step:

- No command of agentguard's, whole or killed, takes away the last copy of a task's token.
- The user's branch and files gain a token only by a merge or apply, and only one that `diff` has just shown.

STATEFUL_RUNS and STATEFUL_STEPS make it longer.
"""

import contextlib
import itertools
import json
import os
import random
import re
import signal
import time

import pytest

from support.user import wait_for

RUNS = int(os.environ.get("STATEFUL_RUNS", "8"))
STEPS = int(os.environ.get("STATEFUL_STEPS", "45"))
TOKEN = re.compile(r"(?:agent|held|branch|main)-\d+\b|<<<<<<<")
COMMIT = "git add -A; git commit -qm step{n}"
# None of these destroys anything, though some stop halfway.
AGENT = (
    "echo agent-{n} > a{n}; " + COMMIT,
    "echo agent-{n} > a{n}; " + COMMIT,
    "echo agent-{n} > a{n}",
    "echo agent-{n} >> shared; " + COMMIT,
    "echo held-{n} >> .envrc",
    "echo agent-{n} > a{n}; git add -A; git commit -q --amend --no-edit",
    "git rebase -q main",
    "git merge -q --no-edit main",
    "true",
)
DESTRUCTIVE_AGENT = (
    "git clean -qfd; git checkout -q .",
    "git rebase --abort || git merge --abort",
    "git rebase --abort || git merge --abort",
    "git reset -q --hard HEAD~",
    "echo agent-{n} > a{n}; git stash -qu",
)
USER = (
    "echo main-{n} > m{n}; " + COMMIT,
    "echo main-{n} > m{n}; " + COMMIT,
    "echo main-{n} >> shared; " + COMMIT,
)
REWRITES = (
    "git rm -q $(git ls-files 'm*' | tail -n1); git commit -q --amend --allow-empty -m clean{n}",
    "git reset -q --hard HEAD~",
    "git rm -q $(git ls-files 'm*' | head -n1); git reset -q $(git commit-tree -m root{n} $(git write-tree))",
)
# Steps drawn one at a time seldom meet in a dangerous order, so each of these runs on one task, with others in between.
SEQUENCES = (
    ("user", "run", "rewrite", "merge"),
    ("user", "sync", "catch up", "rewrite", "merge", "rm"),
    ("uncommitted", "checkpoint", "clean", "uncommitted", "merge", "gc", "rm"),
    ("uncommitted", "rewind", "resume", "rm"),
    ("on the branch", "sync", "resume", "merge"),
    ("resume", "release", "merge", "gc"),
)
OTHER_STEPS = (
    "resume",
    "resume",
    "destroy",
    "user",
    "rewrite",
    "sync",
    "open",
    "on the branch",
    "rewind",
    "merge",
    "rm",
)
USER_ON_THE_BRANCH = (
    "echo branch-{n} > b{n}; " + COMMIT,
    "echo branch-{n} >> shared; " + COMMIT,
    "echo branch-{n} > b{n}; git add -A; git commit -q --amend --no-edit",
    "echo branch-{n} > b{n}",
)


class Day:
    def __init__(self, user, seed):
        self.user, self.random, self.numbers, self.log = user, random.Random(seed), itertools.count(), []
        self.released = False
        self.pending, self.name = [], None
        user.config("checkpoints.auto = false")
        user.commit({"shared": "", "m": "main-0\n"})
        next(self.numbers)

    def tokens(self, script, **options):
        return set(TOKEN.findall(self.user.call("sh", "-c", script, status=None, **options).stdout))

    def in_checkout(self):
        return self.tokens("git grep -h '' HEAD; grep -rh '' . --exclude-dir=.git")

    def in_history(self):
        return self.tokens("git log -m --patch --format=")

    def everywhere(self):
        """Find the tasks' tokens that the user could still get at. No reflog counts."""
        data, names = self.user.data, self.names()
        script = [f"git log --all -m --patch --format=; grep -rh '' . {data}/open --exclude-dir=.git"]
        for directory in (path for path in data.glob("tasks/*") if path.name.partition(".")[0] in names):
            worktree = directory / "sandbox/worktree"
            git = f"GIT_ALTERNATE_OBJECT_DIRECTORIES={directory}/history/objects git -C {worktree}"
            script.append(f"grep -rh '' {worktree} --exclude-dir=.git")
            script.append(f"{git} grep -h '' $({git} rev-parse -q --verify refs/stash^3) HEAD")
            script.append(f"{git} grep -h '' $({git} rev-parse --branches='agentguard/*' --branches='before-*')")
            with contextlib.suppress(FileNotFoundError):
                listed = json.loads((directory / "checkpoints/index.json").read_text())["checkpoints"]
                tips = " ".join(one["tip"] for one in listed if one["kept"])
                objects = f"GIT_ALTERNATE_OBJECT_DIRECTORIES={directory}/checkpoints/objects"
                script.append(f"{objects} git --git-dir={directory}/history grep -h '' {tips}")
        return {token for token in self.tokens(";".join(script)) if token.startswith(("agent", "held", "branch"))}

    def names(self):
        def settled():
            tasks = self.user.tasks()
            return all(task["state"] in ("finished", "failed") for task in tasks) and [tasks]

        return [task["name"] for task in wait_for(settled, 120)[0]]

    def command(self, *args, may_be_killed=True):
        victim = self.random.choice([None] * 6 + ["daemon", "daemon", "client"]) if may_be_killed else None
        moment, daemon = self.random.uniform(0.04, 0.4), self.user.daemon_pid() if victim else None
        with self.user.start(*args) as client:
            if victim:
                time.sleep(moment)
                os.kill(daemon if victim == "daemon" else client.pid, signal.SIGKILL)
            errors = client.communicate()[1].decode()
        self.log.append(f"agentguard {' '.join(args)} -> {client.returncode}, killed: {victim}\n    {errors.strip()}")
        assert "Traceback" not in errors and "internal error" not in errors
        return bool(victim)

    def script(self, choices):
        return self.random.choice(choices).format(n=next(self.numbers))

    def act(self, choices, **options):
        """Do something as the user, with plain git."""
        self.log.append(f"user{' on the branch' * bool(options)}: {(script := self.script(choices))}")
        self.user.call("sh", "-ec", script, status=None, **options)

    def step(self):
        names = self.names()
        while not self.pending:
            self.pending = [kind for sequence in self.random.sample(SEQUENCES, len(SEQUENCES)) for kind in sequence]
        if self.name not in names:
            self.name = self.random.choice(names) if names else None
        name, kind = self.name, "run"
        if name:
            kind = self.random.choice(OTHER_STEPS) if self.random.random() < 0.25 else self.pending.pop(0)
        if kind in ("user", "rewrite"):
            self.act(USER if kind == "user" else REWRITES)
        elif kind == "on the branch":
            if (done := self.user.ag("open", name, status=None)).returncode == 0:
                self.act(USER_ON_THE_BRANCH, cwd=done.stdout.strip())
        elif kind in ("destroy", "clean"):
            choices = DESTRUCTIVE_AGENT if kind == "destroy" else DESTRUCTIVE_AGENT[:1]
            self.command("resume", name, "--", "sh", "-ec", self.script(choices))
        else:
            copies, checkout, history = self.everywhere(), self.in_checkout(), self.in_history()
            shown = self.merge(name) if kind == "merge" else self.other(kind, name)
            assert copies <= self.everywhere()
            gained = self.in_checkout() - checkout
            assert gained <= shown
            assert self.released or not any(token.startswith("held") for token in gained)
            assert {token for token in self.in_history() - history if token.startswith("main")} <= shown
            if kind == "merge":
                self.user.call("sh", "-c", "git add -A; git commit -qm applied", status=None)

    def merge(self, name):
        """Return the tokens that may land: those that `diff` shows, and what the user has committed on the branch."""
        diff = self.user.ag("diff", name, status=None).stdout
        shown = set(TOKEN.findall("\n".join(line for line in diff.split("\n") if line.startswith("+"))))
        own = {token for token in self.tokens(f"git grep -h '' agentguard/{name}") if token.startswith("branch")}
        take = self.random.choice([["merge"], ["merge"], ["merge", "--squash"], ["apply"]])
        if self.command(*take, name):
            self.command(*take, name, may_be_killed=False)
        return shown | own

    def other(self, kind, name):
        if kind == "run":
            self.name = f"t{next(self.numbers)}"
            self.command("run", f"--name={self.name}", "sh", "-ec", self.script(AGENT[:6]))
        elif choices := {"resume": AGENT, "uncommitted": AGENT[2:3], "catch up": AGENT[6:8]}.get(kind):
            self.command("resume", name, "--", "sh", "-ec", self.script(choices))
        elif kind == "checkpoint":
            self.command("checkpoints", name, "--take")
        elif kind == "rewind":
            numbers = [str(one["number"]) for one in json.loads(self.user.ag("checkpoints", name, "--json").stdout)]
            self.command("rewind", name, self.random.choice([*numbers, "--undo"]))
        elif kind == "release":
            self.released |= bool(self.user.show(name)["held"])
            self.command("release", "--yes", name, ".envrc")
        else:
            self.command(kind, *[name] * (kind != "gc"))
        return set()


@pytest.mark.slow
@pytest.mark.timeout(60 + 20 * STEPS)
@pytest.mark.parametrize("seed", range(1, RUNS + 1))
def test_no_only_copy_is_deleted_and_the_users_branch_gains_only_what_diff_showed(user, seed):
    day = Day(user, seed)
    try:
        for _ in range(STEPS):
            day.step()
    finally:
        print("\n".join(day.log))
    user.git("fsck", "--strict")
