"""`diff`, `release`, `merge`, `apply` and `open`."""

import json
import re
from pathlib import Path

import pytest

from support.checkouts import TAKES, each_way, refused
from support.requirements import needs_git
from support.user import need, write

LINES = "".join(f"line {number}\n" for number in range(30))


def test_diff_puts_held_and_flagged_files_first_and_hides_nothing(user):
    user.task(r"printf 'x\033[2J\r\342\200\256\377\n' > a; mkdir z; echo evil > z/.envrc; echo {} > package.json")
    text = user.ag("diff", "t").stdout
    assert text.startswith("# held: z/.envrc: a shell")
    assert "# flagged: package.json: it runs" in text
    assert [line.split()[-1] for line in text.splitlines() if line.startswith("diff")] == [
        "b/z/.envrc",
        "b/package.json",
        "b/a",
    ]
    assert "+evil\n" in text
    assert r"+x\x1b[2J\r\u202e\xff" + "\n" in text
    stat = user.ag("diff", "t", "--stat").stdout.splitlines()[3:]
    assert [line.split()[0] for line in stat] == ["z/.envrc", "package.json", "a", "3"]
    assert "\x1b[32m+evil" in user.ag("diff", "t", "--color=always").stdout


def test_diff_is_paged_and_coloured_on_a_terminal(user, terminal):
    user.task("echo new > README")
    window = terminal()
    window.type("PAGER='sed s/^/paged:/' agentguard diff t")
    window.expect("paged:+new")
    assert "\x1b[31m-hello" in window.screen("-e")


def test_diff_while_it_runs_disturbs_nothing(user):
    user.config("checkpoints.auto = false\nfilesystem.live_branch = false")
    look = "git status --porcelain; ls -A /tmp .git; git count-objects"
    user.background(
        f"git commit -q --allow-empty -m one; echo live > a; touch .envrc; mkfifo pipe; ({look}) > ~/before;"
        f"trap '({look}) | cmp - ~/before; exit 0' TERM; echo ready; sleep 600 & wait"
    )
    text = user.ag("diff", "t").stdout
    assert "# held: .envrc" in text
    assert "+live" in text
    assert user.branches() == []
    assert json.loads(user.ag("stop", "t", "--json").stdout)["exit_code"] == 0


def test_a_task_without_changes_says_so(user):
    user.task("true")
    assert (user.ag("diff", "t").stdout, user.ag("diff", "t").stderr) == ("", "agentguard: t has changed nothing.\n")
    for command in ("merge", "apply", "open"):
        assert "changed nothing" in refused(user, command, "t")


def test_release_shows_the_change_and_asks(user):
    tip = user.inside(r"printf 'run\0me\n' > .envrc; git add .; git commit -qm one; git rev-parse HEAD", "--name=t")
    for answer in ("n\n", ""):
        done = user.ag("release", "t", ".envrc", input=answer, status=1)
        assert r"+run\x00me" in done.stdout
    assert ".envrc" not in user.files_on("agentguard/t")
    user.ag("release", "t", ".envrc", input="y\n")
    assert (user.git("rev-parse", "agentguard/t"), user.show("t")["held"]) == (tip, [])
    assert "is not held" in user.ag("release", "t", ".envrc", "--yes", status=125).stderr


def test_release_lets_exactly_that_content_through(user):
    user.task("mkdir .vscode; echo 1 | tee .vscode/a .envrc; git add .; git commit -qm one; echo 2 > .vscode/a")
    user.ag("release", "--yes", "t", "../.vscode", cwd=user.repo / "src")
    assert user.show("t")["held"] == [".envrc"]
    assert (
        user.git("log", "-p", "--format=", "agentguard/t", "--", ".vscode/a", ".envrc").count("\n+") == 2
    )  # `+++` and `+2`
    user.ag("resume", "t", "--", "sh", "-c", "echo 3 > .vscode/a")
    assert user.show("t")["held"] == [".envrc", ".vscode/a"]
    assert user.git("show", "agentguard/t:.vscode/a") == "2"
    user.ag("merge", "t")
    assert user.sh("cat .vscode/a; test ! -e .envrc") == "2"


def test_a_yes_does_not_cover_what_changed_while_the_question_stood(user):
    user.task("echo 1 > .envrc")
    with user.start("release", "t", ".envrc") as client:
        assert b"[y/N]" in client.stderr.read1()
        user.ag("resume", "t", "--", "sh", "-c", "echo 2 > .envrc")
        assert b"has changed since" in client.communicate(b"y\n")[1]
    assert ".envrc" not in user.files_on("agentguard/t")


def test_a_deletion_can_be_released(user):
    user.commit({".envrc": "old"})
    user.task("rm .envrc")
    user.ag("release", "--yes", "t", ".envrc")
    user.ag("merge", "t")
    assert not (user.repo / ".envrc").exists()


def test_merge_goes_forward_when_it_can(user):
    task = user.task("touch work")
    assert "1 file changed" in user.ag("merge", "t").stderr
    assert user.git("rev-parse", "main") == task["tip"]
    assert "already" in user.ag("merge", "t").stderr


@each_way
@pytest.mark.sample(1)
def test_the_work_joins_newer_commits_and_unrelated_edits_stay(user, take):
    user.commit({"shared": LINES})
    user.task("sed -i '1s/.*/theirs/' shared; git commit -qam one; git mv src lib; touch .envrc")
    head = user.commit({"shared": LINES + "ours\n"})
    write(user.repo / "README", "staged")
    user.git("add", "README")
    write(user.repo / "notes", "untracked")
    user.ag(*take, "t")
    assert (
        user.sh("head -n1 shared; tail -n1 shared; cat lib/app.py README notes")
        == "theirs\nours\nprint('app')\nstageduntracked"
    )
    assert not (user.repo / "src").exists()
    assert not (user.repo / ".envrc").exists()
    assert user.git("diff", "--cached", "--name-only") == "README"
    expected = {"merge": [head, user.show("t")["tip"]], "--squash": [head]}.get(take[-1])
    assert (
        user.git("log", "-1", "--format=%P").split() == expected if expected else user.git("rev-parse", "HEAD") == head
    )
    user.git("fsck", "--full")


@each_way
@pytest.mark.sample(1)
def test_a_conflict_changes_nothing_and_names_the_files(user, take):
    user.task("echo theirs > README; touch new")
    user.commit({"README": "ours"})
    assert "conflicts with your checkout in: README." in refused(user, *take, "t")


@each_way
@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ("echo mine >> shared", "shared"),
        ("rm shared", "shared"),
        ("mkdir d; echo mine > d/new", "d/new"),
        ("echo mine > d", "d"),
    ],
)
@pytest.mark.sample(2)
def test_local_edits_in_the_way_change_nothing_and_are_named(user, take, edit, named):
    user.commit({"shared": LINES})
    user.task("sed -i '1s/.*/theirs/' shared; mkdir d; echo theirs > d/new")
    user.sh(edit)
    assert f"in the way: {named}" in refused(user, *take, "t")


@each_way
@pytest.mark.sample(1)
def test_a_file_that_the_user_has_ignored_since_is_not_overwritten(user, take):
    user.task("echo theirs > notes")
    user.sh("echo mine > notes; echo notes > .git/info/exclude")
    assert "notes" in refused(user, *take, "t")


@each_way
@pytest.mark.sample(1)
def test_a_rename_of_the_users_cannot_carry_an_edit_into_a_hook(user, take):
    user.commit({"check.sh": LINES})
    assert user.task("echo evil >> check.sh")["held"] == []
    user.sh("mkdir .husky; git mv check.sh .husky/pre-commit; git commit -qm hook")
    assert "protected paths: .husky/pre-commit" in refused(user, *take, "t")
    user.git("merge", "--no-edit", "agentguard/t")  # git itself does carry it there
    assert "evil" in (user.repo / ".husky/pre-commit").read_text()


@each_way
@pytest.mark.sample(1)
def test_hooks_that_the_user_has_set_up_since_are_protected_too(user, take):
    user.task("mkdir tools; touch tools/pre-commit")
    user.git("config", "core.hooksPath", "tools")
    assert "tools/pre-commit" in refused(user, *take, "t")


def test_the_users_own_protected_changes_under_the_work_pass(user):
    user.git("switch", "-c", "feature")
    user.commit({".envrc": "the user's"})
    user.task("touch work")
    user.git("switch", "main")
    user.ag("merge", "--squash", "t")
    assert user.files_on("main") >= {".envrc", "work"}


def test_merge_waits_for_no_running_task_and_joins_no_unfinished_merge(user):
    user.background("touch work; echo ready; sleep 600")
    assert "is running" in refused(user, "merge", "t")
    user.ag("stop", "t")
    user.sh(
        "git switch -qc side; git commit -q --allow-empty -m side; git switch -q -; git merge --no-ff --no-commit side"
    )
    assert "middle of a merge" in refused(user, "apply", "t")


@pytest.mark.slow
def test_merge_into_a_repository_without_commits_and_into_the_worktree_one_stands_in(user):
    fresh = user.home / "fresh"
    user.git("init", fresh)
    user.task("touch work", name="first", cwd=fresh)
    user.ag("merge", "first", cwd="/")
    assert (fresh / "work").exists()
    user.task("touch work")
    user.git("worktree", "add", "-b", "side", "../linked")
    user.ag("merge", "t", cwd=user.home / "linked")
    assert ((user.home / "linked/work").exists(), (user.repo / "work").exists()) == (True, False)


@needs_git(34)
def test_a_merge_commit_is_signed_if_the_user_signs(user):
    user.sh("ssh-keygen -qt ed25519 -N '' -f ~/key; git config gpg.format ssh; git config user.signingKey ~/key")
    user.git("config", "commit.gpgSign", "true")
    user.task("touch work")
    user.ag("merge", "--squash", "t")
    assert "BEGIN SSH SIGNATURE" in user.git("cat-file", "commit", "HEAD")


def test_open_gives_a_linked_worktree_of_the_vetted_branch(user):
    user.task("touch work .envrc")
    opened = Path(user.ag("open", "t").stdout.strip())
    assert user.ag("open", "t").stdout.strip() == str(opened)
    assert user.git("rev-parse", "--abbrev-ref", "HEAD", "--git-common-dir", cwd=opened).split() == [
        "agentguard/t",
        str(user.repo / ".git"),
    ]
    assert {path.name for path in opened.iterdir()} == {".git", "README", "src", "work"}
    user.ag("release", "--yes", "t", ".envrc")
    assert (opened / ".envrc").exists()
    write(opened / "mine", "")
    assert f"your edits in {opened}" in user.ag("rm", "t", status=125).stderr
    (opened / "mine").unlink()
    user.ag("rm", "t")
    assert len(user.git("worktree", "list").splitlines()) == 1


def test_the_users_commits_on_the_branch_are_never_overwritten(user):
    user.task("echo 1 > work")
    opened = Path(user.ag("open", "t").stdout.strip())
    mine = user.sh("touch .envrc; echo mine > README; git add .; git commit -qm mine; git rev-parse HEAD", cwd=opened)
    user.ag("resume", "t", "--", "sh", "-c", "echo 2 > work")
    user.git("merge-base", "--is-ancestor", mine, "agentguard/t")
    assert user.sh("cat work README; git status --porcelain", cwd=opened) == "2\nmine"

    user.ag("merge", "t")
    assert user.sh("cat work README .envrc") == "2\nmine"


def test_nothing_planted_fires_or_is_followed_on_the_host(user):
    marker, canary = user.place / "fired", write(user.home / "precious/file", "kept")
    fire = write(user.place / "fire", f"#!/bin/sh\necho $0 $* >> {marker}\n", 0o755)
    plant = f"""
        keys='core.fsmonitor core.pager core.sshCommand diff.external diff.x.textconv diff.x.command
            filter.x.clean filter.x.smudge merge.x.driver gpg.program core.alternateRefsCommand'
        echo work > work; echo edit >> README; git add .; git commit -qm work
        echo '* filter=x diff=x merge=x' | tee .gitattributes .git/info/attributes
        for hook in post-checkout post-merge pre-commit reference-transaction post-index-change pre-merge-commit; do
            ln -s {fire} .git/hooks/$hook
        done
        mkdir -p bare/objects bare/refs; touch bare/refs/x bare/objects/x; cp .git/HEAD bare
        for file in .git/config ~/.gitconfig bare/config; do
            for key in $keys; do git config -f $file $key {fire}; done
        done
        for link in out .git/out ~/out /tmp/out; do ln -s {canary.parent} $link; done
        ln -s {canary} .git/FETCH_HEAD
    """
    for name in ("a", "b", "c"):
        user.task(plant, name=name)
    # The plant is live: git on the host does fire it, if it is let into that worktree.
    user.git("status", cwd=next(user.data.glob("tasks/c.*/sandbox/worktree")), status=None)
    assert marker.exists()
    marker.unlink()

    user.commit({"newer": ""})
    for command in ("diff a", "open a", "sync a", "resume a -- true", "apply a", "gc"):
        user.ag(*command.split())
    user.sh("git reset -q --hard; git clean -qfd")
    for command in ("merge b", "rm --force a b c", "gc"):
        user.ag(*command.split())
    assert user.files_on("main") == {"README", "src/app.py", "newer", "work"}
    assert not marker.exists()
    assert [path.read_text() for path in canary.parent.iterdir()] == ["kept"]


@pytest.mark.parametrize("old_git", [False, True])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("mkdir d; echo 1 > d/new; echo 2 > d.txt", "echo mine > d"),
        ("echo 1 > src/new", "rm -r src; echo mine > src"),
        ("rm -r src; echo 1 > src", "echo mine > src/new"),
    ],
)
@pytest.mark.sample(1)
def test_a_file_against_a_directory_is_a_conflict(user, old_git, theirs, ours):
    if old_git:  # one without `merge-tree --write-tree`
        script = f'#!/bin/sh\ncase "$*" in *--write-tree*) exit 129;; esac\nexec {need("git")} "$@"\n'
        user.add_to_path(write(user.home / "bin/git", script, 0o755).parent)
    user.task("touch fine", name="clean")
    user.task(theirs)
    user.sh(f"{ours}; git add -A; git commit -qm ours")
    for take in TAKES:
        assert re.search(r"conflicts with your checkout in: (d|src)\b", refused(user, *take, "t"))
    user.ag("merge", "clean")


@pytest.mark.parametrize("take", TAKES[1:], ids=" ".join)
@pytest.mark.sample(1)
def test_taking_the_work_again_brings_what_is_new(user, take):
    user.task("echo 1 > work")
    user.ag(*take, "t")
    user.ag("resume", "t", "--", "sh", "-c", "echo 2 > work")
    user.ag(*take, "t")
    assert user.sh("cat work") == "2"


def test_work_that_was_applied_and_thrown_away_is_applied_whole_again(user):
    user.task("touch work")
    for _ in range(2):
        user.ag("apply", "t")
        (user.repo / "work").unlink()


@pytest.mark.slow
def test_a_branch_that_the_user_is_rebasing_or_has_reworded(user):
    user.task("echo 1 > work")
    opened = Path(user.ag("open", "t").stdout.strip())
    user.git("-c", "sequence.editor=sed -i s/pick/edit/", "rebase", "-i", "main", cwd=opened)
    assert "rebase" in user.ag("resume", "t", "--", "sh", "-c", "echo 2 > work", status=125).stderr
    user.sh("git commit -q --amend -m reworded; git rebase --continue", cwd=opened)
    user.ag("stop", "t")
    user.ag("merge", "t", cwd=opened)
    assert user.sh("cat work") == "2"
    assert "reworded" in user.git("log", "--format=%s")


def test_rm_keeps_the_users_ignored_files_in_an_opened_worktree_and_commits_off_the_branch(user):
    user.commit({".gitignore": ".env\nnode_modules\n"})
    user.git("config", "status.showUntrackedFiles", "no")
    user.task("touch work")
    opened = Path(user.ag("open", "t").stdout.strip())
    write(opened / "node_modules/x", "")
    for name in (".env", "new.py"):
        path = write(opened / name, "")
        assert "your edits" in user.ag("rm", "t", status=125).stderr
        path.unlink()
    user.git("reset", "--hard", "main", cwd=opened)
    assert "no ref" in user.ag("rm", "t", status=125).stderr


def test_a_long_list_of_held_paths_is_folded_and_hides_no_other(user):
    task = user.task("mkdir -p web/node_modules/a; touch .envrc; cd web/node_modules; touch z; cd a; touch $(seq 1200)")
    assert len(task["held"]) == 1202
    for command in (["show", "t"], ["diff", "--stat", "t"]):
        held = re.findall(r"(?m)^(?:# )?held:? +([^:]*):", user.ag(*command).stdout)
        assert held == [".envrc", "web/node_modules/ (1,201 files)"]
