"""AppArmor's restriction of user namespaces, which a profile for the installed command lifts."""

import os
import shlex
import sys


def restricts_namespaces() -> bool:
    try:
        with open("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") as file:
            return file.read().strip() == "1"
    except OSError:
        return False


def installed_command() -> str | None:
    """Return the `agentguard` of this virtual environment, if there is one."""
    return path if os.path.isfile(path := os.path.join(os.path.dirname(sys.executable), "agentguard")) else None


def install_command() -> str:
    """Return the line that installs the profile. Root must leave no bytecode in the user's environment."""
    program = shlex.quote(path) if (path := installed_command()) else '"$(command -v agentguard)"'
    return f"sudo env PYTHONDONTWRITEBYTECODE=1 {program} doctor --install-apparmor-profile"
