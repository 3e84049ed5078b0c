"""Finds the plugins that the user has installed and enabled, in the layout of each agent."""

import json
import os
import shlex
from collections.abc import Callable, Iterator
from typing import Any

from agentguard.agents import config_formats
from agentguard.agents.setup_files import Origin, SetupFiles
from agentguard.guest.remote_urls import without_secrets
from agentguard.protocol.left_out import LeftOut

_Table = config_formats.Table


def add(collector: SetupFiles, generated: dict[str, _Table]) -> list[str]:
    """Copy the enabled plugins, and return their names. `generated` gets the settings that they need, by path."""
    find = _LAYOUTS.get(collector.places.agent.layout)
    return list(find(collector, generated)) if find else []


def _table(value: Any) -> _Table:
    return value if isinstance(value, dict) else {}


def _settings(collector: SetupFiles, key: str) -> _Table:
    """Merge one table of all the settings that were copied."""
    documents = (copy.document for copy in collector.copies.values() if copy.document and copy.origin != Origin.PACKAGE)
    return {name: value for document in documents for name, value in _table(document.get(key)).items()}


def _bring(collector: SetupFiles, folder: Any) -> bool:
    """Copy a plugin's folder, and return whether it exists."""
    if not isinstance(folder, str) or "\0" in folder or not os.path.isabs(folder):
        return False
    path = collector.places.absolute(folder, "/")
    if exists := os.path.isdir(collector.places.on_host(path)):
        collector.add_plugin(path)
    return exists


def _missing(collector: SetupFiles, name: str, install: str) -> None:
    collector.left_out.append(LeftOut(f"the plugin {name}", "it is not installed", f"{install} {shlex.quote(name)}"))


def _claude(collector: SetupFiles, generated: dict[str, _Table]) -> Iterator[str]:
    places = collector.places
    enabled = [name for name, is_on in _settings(collector, "enabledPlugins").items() if is_on]
    if not (enabled := [name for name in enabled if not name.endswith("@builtin")]):
        return
    root = f"{places.home}/.claude/plugins"

    def index(name: str) -> _Table:
        text = json.dumps(places.document(f"{root}/{name}"), ensure_ascii=False)
        return _table(json.loads(text.replace(f"{places.on_host(root)}/", f"{root}/")))

    installed, markets = index("installed_plugins.json"), index("known_marketplaces.json")
    kept, kept_markets = {}, {}
    for name in enabled:
        entries = _table(installed.get("plugins")).get(name)
        own = [
            entry
            for entry in map(_table, entries if isinstance(entries, list) else ())
            if entry.get("projectPath", places.repo) in (places.repo, places.cwd)
            and _bring(collector, entry.get("installPath"))
        ]
        plugin, _, market_name = name.rpartition("@")
        if not own or not isinstance(location := _table(markets.get(market_name)).get("installLocation"), str):
            _missing(collector, name, "claude plugin install")
            continue
        # The catalogue says where a plugin is. One from a directory is loaded from there, and not from the cache.
        market = markets[market_name]
        catalogue = (
            f"{location}/.claude-plugin/marketplace.json" if os.path.isdir(places.on_host(location)) else location
        )
        collector.add(catalogue, Origin.PACKAGE)
        source = _table(market.get("source"))
        for entry in config_formats.values(places.document(catalogue), ["plugins.*"]) if "path" in source else ():
            if _table(entry).get("name") == plugin and isinstance(inner := entry.get("source"), str):
                _bring(collector, None if ".." in inner.split("/") else os.path.join(location, f"./{inner}"))
        source = {key: without_secrets(str(one)) for key, one in source.items() if key != "headers"}
        kept[name], kept_markets[market_name] = own, market | {"source": source, "autoUpdate": False}
        yield name
    generated[f"{root}/installed_plugins.json"] = installed | {"plugins": kept}
    generated[f"{root}/known_marketplaces.json"] = kept_markets


def _codex(collector: SetupFiles, generated: dict[str, _Table]) -> Iterator[str]:
    root = f"{collector.places.home}/.codex"
    for name, plugin in _settings(collector, "plugins").items():
        short, _, market = name.rpartition("@")
        if not _table(plugin).get("enabled", True) or "/" in name or ".." in (short, market) or not short or not market:
            continue
        if not _bring(collector, f"{root}/plugins/cache/{market}/{short}"):
            _missing(collector, name, "codex plugin add")
            continue
        generated[f"{root}/config.toml"] = {"features": {"plugins": True, "remote_plugin": False}}
        yield name


def _gemini(collector: SetupFiles, generated: dict[str, _Table]) -> Iterator[str]:
    root = f"{collector.places.home}/.gemini/extensions"
    for path in collector.places.matches(f"{root}/*"):
        if not _bring(collector, path):
            collector.add(path)
            continue
        install = collector.places.document(f"{path}/.gemini-extension-install.json")
        if install.get("type") == "link":
            _bring(collector, install.get("source"))
        yield os.path.basename(path)


def _copilot(collector: SetupFiles, generated: dict[str, _Table]) -> Iterator[str]:
    places = collector.places
    root, kept = f"{places.home}/.copilot", []
    for plugin in map(_table, config_formats.values(places.document(f"{root}/config.json"), ["installedPlugins.*"])):
        folder = str(plugin.get("cache_path")).replace(f"{places.on_host(root)}/", f"{root}/")
        if plugin.get("enabled", True) and _bring(collector, folder):
            source = {key: without_secrets(str(one)) for key, one in _table(plugin.get("source")).items()}
            kept.append(plugin | {"cache_path": folder} | ({"source": source} if source else {}))
            generated[f"{root}/config.json"] = {"installedPlugins": kept}  # the rest of that file is the login
            yield str(plugin.get("name"))


def _opencode(collector: SetupFiles, generated: dict[str, _Table]) -> Iterator[str]:
    """Show the packages that opencode has installed for plugins. Those that are files come as paths in settings."""
    home = collector.places.home
    documents = [copy.document for copy in collector.copies.values() if copy.document]
    names = [name for document in documents for name in config_formats.strings(document, ["plugin"])]
    for name in (one for one in names if not one.startswith((".", "/", "~", "file:")) and ".." not in one):
        folders = (f"{home}/.cache/opencode/packages/{name}{version}" for version in ("", "@latest"))
        if folder := next(filter(os.path.isdir, folders), None):
            collector.show(folder)
        else:
            collector.left_out.append(LeftOut(f"the plugin {name}", "it is not installed", "Start opencode once."))
    if any(path.endswith((".js", ".ts")) for path in collector.copies):
        collector.show(f"{home}/.config/opencode/node_modules")
    yield from names


_LAYOUTS: dict[str, Callable[[SetupFiles, dict[str, _Table]], Iterator[str]]] = {
    "claude": _claude,
    "codex": _codex,
    "gemini": _gemini,
    "copilot": _copilot,
    "opencode": _opencode,
}
