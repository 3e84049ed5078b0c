"""Reads pip's index settings from `pip config list`, and its default index from its help."""

import ast
import os
import re
import sys
from collections.abc import Iterator

from agentguard.toolchains import manifests, uv
from agentguard.toolchains.cache import Answer, cached
from agentguard.toolchains.host_env import HostEnv, UnusableSettingError
from agentguard.toolchains.settings import IndexSettings, is_true
from agentguard.toolchains.toolchain import Cache, TaskSetup, Toolchain

_KEYS = ("index-url", "extra-index-url", "no-index", "trusted-host", "cert")
_VARIABLES = tuple("PIP_" + key.upper().replace("-", "_") for key in _KEYS)
_SECTIONS = ("global", "install", ":env:")  # the last one wins
_FLAGS = ("--disable-pip-version-check", "--no-input", "--log", os.devnull)
# A Python without pip still has the wheel from which it puts pip in virtual environments.
_MODULE = """
import glob, runpy, sys, sysconfig
for folder in sysconfig.get_config_var("WHEEL_PKG_DIR"), sysconfig.get_path("stdlib") + "/ensurepip/_bundled":
    sys.path += glob.glob(folder + "/pip-*.whl") if folder else []
runpy.run_module("pip", run_name="__main__")
"""


def _commands(outside: HostEnv, program: str | None) -> Iterator[list[str]]:
    if program and os.path.basename(program).startswith("pip"):
        yield [program]
    for python in dict.fromkeys((outside.which("python3"), sys.executable)):
        if python and outside.is_outside_repo(python):
            yield [python, "-I", "-B", "-c", _MODULE]


def _program(outside: HostEnv) -> str | None:
    return outside.which("pip") or outside.which("pip3") or outside.which("python3")


def _first(outside: HostEnv, program: str | None, arguments: list[str], env: dict[str, str]) -> str:
    failures = []
    for command in _commands(outside, program):
        try:
            return outside.run([*command, *arguments, *_FLAGS], env)
        except UnusableSettingError as failure:
            failures.append(failure)
    raise failures[0] if failures else UnusableSettingError("there is no pip outside the repository")


def read(settings: IndexSettings) -> None:
    outside = settings.outside
    env = {name: outside.env[name] for name in _VARIABLES if outside.env.get(name)}
    if chosen := outside.path("PIP_CONFIG_FILE"):
        env["PIP_CONFIG_FILE"] = chosen
    settings.ca_files += filter(None, [outside.path("REQUESTS_CA_BUNDLE")])
    program = _program(outside)
    programs = [program] if program else []
    folders = ["/etc", f"{outside.home}/.pip", *(f"{one}/pip" for one in (outside.config_home, *outside.config_dirs))]
    folders += [os.path.dirname(os.path.dirname(one)) for one in programs]
    files = {} if chosen == os.devnull else outside.read([*(f"{folder}/pip.conf" for folder in folders), chosen])
    text = " ".join([*env, *files.values()]).lower()
    if "index" not in text and "cert" not in text:
        return

    def ask() -> Answer:
        lines = _first(outside, program, ["config", "list"], env).splitlines()
        listed = dict(line.partition("=")[::2] for line in lines)
        names = [(key, f"{section}.{key}") for section in _SECTIONS for key in _KEYS]
        return {key: value for key, name in names if name in listed and (value := ast.literal_eval(listed[name]))}

    try:
        _apply(settings, cached(outside, "pip", [*programs, *files], env, ask))
    except UnusableSettingError:
        if "index" in text:
            raise


def _apply(settings: IndexSettings, answer: Answer) -> None:
    settings.ca_files += filter(None, [answer.get("cert")])
    if is_true(answer.get("no-index", "")):
        settings.uses_default = False
        return
    settings.uses_default = "index-url" not in answer
    inside = {key: [*filter(None, map(settings.add, answer.get(key, "").split()))] for key in _KEYS[:2]}
    if not (settings.uses_default or inside["index-url"]):
        inside["index-url"] = [settings.unreachable]
    # pip passes over an index without TLS unless it is named here.
    plain = {name for index in settings.indexes if not index.tls for name in (index.target.host, str(index.target))}
    inside["trusted-host"] = [host for host in answer.get("trusted-host", "").split() if host.lower() in plain]
    if lines := "".join(f"{key} = {' '.join(values)}\n" for key, values in inside.items() if values):
        settings.files[".config/pip/pip.conf"] = f"[global]\n{lines}"


def default(outside: HostEnv) -> str | None:
    """Ask pip, or failing that uv, for the default index's URL."""
    program = _program(outside)

    def ask() -> Answer:
        text = _first(outside, program, ["download", "--help"], {"PIP_CONFIG_FILE": os.devnull})
        found = re.search(r"--index-url <url>[^(]*\(default:?\s+(https://[^\s)]+)\)", text)
        if not found:
            raise UnusableSettingError("its help names none")
        return {"url": found[1]}

    try:
        return cached(outside, "pip-default", [program or sys.executable], {}, ask)["url"]
    except UnusableSettingError:
        # The project's own pip may be the only one, and uv has the same default.
        if url := uv.default(outside):
            return url
        raise


def set_up(setup: TaskSetup, folders: list[str]) -> None:
    """Add pip's HTTP cache, unless pip has a password: an entry keeps the headers that its response varies by."""
    manifests.find_references(setup, folders, ("pyproject.toml", "requirements.txt"), "pyproject.toml")
    outside = setup.outside
    files = (f"{outside.config_home}/pip/pip.conf", f"{outside.home}/.pip/pip.conf", "/etc/pip.conf")
    texts = [*outside.read([*files, outside.path("PIP_CONFIG_FILE")]).values(), *map(outside.env.get, _VARIABLES)]
    urls = [url for text in texts if text for url in re.findall(r"://([^/\s]+)", text)]
    has_netrc = os.path.exists(outside.path("NETRC") or f"{outside.home}/.netrc")
    if not (has_netrc or any("@" in url for url in urls)):  # any project's requirements may name a host of .netrc
        setup.add_cache(_CACHE)
    elif setup.with_caches and os.path.isdir(setup.place(*_CACHE.places)):
        setup.leave_out("pip's cache", "it may hold the password of your index, or one from .netrc")


# `wheels` has what pip has built, also from git repositories.
_CACHE = Cache(("$PIP_CACHE_DIR", "$XDG_CACHE_HOME/pip"), keep=("http", "http-v[0-9]*"), hide=("wheels",))

TOOLCHAIN = Toolchain(
    "pip",
    "python",
    programs=("pip", "python3"),
    markers=("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", "requirements-dev.txt", "Pipfile"),
    read=read,
    default=default,
    everywhere=True,
    carried=(".python-version",),
    set_up=set_up,
)
