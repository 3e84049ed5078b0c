"""The check on the value of each policy key, beyond its type."""

import ipaddress
import re
from collections.abc import Callable

from agentguard.policy import agent, clouds, globs, image_reference, ssh, values
from agentguard.policy.devcontainer import properties
from agentguard.policy.hosts import HostPattern, parse_ports, parse_target
from agentguard.policy.schema import FilesystemPolicy, LimitsPolicy, NetworkPolicy
from agentguard.policy.values import Section

SOURCE_KINDS = ("env", "file", "keyring", "command", "login", "aws", "google")


def _credential_host(text: str) -> None:
    if HostPattern.parse(text).host == "*":
        raise ValueError("name the hosts that may receive this credential")


def _source(text: str) -> None:
    kind, _, rest = text.partition(":")
    if kind not in SOURCE_KINDS or not rest.strip():
        raise ValueError("write env:VARIABLE, file:PATH, keyring:NAME or command:COMMAND")
    if kind in ("env", "file"):
        (values.variable if kind == "env" else values.host_path)(rest)
    if kind in ("aws", "google"):
        (clouds.AwsSource.parse if kind == "aws" else clouds.google_scopes)(rest)


def _header(text: str) -> None:
    framing = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "accept-encoding")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", text) or text.lower() in framing:
        raise ValueError("name the header that carries the key, as in X-Service-Token")


def _parameter(text: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_.$-]+", text):
        raise ValueError("name the query parameter that carries the key, as in api_key")


def _address_range(text: str) -> None:
    try:
        ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise ValueError("write an address or a range of them, as in 198.18.0.0/15") from None


def _method(text: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z_-]*", text):
        raise ValueError("write a method such as GET; leave `methods` out to mean all of them")


def _url_path(text: str) -> None:
    if not text.startswith("/") or re.search(r"[?#]|/\.\.?(/|$)|//", text):
        raise ValueError("write a path that starts with /, without a query, // or ..")
    globs.check(text)


def _repository(text: str) -> None:
    host, _, path = text.partition("/")
    if not path or "://" in text:
        raise ValueError("write HOST/PATH, as in github.com/me/project or github.com/me/*")
    HostPattern.parse(host)
    globs.check(path)


def _host_and_path(text: str) -> None:
    host, slash, path = text.partition("/")
    if not slash or "://" in text:
        raise ValueError("write HOST/PATH, as in api.example.com/v1/**")
    HostPattern.parse(host)
    _url_path(slash + path)


def _ref(text: str) -> None:
    if not text.startswith("refs/"):
        raise ValueError("write the whole name, as in refs/heads/main or refs/heads/agentguard/**")
    globs.check(text)


def _proxy(text: str) -> None:
    if not (match := re.fullmatch(r"|https?://(?:([^/]*)@)?([^/@]+)/?", text)):
        raise ValueError('write http://HOST:PORT or https://HOST:PORT, or "" for no proxy')
    if ":" in (match[1] or ""):
        raise ValueError('take the password out, and name its source: network.proxy_password = "keyring:proxy"')
    if text:
        parse_target(match[2], 80)


def _image_name(text: str) -> None:
    if not image_reference.is_local_name(text):
        raise ValueError("an image's name has up to 64 letters, digits, dots, dashes and underscores")


def _folder_name(text: str) -> None:
    if "/" in text or text in (".", ".."):
        raise ValueError("name a folder that is directly in .devcontainer, as in python")


def _runtime(text: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", text):
        raise ValueError("give the name by which the engine knows the runtime, such as runsc or kata, and no path")


def _engine_timeout(text: str) -> None:
    if not 2 <= values.seconds(text) <= 86400:
        raise ValueError("allow between 2s and 24h")


def _memory(text: str) -> None:
    if values.share(text, 1 << 40) < 16 << 20:
        raise ValueError("allow at least 16M, which a shell needs")


def _command(text: str) -> None:
    if not text or text != text.strip():
        raise ValueError("write a program's name and its arguments, as in terraform apply*")


def _fixable(text: str) -> None:
    section, _, name = text.partition(".")
    kinds: dict[str, type[Section]] = {"filesystem": FilesystemPolicy, "network": NetworkPolicy, "limits": LimitsPolicy}
    if text not in ("backend", "docker", "setup") and (
        section not in kinds or name not in kinds[section].__struct_fields__
    ):
        raise ValueError("name backend, docker, setup, or a key of filesystem, network or limits")


# A check raises ValueError. `*` stands for any key of a table; a final `<key>` checks the keys.
CHECKS: dict[str, Callable[[str], object]] = {
    "filesystem.read": values.host_path,
    "filesystem.carry": values.tree_pattern,
    "filesystem.protect": values.tree_pattern,
    "devcontainer.folder": _folder_name,
    "devcontainer.skip": properties.check,
    "env.pass": values.variable_pattern,
    "env.set.<key>": values.variable,
    "network.allow": HostPattern.parse,
    "network.deny": HostPattern.parse,
    "network.quiet": HostPattern.parse,
    "network.quiet_requests": _host_and_path,
    "network.extra_ca": values.host_path,
    "network.resolve.<key>": parse_target,
    "network.resolve.*": parse_target,
    "network.rules.host": HostPattern.parse,
    "network.rules.methods": _method,
    "network.rules.path": _url_path,
    "network.push.repository": _repository,
    "network.push.refs": _ref,
    "network.public_ranges": _address_range,
    "network.ssh": ssh.check_pattern,
    "network.publish": parse_ports,
    "network.proxy": _proxy,
    "network.proxy_password": _source,
    "credentials.*.only": _host_and_path,
    "credentials.*.header": _header,
    "credentials.*.parameter": _parameter,
    "approvals.timeout": values.seconds,
    "fixed": _fixable,
    "credentials.<key>": values.variable,
    "credentials.*.hosts": _credential_host,
    "credentials.*.guarded_hosts": _credential_host,
    "credentials.*.source": _source,
    "limits.timeout": values.seconds,
    "limits.memory": _memory,
    "limits.disk": values.size,
    "limits.output": values.size,
    "checkpoints.disk": values.size,
    **dict.fromkeys(("commands.allow", "commands.ask", "commands.deny"), _command),
    "audit.socket": values.host_path,
    "image": image_reference.check,
    "container.runtime": _runtime,
    "container.timeout": _engine_timeout,
    "images.max_size": values.size,
    "images.timeout": values.seconds,
    "images.build_allow": HostPattern.parse,
    "microvm.image": _image_name,
    "microvm.pool_ttl": values.seconds,
    **agent.CHECKS,
}

# The file's value is never repeated in an error here: a mistaken user puts the secret itself there.
NEVER_QUOTED = frozenset({"credentials.*.source", "env.set.*", "network.proxy", "network.proxy_password"})
