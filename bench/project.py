"""A real project's first passing test: in a task, and in a new linked worktree after an install from a warm cache."""

import itertools
import os
import shlex
from collections.abc import Iterator

from rig import Rig, Row

# By the lock file: how to install, and how to do that with no network.
_INSTALLS = {
    "uv.lock": ("uv sync --frozen", "--offline"),
    "pnpm-lock.yaml": ("pnpm install --frozen-lockfile", "--offline"),
    "package-lock.json": ("npm ci --no-audit", "--offline"),
}
_FOR_THE_DOWNLOAD = ("SSL_CERT_", "NODE_EXTRA_CA_CERTS", "UV_NATIVE_TLS", "HTTPS_PROXY", "https_proxy")


def first_test(rig: Rig, source: str, test: str) -> Iterator[Row]:
    """Clone the repository `source`. `test` is a line for sh that runs one of its tests."""
    rig.run(shlex.join(["git", "clone", "-q", os.path.abspath(source), str(repo := rig.home / "project")]))
    if not (found := [commands for name, commands in _INSTALLS.items() if (repo / name).exists()]):
        raise SystemExit(f"{source} has none of {', '.join(_INSTALLS)}")
    install, offline = found[0]
    variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_FOR_THE_DOWNLOAD)]
    rig.run(shlex.join(["env", *variables, "sh", "-ec", f"{install}; {test}"]), repo)
    rig.config('[network]\ndeny = ["*"]\n')
    places = (rig.home / f"linked{number}" for number in itertools.count())

    def linked(then: str) -> float:
        place = next(places)
        script = f"git worktree add -q --detach {place}; cd {place}; {install} {offline}; {then}"
        return rig.milliseconds(shlex.join(["sh", "-ec", script]), repo)

    def in_a_task() -> float:
        rig.wait_for_spares()
        script = f"({test}) >&2 && echo ready"
        return rig.milliseconds_to_ready(shlex.join(["agentguard", "run", "sh", "-c", script]), repo)

    def after_an_install() -> float:
        rig.wait_for_spares()
        linked(":")
        return in_a_task()

    cases = {
        "installed": lambda: linked(":"),
        "tested": lambda: linked(test),
        "in place": lambda: rig.milliseconds(shlex.join(["sh", "-c", test]), repo),
    }
    medians = rig.in_turn(cases, 3, warm_up=1) | rig.in_turn({"task": in_a_task}, 3, warm_up=1)
    yield Row("a new worktree and install", medians["installed"], "ms")
    yield (tested := Row("a new worktree, install and test", medians["tested"], "ms"))
    yield Row("the test alone, in the user's checkout", medians["in place"], "ms", tested)
    yield Row("from run to the passing test", medians["task"], "ms", tested)
    # An install makes hard links to the files of the user's environment, which must then be compared.
    yield Row("the same, just after an install elsewhere", after_an_install(), "ms", tested)
