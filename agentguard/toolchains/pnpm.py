"""Reads pnpm's settings, and keeps its store at the path that `node_modules` records."""

import json
import os
import re

from agentguard import paths
from agentguard.toolchains import npm
from agentguard.toolchains.host_env import HostEnv
from agentguard.toolchains.project import listing, text_of
from agentguard.toolchains.settings import IndexSettings, parse_yaml
from agentguard.toolchains.toolchain import Cache, TaskSetup, Toolchain

_CONFIG = ".config/pnpm"
# `projects` links to every project that uses it. SQLite's log belongs to the host's copy of the database.
_STORE = Cache(
    ("$PNPM_HOME/store", "$XDG_DATA_HOME/pnpm/store"),
    keep=("files", "index", "index.db", "links"),
    hide=("projects", "tmp", "index.db-wal", "index.db-shm"),
)
_METADATA = Cache(("$XDG_CACHE_HOME/pnpm",), keep=("metadata*", "v[0-9]*"), hide=("dlx",))
# The releases of itself that it has downloaded for projects' `packageManager`, before and since pnpm 11.
_RELEASES = tuple(
    Cache((f"$PNPM_HOME/{name}", f"$XDG_DATA_HOME/pnpm/{name}"), hide=tuple(f"v11/{one}" for one in _STORE.hide))
    for name in (".tools", "package-manager-store")
)
_VERSIONED = re.compile(r"v[0-9]+")
_RECORDED = re.compile(r"""^\s*"?storeDir"?:\s*["']?(/[^"'\n]*/v[0-9]+)["']?,?\s*$""", re.MULTILINE)
# pnpm refuses to go on in a `node_modules` that was made with other values of most of these.
_LAYOUT = (
    *("node-linker", "shamefully-hoist", "hoist", "virtual-store-dir-max-length", "enable-global-virtual-store"),
    *("auto-install-peers", "strict-peer-dependencies", "minimum-release-age", "ignore-scripts", "save-exact"),
)


def _camel(key: str) -> str:
    return re.sub(r"-(.)", lambda found: found[1].upper(), key)


def _values(outside: HostEnv) -> dict[str, str]:
    """Return pnpm's own settings, under npm's names."""
    folder, values = f"{outside.config_home}/pnpm", dict[str, str]()
    for text in outside.read([f"{folder}/rc", f"{folder}/auth.ini"]).values():
        values |= npm.parse(text, outside.env)
    for path, text in outside.read([f"{folder}/config.yaml"]).items():
        table = parse_yaml(path, text)
        known = (key for key in ("registry", "store-dir", *_LAYOUT) if _camel(key) in table)
        values |= {key: one if isinstance(one := table[_camel(key)], str) else json.dumps(one) for key in known}
        for scope, url in table.get("registries", {}).items():
            if scope == "default" or scope.startswith("@"):
                values["registry" if scope == "default" else f"{scope}:registry"] = url
    for name, value in outside.env.items():
        if name.lower().startswith("pnpm_config_") and value:
            values[name[12:] if name[12:14] == "//" else name[12:].lower().replace("_", "-")] = value
    return values


def read(settings: IndexSettings) -> None:
    settings.uses_default = False  # it is npm's
    if lines := npm.translate(settings, _values(settings.outside)):
        settings.files[f"{_CONFIG}/auth.ini"] = settings.files[f"{_CONFIG}/rc"] = lines


def _store(setup: TaskSetup, folders: list[str], configured: str) -> tuple[str, list[str]]:
    """Return the store's directory, and the names of the layouts in it that the project may use."""
    for modules in (f"{folder}/node_modules" for folder in folders):
        if setup.project.is_ignored(modules) and (found := _RECORDED.search(text_of(f"{modules}/.modules.yaml"))):
            store, layout = os.path.split(os.path.normpath(found[1]))
            return store, [layout]
    store = paths.expand(configured, setup.outside.env) if configured else setup.place(*_STORE.places)
    return store, list(filter(_VERSIONED.fullmatch, listing(store).folders))


def set_up(setup: TaskSetup, folders: list[str]) -> None:
    """Name the store inside. Left to itself, pnpm would make a new one on the worktree's mount."""
    values = npm.user_values(setup.outside) | _values(setup.outside)
    store, layouts = _store(setup, folders, values.get("store-dir") or values.get("store_dir", ""))
    if setup.project.relative(store):
        for layout in layouts:  # and nothing beside them: a committed `.npmrc` may have chosen the directory
            setup.carry(f"{store}/{layout}")
    elif os.path.isabs(store):
        setup.add_cache_at(_STORE, "", store, needed=True)
        for path in (f"{store}/{layout}" for layout in layouts):
            setup.add_cache_at(_STORE, path, path)
    chosen = {key: values[key] for key in _LAYOUT if re.fullmatch(r"\w+", values.get(key, ""))}
    chosen["store-dir"] = json.dumps(store, ensure_ascii=False)
    setup.files[f"{_CONFIG}/rc"] = "".join(f"{key}={value}\n" for key, value in chosen.items())  # before pnpm 11
    setup.files[f"{_CONFIG}/config.yaml"] = "".join(f"{_camel(key)}: {value}\n" for key, value in chosen.items())


TOOLCHAIN = Toolchain(
    "pnpm",
    "npm",
    programs=("pnpm", "node"),
    markers=("pnpm-lock.yaml", "pnpm-workspace.yaml"),
    read=read,
    caches=(_METADATA, *_RELEASES),
    set_up=set_up,
)
