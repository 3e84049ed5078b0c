"""The commands that look at every task, with 100 and with 1,000 tasks kept."""

import functools
import json
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from rig import Rig, Row

# What has become of each task's branch, in turn.
_FATES = ("waiting", "merged", "merged and deleted", "deleted")


def commands(rig: Rig) -> Iterator[Row]:
    earlier: dict[str, Row] = {}
    for count in (100, 1000):
        (home := rig.home / str(count)).mkdir()
        user = Rig(home)
        try:
            keep_tasks(user, count)
            times = _measure(user, count)
        finally:
            user.run("agentguard daemon stop")
        for name, took in times.items():
            yield (row := Row(f"{name}, {count:,} tasks", took, "ms", earlier.get(name)))
            earlier[name] = row


def _measure(rig: Rig, count: int) -> dict[str, float]:
    def start() -> float:
        rig.run("agentguard daemon stop")
        return rig.milliseconds("agentguard daemon start")

    def forecast() -> float:
        rig.run("git commit -q --allow-empty -m later")
        return rig.milliseconds("agentguard ls")

    names = iter(range(0, count, len(_FATES)))
    cases: dict[str, Callable[[], float]]
    cases = {name: functools.partial(rig.milliseconds, f"agentguard {name}") for name in ("ls", "gc --dry-run")}
    cases |= {"ls after a commit": forecast, "rm": lambda: rig.milliseconds(f"agentguard rm t{next(names) + 1}")}
    times = rig.in_turn({"daemon start": start}, 3, warm_up=0) | rig.in_turn(cases, 3, warm_up=0)
    times["gc"] = rig.milliseconds("agentguard gc")
    assert len(json.loads(rig.run("agentguard ls --json"))) == count // 2
    return times


def keep_tasks(rig: Rig, count: int) -> None:
    """Run one task, and copy its directory, each copy with a commit of its own. A new daemon takes the copies up."""
    rig.run("agentguard run --name=first touch new")
    first = json.loads(rig.run("agentguard show first --json"))
    rig.run("agentguard daemon stop")
    directory, head = Path(first["directory"]), rig.run("git symbolic-ref HEAD").strip()
    record = (directory / "record.json").read_text()
    commit = "commit {}\ncommitter A <a@example.test> 0 +0000\ndata 0\nfrom {}\n".format
    fates = {f"t{number}": _FATES[number % len(_FATES)] for number in range(count)}
    stream = [
        f"{commit(f'refs/heads/agentguard/{name}', first['base'])}M 644 inline {name}\ndata 0\n" for name in fates
    ]
    stream += [
        commit(head, first["base"]),
        *(f"merge refs/heads/agentguard/{n}\n" for n in fates if "merged" in fates[n]),
    ]
    subprocess.run(["git", "fast-import", "--quiet"], cwd=rig.repo, input="".join(stream).encode(), check=True)
    tips = rig.run(f"git rev-parse {' '.join(f'agentguard/{name}' for name in fates)}").split()
    rig.run(f"git branch -D {' '.join(f'agentguard/{name}' for name in fates if 'deleted' in fates[name])}")
    for name, tip in zip(fates, tips, strict=True):
        rig.run(f"cp -al {directory} {(copy := directory.with_name(f'{name}.00000000'))}")
        fields = {"name": name, "branch": f"agentguard/{name}", "directory": str(copy)}
        (copy / "record.json").unlink()
        (copy / "record.json").write_text(json.dumps(json.loads(record.replace(first["tip"], tip)) | fields))
    rig.run("agentguard rm --force first")
