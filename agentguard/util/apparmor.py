"""AppArmor's restriction of user namespaces, which a profile for the installed command lifts."""

import hashlib
import os
import shlex
import sys

from agentguard import paths

_PROFILES = "/etc/apparmor.d"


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


def profile_path(program: str) -> str:
    """Return where a command's profile is installed. Each has its own, since each user may have an installation."""
    return f"{_PROFILES}/agentguard-{hashlib.sha256(os.fsencode(os.path.realpath(program))).hexdigest()[:8]}"


def profile_text(program: str) -> str:
    with open(os.path.join(paths.shipped("systemd"), "agentguard.apparmor")) as template:
        text = template.read().replace("agentguard-@ID@", os.path.basename(profile_path(program)))
    return text.replace("@PROGRAM@", os.path.realpath(program))


def has_profile() -> bool:
    """Tell whether a profile is installed for this virtual environment's command."""
    return (program := installed_command()) is not None and os.path.exists(profile_path(program))
