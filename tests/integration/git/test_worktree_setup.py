"""A task starts ready to work: uncommitted changes, carried directories, submodules, LFS, newer commits."""

import json
import os
import sys
import zipfile
from pathlib import Path

import pytest

from support.requirements import needs_git, without_kernel_notices
from support.user import need, write

ADD_SUBMODULE = "git -c protocol.file.allow=always submodule add -q {} {} && git commit -qm submodule"


def test_dirty_brings_edits_and_apply_brings_back_only_the_tasks(user):
    user.commit({".gitignore": ".env\n"})
    user.sh("echo mine >> README; echo new > untracked; echo wip > .envrc; rm src/app.py; touch .env")
    before = user.sh("git status --porcelain; git count-objects")
    assert (
        user.task("grep mine README; cat untracked .envrc; test ! -e src -a ! -e .env", "--dirty", name="idle")[
            "branch"
        ]
        is None
    )
    assert user.sh("git status --porcelain; git count-objects") == before
    blob = user.git("hash-object", "untracked")
    user.inside(f"! git cat-file -e {blob}")  # not in the mirror

    done = user.ag("run", "--dirty", "--name=t", "sh", "-c", "echo theirs >> README")
    assert "1 file changed (+1 -0)" in done.stderr
    assert "agentguard apply t" in done.stderr
    assert "--dirty" not in done.stderr
    assert "agentguard apply t" in user.ag("merge", "t", status=125).stderr
    user.ag("apply", "t")
    assert user.sh("cat README untracked") == "hello\nmine\ntheirs\nnew"


def test_dirty_in_a_clean_checkout_and_before_the_first_commit(user):
    assert user.task("true", "--dirty")["base"] == user.git("rev-parse", "HEAD")
    write(user.home / "fresh/file", "first")
    user.git("init", "../fresh")
    assert user.inside("cat file", "--dirty", cwd=user.home / "fresh") == "first"


def test_sync_brings_newer_commits_into_a_running_task(user):
    user.git("branch", "moved-inside")
    user.background(
        "touch work; git add work; git commit -qm work; git branch -f moved-inside; echo ready;"
        "until git cat-file -e main:newer 2>/dev/null; do sleep 0.05; done; git rebase -q main; git rev-parse HEAD v1"
    )
    user.commit({"newer": "", ".envrc": "the user's own"})
    user.sh("git tag v1; git branch -f moved-inside")
    outcome = json.loads(user.ag("sync", "t", "--json").stdout)
    assert outcome == {"updated": ["refs/heads/main", "refs/tags/v1"], "kept": ["refs/heads/moved-inside"]}
    task = user.wait("t")
    assert user.ag("logs", "t").stdout.split()[1:] == [task["tip"], user.git("rev-parse", "main")]
    assert (task["held"], task["commits"], task["files_changed"]) == ([], 1, 1)
    assert "newer" not in user.ag("diff", "t").stdout
    user.ag("merge", "t")


def test_sync_into_a_task_at_rest(user):
    user.task("true")
    newer = user.commit({"newer": ""})
    assert "updated 1 ref" in user.ag("sync", "t").stderr
    assert "up to date" in user.ag("sync", "t").stderr
    assert user.ag("resume", "t", "--", "git", "rev-parse", "main").stdout.strip() == newer
    assert (user.show("t")["branch"], user.show("t")["left"]) == (None, [])


@needs_git(32)
def test_only_what_is_ignored_and_named_is_carried_as_a_private_copy(user):
    user.commit({".gitignore": "node_modules\n.env\nbuild\n", "packages/a/index.js": ""})
    names = [
        "node_modules/x/i.js",
        "packages/a/node_modules/y",
        "packages/b/node_modules/z",
        ".env",
        "build/cache/c",
        "build/o",
    ]
    for name in names:
        write(user.repo / name, "host")
    (user.repo / "node_modules/link").symlink_to("x/i.js")
    present = f"for name in {' '.join(names)}; do if test -e $name; then echo $name; fi; done"
    assert user.inside(present).split() == names[:3]
    assert (
        user.inside("stat -c %h node_modules/x/i.js; echo task > node_modules/link; cat node_modules/x/i.js")
        == "1\ntask"
    )
    assert (user.repo / names[0]).read_text() == "host"
    user.config('filesystem.carry = [".env", "build/cache"]')
    assert user.inside(present).split() == names[:5]
    assert user.task("git add -f build/cache; rm .gitignore")["held"] == ["build/cache/c"]
    user.config("filesystem.carry = []")
    assert user.inside(present) == ""


def tree_of(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file() and not file.is_symlink()}


@pytest.mark.slow
def test_npm_upgrades_and_removals_in_a_carried_directory(user):
    user.add_to_path(Path(need("npm")).parent)
    for version in ("1.0.0", "2.0.0"):
        write(user.place / "package/package.json", json.dumps({"name": "dep", "version": version}))
        user.call("tar", "czf", user.repo / f"dep-{version}.tgz", "-C", user.place, "package")
    user.commit({".gitignore": "node_modules\n", "package.json": "{}"})
    install = "npm install --offline --no-audit --silent ./dep-{}.tgz"
    user.sh(install.format("1.0.0") + "; git add -A; git commit -qm dep")
    before = tree_of(user.repo / "node_modules")
    version = "node -p \"require('dep/package.json').version\""
    script = (
        f"{version}; {install.format('2.0.0')}; {version}; mv node_modules/dep node_modules/moved; rm -rf node_modules"
    )
    assert user.inside(script, "--name=t") == "1.0.0\n2.0.0"
    assert (user.show("t")["held"], list(user.show("t")["flagged"])) == ([], ["package-lock.json", "package.json"])
    assert user.task("git clean -qfdx; test ! -e node_modules", name="clean")["branch"] is None
    assert tree_of(user.repo / "node_modules") == before


@pytest.mark.slow
def test_pip_installs_into_a_carried_virtual_environment(user):
    with zipfile.ZipFile(user.repo / "dep-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("dep.py", "print('installed')")
        wheel.writestr("dep-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: dep\nVersion: 1\n")
        wheel.writestr("dep-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("dep-1.dist-info/RECORD", "")
    user.commit({})
    user.call(sys.executable, "-m", "venv", ".venv")
    write(user.repo / ".venv/.gitignore", "*")  # as uv and Python 3.13 make it; the repository has no rule
    write(user.repo / ".venv/pip.conf", "[global]\nindex-url = https://token@index.test/\n")
    before = tree_of(user.repo / ".venv")
    user.add_to_path(user.repo / ".venv/bin")
    script = (
        "pip install -q --no-index ./dep-*.whl; python -m dep; cat .venv/*.conf /run/agentguard/carry/*/*.conf || :"
    )
    assert user.inside(script + "; git clean -qfdx; test ! -e .venv", "--name=t") == "installed"
    assert user.branches() == []
    assert tree_of(user.repo / ".venv") == before


def test_setup_runs_first_in_the_sandbox_and_only_once(user):
    user.config('setup = "echo noise; hostname >> ~/setup; pwd >> ~/setup"')
    done = user.ag("run", "--name=t", "sh", "-c", "cat ~/setup -", input="input", cwd=user.repo / "src")
    assert done.stdout == f"agentguard\n{user.repo}\ninput"
    assert user.ag("resume", "t").stdout == f"agentguard\n{user.repo}\n"
    user.config('setup = "exit 3"')
    done = user.ag("run", "echo", "ran", status=125)
    said = without_kernel_notices(done.stderr.splitlines())
    assert (done.stdout, said[0]) == ("", "agentguard: the setup command failed with status 3.")
    user.config('setup = "test -e ~/tried || { touch ~/tried; exit 1; }; echo set up >&2"')
    user.ag("run", "--name=again", "echo", "ran", status=125)
    done = user.ag("resume", "again")
    assert (done.stdout, without_kernel_notices(done.stderr.splitlines())[0]) == ("ran\n", "set up")


@pytest.fixture
def submodules(user):
    inner, library = user.make_repo(user.place / "inner"), user.make_repo(user.place / "library")
    user.sh(ADD_SUBMODULE.format(inner, "deep"), cwd=library)
    user.sh(ADD_SUBMODULE.format(library, "vendor/lib"))
    user.git("-c", "protocol.file.allow=always", "submodule", "update", "--init", "--recursive")
    user.sh(f"rm -rf {inner} {library}")


def test_submodules_come_from_local_objects(user, submodules):
    look = "git submodule status --recursive; git status --porcelain; cat vendor/lib/deep/README"
    assert user.inside(f"git submodule -q update --init --recursive; {look}", "--name=t") == user.sh(look)
    user.ag("rm", "t")
    user.assert_nothing_left()


@pytest.mark.parametrize(
    ("script", "left"),
    [
        ("git -C vendor/lib commit -q --allow-empty -m x; git commit -qam bump", "commits in the submodule vendor/lib"),
        (
            "cd vendor/lib/deep; git switch -qc x; git commit -q --allow-empty -m x; git switch -qd @~",
            "commits in the submodule vendor/lib/deep",
        ),
        (
            "git -C vendor/lib commit -q --allow-empty -m x; git submodule -q deinit -f --all",
            "commits in the submodule vendor/lib",
        ),
        ("echo x > vendor/lib/new", "edits in the submodule vendor/lib"),
    ],
)
@pytest.mark.sample(1)
def test_work_in_a_submodule_is_not_lost_by_rm(user, submodules, script, left):
    assert user.task(script, "--rm")["left"] == [left]
    assert left in user.ag("rm", "t", status=125).stderr
    assert json.loads(user.ag("gc", "--json").stdout)["removed"] == []


def test_a_submodule_that_the_user_lacks_is_empty_and_said_to_be(user, submodules):
    user.sh("git submodule -q deinit -f --all")
    done = user.ag("run", "--name=t", "sh", "-c", "ls vendor/lib; touch vendor/lib/mine")
    assert (done.stdout, user.show("t")["left"]) == ("", ["nested repository vendor/lib"])
    assert "submodule vendor/lib is empty" in done.stderr


@pytest.fixture
def large_file(user):
    need("git-lfs", user.env["PATH"])
    user.sh("git lfs install --skip-repo; git lfs track '*.bin'")
    user.commit({"old.bin": "large content"})


def test_lfs_files_come_from_local_objects_and_new_ones_come_back(user, large_file):
    assert user.task("grep -x 'large content' old.bin", name="idle")["branch"] is None
    user.task(
        "echo one > one.bin; git add .; git commit -qm one; echo two > two.bin;mkdir .vscode; echo held > .vscode/x.bin"
    )
    assert user.git("show", "agentguard/t:two.bin").startswith("version https://git-lfs")
    assert len(list(user.repo.glob(".git/lfs/objects/*/*/*"))) == 3
    user.ag("merge", "t")
    assert user.sh("cat one.bin two.bin; git lfs fsck >&2") == "one\ntwo"


def test_without_git_lfs_or_its_objects_they_are_pointers_and_said_to_be(user, large_file):
    tools = user.place / "bin"
    tools.mkdir()
    for name in ("git", "head"):
        (tools / name).symlink_to(need(name, user.env["PATH"]))
    done = user.ag("run", "head", "-c7", "old.bin", env={"PATH": str(tools)})
    assert (done.stdout, "git-lfs is not installed" in done.stderr) == ("version", True)
    user.sh("rm -r .git/lfs/objects/* old.bin")  # from which `git status` could make the object again
    done = user.ag("run", "head", "-c7", "old.bin")
    assert (done.stdout, "git lfs fetch" in done.stderr) == ("version", True)
    assert user.branches() == []


def test_a_reftable_repository(user):
    user.add_to_path(Path(need(os.environ.get("NEW_GIT", "git"))).parent)
    user.repo = user.home / "tables"
    if user.call("git", "init", "--ref-format=reftable", user.repo, cwd="/", status=None).returncode:
        pytest.skip("set NEW_GIT to a git of 2.45 or newer")
    user.commit({"README": "first"})
    user.git("tag", "v1")
    assert user.task("git rev-parse v1 main; touch work .envrc")["held"] == [".envrc"]
    user.commit({"newer": ""})
    for command in ("sync t", "diff t", "open t", "release --yes t .envrc", "merge t", "rm t"):
        user.ag(*command.split())
    assert user.files_on("main") == {"README", "newer", "work", ".envrc"}
    user.assert_nothing_left()


def test_a_split_index_loses_no_file_with_a_git_that_can_skip_its_checksum(user):
    user.add_to_path(Path(need(os.environ.get("NEW_GIT", "git"))).parent)
    user.task("git update-index --split-index; touch work")
    assert user.files_on("agentguard/t") == user.files_on("main") | {"work"}


def test_merging_a_dirty_task_commits_its_work_and_not_the_users_files(user):
    write(user.repo / "private-notes", "mine")
    user.task("touch work", "--dirty")
    assert "squashed" in user.ag("merge", "t").stderr
    assert user.files_on("main") == {"README", "src/app.py", "work"}
    assert user.git("log", "--format=%H", "main", "--", "private-notes") == ""
    assert user.git("status", "--porcelain") == "?? private-notes"


def test_a_ref_that_sync_had_to_keep_moves_once_it_can(user):
    user.task("git switch -q main")
    newer = user.commit({"newer": ""})
    assert json.loads(user.ag("sync", "t", "--json").stdout)["kept"] == ["refs/heads/main"]
    user.ag("resume", "t", "--", "git", "switch", "-")
    user.ag("sync", "t")
    assert user.ag("resume", "t", "--", "git", "rev-parse", "main").stdout.strip() == newer


def test_a_submodule_moves_only_to_a_commit_that_the_user_has(user, submodules):
    assert user.task("git -C vendor/lib commit -q --allow-empty -m x", name="new")["held"] == ["vendor/lib"]
    assert user.task("git -C vendor/lib checkout -q @~ 2>&1")["held"] == []
    assert user.git("rev-parse", "agentguard/t:vendor/lib") == user.git("-C", "vendor/lib", "rev-parse", "@~")


@pytest.mark.slow
def test_sync_brings_lfs_files_and_a_pointer_without_its_rule_is_flagged(user, large_file):
    user.task("true")
    user.commit({"newer.bin": "newer content"})
    user.ag("sync", "t")
    script = "git merge -q main; cat newer.bin; git lfs track '*.dat' >&2; echo x > x.dat"
    assert user.ag("resume", "t", "--", "sh", "-ec", script).stdout == "newer content"
    assert "LFS pointer" in user.show("t")["flagged"]["x.dat"]
