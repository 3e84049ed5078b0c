"""Plans a task's Docker engine: its settings, and what it changes for the command."""

import codecs
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.policy.hosts import Target
from agentguard.policy.network import NetworkRules
from agentguard.policy.schema import Policy
from agentguard.protocol import docker
from agentguard.protocol.left_out import LeftOut
from agentguard.protocol.loopback import PROXY_PORT
from agentguard.proxy.tls import ca_bundle
from agentguard.sandbox.mounts.builder import OWN
from agentguard.sandbox.spec import DockerOptions

NOTICE = "With Docker, the command is in effect root in its VM. The VM and the proxy still confine it."

_DOCKER_HUB = Target("registry-1.docker.io", 443)
_PROXY = f"http://127.0.0.1:{PROXY_PORT}"
_OF_THE_ENGINE = ("PATH", "SSL_CERT_FILE", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY")
_OF_ANOTHER_ENGINE = ("DOCKER_CONTEXT", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH")
_MAX_BYTES = 1024 * 1024


class _DaemonJson(msgspec.Struct, rename="kebab", omit_defaults=True):
    registry_mirrors: list[str] = []
    insecure_registries: list[str] = []


def check(policy: Policy) -> None:
    """Raise AgentGuardError if the policy asks for an engine on a back end that cannot confine one."""
    if policy.docker and policy.backend != "microvm":
        raise AgentGuardError(
            f"Docker needs a kernel that the task may be root of, which the {policy.backend} back end lacks.",
            'Add --backend microvm to --docker, or backend = "microvm" to docker = true.',
        )


def variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the command's environment with the engine's socket, and with no proxy for the containers' addresses."""
    direct = ",".join(filter(None, (env.get("NO_PROXY"), docker.CONTAINER_ADDRESSES)))
    kept = {name: value for name, value in env.items() if name not in _OF_ANOTHER_ENGINE}
    return kept | {"DOCKER_HOST": f"unix://{docker.SOCKET}", "NO_PROXY": direct, "no_proxy": direct}


def engine(
    policy: Policy, env: Mapping[str, str], caller: Mapping[str, str], image: str | None, *, adds_roots: bool
) -> tuple[DockerOptions, list[LeftOut]]:
    """Return the engine's settings, and what it lacks. `env` is the command's environment."""
    config, left_out = _registries(caller)
    if NetworkRules(policy.network, {}).connection(_DOCKER_HUB).unknown and not config.get("registry-mirrors"):
        left_out.append(LeftOut("Docker Hub and other registries", "they are not allowed hosts", "--preset registries"))
    own = {name: env[name] for name in _OF_THE_ENGINE if name in env}
    own["PATH"] = ":".join(filter(os.path.isabs, env["PATH"].split(":"))) or os.defpath
    containers = {
        "proxy": _PROXY,
        "roots": OWN if adds_roots else None,
        "bundle": ca_bundle.BUNDLE,
        "keystore": ca_bundle.KEYSTORE,
        "variables": ca_bundle.VARIABLES,
        "system_bundles": ca_bundle.SYSTEM_BUNDLES,
    }
    return DockerOptions(own, config, containers, image), left_out


def _registries(caller: Mapping[str, str]) -> tuple[dict[str, Any], list[LeftOut]]:
    """Return what the user's own engine is told of registries: a rootless one, Docker Desktop or the system's."""
    rootless = f"{paths.xdg(caller, 'XDG_CONFIG_HOME', '.config')}/docker"
    folders = (rootless, f"{paths.home(caller)}/.docker", docker.CONFIG_DIR)
    if not (path := next(filter(os.path.isfile, (f"{folder}/daemon.json" for folder in folders)), None)):
        return {}, []
    what = f"the registries of {path}"
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES).removeprefix(codecs.BOM_UTF8).strip()
        found = msgspec.json.decode(content or b"{}", type=_DaemonJson)
    except OSError as error:
        return {}, [LeftOut(what, f"it cannot be read ({error.strerror})", f"chmod a+r {path}")]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return {}, [LeftOut(what, "it is not a valid daemon.json", f"dockerd --validate --config-file {path}")]
    if any("@" in text for text in (*found.registry_mirrors, *found.insecure_registries)):
        return {}, [LeftOut(what, "an address has a login in it", "Take that out, and use [credentials]")]
    return msgspec.to_builtins(found), []
