"""pip, which can list its settings and has its default in its help."""

import ast
import os
import re
import sys

from agentguard.packages import uv
from agentguard.packages.answers import Answer, remembered
from agentguard.packages.outside import Outside, Unusable
from agentguard.packages.settings import Settings

_KEYS = ("index-url", "extra-index-url", "no-index", "trusted-host", "cert")
_VARIABLES = tuple("PIP_" + key.upper().replace("-", "_") for key in _KEYS)
_MENTIONS = re.compile(r"index|cert", re.IGNORECASE)
_SECTIONS = ("global", "install", ":env:")  # the last one wins
_FLAGS = ("--disable-pip-version-check", "--no-input", "--log", os.devnull)
# A Python without pip still has the wheel from which it puts pip in virtual environments.
_MODULE = """
import glob, runpy, sys, sysconfig
for folder in sysconfig.get_config_var("WHEEL_PKG_DIR"), sysconfig.get_path("stdlib") + "/ensurepip/_bundled":
    sys.path += glob.glob(folder + "/pip-*.whl") if folder else []
runpy.run_module("pip", run_name="__main__")
"""


def _commands(outside: Outside) -> list[list[str]]:
    commands = [[program] for name in ("pip", "pip3") if (program := outside.which(name))][:1]
    for python in dict.fromkeys((outside.which("python3"), sys.executable)):
        if python and outside.holds(python):
            commands.append([python, "-I", "-B", "-c", _MODULE])
    return commands


def _first(outside: Outside, commands: list[list[str]], arguments: list[str], env: dict[str, str]) -> str:
    failures = []
    for command in commands:
        try:
            return outside.run([*command, *arguments, *_FLAGS], env)
        except Unusable as failure:
            failures.append(failure)
    raise failures[0] if failures else Unusable("there is no pip outside the repository")


def read(settings: Settings) -> None:
    outside = settings.outside
    env = {name: outside.env[name] for name in _VARIABLES if outside.env.get(name)}
    if chosen := outside.path("PIP_CONFIG_FILE"):
        env["PIP_CONFIG_FILE"] = chosen
    commands = _commands(outside)
    programs = [command[0] for command in commands]
    folders = ["/etc", f"{outside.home}/.pip", *(f"{one}/pip" for one in (outside.config_home, *outside.config_dirs))]
    folders += [os.path.dirname(os.path.dirname(program)) for program in programs]
    files = {} if chosen == os.devnull else outside.read([*(f"{folder}/pip.conf" for folder in folders), chosen])
    if env.keys().isdisjoint(_VARIABLES) and not any(map(_MENTIONS.search, files.values())):
        return

    def ask() -> Answer:
        lines = _first(outside, commands, ["config", "list"], env).splitlines()
        listed = dict(line.partition("=")[::2] for line in lines)
        names = [(key, f"{section}.{key}") for section in _SECTIONS for key in _KEYS]
        return {key: value for key, name in names if name in listed and (value := ast.literal_eval(listed[name]))}

    _apply(settings, remembered(outside, "pip", [*programs, *files], env, ask))
    settings.ca_files += filter(None, [outside.path("REQUESTS_CA_BUNDLE")])


def _apply(settings: Settings, answer: Answer) -> None:
    settings.ca_files += filter(None, [answer.get("cert")])
    if answer.get("no-index", "").lower() in ("1", "y", "yes", "t", "true", "on"):
        settings.uses_default = False
        return
    settings.uses_default = "index-url" not in answer
    inside = {key: [*filter(None, map(settings.add, answer.get(key, "").split()))] for key in _KEYS[:2]}
    # pip passes over an index without TLS unless it is named here.
    plain = {name for index in settings.indexes if not index.tls for name in (index.target.host, str(index.target))}
    inside["trusted-host"] = [host for host in answer.get("trusted-host", "").split() if host.lower() in plain]
    if lines := "".join(f"{key} = {' '.join(values)}\n" for key, values in inside.items() if values):
        settings.files[".config/pip/pip.conf"] = f"[global]\n{lines}"


def default(outside: Outside) -> str | None:
    commands = _commands(outside)

    def ask() -> Answer:
        text = _first(outside, commands, ["download", "--help"], {"PIP_CONFIG_FILE": os.devnull})
        found = re.search(r"--index-url <url>[^(]*\(default:?\s+(https://[^\s)]+)\)", text)
        return {"url": found[1]} if found else {}

    try:
        answer = remembered(outside, "pip-default", [command[0] for command in commands], {}, ask)
    except Unusable:
        answer = {}
    # The project's own pip may be the only one, and uv has the same default.
    return answer.get("url") or uv.default(outside)
