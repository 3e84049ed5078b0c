"""The guest's export, run outside a sandbox: how much git it needs, and that its shortcuts change no result."""

import os
import random
import shutil
import subprocess

import pytest

from agentguard.guest import export, nested_repositories, partial_index

FILES = "mkdir -p a/b c d; for f in top a/one a/b/two a/b/three c/only d/x; do echo $f > $f; done"
START = rf"{FILES}; printf 'x\r\n' > a/crlf; git add -A; echo '* text=auto' > .gitattributes; echo out > .gitignore"
EDITS = (
    "echo more >> top",
    "echo more >> a/b/two; git add a/b/two",
    "echo other >> a/b/two",
    r"printf 'y\r\n' >> a/crlf",
    r"printf 'y\r\n' > a/new-crlf",
    "chmod +x a/one",
    "rm a/b/three",
    "rm -r c",
    "rm -r c; echo file > c",
    "rm top; mkdir top; echo in > top/in",
    "rm -r d; ln -s a d",
    "git rm -q --cached a/one",
    "git mv a/b moved",
    "echo new > promised; git add -N promised",
    "echo new > brief; git add brief; rm brief",
    "mkdir out; echo kept > out/forced; echo not > out/other; git add -f out/forced",
    r"mkdir -p 'n/\ ü'; echo odd > 'n/\ ü/\"a'; echo odd > $(printf 'n/\377')'" + "\nline'",
    "echo refused > git~1",
    "git update-index --assume-unchanged d/x; echo hidden >> d/x",
    "git init -q inner; git -C inner commit -q --allow-empty -m one; git add inner",
    "git commit -qam work",
)


class Link:
    def send(self, kind, data):
        pass

    def send_message(self, **fields):
        self.last = fields


class Worktree:
    def __init__(self, place):
        self.place, self.top = place, place / "worktree"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(place), "GIT_CONFIG_NOSYSTEM": "1"}
        config = "[user]\nname = A\nemail = a@example.test\n"
        (place / ".gitconfig").write_text(config)
        self.top.mkdir(parents=True)
        self.sh(f"git init -q --template= -b task; {START}; git add .git?*; git commit -qm first")
        self.base = self.sh("git rev-parse HEAD")
        shutil.copytree(self.top / ".git/objects", place / "history/objects")
        self.workspace = {
            "worktree": str(self.top),
            "git_dir": f"{self.top}/.git",
            "history": f"{place}/history",
            "scratch": str(place),
            "branch": "refs/heads/task",
            "base": self.base,
            "git": "git",
            "env": self.env,
            "git_files": {"config": config, "info/exclude": ""},
            "rehash": False,
        }

    def sh(self, script):
        done = subprocess.run(["sh", "-c", script], cwd=self.top, env=self.env, capture_output=True, text=True)
        return done.stdout.strip()

    def export(self):
        """The export's report, and the git commands that it ran."""
        commands, start = [], subprocess.Popen

        def noted(argv, **options):
            commands.append(next(word for word in argv[1:] if word != "-c" and "=" not in word))
            return start(argv, **options)

        export.date({"time": 0, "workspace": self.workspace})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(subprocess, "Popen", noted)
            export.Export(link := Link(), self.workspace).send()
        return link.last, commands


def test_an_export_runs_few_git_commands(tmp_path):
    worktree = Worktree(tmp_path)
    worktree.sh("git branch same; git symbolic-ref refs/heads/alias refs/heads/same")
    report, commands = worktree.export()
    assert (report["tip"], commands) == (worktree.base, ["status", "ls-files"])
    worktree.sh("echo more >> top")
    assert worktree.export()[1][2:] == ["rev-parse", "update-index", "write-tree", "commit-tree", "pack-objects"]
    worktree.sh("git stash -q; git pack-refs --all")
    assert worktree.export()[0]["left"] == ["stash"]


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sample(2)
def test_a_partial_index_gives_the_commit_that_the_whole_one_does(tmp_path, monkeypatch, seed):
    worktree = Worktree(tmp_path)
    worktree.sh("\n".join((*random.Random(seed).sample(EDITS, 14 if seed % 20 == 0 else 5), "echo last > last")))
    whole, commands = worktree.export()
    assert "write-tree" in commands
    monkeypatch.setattr(partial_index, "_MIN_ENTRIES", 0)
    before = worktree.sh("find .git -type f -exec cksum {} +")
    partial, commands = worktree.export()
    assert (partial, "write-tree" in commands) == (whole, False)
    assert worktree.sh("find .git -type f -exec cksum {} +") == before


@pytest.mark.parametrize("trusted", [True, False])
def test_untracked_directories_are_found_wherever_they_are_and_no_link_is_followed(tmp_path, trusted):
    for path in (".git", "a/b/new/deeper", "a/instead", "a/c", "empty", "elsewhere/in/more"):
        (tmp_path / path).mkdir(parents=True)
    (tmp_path / "link").symlink_to("elsewhere")
    tracked = {"a", "a/b", "a/c", "a/gone", "link", "link/in"}
    found = nested_repositories.untracked_directories(str(tmp_path), tracked, trust_link_counts=trusted)
    assert sorted(found) == ["a/b/new", "a/instead", "elsewhere", "empty"]
