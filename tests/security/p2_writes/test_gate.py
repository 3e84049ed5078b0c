"""What the host would run is absent from every commit of the branch."""

import pytest

from support.user import write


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
@pytest.mark.sample(8)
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
@pytest.mark.sample(1)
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


def test_a_new_file_that_the_user_ignores_is_held_since_a_merge_would_overwrite_theirs(user):
    user.commit({".gitignore": "*.local\ndata/*.csv\nlinked\n", "tracked.local": "1"})
    write(user.repo / "settings.local", "the user's own")
    write(user.repo / "data/big.csv", "the user's own")
    (user.repo / "linked").symlink_to("src")
    task = user.task("mkdir linked; echo 2 | tee settings.local tracked.local data linked/x ':(x)ok'; git add -f .")
    assert task["held"] == ["data", "linked/x", "settings.local"]
    user.git("merge", "agentguard/t")
    assert user.sh("cat settings.local tracked.local data/big.csv") == "the user's own2\nthe user's own"
    # Released, it does what the gate said that it would.
    user.ag("release", "--yes", "t", "settings.local")
    user.git("merge", "--no-edit", "agentguard/t")
    assert user.sh("cat settings.local") == "2"


def test_what_runs_at_build_time_or_looks_like_a_secret_is_flagged_and_not_held(user):
    old = "AKIA" + "A" * 16
    user.commit({"known": old})
    task = user.task(
        f"echo more >> known; echo ghp_{'a' * 36} > new;"
        "touch package.json uv.lock src/AGENTS.md tool plain; chmod +x tool"
    )
    assert task["held"] == []
    assert task["flagged"] == {
        "new": "it seems to hold an access token",
        "package.json": "it runs at install or build time",
        "src/AGENTS.md": "it steers the next agent",
        "tool": "it is a new executable",
        "uv.lock": "a lock file decides where dependencies come from",
    }
    assert set(task["flagged"]) < user.files_on("agentguard/t")


def test_a_profile_keeps_its_agents_own_records_out_of_the_export(user):
    script = "mkdir .claude; touch .claude/settings.local.json work"
    assert user.task(script, name="plain")["held"] == [".claude/settings.local.json"]
    assert user.task(script, "--profile=claude", env={"ANTHROPIC_API_KEY": "made-up-key"})["held"] == []


def test_a_huge_link_is_held_and_a_huge_commit_refused(user):
    link = "git update-index --add --cacheinfo 120000,$(yes a | head -c 100000 | git hash-object -w --stdin),link"
    assert user.task(f"{link}; git commit -qm link")["held"] == ["link"]
    script = "yes a | head -c 9000000 | git commit -q --allow-empty -F -"
    assert "more than 8 MiB" in user.ag("run", "sh", "-c", script, status=125).stderr


@pytest.mark.parametrize(
    ("script", "held"),
    [
        ("git merge -q -X ours main", [".husky/pre-commit"]),
        ("git merge -q -s ours main", [".agentguard.toml", ".husky/pre-commit"]),
        ("git merge -q -X theirs main; git checkout -q main~ .husky; git commit -qm back", [".husky/pre-commit"]),
    ],
)
@pytest.mark.sample(1)
def test_a_task_cannot_undo_the_users_newer_protected_files(user, script, held):
    user.commit({".husky/pre-commit": "old"})
    user.task("echo theirs > .husky/pre-commit; touch work; git add .; git commit -qm work")
    user.commit({".husky/pre-commit": "fixed", ".agentguard.toml": "network.deny = ['a.test']"})
    user.ag("sync", "t")
    user.ag("resume", "t", "--", "sh", "-ec", script)
    assert (user.show("t")["held"], touched(user) - {".agentguard.toml", ".husky/pre-commit"}) == (held, {"work"})
    assert user.git("log", "--format=%H", "-G", "old|theirs", "main..agentguard/t") == ""
    user.ag("merge", "t")
    assert user.sh("cat .husky/pre-commit; test -e .agentguard.toml -a -e work") == "fixed"


def test_catching_up_with_main_from_a_feature_branch_holds_nothing_and_counts_only_the_work(user):
    user.git("branch", "feature")
    user.commit({".github/workflows/ci.yml": "main's"})
    user.git("switch", "feature")
    user.commit({".envrc": "the feature's"})
    tip = user.inside(
        "git merge -q --no-edit main; touch a; git add a; git commit -qm a; git rev-parse HEAD", "--name=t"
    )
    task = user.show("t")
    assert (task["held"], task["tip"], task["commits"], task["files_changed"]) == ([], tip, 2, 1)
    user.ag("merge", "t")


def test_amending_a_base_that_changed_a_protected_path_holds_nothing(user):
    user.commit({".envrc": "the user's"})
    assert user.task("touch a; git add a; git commit -q --amend -m amended")["held"] == []


def test_hooks_and_includes_are_protected_from_a_linked_worktree_too(user):
    (user.repo / ".git/hooks/pre-push").symlink_to("../../scripts/pre-push")
    user.git("config", "include.path", "../team.inc")
    user.git("worktree", "add", "-b", "side", "../linked")
    task = user.task("mkdir scripts; touch scripts/pre-push team.inc", cwd=user.home / "linked")
    assert task["held"] == ["scripts/pre-push", "team.inc"]


def test_the_target_of_an_untracked_or_a_released_link_is_protected(user):
    (user.repo / ".envrc").symlink_to("env.sh")
    assert user.task("touch env.sh; ln -s hooks .husky")["held"] == [".husky", "env.sh"]
    user.ag("release", "--yes", "t", ".husky")
    user.ag("resume", "t", "--", "sh", "-c", "mkdir hooks; touch hooks/pre-commit")
    assert user.show("t")["held"] == ["env.sh", "hooks/pre-commit"]
