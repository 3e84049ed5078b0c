"""The `doctor` command."""

import argparse
import os
import re
import shutil
import subprocess
import sys

from agentguard import paths
from agentguard.cli import output
from agentguard.client.connection import ask, caller
from agentguard.errors import AgentGuardError
from agentguard.util import apparmor


def doctor(args: argparse.Namespace) -> int:
    if args.project:
        if args.self_test or args.install_apparmor_profile:
            raise AgentGuardError("--project is a check of its own.", "Run them one after the other.")
        return _project(args)
    if args.profile:
        raise AgentGuardError("--profile is for --project.", f"agentguard doctor --project --profile {args.profile}")
    if args.install_apparmor_profile:
        return _install_apparmor_profile()
    if args.self_test:
        # A program of its own, since it needs much that the command line never loads.
        command = paths.python_command("agentguard.selftest.main", args.backend or "", "json" if args.json else "")
        os.execv(command[0], command)
    if args.backend:
        raise AgentGuardError(
            "--backend is for the self-test.", f"agentguard doctor --self-test --backend {args.backend}"
        )
    checks = ask("doctor", env=dict(os.environ))
    usable = all(check["status"] != "failed" for check in checks)
    if args.json:
        output.as_json({"ok": usable, "checks": checks})
    else:
        optional = " What is missing is optional." * any(check["status"] == "missing" for check in checks)
        rows = []
        for check in checks:
            rows.append((check["status"], check["name"], check["detail"]))
            rows += [("", "", f"Fix: {check['fix']}")] if check["fix"] else []
        output.out(
            *output.table(rows),
            "",
            "Tasks can run here." + optional if usable else "Tasks cannot run until that is mended.",
        )
    return 0 if usable else 1


def _project(args: argparse.Namespace) -> int:
    report = ask("doctor-project", caller=caller(), profile=args.profile, backend=args.backend)
    if args.json:
        output.as_json(report)
        return 0
    differing = [check for check in report["checks"] if check["status"] == "differs"]
    lines = output.table(
        [("same", one["area"], one["name"], one["detail"]) for one in report["checks"] if one not in differing]
    )
    for one in differing:
        lines += ["", f"differs  {one['area']}: {one['name']}: {one['detail']}."]
        lines += [f"  Fix: {one['fix']}"] if one["fix"] else []
    lines += ["", *(f"notice: {text}" for text in report["notices"])] if report["notices"] else []
    total = output.count(len(differing), "difference") if differing else "No difference"
    output.out(*lines, "", f"{total} between a task here and your own shell.")
    return 0


def _install_apparmor_profile() -> int:
    program = os.path.realpath(sys.argv[0])
    if os.geteuid() != 0:
        raise AgentGuardError("only root can install an AppArmor profile.", apparmor.install_command())
    if program.endswith(".py") or not re.fullmatch(r"[\w./ +@-]+", program):
        raise AgentGuardError(
            f"a profile cannot be tied to {program}.",
            "Use the installed command, from a path with no special character.",
        )
    if not (parser := shutil.which("apparmor_parser", path="/usr/sbin:/sbin:/usr/bin")):
        raise AgentGuardError("AppArmor is not installed, so no profile is needed.", "Run `agentguard doctor`.")
    profile = apparmor.profile_text(program)
    loaded = subprocess.run([parser, "--replace", "--skip-cache"], input=profile, capture_output=True, text=True)
    if loaded.returncode:
        raise AgentGuardError(
            f"AppArmor refuses the profile: {loaded.stderr.strip()}",
            "It is needed only with AppArmor 4 or newer.",
        )
    with open(destination := apparmor.profile_path(program), "w") as file:
        file.write(profile)
    output.out(f"Installed {destination}. It applies once the daemon restarts: agentguard daemon restart")
    return 0
