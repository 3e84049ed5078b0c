"""Reads bun's registries from its global `bunfig.toml`. It also obeys npm's settings."""

import json
import re
from typing import Any
from urllib.parse import urlsplit

from agentguard.toolchains.host_env import HostEnv
from agentguard.toolchains.project import listing
from agentguard.toolchains.settings import IndexSettings, locate, parse_toml
from agentguard.toolchains.toolchain import Cache, Toolchain

_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
_NOT_FROM_A_REGISTRY = ("@G@", "@GH@", "@T@")  # git, GitHub and a tarball


def _private(outside: HostEnv, cache: str) -> list[str]:
    return [name for name in listing(cache).names if name.startswith(_NOT_FROM_A_REGISTRY) or name.endswith(".git")]


def _registry(settings: IndexSettings, given: str | dict[str, Any]) -> str:
    """Translate a registry, which is a URL or a table, into an inline table."""
    table = {"url": given} if isinstance(given, str) else given
    env = settings.outside.env
    url, user, password, token = (
        _VARIABLE.sub(lambda found: env.get(found[1], found[0]), table.get(key, ""))
        for key in ("url", "username", "password", "token")
    )
    inside = {"url": settings.add(url, user=user, password=password) or settings.unreachable}
    if token and urlsplit(url).hostname and (placeholder := settings.add_secret(locate("npm", url), "token", token)):
        inside["token"] = placeholder
    return "{ " + ", ".join(f"{key} = {json.dumps(value)}" for key, value in inside.items()) + " }"


def read(settings: IndexSettings) -> None:
    outside = settings.outside
    settings.uses_default = False  # it is npm's
    files = outside.read([f"{outside.path('XDG_CONFIG_HOME') or outside.home}/.bunfig.toml"])
    install = parse_toml(*next(iter(files.items()))).get("install", {}) if files else {}
    settings.ca_files += filter(None, [install.get("cafile")])
    if url := outside.env.get("BUN_CONFIG_REGISTRY"):
        install["registry"] = {"url": url, "token": outside.env.get("BUN_CONFIG_TOKEN", "")}
    lines = [f"registry = {_registry(settings, install['registry'])}\n"] if "registry" in install else []
    lines += (
        f"scopes.{json.dumps(name)} = {_registry(settings, one)}\n" for name, one in install.get("scopes", {}).items()
    )
    if lines:
        settings.files[".bunfig.toml"] = "[install]\n" + "".join(lines)


TOOLCHAIN = Toolchain(
    "bun",
    "npm",
    programs=("bun",),
    markers=("bun.lock", "bun.lockb", "bunfig.toml"),
    read=read,
    caches=(
        Cache(("$BUN_INSTALL_CACHE_DIR", "$BUN_INSTALL/install/cache", "~/.bun/install/cache"), find_private=_private),
    ),
)
