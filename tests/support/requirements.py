"""What a test needs of the machine. Without it the test is skipped, and the run's last lines say so."""

import collections
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agentguard.sandbox import syscalls

USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"
_INSTALL = "not installed: "
# Debian's package of each program that is not named after it. The agents come with npm, by way of tests/run.
_PACKAGES = {
    "apt-get": "apt",
    "busybox": "busybox-static",
    "bwrap": "bubblewrap",
    "cc": "gcc",
    "claude": "npm",
    "codex": "npm",
    "dbus-send": "dbus-bin",
    "docker": "docker.io",
    "dockerd": "docker.io",
    "filefrag": "e2fsprogs",
    "gnome-keyring-daemon": "gnome-keyring",
    "go": "golang-go",
    "gpg": "gnupg",
    "java": "default-jdk-headless",
    "mke2fs": "e2fsprogs",
    "mkfs.btrfs": "btrfs-progs",
    "mkfs.ext4": "e2fsprogs",
    "mkfs.xfs": "xfsprogs",
    "mksquashfs": "squashfs-tools",
    "newuidmap": "uidmap",
    "node": "nodejs",
    "playwright-core": "npm",
    "qemu-system-x86_64": "qemu-system-x86",
    "ssh": "openssh-client",
    "ssh-keygen": "openssh-client",
    "sshd": "openssh-server",
    "systemd-analyze": "systemd",
    "systemd-socket-activate": "systemd",
    "unsquashfs": "squashfs-tools",
    "/usr/bin/python3": "python3",
}
# Programs that tests call from their shell scripts, and that a small system lacks.
_OPTIONAL = re.compile(
    r"""(?<![\w./=-])(curl|openssl|gcc|make|node|npm|cargo|ssh|ssh-keygen|gpg|git[ -](?:lfs|crypt)|zsh|fish)(?=\s|$)"""
)


def _system_path():
    """Add the places of git and of this Python to the usual ones, where those lack them. GIT_UNDER_TEST goes first."""
    first = [os.path.dirname(git)] if (git := os.environ.get("GIT_UNDER_TEST")) else []
    own = {"git": Path(shutil.which("git")).parent, "python3": Path(sys.base_prefix, "bin")}
    lacking = [str(own[name]) for name in own if not shutil.which(name, path=USUAL_PATH)]
    return ":".join([*first, USUAL_PATH, *lacking])


SYSTEM_PATH = _system_path()


def skip_without(package):
    pytest.skip(_INSTALL + package)


def need(program, path=None):
    """Give the program's path, or skip the test."""
    return shutil.which(program, path=path) or skip_without(_PACKAGES.get(program, program))


def need_programs_in(command, path=""):
    """Skip the test if a command line calls a missing program. Its failure could pass for a sandbox's refusal."""
    for name in _OPTIONAL.findall(command):
        need(name.replace(" ", "-"), f"{path}:{SYSTEM_PATH}".lstrip(":"))


LANDLOCK_ABI = syscalls.landlock_abi()
needs_landlock = pytest.mark.skipif(LANDLOCK_ABI < 2, reason="needs Landlock, of Linux 5.19")


GIT_VERSION = tuple(map(int, re.findall(r"\d+", subprocess.getoutput(f"PATH={SYSTEM_PATH} git --version"))[:2]))


def needs_git(minor):
    return pytest.mark.skipif((2, minor) > GIT_VERSION, reason=f"needs git 2.{minor}")


def without_kernel_notices(lines):
    """Leave out what every task says at its start on a kernel before Linux 7.1."""
    return [line for line in lines if LANDLOCK_ABI >= 9 or not re.match(r"(agentguard: )?Landlock ", line)]


def need_ptrace():
    """Skip the test where Yama keeps a user from reading the memory of their own daemon."""
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and int(scope.read_text()) > (0 if os.getuid() else 2):
        pytest.skip("needs kernel.yama.ptrace_scope = 0")


def summary(reasons):
    """Give the lines that tell why tests were skipped, and last what to install."""
    counts = collections.Counter(reason.removeprefix("Skipped: ") for reason in reasons)
    missing = {reason: counts.pop(reason) for reason in sorted(counts) if reason.startswith(_INSTALL)}
    lines = [f"{count} skipped: {reason}" for reason, count in sorted(counts.items())]
    if missing:
        packages = " ".join(reason.removeprefix(_INSTALL) for reason in missing)
        lines.append(f"{sum(missing.values())} skipped for missing programs. Install (Debian's names): {packages}")
    return lines
