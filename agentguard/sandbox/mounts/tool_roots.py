"""Finds the user's tools and their install roots, by following PATH."""

import json
import os
import re
import stat
import tomllib
from collections.abc import Mapping

from agentguard import paths
from agentguard.sandbox.mounts.path_resolver import LISTS, PathResolver, ancestors

MANAGER_VARIABLES = tuple(manager["variable"] for manager in LISTS["manager"])

_BIN = ("bin", "sbin", "condabin")
# One release of a tool, as installers lay them out.
RELEASE = re.compile(r".*/(versions|releases|installs|Cellar)(/[^/]+)?/v?[0-9]+\.[0-9]+[^/]*")
_SHEBANG = re.compile(rb"#![ \t]*(/\S+)")
# Shared by much else than tools, so never shown whole. Nor is anything that contains one of them.
_SHARED = ("/tmp", "/var/tmp", "/var/lib", "/etc", "/opt", "/srv", "/mnt", "/media", "/home")
_SHARED_IN_HOME = (".local/share", ".local/state", ".config", ".cache", "Desktop", "Documents", "Downloads")
_KERNEL = ("/proc", "/sys", "/dev")
_CACHE_SIZE = 16


class Tools(PathResolver):
    """The paths to mount for the system, and for the programs in some directories."""

    def __init__(self, env: Mapping[str, str], directories: tuple[str, ...], programs: tuple[str, ...]) -> None:
        super().__init__()
        self.skipped: list[str] = []  # entries of PATH that hold more than tools
        self._home = self.resolve(paths.home(env)) or paths.home(env)
        self._shared = (*_SHARED, f"/run/user/{os.getuid()}", *(f"{self._home}/{n}" for n in _SHARED_IN_HOME))
        self._followed: set[str] = set()
        for pattern in LISTS["system"]:
            for path in self.glob(pattern):
                self.show(path)
        self.system = frozenset(self.shown)
        self.names("/etc/alternatives")
        for manager in LISTS["manager"]:
            self._add_manager(manager, env)
        for directory in directories:
            self._add_directory(directory)
        for program in programs:
            self._follow(program)
        # Hundreds of them come with the system's directories anyway.
        self.links = {
            path: target
            for path, target in self.links.items()
            if self.system.isdisjoint(ancestors(path)) or paths.is_within(path, self._home)
        }

    def is_shared(self, path: str) -> bool:
        """Tell whether a directory holds much else than tools."""
        return any(paths.is_within(shared, path) for shared in self._shared) or any(
            paths.is_within(path, kernel) for kernel in _KERNEL
        )

    def _show_tool(self, path: str) -> None:
        if (real := self.resolve(path)) and not self.is_shared(real):
            self.show(path)

    def _add_manager(self, manager: Mapping[str, str], env: Mapping[str, str]) -> None:
        moved = list(filter(os.path.isabs, env.get(manager["variable"], "").split(":")))
        for root in moved or [paths.expand(manager["root"], env)]:
            if not (real := self.resolve(root)) or self.is_shared(real):
                continue
            for pattern in manager["show"]:
                in_home = pattern.startswith("~/")
                for path in self.glob(pattern[2:], paths.home(env)) if in_home else self.glob(pattern, root):
                    self._show_tool(path)

    def _add_directory(self, directory: str) -> None:
        if not (real := self.resolve(directory)):
            return
        if self.is_shared(real):
            self.skipped.append(directory)
            return
        self._add_install_root(real)
        self.show(directory)
        # The system's own scripts name the system's interpreters; only its links can lead elsewhere.
        only_links = real in ("/usr/bin", "/usr/sbin", "/bin", "/sbin")
        for name in self.names(real):
            if not only_links or stat.S_ISLNK(self.mode(f"{real}/{name}")):
                self._follow(f"{real}/{name}")

    def _follow(self, program: str) -> None:
        """Show what a program is a link to, and its interpreter. A link to mere data shows nothing."""
        links: dict[str, str] = {}
        real = self.resolve(program, links)
        if not real or not stat.S_ISREG(mode := self.mode(real)) or not mode & 0o111:
            return
        self.links |= links
        # A virtual environment's python is a link, and the environment is around the link.
        for link in links:
            if os.path.basename(folder := os.path.dirname(link)) == "bin":
                self._add_install_root(folder)
        if real in self._followed or (real.startswith("/usr/") and not real.startswith("/usr/local/")):
            return
        self._followed.add(real)
        self._add_install_root(os.path.dirname(real))
        self.show(real)
        try:
            with open(real, "rb") as file:
                shebang = _SHEBANG.match(file.read(256))
        except OSError:
            return
        if shebang and b"\0" not in shebang[1]:
            self._follow(os.fsdecode(shebang[1]))

    def _add_install_root(self, directory: str) -> None:
        """Show the installation that a directory of programs belongs to, as far as its layout tells."""
        if directory in self._followed or any(path in self.system for path in (directory, *ancestors(directory))):
            return
        self._followed.add(directory)
        prefix, name = os.path.split(directory)
        packages = [folder for folder in (directory, *ancestors(directory)) if folder.endswith("/node_modules")]
        if packages or RELEASE.fullmatch(prefix if name in _BIN else directory):
            self._show_tool(packages[-1] if packages else prefix if name in _BIN else directory)
            return
        if name not in _BIN:
            if directory.startswith("/opt/"):  # a vendor's program, with its files beside it
                self._show_tool(directory)
            return
        if prefix.endswith("/.local"):  # also another HOME's
            parts = LISTS["local_parts"]
        elif self.is_shared(prefix):
            parts = ()
        elif any(self.resolve(f"{prefix}/{mark}") for mark in LISTS["whole_prefix_marks"]):
            parts = (".",)
        else:
            parts = LISTS["prefix_parts"]
        for part in parts:
            self._show_tool(f"{prefix}/{part}")


_cache: dict[object, Tools] = {}


def find(env: Mapping[str, str], directories: tuple[str, ...], programs: tuple[str, ...]) -> Tools:
    """Return the Tools for these directories and programs, from a cache while they are current."""
    key = (paths.home(env), directories, programs, *(env.get(name) for name in MANAGER_VARIABLES))
    tools = _cache.pop(key, None)
    if tools is None or not tools.is_current():
        tools = Tools(env, directories, programs)
    if len(_cache) >= _CACHE_SIZE:
        _cache.clear()
    _cache[key] = tools
    return tools


def home_files(env: Mapping[str, str]) -> dict[str, str]:
    """Return files for HOME: only the `tools` table of mise's config, since that file also holds variables."""
    try:
        with open(os.path.join(paths.xdg(env, "XDG_CONFIG_HOME", ".config"), "mise/config.toml"), "rb") as file:
            chosen = dict(tomllib.load(file).get("tools", {}))
    except (OSError, ValueError, TypeError):
        return {}

    def versions(value: object) -> list[str]:
        options = value if isinstance(value, list) else [value]
        return [str(one.get("version", "latest") if isinstance(one, dict) else one) for one in options]

    lines = (f"{json.dumps(name)} = {json.dumps(versions(value))}\n" for name, value in chosen.items())
    return {".config/mise/config.toml": "[tools]\n" + "".join(lines)}
