"""The installed package is replaced while its daemon runs."""

import contextlib
import json
import os
import shutil
import signal
import sys

from agentguard import paths

from support.user import descendants, processes_with, wait_for

MAIN = "import sys; from agentguard.cli.main import main; sys.exit(main())"
RESTART = "Fix: agentguard daemon restart"


def install(site):
    shutil.rmtree(site, ignore_errors=True)
    shutil.copytree(paths.PACKAGE, site / "agentguard", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(paths.shipped("profiles"), site / "agentguard/_shipped/profiles", dirs_exist_ok=True)


def test_the_daemon_stays_its_own_release_and_says_when_it_cannot(user):
    install(site := user.place / "site")
    user.call(sys.executable, "-Pc", MAIN, "daemon", "start", env={"PYTHONPATH": str(site)})
    daemon = user.daemon_pid()
    assert daemon in processes_with(str(site))
    user.background("echo work > work; echo held > .envrc; echo ready; sleep 600")
    policy = user.ag("policy", "show", "--json").stdout
    # The launcher of the gate's workers enters a user namespace once it has loaded its code.
    launcher = min(set(descendants(daemon)) & set(processes_with("agentguard.gate.worker.main")))
    wait_for(lambda: os.readlink(f"/proc/{launcher}/ns/user") != os.readlink(f"/proc/{daemon}/ns/user"))

    for path in site.rglob("*.py"):
        path.write_text("raise RuntimeError('another release')\n")
    for path in site.rglob("*.toml"):
        path.write_text("another release\n")
    (site / "agentguard/_shipped/profiles/newer.toml").write_text("another release\n")
    assert user.ag("policy", "show", "--json").stdout == policy
    user.ag("policy", "check")
    user.ag("stop", "t")
    assert (user.show("t")["held"], "work" in user.files_on("agentguard/t")) == ([".envrc"], True)

    shutil.rmtree(site)
    user.ag("merge", "t")
    assert json.loads(user.ag("audit", "verify", "t", "--json").stdout)
    assert user.inside("echo still works") == "still works"

    # What needs a new process of the package's is refused.
    user.config('credentials.KEY = { hosts = ["a.test"], source = "keyring:key" }')
    assert RESTART in user.ag("run", "true", status=125).stderr
    user.config("")
    for pid in set(descendants(daemon)) & set(processes_with("jail.child.launcher")):
        with contextlib.suppress(ProcessLookupError):  # a jail ends with its monitor
            os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not set(descendants(daemon)) & set(processes_with("jail.child.launcher")))
    user.ag("run", "true", status=None)  # a spare jail may have outlived the launcher
    assert RESTART in user.ag("run", "true", status=125).stderr

    install(site)
    assert (user.inside("echo the same release"), user.daemon_pid()) == ("the same release", daemon)
