"""Reads Go's settings from its variables and from the file that `go env -w` writes."""

import fnmatch
import functools
import re
from collections.abc import Iterator

from agentguard.toolchains import manifests
from agentguard.toolchains.cache import Answer, cached
from agentguard.toolchains.host_env import HostEnv
from agentguard.toolchains.project import listing, text_of
from agentguard.toolchains.settings import IndexSettings
from agentguard.toolchains.toolchain import Cache, TaskSetup, Toolchain

_FILE = ".config/go/env"
_HARMLESS = (
    *("GOPRIVATE", "GONOPROXY", "GONOSUMDB", "GOINSECURE", "GOVCS", "GOTOOLCHAIN", "GO111MODULE", "GOEXPERIMENT"),
    *("CGO_ENABLED", "GOOS", "GOARCH", "GOAMD64", "GOFLAGS"),
)
_REQUIRED = re.compile(r"^\s*(?:require\s+)?(\S+\.\S+)\s+(v[0-9]\S*)", re.MULTILINE)


def _values(outside: HostEnv) -> dict[str, str]:
    file = None if outside.env.get("GOENV") == "off" else outside.path("GOENV") or f"{outside.config_home}/go/env"
    lines = "".join(outside.read([file]).values()).splitlines()
    values = dict(line.strip().partition("=")[::2] for line in lines)
    return values | {name: value for name, value in outside.env.items() if name.startswith(("GO", "CGO_")) and value}


def _harmless(values: dict[str, str]) -> str:
    return "".join(f"{name}={values[name]}\n" for name in _HARMLESS if values.get(name, "\n").isprintable())


def _proxy(settings: IndexSettings, entry: str) -> str:
    if entry in ("", ",", "|", "direct", "off"):
        return entry
    return settings.add(entry if "://" in entry else f"https://{entry}") or "off"


def read(settings: IndexSettings) -> None:
    values, lines = _values(settings.outside), ""
    if proxies := values.get("GOPROXY"):
        lines += f"GOPROXY={''.join(_proxy(settings, one.strip()) for one in re.split('([,|])', proxies))}\n"
    if database := values.get("GOSUMDB", "").split():
        url = _proxy(settings, database[1] if database[1:] else database[0].partition("+")[0])
        lines += f"GOSUMDB={database[0]}{f' {url}' if database[1:] else ''}\n"
    settings.uses_default = not (proxies and database)
    if lines := lines + ("" if settings.is_used else _harmless(values)):  # where it is used, `set_up` adds these
        settings.files[_FILE] = lines


def default(outside: HostEnv) -> str | None:
    """Ask Go for its module proxy and its checksum database, as far as the user has not replaced them."""
    if not (program := outside.which("go")):
        return None

    def ask() -> Answer:
        names = ("GOPROXY", "GOSUMDB")
        env = {"GOENV": "off", "GOTOOLCHAIN": "local", "XDG_CONFIG_HOME": "/nonexistent"}
        return dict(zip(names, outside.run([program, "env", *names], env).splitlines(), strict=False))

    values = _values(outside)
    defaults = (one for name, one in cached(outside, "go-default", [program], {}, ask).items() if not values.get(name))
    entries = (entry for one in defaults for entry in re.split("[,|]", one) if "." in entry)
    return " ".join(entry if "://" in entry else f"https://{entry}" for entry in entries)


def _escaped(path: str) -> str:
    """Spell a module's path as the cache does."""
    return re.sub("[A-Z]", lambda found: "!" + found[0].lower(), path)


def _matching(root: str, pattern: str) -> list[str]:
    found = [""]
    for part in _escaped(pattern).split("/"):
        names = ((folder, name) for folder in found for name in listing(f"{root}/{folder}").folders)
        found = [f"{folder}{name}/" for folder, name in names if fnmatch.fnmatchcase(name.partition("@")[0], part)]
    return [path.rstrip("/") for path in found]


def _from_git(patterns: list[str], outside: HostEnv, cache: str) -> Iterator[str]:
    """List the modules that no proxy serves: Go has cloned them with the user's own credentials."""
    for pattern in patterns:
        yield from _matching(cache, pattern)
        yield from (f"cache/download/{path}" for path in _matching(f"{cache}/cache/download", pattern))


def set_up(setup: TaskSetup, folders: list[str]) -> None:
    values = _values(setup.outside)
    setup.files |= {_FILE: text} if (text := _harmless(values)) else {}
    setup.programs += [f"{root}/bin/go"] if (root := setup.outside.path("GOROOT")) else []
    manifests.find_references(setup, folders, ("go.mod", "go.work"), "go.mod")
    direct = values.get("GONOPROXY") or values.get("GOPRIVATE", "")
    patterns = [one.strip("/") for one in direct.split(",") if one.strip("/")]
    modules = Cache(("~/go/pkg/mod",), hide=("cache/vcs",), find_private=functools.partial(_from_git, patterns))

    def place(given: dict[str, str]) -> str:
        return given.get("GOMODCACHE") or f"{given.get('GOPATH', '').partition(':')[0] or '~/go'}/pkg/mod"

    source = setup.outside.expand(place(values))
    setup.add_cache_at(modules, source, place(dict(setup.inside)))
    private = tuple(f"{path}{end}" for path in _from_git(patterns, setup.outside, source) for end in "/@")
    for module, version in (one for folder in folders for one in _REQUIRED.findall(text_of(f"{folder}/go.mod"))):
        if ".." not in module and f"{(path := f'{_escaped(module)}@{_escaped(version)}')}/".startswith(private):
            origin = f"{folders[0]}/go.mod"
            setup.refer(origin, f"{source}/{path}")
            setup.refer(origin, f"{source}/cache/download/{_escaped(module)}")


TOOLCHAIN = Toolchain(
    "go",
    "go",
    programs=("go",),
    markers=("go.mod", "go.work"),
    read=read,
    default=default,
    carried=("go.work", "go.work.sum", "vendor"),
    set_up=set_up,
)
