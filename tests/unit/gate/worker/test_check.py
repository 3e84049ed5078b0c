"""Check a task's commits, and revert what is protected in each."""

import random

import pytest

from agentguard.errors import AgentGuardError
from agentguard.gate import recheck
from agentguard.gate.rules import GateRules
from agentguard.gate.worker import check, trees
from agentguard.git.command import Git


@pytest.fixture
def store(user):
    return Git("git", str(user.repo), user.env).own(str(user.repo / ".git"))


def test_random_histories(user, store):
    plain, guarded = ["a", "b/c", "b/d/e", "f"], [".envrc", "b/.vscode/x", "b/d/.Husky/y"]
    base = user.commit({"a": "0", "b/.vscode/x": "0"})

    def files(commit):
        return dict(reversed(row.split("\t")) for row in user.git("ls-tree", "-r", commit).splitlines())

    def split(commit):
        found = files(commit)
        return {path: found.pop(path) for path in guarded if path in found}, found

    for seed in range(25):
        generator = random.Random(seed)
        names = plain + guarded * (seed % 3 > 0)
        script = ""
        for number in range(1, 8):
            parents = generator.sample(
                [base, *(f":{n}" for n in range(1, number))], min(number, generator.choice([1, 1, 2]))
            )
            script += f"commit refs/tmp/{seed}\nmark :{number}\ncommitter A <a@b> {number} +0000\ndata 1\n{number}\n"
            script += "".join(f"{word} {parent}\n" for word, parent in zip(("from", "merge"), parents, strict=False))
            for name in generator.sample(names, 2):
                script += generator.choice(
                    [f"D {name}\n", *(f"M {mode} inline {name}\ndata 1\n{number}\n" for mode in (644, 755))]
                )
        user.git("fast-import", "--quiet", "--force", input=script)
        tip = user.git("rev-parse", f"refs/tmp/{seed}")
        verdict = check.check_commits(store, tip, GateRules(base), check.Checkout())
        recheck.check_commits(store, verdict.tip, GateRules(base), lambda: None)
        if verdict.held:
            with pytest.raises(AgentGuardError, match=r"worker let .* through"):
                recheck.check_commits(store, tip, GateRules(base), lambda: None)
        theirs, ours = (
            dict(map(str.split, user.git("log", "--format=%s %H", f"{base}..{end}").splitlines()))
            for end in (tip, verdict.tip)
        )
        assert theirs.keys() == ours.keys()
        changed = set()
        for number, commit in theirs.items():
            wanted, rest = split(commit)
            assert split(ours[number]) == (split(base)[0], rest), seed
            changed |= {path for path, _ in wanted.items() ^ split(base)[0].items()}
        assert set(verdict.held) == changed
        assert (verdict.tip == tip) == (not changed)


def test_a_tree_that_stands_for_billions_of_paths_is_refused(user, store, monkeypatch):
    monkeypatch.setattr(trees, "MAX_VISITS", 10_000)
    entry = f"100644 blob {user.git('rev-parse', 'HEAD:README')}"
    for _ in range(10):
        entry = "040000 tree " + user.git("mktree", input="".join(f"{entry}\t{n}\n" for n in range(10)))
    tip = user.git("commit-tree", "-p", "HEAD", "-m", "bomb", entry.split()[2])
    with pytest.raises(AgentGuardError, match="more than 10000 paths"):
        check.check_commits(store, tip, GateRules(user.git("rev-parse", "HEAD")), check.Checkout())


def test_an_action_is_held_however_its_key_is_written(user, store):
    starts = ("", "\ufeff", "name: a\r", "name: a\x85", "name: a\u2028", "? !!str\n  ")
    actions = {f"{number}/action.yml": f"{start}runs: {{}}" for number, start in enumerate(starts)}
    actions["alias/action.yml"] = "name: &key runs\n*key : {}"
    base = user.git("rev-parse", "HEAD")
    tip = user.commit({**actions, "locale/action.yml": "\ufefftitle: it runs\r\n"})
    assert list(check.check_commits(store, tip, GateRules(base), check.Checkout()).held) == list(actions)


def test_a_bom_neither_hides_a_change_to_a_gitignore_nor_counts_as_one(user, store):
    base = user.commit({"a/.gitignore": "*.log\n", "b/.gitignore": "*.log\n"})
    tip = user.commit({"a/.gitignore": "\ufeff*.log\r\n", "b/.gitignore": "\ufeff!.env\n*.log\n"})
    flagged = check.check_commits(store, tip, GateRules(base), check.Checkout()).flagged
    assert list(flagged) == ["b/.gitignore"]
    assert "no longer ignore .env," in flagged["b/.gitignore"]
