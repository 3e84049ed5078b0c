"""Finds agentguard's directories and files, and compares and resolves paths.

The XDG rules are applied here, not by a library: every command needs them before it can reach the
daemon, and the daemon applies them to its caller's environment, never to its own.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

PACKAGE = os.path.dirname(os.path.abspath(__file__))
_SHIPPED = f"{PACKAGE}/_shipped" if os.path.isdir(f"{PACKAGE}/_shipped") else os.path.dirname(PACKAGE)
TIMEOUT_SCALE_VARIABLE = "AGENTGUARD_TIMEOUT_SCALE"
_MAX_LINKS = 40  # as in path_resolution(7)

python_command_checks: list[Callable[[], None]] = []  # each raises if no process may be started from the package


def home(env: Mapping[str, str]) -> str:
    if os.path.isabs(env.get("HOME", "")):
        return os.path.normpath(env["HOME"])
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return "/nonexistent"


def xdg(env: Mapping[str, str], variable: str, default: str) -> str:
    """Return the directory that an XDG variable names, or `default` under HOME if that is not an absolute path."""
    value = env.get(variable, "")
    return os.path.normpath(value) if os.path.isabs(value) else os.path.join(home(env), default)


def config_dir(env: Mapping[str, str]) -> str:
    return os.path.join(xdg(env, "XDG_CONFIG_HOME", ".config"), "agentguard")


def data_dir(env: Mapping[str, str]) -> str:
    return os.path.join(xdg(env, "XDG_DATA_HOME", ".local/share"), "agentguard")


def socket_address(data_dir_fd: int) -> str:
    """Return the control socket's address, through a descriptor, since an address holds only 107 bytes.

    It lives beside the state that it serves and not in XDG_RUNTIME_DIR, so that a login shell and a
    cron job, of which only one has that variable, find the same daemon.
    """
    return f"/proc/self/fd/{data_dir_fd}/control.sock"


def session_bus(env: Mapping[str, str]) -> str | None:
    """Return the session bus's address, found as libdbus finds it, but without autolaunch."""
    if address := env.get("DBUS_SESSION_BUS_ADDRESS"):
        return address
    if os.path.isabs(runtime := env.get("XDG_RUNTIME_DIR", "")) and os.path.exists(path := f"{runtime}/bus"):
        escaped = (chr(c) if bytes([c]).isalnum() or c in b"/._-" else f"%{c:02x}" for c in os.fsencode(path))
        return "unix:path=" + "".join(escaped)
    return None


def expand(path: str, env: Mapping[str, str]) -> str:
    """Replace a leading `~` with the caller's HOME."""
    return os.path.normpath(home(env) + path[1:] if path == "~" or path.startswith("~/") else path)


def is_within(path: str, directory: str) -> bool:
    """Tell whether `path` is `directory` or lies below it, without resolving symlinks."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def link_chain(path: str) -> list[str]:
    """Return each symbolic link that resolving an absolute path passes, and then where it ends."""
    links: list[str] = []
    here, pending = "/", path.split("/")[::-1]
    while pending and len(links) < _MAX_LINKS:
        step = os.path.normpath(os.path.join(here, pending.pop()))
        try:
            target = os.readlink(step)
        except (OSError, ValueError):
            here = step
            continue
        links.append(step)
        here = "/" if target.startswith("/") else here
        pending += target.split("/")[::-1]
    return [*links, here]


def work_trees(path: str) -> list[str]:
    """Return the git work trees that an absolute path is in, the innermost first."""
    found = []
    while (parent := os.path.dirname(path)) != path:
        if os.path.lexists(os.path.join(path, ".git")):
            found.append(path)
        path = parent
    return found


def shipped(name: str) -> str:
    """Return the path of a data directory, which is inside the package in a wheel, and beside it in a checkout."""
    return os.path.join(_SHIPPED, name)


def python_command(module: str, *arguments: str) -> list[str]:
    """Return a command that calls `module.main()` from this same installation, whatever its environment.

    The working directory stays off the search path: it is usually a repository. So do the entries of
    PYTHONPATH that are in a repository, unless agentguard itself is installed there. The command carries our
    scale of time limits.
    """
    for check in python_command_checks:
        check()
    script_dir = [] if sys.flags.safe_path else sys.path[:1]
    search = [entry for entry in sys.path[len(script_dir) :] if os.path.isabs(entry)]
    for entry in map(os.path.abspath, os.environ["PYTHONPATH"].split(":") if os.environ.get("PYTHONPATH") else ()):
        if entry in search and not all(is_within(PACKAGE, top) for top in work_trees(os.path.realpath(entry))):
            search.remove(entry)
    if (parent := os.path.dirname(PACKAGE)) not in search:
        search.append(parent)
    code = f"import sys; sys.path[:] = {search!a}; from {module} import main; sys.exit(main())"
    if sys.version_info >= (3, 15):  # a lazy import would come due in a sandbox, where nothing can be imported
        code = f"import sys; sys.set_lazy_imports_filter(lambda *_: False); {code}"
    if scale := os.environ.get(TIMEOUT_SCALE_VARIABLE):
        code = f"import os; os.environ[{TIMEOUT_SCALE_VARIABLE!a}] = {scale!a}; {code}"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", code, *arguments]
