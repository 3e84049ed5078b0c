"""Reads the settings of Yarn 1, which also obeys npm's, and of later releases, which do not."""

import json
import re
from typing import Any

from agentguard.toolchains import npm
from agentguard.toolchains.cache import Answer, cached
from agentguard.toolchains.host_env import HostEnv
from agentguard.toolchains.project import listing
from agentguard.toolchains.settings import IndexSettings, locate, parse_yaml
from agentguard.toolchains.toolchain import Cache, TaskSetup, Toolchain

_CLASSIC_LINE = re.compile(r'^"?((?:@[\w.~-]+:)?registry|cafile)"?[ \t]+"?([^"\s]+)', re.MULTILINE)
_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}")
_SERVERS = {"npmRegistryServer": "YARN_NPM_REGISTRY_SERVER"}
_CREDENTIALS = {"npmAuthToken": "YARN_NPM_AUTH_TOKEN", "npmAuthIdent": "YARN_NPM_AUTH_IDENT"}
_COPIED = ("npmAlwaysAuth", "nodeLinker", "enableGlobalCache", "enableScripts", "enableTelemetry", "compressionLevel")
_FROM_REGISTRY = re.compile(r".+-npm-[^/]+\.zip|\.gitignore")


def _not_from_a_registry(outside: HostEnv, cache: str) -> list[str]:
    return [f"cache/{name}" for name in listing(f"{cache}/cache").names if not _FROM_REGISTRY.fullmatch(name)]


def _without_integrity(outside: HostEnv, cache: str) -> list[str]:
    """List Yarn 1's entries for directories and git repositories, which have no registry's checksum."""
    entries = (f"{layout}/{name}" for layout in listing(cache).folders for name in listing(f"{cache}/{layout}").names)
    return [path for path in entries if not path.endswith("-integrity")]


_CLASSIC = Cache(("$YARN_CACHE_FOLDER", "$XDG_CACHE_HOME/yarn"), keep=("v[0-9]*",), find_private=_without_integrity)
_GLOBAL = Cache(("$YARN_GLOBAL_FOLDER", "~/.yarn/berry"), ("cache", "metadata"), find_private=_not_from_a_registry)


def _section(settings: IndexSettings, given: dict[str, Any], server: str | None) -> dict[str, Any]:
    """Translate the keys that the top level, a scope and a registry have. Credentials are for `server` by default."""

    def text(key: str) -> str:
        env = settings.outside.env
        return _VARIABLE.sub(lambda found: env.get(found[1]) or found[2] or "", str(given.get(key) or ""))

    inside = {key: given[key] for key in _COPIED if key in given}
    if url := text("npmRegistryServer"):
        server = inside["npmRegistryServer"] = settings.add(url) or settings.unreachable
    if not any(map(text, _CREDENTIALS)):
        return inside
    if not server:
        settings.leave_out("a token", "it names no registry", "move it below npmRegistries in ~/.yarnrc.yml")
        return inside
    index = locate("npm", server)
    settings.indexes.append(index)
    if token := text("npmAuthToken") and settings.add_secret(index, "token", text("npmAuthToken")):
        inside["npmAuthToken"] = token
    if ident := text("npmAuthIdent"):
        user, _, password = (ident if ":" in ident else npm.decoded(ident)).partition(":")
        inside |= {"npmAuthIdent": ":".join(login)} if (login := settings.login(index, user, password)) else {}
    return inside


def _modern(outside: HostEnv) -> dict[str, Any]:
    files = outside.read([f"{outside.home}/.yarnrc.yml"])
    given = parse_yaml(*next(iter(files.items()))) if files else {}
    return given | {key: outside.env[name] for key, name in (_SERVERS | _CREDENTIALS).items() if outside.env.get(name)}


def read(settings: IndexSettings) -> None:
    outside = settings.outside
    classic = dict(_CLASSIC_LINE.findall("".join(outside.read([f"{outside.home}/.yarnrc"]).values())))
    classic |= {"registry": url} if (url := outside.env.get("YARN_REGISTRY")) else {}
    given = _modern(outside)
    settings.ca_files += filter(None, [classic.pop("cafile", None), given.get("httpsCaFilePath")])
    if lines := [f'"{key}" {json.dumps(settings.add(url) or settings.unreachable)}\n' for key, url in classic.items()]:
        settings.files[".yarnrc"] = "".join(lines)
    inside = _section(settings, given, None)
    for scope, entry in given.get("npmScopes", {}).items():
        inside.setdefault("npmScopes", {})[scope] = _section(settings, entry, inside.get("npmRegistryServer"))
    for place, entry in given.get("npmRegistries", {}).items():
        if "@" not in place.split("/")[2]:
            url = place if "://" in place else f"https:{place}"
            inside.setdefault("npmRegistries", {})[place] = _section(settings, entry, url)
    if inside:
        settings.files[".yarnrc.yml"] = json.dumps(inside, indent=2) + "\n"
    settings.uses_default = "registry" not in classic and "npmRegistryServer" not in given


def default(outside: HostEnv) -> str | None:
    """Ask Yarn for its default registry's URL. Return None if it is not installed."""
    if not (program := outside.which("yarn")):
        return None

    def ask() -> Answer:
        env = {"HOME": "/nonexistent", "YARN_IGNORE_PATH": "1"}
        answers = (
            outside.run([program, "config", "get", key], env, any_status=True) for key in ("registry", *_SERVERS)
        )
        urls = (url for text in answers for url in re.findall(r"^https://\S+$", text, re.MULTILINE))
        return {"url": next(urls, "")}

    return cached(outside, "yarn-default", [program], {}, ask)["url"]


def set_up(setup: TaskSetup, folders: list[str]) -> None:
    """Keep the global cache at its path, to which `.pnp.cjs` leads."""
    if setup.project.having(".yarnrc.yml", ".pnp.cjs"):  # to Yarn 1, the global folder is something else
        moved = setup.outside.path("XDG_DATA_HOME")
        configured = _modern(setup.outside).get("globalFolder") or (moved and f"{moved}/yarn/berry")
        setup.variables["YARN_GLOBAL_FOLDER"] = setup.add_cache(_GLOBAL, configured, same_path=True)


TOOLCHAIN = Toolchain(
    "yarn",
    "npm",
    programs=("yarn", "node"),
    markers=("yarn.lock", ".yarnrc.yml"),
    read=read,
    default=default,
    carried=(
        *(".pnp.cjs", ".pnp.loader.mjs", ".pnp.data.json"),
        *(".yarn/cache", ".yarn/unplugged", ".yarn/install-state.gz", ".yarn/releases", ".yarn/plugins"),
    ),
    caches=(_CLASSIC,),
    set_up=set_up,
)
