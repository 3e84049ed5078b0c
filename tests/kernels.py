"""Run the security tests and the self-test in QEMU, on other kernels and file systems.

Each test's HOME, and so its repository and data directory, is on the file system. Further arguments go to pytest, and
paths among them take the place of the usual ones. The machine is emulated, so all of it takes many hours.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from agentguard.util import timeouts

from support import machine
from support.isolation import CHECKOUT

USUAL = ("tests/system/test_kernel_and_file_system.py", "tests/security")
TIMEOUT_SCALE = 4  # unless the environment has its own
WEEK = 7 * 24 * 3600


def pytest_command(arguments):
    paths = () if any((CHECKOUT / word.split("::")[0]).exists() for word in arguments if word) else USUAL
    plugins = ("-p", "pytest_timeout", "-p", "support.instant_report")
    return [sys.executable, "-m", "pytest", *plugins, "-m", "each_machine or not slow", *paths, *arguments]


def main():
    parser = argparse.ArgumentParser("tests/run kernels", description=__doc__, allow_abbrev=False)
    parser.add_argument("--kernel", action="append", choices=machine.KERNELS, help="only this one; repeat for more")
    parser.add_argument("--fs", action="append", choices=machine.FILE_SYSTEMS, help="only this one; repeat for more")
    options, arguments = parser.parse_known_args()
    file_systems = list(dict.fromkeys(options.fs or machine.FILE_SYSTEMS))
    command = pytest_command(arguments)
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(CHECKOUT / "tests")}

    # The machine cannot store bytecode, so it is made here. A wrong argument shows here too, before any boot.
    subprocess.run([sys.executable, "-m", "compileall", "-q", "agentguard", "tui"], cwd=CHECKOUT, check=True)
    listed = subprocess.run(
        [*command, "--collect-only", "-q"], cwd=CHECKOUT, env=os.environ | variables, capture_output=True, text=True
    )
    if listed.returncode:
        sys.exit(listed.stdout + listed.stderr)

    # As root, which runs the cases that need root, and the others as an unprivileged user.
    variables |= {"PATH": f"{Path(sys.executable).parent}:{CHECKOUT}/.venv/npm/bin:{machine.SYSTEM_PATH}:/usr/sbin"}
    settings = [f"{name}={value}" for name, value in (variables | {"LANG": "C.UTF-8"}).items()]
    settings += timeouts.ASSIGNMENTS or [f"{timeouts.VARIABLE}={TIMEOUT_SCALE}"]
    script = f"cd {shlex.quote(str(CHECKOUT))}; exec {shlex.join(['env', *settings, *command, '-p', 'no:terminal'])}"
    statuses = {}
    for kernel in dict.fromkeys(options.kernel or machine.KERNELS):
        with machine.booted(3072, kernel=kernel, disks=file_systems, own_clock=True) as guest:
            for file_system in file_systems:
                name = f"Linux {guest.sh('uname -r')} on {file_system}"
                print(f"== {name}", flush=True)
                with guest.mounted(file_system, "/var/tmp"):
                    done = guest.call(script, root=True, status=None, seconds=WEEK, follow=show)
                statuses[name] = done.returncode
    print("", *(f"{name}: {'FAILED' if status else 'passed'}" for name, status in statuses.items()), sep="\n")
    return 1 if any(statuses.values()) else 0


def show(line):
    print(line, end="", flush=True)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except pytest.skip.Exception as lacking:
        sys.exit(f"tests/run kernels: {lacking}")
