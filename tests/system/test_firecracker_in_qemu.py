"""The conformance suite and the tests of snapshots on a real Firecracker, in an emulated machine that has KVM.

FIRECRACKER names the program. NESTED may hold other arguments for pytest. With `-s`, each case is printed as it ends.
It is also added to the file that CASE_LOG names, if any, and a later run leaves out the cases that have passed there.
"""

import compileall
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import isolation
from support.backends import BUILT
from support.machine import booted

HOURS = 3
SCALE = 20
SUITE = "tests/system/test_backend_conformance.py tests/system/test_microvm_snapshots.py -k firecracker"


def share(program, image):
    """Put Firecracker and the image where the machine sees them, and compile the code, which it cannot."""
    shutil.rmtree(folder := isolation.CHECKOUT / ".venv/firecracker", ignore_errors=True)
    for name in BUILT:
        shutil.copytree(image.data / name, folder / "data" / name)
    shutil.copy(program, folder / "firecracker")
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    for source in ("agentguard", "tests/support"):
        compileall.compile_dir(isolation.CHECKOUT / source, quiet=1)
    return folder


def follow(machine, log):
    """Print and record each case as it ends, and return pytest's exit status."""
    seen, status = 0, ""
    while not status:
        time.sleep(20)
        status, *lines = machine.call("echo $(cat /tmp/status 2>/dev/null); cat /tmp/cases").stdout.split("\n")[:-1]
        for line in lines[seen:]:
            print("{outcome} in {seconds} s: {case}\n{why}".format_map(json.loads(line)).strip(), flush=True)
            with log.open("a") as file:
                print(line, file=file)
        seen = len(lines)
    return int(status)


@pytest.mark.slow
@pytest.mark.timeout(HOURS * 3600)
def test_the_suite_passes_on_firecracker_in_an_emulated_machine(image_or_skip, tmp_path):
    program = os.environ.get("FIRECRACKER") or pytest.skip("FIRECRACKER names no program")
    folder, log = share(program, image_or_skip()), Path(os.environ.get("CASE_LOG") or tmp_path / "cases")
    earlier = map(json.loads, log.read_text().splitlines() if log.exists() else ())
    done = shlex.join(f"--deselect={one['case']}" for one in earlier if one["outcome"] == "passed")
    options = f"-p support.case_log -m '' --forbid-skips --tb=short {done} {os.environ.get('NESTED', SUITE)}"
    with booted(megabytes=3072) as machine:
        machine.load_kvm()
        machine.call("mount -o remount,size=16G /", root=True)  # on a disk that is nearly full, no snapshot is made
        machine.call(f"""
            cd {isolation.CHECKOUT}; touch /tmp/cases
            export PATH={folder}:$PATH PYTHONPATH=tests CASE_LOG=/tmp/cases BUILT_IMAGE={folder}/data
            export AGENTGUARD_TIMEOUT_SCALE={SCALE}
            (set +e; {sys.executable} -m pytest {options}; echo $? > /tmp/status) > /tmp/output 2>&1 &
        """)
        assert follow(machine, log) == 0, machine.sh("tail -n 100 /tmp/output")
