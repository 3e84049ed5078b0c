"""Reads uv's index settings from its files, since it has no stable way to list them and masks passwords."""

import os
import re
from collections.abc import Iterator
from typing import Any

from agentguard.toolchains import uv_installs
from agentguard.toolchains.cache import Answer, cached
from agentguard.toolchains.host_env import HostEnv, UnusableSettingError
from agentguard.toolchains.project import listing
from agentguard.toolchains.settings import IndexSettings, is_true, parse_toml, toml_table
from agentguard.toolchains.toolchain import Cache, TaskSetup, Toolchain

_COPIED = ("name", "explicit", "format", "authenticate", "ignore-error-codes")
_NAMED = re.compile(r"(?:([\w.-]+)=)?(.*)")


def _layers(outside: HostEnv) -> list[dict[str, Any]]:
    """Return uv's settings from the variables, then from each file. The first one wins."""
    env = outside.env
    indexes = []
    for variable in ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL"):
        for name, url in (_NAMED.findall(word)[0] for word in env.get(variable, "").split()):
            is_default = variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
            indexes.append({"url": url, "default": is_default} | ({"name": name} if name else {}))
    if chosen := outside.path("UV_CONFIG_FILE"):
        files = [chosen]
    elif is_true(env.get("UV_NO_CONFIG", "")):
        files = []
    else:
        system = [f"{folder}/uv/uv.toml" for folder in (*outside.config_dirs, "/etc")]
        files = [f"{outside.config_home}/uv/uv.toml", *[*filter(os.path.isfile, system)][:1]]
    variables = {"index": indexes, "index-strategy": env.get("UV_INDEX_STRATEGY")}
    return [variables, *(parse_toml(path, text) for path, text in outside.read(files).items())]


def _first(layers: list[dict[str, Any]], key: str) -> Any:
    return next((layer[key] for layer in layers if layer.get(key) is not None), None)


def _section(settings: IndexSettings, layers: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the sandbox's values of the keys that the top level and `[pip]` have in common."""
    main, extra = _first(layers, "index-url"), [url for layer in layers for url in layer.get("extra-index-url", [])]
    section = {
        "index-url": main and (settings.add(main) or settings.unreachable),
        "extra-index-url": [*filter(None, map(settings.add, extra))],
        "index-strategy": _first(layers, "index-strategy"),
    }
    return {key: value for key, value in section.items() if value}


def read(settings: IndexSettings) -> None:
    outside = settings.outside
    layers = _layers(outside)
    settings.ca_files += filter(None, [outside.path("SSL_CERT_FILE")])
    if _first(layers, "no-index"):
        settings.uses_default = False
        return
    indexes, names = [], set()
    for entry in (entry for layer in layers for entry in layer.get("index", [])):
        name, is_default = entry.get("name"), bool(entry.get("default"))
        if (name and name in names) or (is_default and not settings.uses_default and not name):
            continue
        names.add(name)
        variable = "UV_INDEX_" + re.sub(r"[^A-Z0-9]", "_", (name or "").upper())
        user, password = (outside.env.get(f"{variable}_{part}", "") for part in ("USERNAME", "PASSWORD"))
        if url := settings.add(entry["url"], user=user, password=password) or (is_default and settings.unreachable):
            # uv uses the first default. A later one serves only the projects that name it.
            role = {("default" if settings.uses_default else "explicit"): True} if is_default else {}
            indexes.append({key: entry[key] for key in _COPIED if key in entry} | {"url": url} | role)
        settings.uses_default &= not is_default
    settings.uses_default &= not _first(layers, "index-url")
    text = toml_table("", _section(settings, layers))
    text += toml_table("[pip]", _section(settings, [layer.get("pip", {}) for layer in layers]))
    text += "".join(toml_table("[[index]]", index) for index in indexes)
    if settings.indexes or settings.unreachable in text:
        settings.files[".config/uv/uv.toml"] = text


def default(outside: HostEnv) -> str | None:
    """Ask uv for its default index's URL. Return None if it is not installed."""
    if not (program := outside.which("uv")):
        return None

    def ask() -> Answer:
        text = outside.run([program, "pip", "install", "--help"], {})
        found = re.search(r"--index-url <INDEX_URL>.*?default:\s+<?(https://[^\s>)]+)", text, re.DOTALL)
        if not found:
            raise UnusableSettingError("its help names none")
        return {"url": found[1]}

    return cached(outside, "uv-default", [program], {}, ask)["url"]


def _archives(folder: str) -> Iterator[str]:
    """List the unpacked wheels to which the links below a folder lead."""
    found = listing(folder)
    yield from (os.path.basename(os.path.realpath(f"{folder}/{name}")) for name in found.links)
    for name in found.folders:
        yield from _archives(f"{folder}/{name}") if name != "src" else ()


def _private(outside: HostEnv, cache: str) -> list[str]:
    """List what has not come from an index: uv also caches what it builds from directories and git repositories."""
    buckets = listing(cache).folders
    by_origin = [name for name in buckets if name.startswith(("wheels-", "sdists-"))]
    unpacked = [name for name in buckets if name.startswith("archive-")]

    def ask() -> Answer:
        public = {one for name in by_origin for origin in _INDEXED for one in _archives(f"{cache}/{name}/{origin}")}
        return {f"{name}/{one}": "" for name in unpacked for one in listing(f"{cache}/{name}").names - public}

    others = (f"{name}/{one}" for name in by_origin for one in {*_NOT_INDEXED, *listing(f"{cache}/{name}").folders})
    hidden = cached(outside, "uv-cache", [f"{cache}/{name}" for name in unpacked], {}, ask) if unpacked else {}
    return [*hidden, *(path for path in others if os.path.basename(path) not in _INDEXED)]


def set_up(setup: TaskSetup, folders: list[str]) -> None:
    layers = _layers(setup.outside)
    setup.add_cache(_CACHE, _first(layers, "cache-dir"))
    for key in _PREFERENCES:
        if isinstance(value := _first(layers, key), str):
            setup.variables.setdefault("UV_" + key.upper().replace("-", "_"), value)
    setup.variables["UV_LINK_MODE"] = "copy"  # the cache is another mount, and uv would warn of that
    if chosen := setup.outside.env.get("UV_PROJECT_ENVIRONMENT"):
        for path in (os.path.join(folder, chosen) for folder in folders):
            setup.add_environment(path)
            if path not in setup.environments and setup.outside.is_outside_repo(path):
                setup.add_cache_at(_CACHE, "", path, needed=True)
    setup.uv_installs += (one for path in setup.environments for one in uv_installs.current(setup.project, path))


_INDEXED, _NOT_INDEXED = ("pypi", "index"), ("path", "editable", "git", "url")
_PREFERENCES = ("python-preference", "exclude-newer", "resolution", "prerelease")
_CACHE = Cache(
    ("$UV_CACHE_DIR", "$XDG_CACHE_HOME/uv"),
    keep=("archive-v*", "wheels-v*", "sdists-v*", "simple-v*", "flat-index-v*", "CACHEDIR.TAG", ".gitignore"),
    hide=("git-v0", "builds-v0"),
    find_private=_private,
)

TOOLCHAIN = Toolchain(
    "uv",
    "python",
    programs=("uv", "python3"),
    markers=("uv.lock", "pyproject.toml", "requirements.txt"),
    read=read,
    default=default,
    everywhere=True,
    variables=(
        *("UV_PROJECT_ENVIRONMENT", "UV_PYTHON", "UV_PYTHON_PREFERENCE", "UV_MANAGED_PYTHON", "UV_NO_MANAGED_PYTHON"),
        *("UV_EXCLUDE_NEWER", "UV_RESOLUTION", "UV_PRERELEASE", "UV_FROZEN", "UV_LOCKED", "UV_NO_SYNC"),
    ),
    carried=("uv.lock",),
    set_up=set_up,
)
