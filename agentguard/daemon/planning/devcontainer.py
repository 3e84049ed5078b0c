"""Applies a trusted `devcontainer.json` to a run: its variables, and its commands before the task's own."""

import contextlib
import fnmatch
import functools
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from agentguard import errors
from agentguard.credentials.secrets import Secret, redact
from agentguard.daemon.planning.proxy_config import ProxyPlan
from agentguard.errors import AgentGuardError
from agentguard.policy.devcontainer import properties
from agentguard.policy.devcontainer.discovery import Found
from agentguard.policy.devcontainer.settings import CREATE_COMMANDS, MAX_EXPANDED, Devcontainer, Expander
from agentguard.policy.schema import Policy
from agentguard.protocol.left_out import LeftOut
from agentguard.proxy.tls import ca_bundle
from agentguard.sandbox.images.store import StoredImage

_LABEL = "devcontainer.metadata"
_OF_THE_SANDBOX = ("HOME", "PWD", "AGENTGUARD_*", "*_[Pp][Rr][Oo][Xx][Yy]", "GIT_SSH*", *ca_bundle.VARIABLES)


def left_out(found: Found, image: StoredImage | None) -> list[LeftOut]:
    """Name what a new task lacks of the file, and of its image's label."""
    if found.settings and image and _LABEL in image.labels:
        return [*found.left_out, *properties.of_label(image.labels[_LABEL], image.name, found.settings.file)]
    return list(found.left_out)


@contextlib.contextmanager
def named_if_its_image_fails(settings: Devcontainer | None) -> Iterator[None]:
    """Add to an error that the file chose the image, and how to do without it."""
    try:
        yield
    except AgentGuardError as error:
        if not (settings and settings.image):
            raise
        fix = f"{error.fix} (or do without: --image none, or devcontainer.enabled = false in your config)"
        raise AgentGuardError(f"{error.message} {settings.file} names it.", fix, error.status) from None


def without_secrets(settings: Devcontainer | None, secrets: Iterable[Secret]) -> Devcontainer | None:
    """Return the settings to store, with a placeholder wherever they hold a credential."""
    if not settings:
        return None
    hide = functools.partial(redact, known=list(secrets))
    return msgspec.structs.replace(
        settings,
        container_env={name: hide(text) for name, text in settings.container_env.items()},
        remote_env={name: text and hide(text) for name, text in settings.remote_env.items()},
        commands={name: [list(map(hide, line)) for line in lines] for name, lines in settings.commands.items()},
    )


def _locked(policy: Policy, proxy: ProxyPlan | None) -> dict[str, list[str]]:
    """Return the patterns of the variables that the file may not set, by the reason."""
    agent, secrets = policy.agent, proxy.secrets.values() if proxy else ()
    selecting = (text for one in agent.providers for text in (*one.when, *one.also, *one.url))
    return {
        "the sandbox and its proxy set such variables": list(_OF_THE_SANDBOX),
        "only your credentials set such variables": [
            *policy.credentials,
            *(name for one in secrets if one.source for name in one.source.variables(one.placeholder)),
        ],
        "only you choose your agent's provider and settings": [
            *re.findall(r"\benv\.(\w+\*?)", " ".join((*selecting, *agent.sources))),
            *(value[1:].partition("/")[0] for value in agent.moved.values()),
            *agent.acp.env,
            agent.acp.program_variable,
        ],
        "your policy or your package settings decide that": [
            *policy.env.set,
            *(proxy.packages.variables if proxy and proxy.packages else ()),
        ],
    }


def without_locked(
    settings: Devcontainer, policy: Policy, proxy: ProxyPlan | None = None
) -> tuple[Devcontainer, list[LeftOut]]:
    """Take out the variables that the file may not set, and name them."""
    free, named = list(settings.container_env | settings.remote_env), []
    for why, patterns in _locked(policy, proxy).items():
        if locked := [name for name in free if any(fnmatch.fnmatchcase(name, one) for one in patterns)]:
            named.append(LeftOut(f"{properties.listed(locked)} of {settings.file}", why, "env.set in your config"))
            free = [name for name in free if name not in locked]
    container_env = {name: value for name, value in settings.container_env.items() if name in free}
    remote_env = {name: value for name, value in settings.remote_env.items() if name in free}
    return msgspec.structs.replace(settings, container_env=container_env, remote_env=remote_env), named


def _too_large(settings: Devcontainer, what: str) -> AgentGuardError:
    return AgentGuardError(
        f"the {what} of {settings.file} come to more than {MAX_EXPANDED} bytes.", "Move them into a script."
    )


def variables(settings: Devcontainer, root: str, env: Mapping[str, str]) -> dict[str, str]:
    """Return a run's variables with the file's. What its PATH lacks of the task's follows it, so the agent is found."""
    expander = Expander(root, env)
    try:
        expander.env = inside = {**env, **{key: expander.expand(text) for key, text in settings.container_env.items()}}
        remote = {name: text and expander.expand(text) for name, text in settings.remote_env.items()}
    except OverflowError:
        raise _too_large(settings, "variables") from None
    result = {name: value for name, value in (inside | remote).items() if value is not None}
    if result.get("PATH") != env["PATH"]:
        folders = (*result.get("PATH", "").split(":"), *env["PATH"].split(":"))
        result["PATH"] = ":".join(dict.fromkeys(filter(None, folders)))
    return result


def after_commands(
    settings: Devcontainer | None, root: str, env: Mapping[str, str], argv: list[str], *, required: bool
) -> list[str]:
    """Wrap `argv` so that the file's commands run first, with their output on stderr.

    One that creates the environment leaves a mark in HOME, and so runs until it has succeeded once. The first to fail
    ends the rest, and `argv` too if they are `required`.
    """
    if not settings or not settings.commands:
        return argv
    expander, steps = Expander(root, env), []
    try:
        for name, lines in settings.commands.items():
            step = _step(settings.file, name, [list(map(expander.expand, line)) for line in lines])
            mark = shlex.quote(f"{env['HOME']}/.{name}.done")
            steps.append(f"if [ ! -e {mark} ]; then {step}; : >{mark}; fi" if name in CREATE_COMMANDS else step)
    except OverflowError:
        raise _too_large(settings, "commands") from None
    failure = f"exit {errors.FAILED}" if required else ":"
    script = f'(cd {shlex.quote(root)} || exit; {"; ".join(steps)}) </dev/null >&2 || {failure}; exec "$@"'
    if len(os.fsencode(script)) > MAX_EXPANDED:
        raise _too_large(settings, "commands")
    return ["/bin/sh", "-c", script, "agentguard", *argv]


def _step(file: str, name: str, lines: list[list[str]]) -> str:
    """Return shell text that runs a property's command lines at the same time, and exits if any of them fails."""
    if len(lines) == 1:
        run = f"(exec {shlex.join(lines[0])})"
    else:
        started = "".join(f'(exec {shlex.join(line)}) & set -- "$@" $!; ' for line in lines)
        waited = "agentguard_status=0; for agentguard_job do wait $agentguard_job || agentguard_status=$?; done"
        run = f"(set --; {started}{waited}; exit $agentguard_status)"
    failed = shlex.quote(f"agentguard: {name} of {file} failed with status ")
    fix = shlex.quote(f'.\n  Fix: correct it, or put devcontainer.skip = ["{name}"] in .agentguard.toml for new tasks')
    return f"echo 'agentguard: running {name}'; {run} || {{ printf '%s\\n' {failed}$?{fix}; exit 1; }}"
