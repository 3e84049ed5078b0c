"""Starting and ending: in a small repository beside the peers, and in large ones beside git."""

import functools
import json
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from rig import Rig, Row, installed

PEERS = {
    "srt": "srt true",
    "codex sandbox": "codex sandbox -- true",
    "sandlock": """python3 -c 'import sandlock; assert sandlock.Sandbox(fs_readable=["/"]).run(["true"]).success'""",
    "bubblewrap": "bwrap --unshare-all --ro-bind / / true",
}


def small(rig: Rig) -> Iterator[Row]:
    ours = {"run -- true": "agentguard run -- true", "run, changing one file": "agentguard run -- touch new"}
    peers = installed(PEERS)
    if subprocess.run(["python3", "-c", "import sandlock"], env=rig.env, capture_output=True).returncode:
        del peers["sandlock"]
    cases = {name: functools.partial(rig.milliseconds, line) for name, line in (peers | ours).items()}
    medians = rig.in_turn(cases, 30)

    def cold() -> float:
        rig.run("agentguard daemon stop")
        return rig.milliseconds(ours["run -- true"])

    medians |= rig.in_turn({"run -- true, daemon down": cold}, 15)
    srt = Row("srt", medians["srt"], "ms") if "srt" in medians else None
    for name, median in medians.items():
        yield Row(name, median, "ms", srt)


def large(rig: Rig) -> Iterator[Row]:
    for files in (5_000, 50_000):
        yield from _beside_git(rig, rig.repository(f"large{files}", files), f"{files:,} files")


def toolchains(rig: Rig) -> Iterator[Row]:
    """A repository that uses six ecosystems, each with a cache, with and without their caches and environments."""
    home = Path(rig.env["HOME"])
    for name in ("pyproject.toml", "package.json", "pnpm-lock.yaml", "go.mod", "Cargo.toml", "pom.xml", "Gemfile"):
        (rig.repo / name).touch()
    rig.run("sh -c 'git add -A; git commit -qm manifests'")
    caches = (".cache/uv/wheels-v8/pypi", ".npm/_cacache/content-v2", ".local/share/pnpm/store/v11/files", "go/pkg/mod")
    for cache in (*caches, ".cargo/registry/cache", ".m2/repository/org", ".gem/ruby/3.1.0/gems"):
        for number in range(300):
            (home / cache / f"p{number}/1.0").mkdir(parents=True)
    (off := home / ".config/agentguard/profiles/off.toml").parent.mkdir(parents=True, exist_ok=True)
    off.write_text("[filesystem]\ncaches = false\nenvironments = false\n")
    lines = {"without": "agentguard run --profile off -- true", "with": "agentguard run -- true"}
    medians = rig.in_turn({name: functools.partial(rig.milliseconds, line) for name, line in lines.items()}, 30)
    yield (without := Row("run -- true, no caches", medians["without"], "ms"))
    yield Row("run -- true, 7 caches", medians["with"], "ms", without)


def carried(rig: Rig) -> Iterator[Row]:
    """The user changes one file of the carried directory before each task."""
    modules = rig.repo / "node_modules"
    rig.repository("modules", 30_000).rename(modules)
    rig.run("sh -c 'rm -rf node_modules/.git; echo node_modules >> .git/info/exclude'")

    def copy() -> float:
        took = rig.milliseconds("cp -a node_modules ../copy")
        rig.run("rm -r ../copy")
        return took

    def first_output() -> float:
        rig.wait_for_spares()
        (modules / "d0/f0").write_text(mark := str(start := time.perf_counter()))
        with rig.started("agentguard run --rm sh -c 'echo ready; read line; cat node_modules/d0/f0'") as task:
            took = time.perf_counter() - start
            assert task.communicate(b"\n")[0].decode() == mark
        return took * 1000

    medians = rig.in_turn({"copy": copy, "first": first_output}, 5, warm_up=1)
    yield (copied := Row("cp -a", medians["copy"], "ms"))
    yield Row("time to the first output, 30,000 carried files", medians["first"], "ms", copied)


def agent_setup(rig: Rig) -> Iterator[Row]:
    """A stand-in for Claude Code with a hook, an import, memory and 20 skills, beside one that gets nothing."""
    home = Path(rig.env["HOME"])
    hooks = {"PreToolUse": [{"hooks": [{"type": "command", "command": "python3 ~/.claude/scripts/guard.py"}]}]}
    prose = "Keep each change small, and test it.\n" * 100
    files = {
        ".claude/settings.json": json.dumps({"hooks": hooks}),
        ".claude/scripts/guard.py": "import sys\n" * 100,
        ".claude/CLAUDE.md": f"@~/.claude/docs/git.md\n{prose}",
        ".claude/docs/git.md": prose,
        f".claude/projects/{re.sub('[^A-Za-z0-9]', '-', str(rig.repo))}/memory/MEMORY.md": prose,
        **{f".claude/skills/s{number}/SKILL.md": f"{number}\n{prose}" for number in range(20)},
        "stand-in/claude": "#!/bin/sh\n",
        ".config/agentguard/profiles/bare.toml": "[agent]\ncopy = []\nproject = []\nmemory = []\ntell = false\n",
    }
    for name, content in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(content)
    (home / "stand-in/claude").chmod(0o755)
    start = "env ANTHROPIC_API_KEY=made-up-key agentguard run"
    lines = {"none": f"{start} --profile bare {home}/stand-in/claude", "own": f"{start} {home}/stand-in/claude"}
    medians = rig.in_turn({name: functools.partial(rig.milliseconds, line) for name, line in lines.items()}, 30)
    yield (bare := Row("run an agent, with no set-up", medians["none"], "ms"))
    yield Row("run an agent, with the user's set-up", medians["own"], "ms", bare)


def _beside_git(rig: Rig, repo: Path, size: str) -> Iterator[Row]:
    def worktree() -> float:
        took = rig.milliseconds("git worktree add -q --detach ../linked", repo)
        rig.run("git worktree remove ../linked", repo)
        return took

    def first_output() -> float:
        rig.wait_for_spares()
        rig.run("git status", repo)  # as in any checkout that is in use, no file is as new as the index
        return rig.milliseconds_to_ready("agentguard run --rm sh -c 'test -f d0/f0 && echo ready'", repo)

    medians = rig.in_turn({"add": worktree, "first": first_output}, 5, warm_up=1)
    yield (add := Row("git worktree add", medians["add"], "ms"))
    yield Row(f"time to the first output, {size}", medians["first"], "ms", add)
