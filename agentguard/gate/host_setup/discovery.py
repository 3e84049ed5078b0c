"""Finds what git's configuration, the environment and the files in HOME run or load from a repository."""

import contextlib
import glob
import os
import re
import shlex
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from agentguard import paths
from agentguard.gate.host_setup import links, shell
from agentguard.gate.host_setup.context import PLACES, Context, read_text
from agentguard.gate.host_setup.tracer import PATH_VARIABLES, REASON_END, SYSTEM_DIRECTORIES, Tracer
from agentguard.gate.protected_paths import Patterns, Rule, listed, literal
from agentguard.gate.python_imports import ImportRoot
from agentguard.git.command import Git, GitCommandError
from agentguard.git.repository import GitSetting, read_config
from agentguard.policy.schema import Policy
from agentguard.util import jsonc

_COMMAND_KEY = re.compile(PLACES["git"]["commands"])
_FILE_KEY = re.compile(PLACES["git"]["files"])
_INCLUDE_KEY = re.compile(r"include(if\..*)?\.path")
_SETTINGS_COMMAND = re.compile(r"command|bash|notify|apiKeyHelper|\w+Command")
_HOOK_NAME = re.compile(r"(?!readme)[\w-]+(\.(legacy|old|local|sh|py))?", re.IGNORECASE)
_HOOK_COMMAND = re.compile(r"""^[ \t-]*(?:entry|run):[ \t]*["']?(.+)""", re.MULTILINE)
_MAX_SETTINGS_BYTES = 8 * 1024 * 1024
_MAX_INCLUDE_DEPTH = 10  # as in git


class HostFindings(NamedTuple):
    """The paths to protect, the directories that Python imports from, and whether the repository's root is on PATH."""

    rules: Sequence[Rule] = ()
    imports: Sequence[ImportRoot] = ()
    root_is_on_path: bool = False


class HostSetup:
    """Inspects the user's set-up and collects rules for the repository paths that it runs or loads."""

    def __init__(
        self,
        git: Git,
        common_dir: str,
        env: Mapping[str, str],
        versions: Callable[[str], Iterable[str]] = lambda path: (),
    ) -> None:
        """Prepare to inspect a checkout. `git` is the user's git, at the checkout's root."""
        self._git, self._root, self._common_dir = git, git.directory, common_dir
        # From a linked worktree, the shared hooks and config lead into the main one, which gets the same files.
        roots = {self._root, common_dir.removesuffix("/.git")} - {common_dir}
        home = paths.home(env)
        defaults = {
            "XDG_CONFIG_HOME": paths.xdg(env, "XDG_CONFIG_HOME", ".config"),
            "XDG_DATA_HOME": paths.xdg(env, "XDG_DATA_HOME", ".local/share"),
            "CLAUDE_CONFIG_DIR": paths.xdg(env, "CLAUDE_CONFIG_DIR", ".claude"),
            "CODEX_HOME": paths.xdg(env, "CODEX_HOME", ".codex"),
            "ZDOTDIR": env.get("ZDOTDIR") or home,
        }
        self._home, self._env = home, env
        self._tracer = Tracer(roots, {**env, **defaults}, versions)

    def findings(self) -> HostFindings:
        tracer = self._tracer
        return HostFindings(sorted(tracer.rules), sorted(tracer.imports), tracer.root_is_on_path)

    def ask_all(self, config: Iterable[GitSetting], policy: Policy, earlier: Iterable[Rule] = ()) -> HostFindings:
        """Run every inspection that the policy enables, and return the findings together with the `earlier` rules."""
        self._tracer.rules.update(earlier)
        self.ask_git(config, read_scripts=True)
        self.ask_checkout_links()
        if not policy.filesystem.protect_host_setup:
            return HostFindings([rule for rule in self.findings().rules if not rule.reason.endswith(REASON_END)])
        self.ask_environment(self._root)
        self._secret_sources(policy)
        self._files()
        return self.findings()

    def _hold(self, path: str, reason: str) -> None:
        self._tracer.rules.update(Rule(literal(one) if one else "/*", reason) for one in self._tracer.relative(path))

    def _path(self, value: str, folder: str = "") -> str:
        return os.path.join(self._root, folder, paths.expand(value, self._env))

    def ask_git(self, config: Iterable[GitSetting], *, read_scripts: bool) -> None:
        """Follow git's settings. With `read_scripts`, also hooks and the includes whose condition fails here."""
        hook_dirs = [os.path.join(self._common_dir, "hooks")]
        for origin, key, value in self._with_includes(config, 0) if read_scripts else config:
            if key == "core.hookspath" and value:
                hook_dirs.append(self._path(value))
            elif _INCLUDE_KEY.fullmatch(key):
                self._hold(self._path(value, os.path.dirname(origin)), "your git config includes it")
            elif key == "core.fsmonitor" and "/" in value:
                self._hold(self._path(value), "your core.fsmonitor runs it")
            self._setting(key, value)
        for folder in hook_dirs:
            for path in (folder, *(entry.path for entry in links.entries(folder) if entry.is_symlink())):
                self._hold(path, "git runs it as a hook")
            if read_scripts:
                self._hooks(folder)

    def _with_includes(self, config: Iterable[GitSetting], depth: int) -> Iterator[GitSetting]:
        """Add the conditional includes: another branch or worktree may meet the condition."""
        for one in config:
            yield one
            if depth < _MAX_INCLUDE_DEPTH and _INCLUDE_KEY.fullmatch(one.key) and (depth or one.key != "include.path"):
                with contextlib.suppress(GitCommandError):
                    if os.path.isfile(path := self._path(one.value, os.path.dirname(one.origin))):
                        yield from self._with_includes(read_config(self._git, "--file", path), depth + 1)

    def _setting(self, key: str, value: str) -> None:
        section, _, rest = key.partition(".")
        # A subsection may be a URL with a password.
        source = f"your git's {section}.{rest.rpartition('.')[2] if '/' in rest or '@' in rest else rest}"
        if _COMMAND_KEY.fullmatch(key):
            self._tracer.command(value.removeprefix("!"), Context(source, self._root, any_argument=True))
        elif section == "alias":
            command = value[1:] if value.startswith("!") else f"git {value}"
            self._tracer.command(command, Context(source, self._root, unattended=False))
        elif section == "remote" and value.startswith("ext::"):
            self._tracer.command(value.removeprefix("ext::"), Context(source, self._root))
        elif value and _FILE_KEY.fullmatch(key):
            self._tracer.hold(self._path(value), source)

    def _hooks(self, folder: str) -> None:
        # husky's hooks run the files of the same names in the directory above; others run those in NAME.d.
        folders = [folder, *glob.glob(f"{glob.escape(folder)}/*.d")]
        folders += [os.path.dirname(folder)] if folder.endswith("/_") else []
        hooks = [entry for one in folders for entry in links.entries(one) if _HOOK_NAME.fullmatch(entry.name)]
        for hook in hooks:
            if os.path.isfile(hook.path):
                source = f"your git hook {hook.name}"
                self._tracer.script(hook.path, Context(source, self._root, variables={"GIT_DIR": self._common_dir}))
        for path in self._glob(PLACES["repository"]["hook_managers"]) if hooks else ():
            for command in _hook_commands(path):
                self._tracer.command(command, Context(self._named(path), self._root))

    def ask_environment(self, cwd: str) -> None:
        """Follow PATH and the variables that name commands or code. A relative path counts from the root and `cwd`."""
        tracer, env, kinds = self._tracer, self._env, PLACES["variables"]

        def places(name: str) -> set[str]:
            entries = re.split(r"[: ]" if name == "LD_PRELOAD" else ":", env[name]) if env.get(name) else []
            entries = [one for one in entries if one or name not in kinds["skip_empty"]]
            return {os.path.join(base, paths.expand(one, env)) for one in entries for base in (self._root, cwd)}

        for name in env.keys() & PATH_VARIABLES:
            for place in places(name):
                tracer.path_variable(name, place, Context(f"your {name}", cwd))
        for name in env.keys() & kinds["scripts"]:
            for place in filter(lambda place: "/" in env[name] or os.path.isfile(place), places(name)):
                tracer.script(place, Context(f"your {name}", self._root))
        for name in env.keys() & {*kinds["commands"], *kinds["options"]}:
            command = f"{kinds['options'].get(name, '')} {env[name]}"
            tracer.command(command, Context(f"your {name}", self._root, any_argument=True))

    def ask_checkout_links(self) -> None:
        """Follow links with protected names. The gate sees those that are committed, and these may not be."""
        hidden = (entry.path for entry in links.entries(self._root) if entry.name[0] == "." and entry.name != ".git")
        folders = (folder for folder in (self._root, *hidden) if not os.path.islink(folder))
        if found := [entry.path for folder in folders for entry in links.entries(folder) if entry.is_symlink()]:
            protected = Patterns(listed("protected"))
            for link in found:
                if protected.reason(name := os.path.relpath(link, self._root)) or protected.leads_to_match(name):
                    self._hold(os.path.realpath(link), f"your link {name} leads to it")

    def _secret_sources(self, policy: Policy) -> None:
        for name, credential in policy.credentials.items():
            for kind, _, command in (source.partition(":") for source in credential.sources):
                if kind == "command":
                    self._tracer.command(command, Context(f"your source of {name}", self._home, any_argument=True))

    def _files(self) -> None:
        """Search HOME and PATH for links, and read the configuration files of the user and of the checkout."""
        self._directories()
        self._links()
        for kind, cwd in (("home", self._home), ("repository", self._root)):
            for path in self._glob(PLACES[kind]["shell_scripts"]):
                self._tracer.script(path, Context(self._named(path), cwd, unattended=False), "sh")
            for path in self._glob(PLACES[kind]["settings"]):
                self._tracer.hold(path, self._named(path))
                self._settings(path)
        for path in self._glob(PLACES["home"]["other"]):
            self._tracer.hold(path, self._named(path))
            self._tracer.mentions(read_text(path), Context(self._named(path), self._home, unattended=False))
        for path in self._glob([".github/workflows/*.y*ml"]):
            for folder in re.findall(r"""uses:\s*["']?(\./[^\s"']*)""", read_text(path)):
                self._tracer.hold(os.path.join(self._root, folder), self._named(path), "action.y*ml")

    def _named(self, path: str) -> str:
        """Describe a file for the user, as in "your ~/.bashrc"."""
        if paths.is_within(path, self._root) and self._root != self._home:
            return f"your {os.path.relpath(path, self._root)}"
        return f"your ~{path[len(self._home) :]}" if paths.is_within(path, self._home) else f"your {path}"

    def _glob(self, patterns: Iterable[str]) -> list[str]:
        variables = {name: glob.escape(value) for name, value in self._tracer.env.items()}
        whole = (os.path.join(glob.escape(self._root), shell.expand(pattern, variables)) for pattern in patterns)
        return list(dict.fromkeys(path for pattern in whole for path in sorted(glob.glob(pattern))))

    def _directories(self) -> None:
        """Hold configuration files where the repository overlaps HOME or a configuration directory."""
        self._tracer.hold(self._home, "your home directory's set-up", ".*")
        self._tracer.hold(self._tracer.env["ZDOTDIR"], "your zsh", ".z*")
        for folder in self._glob(PLACES["home"]["directories"]):
            self._tracer.hold(folder, self._named(folder))
            real = os.path.realpath(folder)
            for root in self._tracer.roots:
                # Agents keep their worktrees of ordinary projects beside their settings.
                if paths.is_within(root, real) and "worktrees" not in root[len(real) :].split("/"):
                    self._tracer.hold(root, self._named(folder))

    def _links(self) -> None:
        """Hold the targets of symlinks on PATH and among the user's dotfiles."""
        tracer, data_home = self._tracer, self._tracer.env["XDG_DATA_HOME"]
        for folder in set(self._env.get("PATH", "").split(":")):
            if os.path.isabs(folder) and os.path.realpath(folder) not in SYSTEM_DIRECTORIES:
                for entry in links.entries(folder):
                    if entry.is_symlink() and not os.path.isdir(entry.path):
                        tracer.hold(entry.path, f"{self._named(entry.path)}, which is on PATH,")
        names = PLACES["home"]["not_searched"]
        dotfiles = [
            entry.path for entry in links.entries(self._home) if entry.name[0] == "." and entry.name not in names
        ]
        tops = [
            *(tracer.env[name] for name in ("XDG_CONFIG_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME")),
            *filter(os.path.isdir, dotfiles),
            data_home,
        ]
        skipped = {
            *names,
            *tracer.roots,
            os.path.realpath(paths.data_dir(self._env)),
            os.path.realpath(self._home),
            "/",
        }
        for link in (*filter(os.path.islink, dotfiles), *links.links_below(tops, skipped)):
            # Package managers keep a link to each project that they have seen.
            if not paths.is_within(link, data_home) or all(tracer.relative(link)):
                tracer.hold(link, self._named(link))

    def _settings(self, path: str) -> None:
        """Follow the commands of an agent's hooks and MCP servers."""
        text = read_text(path, _MAX_SETTINGS_BYTES)
        variables = dict.fromkeys(("CLAUDE_PROJECT_DIR", "GEMINI_PROJECT_DIR", "workspaceFolder"), self._root)
        context = Context(self._named(path), self._root, variables=variables)
        try:
            pending = [tomllib.loads(text) if path.endswith(".toml") else jsonc.loads(text)]
        except (ValueError, RecursionError):
            self._tracer.mentions(text, context)
            return
        while pending:
            if isinstance(node := pending.pop(), list):
                pending += node
            elif isinstance(node, dict):
                # A table of projects has their paths as keys.
                pending += (value for key, value in node.items() if key[:1] != "/" or key in self._tracer.roots)
                for key in filter(_SETTINGS_COMMAND.fullmatch, node):
                    self._settings_command(node[key], node.get("args"), context)

    def _settings_command(self, command: object, arguments: object, context: Context) -> None:
        words = [command, *arguments] if isinstance(arguments, list) else command
        if isinstance(words, list):
            variables = {**self._tracer.env, **context.variables}
            self._tracer.argv([shell.expand(str(word), variables) for word in words], context)
        elif isinstance(command, str):
            self._tracer.command(command, context)


def _hook_commands(path: str) -> Iterator[str]:
    """Yield the commands in a hook manager's configuration: each `run`, and each `entry` with its `args`."""
    text = read_text(path)
    try:
        pending = [tomllib.loads(text) if path.endswith(".toml") else msgspec.yaml.decode(text)]
    except (ValueError, RecursionError, msgspec.DecodeError):
        yield from _HOOK_COMMAND.findall(text)
        return
    seen = set()  # YAML's aliases can repeat a node any number of times
    for node in pending:
        if not isinstance(node, list | dict) or id(node) in seen:
            continue
        seen.add(id(node))
        pending += node.values() if isinstance(node, dict) else node
        if isinstance(node, dict) and isinstance(command := node.get("entry") or node.get("run"), str):
            arguments = node.get("args")
            words = [one for one in arguments if isinstance(one, str)] if isinstance(arguments, list) else []
            yield f"{command.strip()} {shlex.join(words)}"
