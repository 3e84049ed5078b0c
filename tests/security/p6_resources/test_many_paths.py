"""A task's record and the daemon stay small however many paths the gate holds, and `release` reaches each of them."""

import re
from pathlib import Path

import pytest

from support.checkouts import then

# Commits WIDE x WIDE files under a long path in TOP, as a few shared trees, and then takes them out again.
SHARED_TREES = """
    name=$(printf %0200d 0); blob=$(echo x | git hash-object -w --stdin)
    tree=$(seq {wide} | sed "s/^/100644 blob $blob\\t/" | git mktree)
    tree=$(seq {wide} | sed "s/^/040000 tree $tree\\t/" | git mktree)
    for n in $(seq 17); do tree=$(printf "040000 tree $tree\\t$name\\n" | git mktree); done
    tree=$( (git ls-tree HEAD; printf "040000 tree $tree\\t{top}\\n") | git mktree)
    git update-ref HEAD $(git commit-tree -m remove -p $(git commit-tree -m add -p HEAD $tree) HEAD^{{tree}})
"""


def assert_small(user):
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{user.daemon_pid()}/status").read_text())
    assert int(peak[1]) < 150_000
    assert sum(path.stat().st_size for path in user.data.glob("state.db*")) < 2_000_000
    assert len(user.ag("ls", "--json").stdout) < 20_000


@pytest.mark.parametrize("wide", [10, pytest.param(174, marks=pytest.mark.slow)])
def test_long_paths_made_of_shared_trees(user, wide):
    task = user.task(SHARED_TREES.format(wide=wide, top=".vscode"))
    (selection,) = task["held"]
    assert (selection[:8], selection[-1], task["held_count"]) == (".vscode/", "/", wide * wide)
    assert f"{wide * wide:,} held" in user.ag("ls").stdout
    assert_small(user)
    user.ag("release", "--yes", "t", selection)
    assert user.show("t")["held"] == []
    assert_small(user)


@pytest.mark.parametrize("count", [2100, pytest.param(40_000, marks=pytest.mark.slow)])
@pytest.mark.sample(1)
def test_many_held_files_are_released_one_by_one_or_together(user, count):
    task = user.task(
        f"touch .envrc; mkdir -p node_modules/a; cd node_modules; touch z; cd a; seq {count} | xargs touch"
    )
    assert (task["held"], task["held_count"]) == ([".envrc", "node_modules/"], count + 2)
    assert f"node_modules/ ({count + 1:,} files)" in user.ag("show", "t").stdout
    assert "is not held" in user.ag("release", "--yes", "t", "node_modules/a/0", status=125).stderr
    user.ag("release", "--yes", "t", f"node_modules/a/{count}")
    assert user.files_on("agentguard/t") - user.files_on("main") == {f"node_modules/a/{count}"}
    user.ag("release", "--yes", "t", "node_modules/a")
    assert user.show("t")["held"] == [".envrc", "node_modules/z"]
    assert len(user.files_on("agentguard/t") - user.files_on("main")) == count
    assert_small(user)
    # Only that content is released, and nothing else in its directory.
    then(user, "echo edit > node_modules/a/1; touch node_modules/a/new")
    assert user.show("t")["held"] == [".envrc", "node_modules/a/1", "node_modules/a/new", "node_modules/z"]
    assert user.git("show", "agentguard/t:node_modules/a/1") == ""
    user.ag("release", "--yes", "t", "node_modules/a/1")
    user.ag("merge", "t")
    assert user.sh("cat node_modules/a/1; ls node_modules/a | wc -l") == f"edit\n{count}"
