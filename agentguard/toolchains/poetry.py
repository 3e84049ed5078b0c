"""Reads Poetry's settings, and finds the environments that it keeps outside the project."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from agentguard import paths
from agentguard.toolchains.host_env import HostEnv
from agentguard.toolchains.project import listing, text_of
from agentguard.toolchains.settings import IndexSettings, locate, parse_toml, toml_table
from agentguard.toolchains.toolchain import Cache, TaskSetup, Toolchain

_VARIABLE = re.compile(r"POETRY_(REPOSITORIES|HTTP_BASIC)_(\w+)_(URL|USERNAME|PASSWORD)")
_HARMLESS = re.compile(r"POETRY_(VIRTUALENVS|SOLVER|INSTALLER(?!_BUILD_CONFIG))_\w+|POETRY_CACHE_DIR")
# Beside these two are every project's environments.
_ARTIFACTS = Cache(("$POETRY_CACHE_DIR/artifacts", "$XDG_CACHE_HOME/pypoetry/artifacts"))
_REPOSITORIES = ("$POETRY_CACHE_DIR/cache/repositories", "$XDG_CACHE_HOME/pypoetry/cache/repositories")
_HTTP = ("_http", "_http_")  # responses, with the password of a request if they vary by it


def _table(outside: HostEnv, name: str) -> dict[str, Any]:
    files = outside.read([f"{outside.path('POETRY_CONFIG_DIR') or outside.config_home + '/pypoetry'}/{name}"])
    return parse_toml(*next(iter(files.items()))) if files else {}


def _variable(key: str) -> str:
    return re.sub(r"[.-]", "_", key.upper())


def _as_variables(prefix: str, table: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _as_variables(f"{prefix}_{_variable(key)}", value)
        else:
            text = ",".join(value) if isinstance(value, list) else value
            yield f"{prefix}_{_variable(key)}", text if isinstance(text, str) else json.dumps(text)


def read(settings: IndexSettings) -> None:
    """Collect the repositories that the user has named. A source that only the project names gets no password."""
    outside = settings.outside
    settings.uses_default = False  # it is pip's
    config, auth = _table(outside, "config.toml"), _table(outside, "auth.toml")
    names = {_variable(name): name for name in (*config.get("repositories", {}), *auth.get("http-basic", {}))}
    given: dict[str, dict[str, str]] = {}
    for variable, value in (*_as_variables("POETRY", config), *_as_variables("POETRY", auth), *outside.env.items()):
        if found := _VARIABLE.fullmatch(variable):
            given.setdefault(found[2], {})[found[3]] = value
    settings.ca_files += (
        one["cert"] for one in auth.get("certificates", {}).values() if isinstance(one.get("cert"), str)
    )
    for key, entry in given.items():
        name, user = names.get(key, key.lower().replace("_", "-")), entry.get("USERNAME", "")
        if "URL" not in entry:
            if settings.is_used:
                why = "only the project says which host it is for"
                settings.leave_out(f"password for {name}", why, f"poetry config repositories.{name} URL")
        elif url := settings.add(entry["URL"]):
            settings.variables[f"POETRY_REPOSITORIES_{key}_URL"] = url
            if user and "PASSWORD" not in entry:
                fix = f"set POETRY_HTTP_BASIC_{key}_PASSWORD"
                settings.leave_out(f"password for {name}", "it is in a keyring", fix)
            elif login := settings.login(locate("python", url), user, entry.get("PASSWORD", "")):
                settings.authorize(url, login)
                settings.variables[f"POETRY_HTTP_BASIC_{key}_USERNAME"] = login[0]
                settings.variables[f"POETRY_HTTP_BASIC_{key}_PASSWORD"] = login[1]


def _suffix(folder: str) -> str:
    """Return the hash of a project's directory with which Poetry ends the names of its environments."""
    return "-" + base64.urlsafe_b64encode(hashlib.sha256(os.fsencode(folder)).digest()).decode()[:8]


def set_up(setup: TaskSetup, folders: list[str]) -> None:
    outside = setup.outside
    given = dict(_as_variables("POETRY", _table(outside, "config.toml"))) | dict(outside.env)
    chosen = {name: value for name, value in given.items() if _HARMLESS.fullmatch(name)}
    cache = paths.expand(chosen.pop("POETRY_CACHE_DIR", "") or setup.place("$XDG_CACHE_HOME/pypoetry"), outside.env)
    setup.add_cache(_ARTIFACTS, f"{cache}/artifacts")
    for name in listing(f"{cache}/cache/repositories").folders:  # one by one, so that none can appear later
        releases = Cache(tuple(f"{place}/{name}" for place in _REPOSITORIES), keep=("[0-9a-f][0-9a-f]",), hide=_HTTP)
        setup.add_cache(releases, f"{cache}/cache/repositories/{name}")
    store = chosen.get("POETRY_VIRTUALENVS_PATH", "{cache-dir}/virtualenvs").replace("{cache-dir}", cache)
    setup.variables |= chosen
    if not outside.is_outside_repo(store := paths.expand(store, outside.env)):
        return
    setup.variables["POETRY_VIRTUALENVS_PATH"] = store
    setup.add_cache_at(_ARTIFACTS, "", store, needed=True)
    suffixes = tuple(map(_suffix, folders))
    for name in listing(store).folders:
        if name.rpartition("-py")[0].endswith(suffixes):
            setup.add_environment(f"{store}/{name}")
    # It says which of a project's environments `poetry env use` has chosen.
    used = parse_toml(f"{store}/envs.toml", text_of(f"{store}/envs.toml"))
    if text := "".join(toml_table(f"[{json.dumps(name)}]", used[name]) for name in used if name.endswith(suffixes)):
        setup.files[f"{store}/envs.toml"] = text


TOOLCHAIN = Toolchain(
    "poetry",
    "python",
    programs=("poetry", "python3"),
    markers=("poetry.lock", "poetry.toml"),
    read=read,
    carried=("poetry.lock", "poetry.toml"),
    set_up=set_up,
)
