"""Reads cargo's index settings from its files, since only its nightly releases can list them."""

import json
import os
import re
from typing import Any

from agentguard.toolchains import manifests
from agentguard.toolchains.cache import Answer, cached
from agentguard.toolchains.host_env import HostEnv, UnusableSettingError
from agentguard.toolchains.project import text_of
from agentguard.toolchains.settings import IndexSettings, locate, parse_toml, toml_table
from agentguard.toolchains.toolchain import Cache, TaskSetup, Toolchain

_SPARSE = "sparse+"
_DEFAULT_SOURCE = "crates-io"
_VARIABLE = re.compile(r"CARGO_REGISTRIES_(\w+)_INDEX")
# cargo names the directory of an index's cache after its host.
_CACHE = re.compile(r"/registry/index/([a-z0-9.-]+)-[0-9a-f]{16}\b")


def _table(outside: HostEnv, name: str) -> dict[str, Any]:
    """Parse a file in CARGO_HOME. The name without an extension is the older one, and wins."""
    home = outside.path("CARGO_HOME") or f"{outside.home}/.cargo"
    files = outside.read([f"{home}/{name}", f"{home}/{name}.toml"])
    return parse_toml(*next(iter(files.items()))) if files else {}


def _variable(name: str) -> str:
    return name.upper().replace("-", "_")


def _add(settings: IndexSettings, url: str, token: str | None) -> tuple[str | None, str | None]:
    """Register an index, and return the URL and the token's placeholder for use in the sandbox."""
    if not url.startswith(_SPARSE):
        # An index in git needs more than GET, so it is left for the user to allow.
        return url if re.fullmatch(r"https?://[^@?]+", url) else None, None
    url, header = url.removeprefix(_SPARSE), None
    if token:
        scheme = "Bearer " if token.startswith("Bearer ") else ""
        placeholder = settings.add_secret(locate("cargo", url), "token", token.removeprefix(scheme))
        header = placeholder and scheme + placeholder
    inside = settings.add(url, authorization=header)
    return (_SPARSE + inside, header) if inside else (None, None)


def read(settings: IndexSettings) -> None:
    outside = settings.outside
    config = _table(outside, "config")
    settings.ca_files += filter(None, [outside.path("CARGO_HTTP_CAINFO") or config.get("http", {}).get("cainfo")])
    urls = {name: entry["index"] for name, entry in config.get("registries", {}).items() if "index" in entry}
    for variable, value in outside.env.items():
        if found := _VARIABLE.fullmatch(variable):
            known = (name for name in urls if _variable(name) == found[1])
            urls[next(known, found[1].lower().replace("_", "-"))] = value
    stored = config.get("registries", {}) | (_table(outside, "credentials").get("registries", {}) if urls else {})
    registries, tokens = {}, {}
    for name, value in urls.items():
        token = outside.env.get(f"CARGO_REGISTRIES_{_variable(name)}_TOKEN") or stored.get(name, {}).get("token")
        url, token = _add(settings, value, token)
        if url:
            registries[name] = {"index": url} | ({"credential-provider": "cargo:token"} if token else {})
        if token:
            tokens[name] = {"token": token}
    sources = _sources(settings, config.get("source", {}), set(registries))
    settings.uses_default = "replace-with" not in config.get("source", {}).get(_DEFAULT_SOURCE, {})
    if text := _tables("registries", registries) + _tables("source", sources):
        settings.files[".cargo/config.toml"] = text
    if tokens:
        settings.files[".cargo/credentials.toml"] = _tables("registries", tokens)


def _tables(kind: str, tables: dict[str, Any]) -> str:
    return "".join(toml_table(f"[{kind}.{json.dumps(name)}]", values) for name, values in tables.items())


def _sources(settings: IndexSettings, given: dict[str, Any], registries: set[str]) -> dict[str, Any]:
    """Return the sources that are registries, and the replacements that lead to one."""
    sources: dict[str, Any] = {}
    for name, entry in given.items():
        if "registry" in entry and (url := _add(settings, entry["registry"], None)[0]):
            sources[name] = {"registry": url}
    for name, entry in given.items():
        if (name in sources or name == _DEFAULT_SOURCE) and entry.get("replace-with") in {*sources, *registries}:
            sources.setdefault(name, {})["replace-with"] = entry["replace-with"]
    return sources


def default(outside: HostEnv) -> str | None:
    """Ask cargo for its default index's URL. Return None if it is not installed."""
    if not (program := outside.which("cargo")):
        return None

    def ask() -> Answer:
        # No help text has the address. The log of a search that cannot succeed has it.
        env = {"CARGO_LOG": "cargo::sources=debug"}
        text = outside.run([program, "install", "--offline", "none"], env, any_status=True)
        if not (found := _CACHE.search(text)):
            raise UnusableSettingError("its log names none")
        return {"url": f"https://{found[1]}/"}

    return cached(outside, "cargo-default", [program], {}, ask)["url"]


def set_up(setup: TaskSetup, folders: list[str]) -> None:
    """Bring the settings by which cargo decides whether its output is fresh, and name git dependencies."""
    manifests.find_references(setup, folders, ("Cargo.toml",), "Cargo.toml")
    config = _table(setup.outside, "config")
    tables = {"build": config.get("build", {})}
    for section in ("target", "profile"):
        tables |= {f"{section}.{json.dumps(name)}": table for name, table in config.get(section, {}).items()}
    plain = (
        toml_table(f"[{header}]", {key: one for key, one in table.items() if key not in _NOT_COPIED and _is_flat(one)})
        for header, table in {**tables, "alias": config.get("alias", {})}.items()
    )
    setup.files |= {".cargo/config.toml": text} if (text := "".join(plain)) else {}
    for lock in (f"{folder}/Cargo.lock" for folder in folders):
        if 'source = "git+' in text_of(lock) and os.path.isdir(
            clones := setup.place("$CARGO_HOME/git", "~/.cargo/git")
        ):
            setup.refer(lock, clones)


def _is_flat(value: object) -> bool:
    return isinstance(value, str | int | list)


_NOT_COPIED = ("target-dir", "build-dir", "rustc-wrapper")  # they lead to what all projects share

TOOLCHAIN = Toolchain(
    "cargo",
    "cargo",
    programs=("cargo", "rustc"),
    markers=("Cargo.toml",),
    read=read,
    default=default,
    everywhere=True,
    variables=("RUSTFLAGS", "RUSTDOCFLAGS", "CARGO_INCREMENTAL", "CARGO_BUILD_TARGET", "RUST_BACKTRACE"),
    carried=("Cargo.lock",),
    caches=(Cache(("$CARGO_HOME/registry", "~/.cargo/registry")),),
    set_up=set_up,
)
