"""Builds what a task's command starts with: its variables, its arguments and its CA files."""

import os
import re
import shutil
from collections.abc import Mapping

from agentguard import errors, paths
from agentguard.credentials import agent_keys
from agentguard.credentials.secrets import Secret, redact
from agentguard.daemon.planning.proxy_config import ProxyPlan
from agentguard.errors import AgentGuardError
from agentguard.git.gitconfig import ignore_pattern
from agentguard.policy.schema import Policy
from agentguard.protocol import git_ssh
from agentguard.protocol.loopback import PROXY_PORT
from agentguard.proxy.tls import ca_bundle, nssdb
from agentguard.sandbox.mounts import etc, tool_roots
from agentguard.sandbox.mounts.builder import OWN


def not_found(program: str) -> AgentGuardError:
    return AgentGuardError(
        f"{program}: command not found.",
        "Check its spelling, and that it is installed and on PATH.",
        errors.NOT_FOUND,
    )


# They name tools and locales, which an image does not have there.
_OF_THIS_SYSTEM = re.compile("|".join(("PATH", "LANG", "LC_.*", "LOCALE_ARCHIVE", *tool_roots.MANAGER_VARIABLES)))
_STATE_VARIABLES = (
    *("CLAUDE_CONFIG_DIR", "CODEX_HOME", "COPILOT_HOME", "GEMINI_CLI_HOME", "TMPDIR"),
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"),
)


def host_program(argv0: str, cwd: str, env: Mapping[str, str], repo: str) -> tuple[str, ...]:
    """Return the command's path if it is named by one, since it may need mounting. Fail if PATH has no such command."""
    if "/" in argv0:
        return (os.path.normpath(os.path.join(cwd, argv0)),)
    folders = [os.path.join(cwd, folder) for folder in env.get("PATH", os.defpath).split(":")]
    # What the repository's own directories hold is known only inside.
    if not shutil.which(argv0, os.F_OK, ":".join(folders)) and not any(paths.is_within(f, repo) for f in folders):
        raise not_found(argv0)
    return ()


def trust_files(proxy: ProxyPlan, caller: Mapping[str, str], directory: str) -> dict[str, str]:
    """Map the sandbox's paths for CA bundles to the task's own bundle files in `directory`."""
    places = {f"{OWN}/{name}": name for name in (ca_bundle.BUNDLE, ca_bundle.ADDED, nssdb.DIRECTORY)}
    places |= ca_bundle.usual_places(caller)
    return {place: os.path.join(directory, name) for place, name in places.items()} if proxy.trust.adds else {}


def trust_home_files(proxy: ProxyPlan, home: str) -> dict[str, str]:
    """Return the files in HOME by which Chromium finds the task's roots."""
    return nssdb.home_files(home, f"{OWN}/{nssdb.DIRECTORY}") if proxy.trust.adds else {}


def passed(policy: Policy, caller: Mapping[str, str]) -> dict[str, str]:
    """Return those of the caller's variables that a task gets."""
    names = ("PATH", *tool_roots.MANAGER_VARIABLES, *policy.env.passed)
    prefixes = tuple(name[:-1] for name in names if name.endswith("*"))
    given = ((name, value) for name, value in caller.items() if name != agent_keys.VARIABLE)
    return {name: value for name, value in given if name in names or name.startswith(prefixes)}


def state_in(root: str, policy: Policy, caller: Mapping[str, str]) -> list[str]:
    """Return ignore patterns for the places in the repository where a variable makes programs keep their state."""
    env = passed(policy, caller) | policy.env.set
    moving = (value[1:].partition("/")[0] for value in policy.agent.moved.values())
    places = (os.path.normpath(env[name]) for name in (*_STATE_VARIABLES, *moving) if name in env)
    inside = {os.path.relpath(place, root) for place in places if place.startswith(f"{root}/")}
    return sorted(map(ignore_pattern, inside))


def variables(
    proxy: ProxyPlan,
    caller: Mapping[str, str],
    of_tools: Mapping[str, str],
    *,
    home: str,
    task: str,
    of_image: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Build the command's environment, with the proxy's variables, and placeholders in place of secrets."""
    policy, secrets = proxy.policy, proxy.secrets
    env = {"USER": etc.user_name(), "LOGNAME": etc.user_name(), "SHELL": etc.shell(), "PATH": os.defpath}
    if of_image:
        env |= {"LANG": "C.UTF-8", **of_image}
        caller = {name: value for name, value in caller.items() if not _OF_THIS_SYSTEM.fullmatch(name)}
    env |= {**of_tools, **passed(policy, caller), **(proxy.packages.variables if proxy.packages else {})}
    # The caller's proxy cannot be reached from inside, and its URL may hold a password.
    env = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
    env["HOME"] = home
    for name in ("HTTPS_PROXY", "HTTP_PROXY"):
        env[name] = env[name.lower()] = f"http://127.0.0.1:{PROXY_PORT}"
    env["NO_PROXY"] = env["no_proxy"] = "localhost,127.0.0.1,::1"
    if proxy.trust.adds:
        env |= {variable: f"{OWN}/{name}" for variable, name in ca_bundle.VARIABLES.items()}
    if policy.network.ssh_remotes or policy.network.ssh:
        env |= {"GIT_SSH_COMMAND": f"bash {OWN}/{git_ssh.FILE_NAME}", "GIT_SSH_VARIANT": "ssh"}
    for secret in secrets.values():
        added = secret.source.variables(secret.placeholder) if secret.source else {}
        env = {name: value for name, value in (env | added).items() if value is not None}
    env |= {name: _with_placeholders(text, secrets) for name, text in policy.env.set.items()}
    # Whichever way a managed secret got into a variable, its placeholder goes in instead.
    env = {name: redact(value, proxy.every_secret) for name, value in env.items()}
    return env | {name: secret.placeholder for name, secret in secrets.items()} | {"AGENTGUARD_TASK": task}


def _with_placeholders(text: str, secrets: Mapping[str, Secret]) -> str:
    for name, secret in secrets.items():
        text = text.replace(f"${{placeholder:{name}}}", secret.placeholder)
    return text


def after_setup(setup: str, root: str, argv: list[str]) -> list[str]:
    """Wrap `argv` so that the setup command runs first. Its output goes to stderr, since stdout is the command's."""
    failed = f'echo "agentguard: the setup command failed with status $?." >&2; exit {errors.FAILED}'
    script = f'(cd "$1" && /bin/sh -ec "$2") </dev/null >&2 || {{ {failed}; }}; shift 2; exec "$@"'
    return ["/bin/sh", "-c", script, "agentguard", root, setup, *argv]
