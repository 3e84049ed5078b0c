"""What the host would run is absent from every commit of the branch."""

import random

import pytest

from agentguard.errors import Failure
from agentguard.workspace import gate, patterns, trees
from agentguard.workspace.git import Git


def touched(user):
    """Every path that any commit of the branch changes."""
    return set(user.git("log", "-m", "--format=", "--name-only", "--no-renames", "main..agentguard/t").split())


def test_a_protected_path_is_held_from_every_commit_and_the_rest_goes_through(user):
    done = user.ag(
        "run",
        "--name=t",
        "sh",
        "-ec",
        "mkdir .husky; echo evil > .husky/pre-commit; touch a; git add -A; git commit -qm one;"
        "git rev-parse HEAD:.husky/pre-commit;"
        "git rm -qr .husky; touch b; git add -A; git commit -qm two;"
        "mkdir -p x/y/.VSCode; touch x/y/.VSCode/tasks.json c",
    )
    assert touched(user) == {"a", "b", "c"}
    assert user.git("log", "--format=%s", "main..agentguard/t").split("\n")[1:] == ["two", "one"]
    assert user.show("t")["held"] == [".husky/pre-commit", "x/y/.VSCode/tasks.json"]
    assert ".husky/pre-commit: git hook managers run it" in done.stderr
    user.git("cat-file", "-e", done.stdout.strip(), status=1)  # not even as a loose object


@pytest.mark.parametrize(
    ("script", "held"),
    [
        ("echo evil >> sub/.envrc", ["sub/.envrc"]),
        ("chmod +x sub/.envrc", ["sub/.envrc"]),
        ("rm sub/.envrc", ["sub/.envrc"]),
        ("ln -sf ../README sub/.envrc", ["sub/.envrc"]),
        ("git mv README .mcp.json; git checkout main README", [".mcp.json"]),
        ("rm -r sub; echo file > sub", ["sub", "sub/.envrc"]),
        ("rm sub/.envrc; mkdir sub/.envrc; touch sub/.envrc/x", ["sub/.envrc", "sub/.envrc/x"]),
        ("ln -s src .github", [".github"]),
        ("ln -s /etc/passwd out; ln -s ../../x src/out; ln -s src/../.. far", ["far", "out", "src/out"]),
        ("ln -s .git/hooks in; ln -s ../sub/.envrc src/in", ["in", "src/in"]),
        ("echo evil > tools/settings/tasks.json", ["tools/settings/tasks.json"]),
        (
            "mkdir -p bare/objects bare/refs; cd bare; touch HEAD config objects/x refs/x",
            ["bare/HEAD", "bare/config", "bare/objects/x", "bare/refs/x"],
        ),
        ("mkdir -p deploy/prod; touch deploy/prod/x", ["deploy/prod/x"]),
        ("touch team.inc", ["team.inc"]),
        ("echo evil > tools/pre-push", ["tools/pre-push"]),
    ],
)
def test_each_way_of_planting_is_held(user, script, held):
    (user.repo / ".vscode").symlink_to("tools/settings")
    (user.repo / ".git/hooks/pre-push").symlink_to("../../tools/pre-push")
    user.git("config", "include.path", "../team.inc")
    user.commit({"sub/.envrc": "fine", "tools/settings/tasks.json": "{}"})
    user.config('filesystem.protect = ["deploy/**"]')
    assert user.task(f"touch ok; ln -s ../README src/fine; {script}")["held"] == held
    assert touched(user) == {"ok", "src/fine"}
    user.git("fsck", "--strict")


@pytest.mark.parametrize(
    "move", ["git reset -q --hard stranger", "git merge -q --no-ff stranger", "git reset -q --hard HEAD~"]
)
def test_moving_to_an_existing_commit_does_not_pass(user, move):
    user.commit({".envrc": "old and bad"})
    user.commit({".envrc": "fine"})
    user.git("switch", "-c", "stranger")
    user.commit({".envrc": "evil", "theirs": ""})
    user.git("switch", "main")
    assert user.task(move)["held"] == [".envrc"]
    assert user.git("show", "agentguard/t:.envrc") == "fine"


@pytest.mark.parametrize("how", ["merge --no-edit", "rebase"])
def test_catching_up_with_the_upstream_holds_nothing(user, how):
    user.git("clone", ".", "../clone")
    user.commit({".github/workflows/ci.yml": "the team's"})
    user.repo = user.home / "clone"
    user.git("fetch")
    tip = user.inside(f"touch a; git add a; git commit -qm a; git {how} -q origin/main; git rev-parse HEAD", "--name=t")
    assert (user.show("t")["held"], user.git("rev-parse", "agentguard/t")) == ([], tip)


@pytest.mark.parametrize(
    ("path", "protected"),
    [
        ("a/.ENVRC", True),
        (".en\u200cvrc", True),
        (".github/workflows/a/b.yml", True),
        ("pkg/.claude/settings.local.json", True),
        ("x\n/.envrc", True),
        ("my.envrc", False),
        (".env.example", False),
        (".github/CODEOWNERS", False),
        (".claude/notes.md", False),
        ("only/*.txt", True),
        ("only/a.txt", False),
        ("deep/only/*.txt", False),
    ],
)
def test_patterns(path, protected):
    rules = patterns.Protected([*patterns.built_in(), patterns.Rule(patterns.literal("only/*.txt"), "named")])
    assert bool(rules.reason(path)) == protected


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
        verdict = gate.vet(store, tip, base, None, [])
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
    with pytest.raises(Failure, match="more than 10000 paths"):
        gate.vet(store, tip, user.git("rev-parse", "HEAD"), None, [])
