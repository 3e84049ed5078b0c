"""A copy of our own Python to run under another kernel, so an image needs none and its guest is always this release."""

import asyncio
import os
import subprocess

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.sandbox.mounts.builder import OWN
from agentguard.util import timeouts

PLACE = f"{OWN}/runtime"
# Not by its usual name, since agents run `pkill -f python`.
COMMAND = (f"{PLACE}/lib/ld.so", f"{PLACE}/bin/interpreter", f"{PLACE}/start")
VARIABLES = (
    f"LD_LIBRARY_PATH={PLACE}/lib",
    f"PYTHONHOME={PLACE}",
    f"PYTHONPATH={PLACE}/modules",
    "PYTHONNOUSERSITE=1",
    "PYTHONUTF8=1",
    "HOME=/",
    *timeouts.ASSIGNMENTS,
)


class PythonBundle:
    """The bundle for one module, which is built on first use."""

    def __init__(self, data_dir: str, module: str) -> None:
        self._command = paths.python_command(
            "agentguard.sandbox.transport.bundle_python", module, os.path.join(data_dir, "runtimes", module)
        )
        self._directory = ""
        self._lock = asyncio.Lock()

    async def directory(self) -> str:
        """Return the bundle's directory on the host, building it if needed. In the sandbox it must be at PLACE."""
        async with self._lock:
            if not os.path.isdir(self._directory):
                done = await asyncio.to_thread(subprocess.run, self._command, env={}, capture_output=True)
                if done.returncode:
                    output = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                    raise AgentGuardError(
                        f"cannot copy Python for the guest: {output}.",
                        "Check that the data directory's disk has room, and that Python is linked dynamically.",
                    )
                self._directory = os.fsdecode(done.stdout).removesuffix("\n")
            return self._directory
