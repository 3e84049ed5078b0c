"""Reads the channels of conda, mamba and micromamba. Their package cache is not shown: it records channels' tokens."""

import json
import os
import re
from typing import Any

from agentguard.toolchains.cache import Answer, cached
from agentguard.toolchains.host_env import HostEnv
from agentguard.toolchains.project import text_of
from agentguard.toolchains.settings import IndexSettings, parse_yaml
from agentguard.toolchains.toolchain import TaskSetup, Toolchain

_PROGRAMS = ("conda", "mamba", "micromamba")
_MANIFESTS = ("environment.yml", "environment.yaml")
_CHANNELS = ("channels", "default_channels", "channel_alias", "custom_channels", "custom_multichannels")
_TOKEN_IN_PATH = re.compile(r"/t/[^/]+")
_NAME = re.compile(r"""^name:\s*["']?([\w.-]+)""", re.MULTILINE)


def _translated(settings: IndexSettings, given: Any) -> Any:
    """Translate a channel, or a list or a table of them."""
    if isinstance(given, dict):
        return {name: _translated(settings, one) for name, one in given.items()}
    if isinstance(given, list):
        return [_translated(settings, one) for one in given]
    url = re.sub(r"\$\{?(\w+)\}?", lambda found: settings.outside.env.get(found[1], found[0]), given)
    if "://" not in url:
        return url
    if _TOKEN_IN_PATH.search(url):
        why = "it is part of the URL's path, where the proxy cannot add it"
        settings.leave_out("token for a channel", why, "give the channel a user and a password, in its URL or .netrc")
    return settings.add(_TOKEN_IN_PATH.sub("", url)) or settings.unreachable


def read(settings: IndexSettings) -> None:
    outside = settings.outside
    program = outside.path("CONDA_EXE")
    prefixes = (program and os.path.dirname(os.path.dirname(program)), outside.path("MAMBA_ROOT_PREFIX"))
    folders = ("/etc/conda", *prefixes, f"{outside.config_home}/conda", f"{outside.home}/.conda", outside.home)
    files = [f"{folder}/{name}" for folder in folders if folder for name in (".condarc", "condarc")]
    given: dict[str, Any] = {}
    for path, text in outside.read([*files, f"{outside.home}/.mambarc", outside.path("CONDARC")]).items():
        table = parse_yaml(path, text)
        given |= table | {"channels": [*(table.get("channels") or ()), *given.get("channels", ())]}
    if channels := outside.env.get("CONDA_CHANNELS"):
        given["channels"] = [*channels.split(","), *given.get("channels", ())]
    given |= {"channel_alias": alias} if (alias := outside.env.get("CONDA_CHANNEL_ALIAS")) else {}
    settings.ca_files += [ca] if isinstance(ca := given.get("ssl_verify"), str) and "/" in ca else []
    settings.uses_default = "channel_alias" not in given
    inside = {key: _translated(settings, given[key]) for key in _CHANNELS if given.get(key)}
    if inside := inside | {key: given[key] for key in ("channel_priority", "solver") if key in given}:
        settings.files[".condarc"] = json.dumps(inside, indent=2) + "\n"


def default(outside: HostEnv) -> str | None:
    """Ask for the URL below which channels are by default. Return None if none of the programs is installed."""
    if not (program := next(filter(None, map(outside.which, _PROGRAMS)), None)):
        return None

    def ask() -> Answer:
        conda = ("--show", "channel_alias", "default_channels")
        arguments = conda if program.endswith("/conda") else ("list", "--all", "--no-rc", "channel_alias")
        text = outside.run([program, "config", *arguments], {"HOME": "/nonexistent"})
        return {"url": " ".join(dict.fromkeys(re.findall(r"https://[\w.-]+(?=[/\s])", text)))}

    return cached(outside, "conda-default", [program], {}, ask)["url"]


def set_up(setup: TaskSetup, folders: list[str]) -> None:
    """Say so if the project's named environment is not activated. The repository must not choose what is shown."""
    if not setup.environments and (found := _NAME.search("\n".join(text_of(f"{folders[0]}/{n}") for n in _MANIFESTS))):
        known = text_of(f"{setup.outside.home}/.conda/environments.txt").splitlines()
        if found[1] in map(os.path.basename, known):
            setup.leave_out(f"the conda environment {found[1]}", "it is not activated", f"conda activate {found[1]}")


TOOLCHAIN = Toolchain(
    "conda",
    "conda",
    programs=_PROGRAMS,
    markers=(*_MANIFESTS, "conda-lock.yml"),
    read=read,
    default=default,
    set_up=set_up,
)
