"""Reads npm's index settings. npm is asked only where its files are: it prints no token, and masks parts of URLs."""

import base64
import contextlib
import json
import os
import re
from collections.abc import Mapping

from agentguard.toolchains import npm_cache
from agentguard.toolchains.cache import Answer, cached
from agentguard.toolchains.host_env import HostEnv, real
from agentguard.toolchains.project import listing
from agentguard.toolchains.settings import IndexSettings, PackageIndex, basic, locate
from agentguard.toolchains.toolchain import Cache, TaskSetup, Toolchain

_FLAGS = ("--offline", "--no-update-notifier", "--logs-max=0", "--no-timing")
_PLACES = ("userconfig", "globalconfig", "prefix")
_SWITCHES = (
    "always-auth audit engine-strict fund ignore-scripts legacy-peer-deps package-lock save-exact update-notifier"
)
_MENTIONS = re.compile(r"^\s*[^#;=\n]*(registry|_auth|_password|cafile|prefix|globalconfig)", re.MULTILINE)
_REGISTRY = re.compile(r"(@[\w.~-]+:)?registry")
_CREDENTIAL = re.compile(r"(//[!-~]+):(_authToken|_auth|_password)")
_VARIABLE = re.compile(r"\$\{([^${}?]+)(\?)?\}")


def parse(text: str, env: Mapping[str, str]) -> dict[str, str]:
    def expand(word: str) -> str:
        return _VARIABLE.sub(lambda found: env.get(found[1], "" if found[2] else found[0]), word)

    values = {}
    for line in map(str.strip, text.splitlines()):
        if line.startswith("["):
            break
        key, _, value = map(str.strip, line.partition("="))
        if not key or key[0] in "#;":
            continue
        if quoted := re.fullmatch(r"""(["'])(.*)\1""", value):
            value = quoted[2]
        else:
            value = re.sub(r"\\([#;\\])", r"\1", re.split(r"(?<!\\)[#;]", value)[0].strip())
        values[expand(key)] = expand(value)
    return values


def _variables(env: Mapping[str, str]) -> dict[str, str]:
    found = {name[11:]: value for name, value in env.items() if name[:11].lower() == "npm_config_" and value}
    return {key if key.startswith("//") else key.lower(): value for key, value in found.items()}


def user_values(outside: HostEnv) -> dict[str, str]:
    """Return the settings of the user's own file and variables, for which npm need not be asked."""
    variables = _variables(outside.env)
    text = "".join(outside.read([variables.get("userconfig", f"{outside.home}/.npmrc")]).values())
    return parse(text, outside.env) | variables


def _values(outside: HostEnv) -> dict[str, str]:
    variables = _variables(outside.env)
    places = {key: variables[key] for key in _PLACES if key in variables and outside.is_outside_repo(variables[key])}
    user = places.get("userconfig", f"{outside.home}/.npmrc")
    builtin, likely = None, []
    if program := outside.which("npm"):
        builtin = real(program).rsplit("/", 2)[0] + "/npmrc"
        likely = ["/etc/npmrc", os.path.dirname(os.path.dirname(program)) + "/etc/npmrc"]
    files = outside.read([builtin, *likely, user])
    system = places.get("globalconfig")
    if program and not system and (places or any(map(_MENTIONS.search, files.values()))):
        env = {f"npm_config_{key}": path for key, path in places.items()}

        def ask() -> Answer:
            return {"file": outside.run([program, "config", "get", "globalconfig", *_FLAGS], env).strip()}

        system = cached(outside, "npm", [program, *files], env, ask)["file"]
    values: dict[str, str] = {}
    for text in outside.read([builtin, system, user]).values():
        values |= parse(text, outside.env)
    return values | variables


def decoded(text: str) -> str:
    return base64.b64decode(text + "==").decode()


def _credential(
    settings: IndexSettings, index: PackageIndex, place: str, field: str, values: Mapping[str, str]
) -> dict[str, str]:
    value = values[f"{place}:{field}"]
    if field == "_authToken":
        token = settings.add_secret(index, "token", value)
        return {f"{place}:_authToken": token} if token else {}
    if field == "_auth":
        user, _, password = decoded(value).partition(":")
    else:
        user, password = values.get(f"{place}:username", ""), decoded(value)
    login = settings.login(index, user, password)
    return {f"{place}:_auth": basic(*login)} if login else {}


def read(settings: IndexSettings) -> None:
    values = _values(settings.outside)
    settings.ca_files += filter(None, [values.get("cafile"), settings.outside.path("NODE_EXTRA_CA_CERTS")])
    settings.uses_default = not values.get("registry")
    if lines := translate(settings, values):
        settings.files[".npmrc"] = lines


def translate(settings: IndexSettings, values: Mapping[str, str]) -> str:
    """Register the registries and credentials among an npmrc's values, and return its text for the sandbox."""
    registries = {key: url for key, url in values.items() if url and _REGISTRY.fullmatch(key)}
    inside = {key: settings.add(url) or settings.unreachable for key, url in registries.items()}
    plain = {index.target: index for index in settings.indexes if not index.tls}
    for key, value in values.items():
        if (
            not (found := _CREDENTIAL.fullmatch(key))
            or not value
            or _VARIABLE.search(value)
            or "@" in key.split("/")[2]
        ):
            continue
        place, field = found.groups()
        try:
            # A project often names the registry of a scope, and the user's file only holds the token for it.
            index = plain.get(locate("npm", f"http:{place}").target) or locate("npm", f"https:{place}")
            inside |= _credential(settings, index, place, field, values)
        except ValueError:
            settings.notice(f"an {field} line is left out, because its address or its base64 is not valid.")
            continue
        settings.indexes.append(index)
    lines = [f"{key}={json.dumps(value)}\n" for key, value in inside.items()]
    for key in _SWITCHES.split():
        # A variable's name has underscores.
        if (value := values.get(key.replace("-", "_")) or values.get(key, "")) in ("true", "false"):
            lines.append(f"{key}={value}\n")
    return "".join(lines)


def default(outside: HostEnv) -> str | None:
    """Ask npm for its default registry's URL. Return None if it is not installed."""
    if not (program := outside.which("npm")):
        return None

    def ask() -> Answer:
        # npm refuses to read one file twice.
        without = [f"--userconfig={os.devnull}", f"--globalconfig={os.devnull}/none"]
        return {"url": outside.run([program, "config", "get", "registry", *without, *_FLAGS], {}).strip()}

    return cached(outside, "npm-default", [program], {}, ask)["url"]


def set_up(setup: TaskSetup, folders: list[str]) -> None:
    """Add npm's cache, and note the packages that `npm link` and `file:` have linked from outside the repository."""
    moved = user_values(setup.outside).get("cache")
    setup.add_cache(_CACHE, moved and f"{moved}/_cacache")
    for modules in filter(setup.project.is_ignored, (f"{folder}/node_modules" for folder in folders)):
        if os.path.islink(modules):
            setup.refer(modules, os.readlink(modules))
        for place in (modules, *(f"{modules}/{name}" for name in listing(modules).folders if name[0] == "@")):
            for link in (f"{place}/{name}" for name in listing(place).links):
                with contextlib.suppress(OSError):
                    setup.refer(link, os.readlink(link))


_CACHE = Cache(("$npm_config_cache/_cacache", "~/.npm/_cacache"), hide=("tmp",), find_private=npm_cache.private_entries)

TOOLCHAIN = Toolchain(
    "npm",
    "npm",
    programs=("npm", "node"),
    markers=("package.json",),
    read=read,
    default=default,
    everywhere=True,
    variables=("NODE_ENV",),
    carried=(".nvmrc", ".node-version"),
    caches=(Cache(("$COREPACK_HOME", "$XDG_CACHE_HOME/node/corepack")),),
    set_up=set_up,
)
