"""The conformance suite on a real Firecracker, for a machine without KVM: an emulated one has it.

FIRECRACKER names the program. NESTED may hold other arguments for pytest.
"""

import os
import shutil
import sys

import pytest

from support import isolation, roots
from support.machine import booted

HOURS = 3


@pytest.mark.slow
@pytest.mark.timeout(HOURS * 3600)
def test_the_suite_passes_on_firecracker_in_an_emulated_machine():
    program = os.environ.get("FIRECRACKER") or pytest.skip("FIRECRACKER names no program")
    folder = isolation.CHECKOUT / ".venv/firecracker"  # the machine sees the checkout
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(program, folder / "firecracker")
    kernel, chosen = roots.kernel(), os.environ.get("NESTED", "tests/system/test_backend_conformance.py -k firecracker")
    with booted(megabytes=6144) as machine:
        machine.load_kvm()
        script = f"""
            cd {isolation.CHECKOUT}
            PATH={folder}:$PATH GUEST_KERNEL={kernel} {sys.executable} -m pytest -v --tb=short --timeout=0 {chosen}
        """
        print(machine.sh(script, seconds=HOURS * 3600 - 600))
