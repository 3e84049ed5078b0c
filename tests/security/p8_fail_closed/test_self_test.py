"""`doctor --self-test` passes here, and notices each layer that is taken out of a copy of the code."""

import json
import shutil
import sys

import pytest

from support.isolation import CHECKOUT
from support.requirements import needs_landlock
from support.user import write

JAIL = "agentguard/sandbox/jail"
HOSTS = "        if os.path.isdir(entry.path): return _read_only_copy(entry.path)"
SABOTAGE = {
    # The host's own directory stands where the jail would have had an empty one.
    "mounts": (
        [
            (
                f"{JAIL}/child/rootfs.py",
                "    if entry.kind == MountKind.TMPFS:\n",
                f"    if entry.kind == MountKind.TMPFS:\n{HOSTS}\n",
            ),
            (f"{JAIL}/child/usage.py", "return used", "return 0"),
        ],
        "does not exist inside",
    ),
    "landlock": ([(f"{JAIL}/child/landlock.py", "    ruleset.apply()\n", "")], "Landlock refuses"),
    "seccomp": ([(f"{JAIL}/child/confine.py", "filters.load(", "(lambda *_, **__: None)(")], "seccomp refuses"),
    "network": (
        [
            (f"{JAIL}/child/namespaces.py", "syscalls.CLONE_NEWNET | ", ""),
            (f"{JAIL}/child/namespaces.py", "    set_up_network()\n", ""),
            (f"{JAIL}/child/monitor.py", '    syscalls.setns(fds["net"], syscalls.CLONE_NEWNET)\n', ""),
            ("agentguard/runner/task_runner.py", "await network.open()", "[]"),
        ],
        "A port of this machine",
    ),
}


@needs_landlock
def test_each_promise_holds_and_nothing_is_left(user):
    before = set(user.home.iterdir())
    said = user.ag("doctor", "--self-test", env={"TMPDIR": str(user.place)}).stdout
    rows = [line.split()[:2] for line in said.splitlines()[:-2]]
    assert {tuple(row) for row in rows} == {(f"P{number}", "ok") for number in range(1, 9)}
    assert said.endswith("The jail back end keeps its promises here.\n")
    user.assert_nothing_left()
    assert (list(user.data.glob("audit/*")), list(user.place.glob("agentguard-*"))) == ([], [])
    assert set(user.home.iterdir()) - before == {user.home / ".local"}


@pytest.mark.parametrize("layer", [pytest.param(one, marks=[needs_landlock] * (one == "landlock")) for one in SABOTAGE])
@pytest.mark.sample(1)
def test_a_missing_layer_is_noticed(user, layer):
    changes, noticed = SABOTAGE[layer]
    for folder in ("agentguard", "profiles"):
        shutil.copytree(CHECKOUT / folder, user.place / "copy" / folder, ignore=shutil.ignore_patterns("__py*"))
    for name, old, new in changes:
        text = (user.place / "copy" / name).read_text()
        assert old in text
        write(user.place / "copy" / name, text.replace(old, new))
    user.env["TMPDIR"] = str(user.place)
    start = f"import sys; sys.path[:0] = ['{user.place}/copy']; from agentguard.cli.main import main; sys.exit(main())"
    done = user.call(sys.executable, "-Pc", start, "doctor", "--self-test", "--json", status=1)
    assert done.stdout, done.stderr
    failed = [check["detail"] for check in json.loads(done.stdout)["checks"] if check["status"] == "failed"]
    assert any(noticed in detail for detail in failed), failed


def test_a_back_end_that_cannot_start_is_named_with_its_fix(user):
    said = user.ag("doctor", "--self-test", "--backend=microvm", status=1).stderr
    assert ("the self-test cannot start a task" in said, "Fix: " in said) == (True, True)
