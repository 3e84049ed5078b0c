"""Collects an agent's set-up: the files that its profile lists, and those that they name in turn.

A file that the repository's author or a task could have written never brings in anything from outside the repository.
"""

import collections
import fnmatch
import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from agentguard import paths
from agentguard.agents import config_formats, references
from agentguard.agents.places import Places
from agentguard.agents.redaction import SettingsRedactor
from agentguard.agents.references import DOCUMENTS, SCRIPTS
from agentguard.agents.user_config import DEPENDENCIES, HostFile, Reader, SecretPaths, is_program
from agentguard.credentials import secrets as managed
from agentguard.policy.agent import SETTINGS_FORMATS, SettingsFilter
from agentguard.protocol.left_out import LeftOut
from agentguard.sandbox.mounts.path_resolver import ancestors

MAX_NAMED = 8  # in one item of `left_out`, and items for one reason

_EVERYWHERE = ("/usr/", "/bin/", "/sbin/", "/lib/", "/lib64/", "/dev/", "/proc/", "/sys/", "/nix/store/", "/gnu/store/")
_PROJECT_VARIABLES = ("CLAUDE_PROJECT_DIR", "GEMINI_PROJECT_DIR", "workspaceFolder", "workspacePath")
_BEFORE_DIRECTORY = ("cd", "--directory", "--project", "--prefix", "--cwd", "--from", "-C")
_MANIFESTS = ("package.json", "tsconfig.json", "pyproject.toml", "uv.lock")
_DATA = (*SETTINGS_FORMATS, *DOCUMENTS)


class Origin(Enum):
    """Who wrote a file, which decides what it may name."""

    USER = auto()  # or an administrator
    IGNORED = auto()  # the user, in the checkout
    PROJECT = auto()  # anyone
    PACKAGE = auto()  # the author of a plugin or a skill


@dataclass
class Copy:
    """A file as the task gets it. Settings have a `document`, and get their `text` from it in the end."""

    source: HostFile
    origin: Origin
    text: str = ""
    document: config_formats.Table | None = None
    keys: frozenset[str] = frozenset()  # which of `agent.unprompt.when` the settings had


class Collector:
    """Reads and redacts the files for one task. Call `add` for each place, then `finish`."""

    def __init__(
        self,
        places: Places,
        secrets: Mapping[str, managed.Secret],
        readable: Iterable[str],
        is_committed: Callable[[str], bool],
    ) -> None:
        """Take `readable`, the host paths that the task is shown anyway."""
        self.places, self.copies = places, dict[str, Copy]()
        self.programs: list[str] = []  # host paths to show with their installations
        self.shown: list[str] = []  # host folders to show read-only
        self.commands: list[tuple[str, references.Command]] = []  # with the settings file of each
        self.servers: list[tuple[str, str]] = []
        self.left_out: list[LeftOut] = []
        self.names: list[str] = []  # further names of instruction files, from settings
        self.imported: list[str] = []
        self.memory: list[str] = []  # further places of memory, from settings
        self._agent, self._secrets, self._is_committed = places.agent, secrets, is_committed
        self._secret_paths = SecretPaths(places.agent, places.env, managed.files(secrets.values()))
        self._reader = Reader(self._secret_paths, lambda path: self._rules(path) is not None)
        self._readable = (*_EVERYWHERE, *(f"{places.absolute(path, '/')}/" for path in readable))
        self._pending = collections.deque[tuple[Copy, bool]]()
        self._scripts: set[str] = set()
        self._folders = tuple({f"{places.home}/{os.path.dirname(one).partition('/$')[0]}/" for one in self._agent.copy})
        self._folders = tuple(folder for folder in self._folders if folder != f"{places.home}//")
        self._variables = {"HOME": places.home, "PWD": places.cwd, **dict.fromkeys(_PROJECT_VARIABLES, places.repo)}
        self._moved = [(places.on_host(path), path) for path in (f"{places.home}/{one}" for one in self._agent.moved)]

    def add(self, path: str, origin: Origin = Origin.USER, *, source: str | None = None, named: bool = False) -> None:
        """Copy a file or a folder. One that is `named` by another is not known to be the agent's, and gets more care."""
        places, in_repo = self.places, self.places.in_repo(path) is not None
        if f"{path}/".startswith(self._readable) and named:
            return
        for file in self._reader.read(path, source or places.on_host(path), self._may_follow if in_repo else None):
            if in_repo:
                origin = Origin.IGNORED if places.is_ignored(file.path) else Origin.PROJECT
            is_package = not in_repo and "/skills/" in file.path
            if copy := self._redacted(file, Origin.PACKAGE if is_package else origin, named=named):
                self.copies[file.path] = copy
                self._pending.append((copy, named))

    def add_given(self, word: str, base: str) -> None:
        """Copy what the user names on the command line or in a variable."""
        for path in self.places.matches(self.places.absolute(word, base)):
            self._add_named(path, Origin.USER, "the command line", lambda _: True)

    def show(self, path: str) -> None:
        """Show a folder of installed packages, read-only."""
        real = os.path.realpath(path)
        is_other = os.path.basename(real) != os.path.basename(path) or paths.is_within(real, self.places.repo)
        if is_other or self._secret_paths.objection(path, real) or not os.path.isdir(real):
            return
        if os.path.exists(f"{path}/pyvenv.cfg"):
            self.programs.append(f"{path}/bin/python")
        else:
            self.shown.append(path)

    def follow(self) -> None:
        """Copy what the files so far name, and so on."""
        while self._pending:
            copy, named = self._pending.popleft()
            if copy.document is not None:
                self._follow_settings(copy)
            elif copy.source.path.endswith(DOCUMENTS) or (named and copy.source.path not in self._scripts):
                self._follow_text(copy)

    def finish(self) -> None:
        self.follow()
        for path, real in self._reader.dependencies.items():
            if self.places.in_repo(path) is None:
                self.show(path if self.places.on_host(path) == path else real)
        by_reason = collections.defaultdict(list)
        for path, reason in self._reader.refused.items():
            if not f"{path}/".startswith(self._readable) and not self._arrives_by_git(path):
                by_reason[reason].append(path)
        for reason, refused in by_reason.items():
            self.left_out += (LeftOut(self.places.shown(one), reason, self._fix(one)) for one in refused[:MAX_NAMED])
            if len(refused) > MAX_NAMED:
                self.left_out.append(LeftOut(f"{len(refused) - MAX_NAMED} more files of the agent's", reason))

    def _fix(self, path: str) -> str:
        if (name := self.places.in_repo(path)) is not None:
            return f"--carry {shlex.quote(name)}"
        name = self.places.in_home(path)
        return f"--read ~/{shlex.quote(name)}" if name else f"--read {shlex.quote(path)}"

    def _arrives_by_git(self, path: str) -> bool:
        name = self.places.in_repo(path)
        return name is not None and not self.places.is_ignored(path) and self._is_committed(name)

    def _may_follow(self, path: str, real: str) -> bool:
        """Follow a link in the checkout only if git ignores it. Any other may be the work of a stranger."""
        links = paths.link_chain(path)[:-1]
        if all(self.places.is_ignored(link) for link in links if self.places.in_repo(link) is not None):
            return True
        if not paths.is_within(real, self.places.repo) and not f"{real}/".startswith(self._readable):
            why = f"the repository's link {self.places.shown(path)} leads to it, and only your own files may bring it"
            self.left_out.append(LeftOut(self.places.shown(real), why, self._fix(real)))
        return False

    def _rules(self, path: str) -> SettingsFilter | None:
        """Return the profile's rules for a settings file: by its path in HOME, in its project's folder, or whole."""
        if not path.endswith(tuple(SETTINGS_FORMATS)):
            return None
        if (name := self.places.in_repo(path)) is None:
            return self._agent.settings_of(self.places.in_home(path) or path)
        parts = name.split("/")
        return next(filter(None, (self._agent.settings_of("/".join(parts[n:])) for n in range(len(parts)))), None)

    def _redacted(self, file: HostFile, origin: Origin, *, named: bool) -> Copy | None:
        copy, cleaner = Copy(file, origin), SettingsRedactor(self._secrets, self._agent.harmless)
        rules, dropped = self._rules(file.path), list[str]()
        is_data = named and file.path.endswith(tuple(SETTINGS_FORMATS)) and not file.path.endswith(_MANIFESTS)
        if rules or is_data:
            try:
                document = config_formats.parse(file.path, self._relocated(file.content))
            except config_formats.SettingsFormatError as error:
                if not self._arrives_by_git(file.path):
                    self.left_out.append(LeftOut(self.places.shown(file.path), str(error), "Correct the file."))
                return None
            copy.keys = frozenset(key for key in self._agent.unprompt.when if any(config_formats.values(document, [key])))
            selected = config_formats.select(document, rules or SettingsFilter(), self.places.fields, dropped)
            copy.document = cleaner.table(selected)
        elif file.path.endswith(DOCUMENTS) or not (named or "/hooks/" in file.path):
            copy.text = cleaner.prose(os.fsdecode(file.content))
        else:
            copy.text = cleaner.script(os.fsdecode(file.content))
        if (dropped or cleaner.left_out) and not self._arrives_by_git(file.path):
            self._report(self.places.shown(file.path), dropped, cleaner.left_out, is_settings=copy.document is not None)
        return copy

    def _report(self, file: str, dropped: list[str], secret: list[str], *, is_settings: bool) -> None:
        if dropped:
            why = "it would choose another provider, bring prompts back or reach out of the sandbox"
            self.left_out.append(LeftOut(f"{_some(dropped)} in {file}", why, "Set it in the profile's agent.override."))
        if secret:
            what = _some(secret) if is_settings else "what looks like a key or a token"
            harmless = "Name a harmless variable in agent.harmless. " if is_settings else ""
            fix = f"{harmless}Give a key as a credential, and refer to it as ${{NAME}}."
            self.left_out.append(LeftOut(f"{what} in {file}", "it may be a secret", fix))

    def _relocated(self, content: bytes) -> bytes:
        """Rewrite paths in a folder that a variable has moved, since a task has that folder in its usual place."""
        for (source, path), variable in zip(self._moved, self._agent.moved.values(), strict=True):
            if source != path:
                for spelling in (source, *(() if "/" in variable else (variable, f"${{{variable[1:]}}}"))):
                    content = content.replace(os.fsencode(f"{spelling}/"), os.fsencode(f"{path}/"))
        return content

    def _add_named(
        self, path: str, origin: Origin, by: str, suits: Callable[[str], bool], source: str | None = None
    ) -> bool:
        """Copy a path that `by` names, if that may name it and it `suits`. Return whether the task has a copy."""
        places, source = self.places, source or self.places.on_host(path)
        if path in self.copies or f"{path}/".startswith(self._readable) or not os.path.exists(source):
            return path in self.copies
        real, in_repo = os.path.realpath(source), places.in_repo(path) is not None
        if paths.is_within(places.repo, path) or paths.is_within(places.home, path):
            return False
        if in_repo and not places.is_ignored(path):
            if real.endswith((*DOCUMENTS, *SCRIPTS)):  # it may be uncommitted, or name more
                self.add(path, named=True)
            return path in self.copies
        is_own = not in_repo and path.startswith(self._folders)
        if reason := self._secret_paths.objection(path, real) or self._private(real):
            self._reader.refused[path] = reason
        elif origin == Origin.PROJECT and not (in_repo and path.endswith(DOCUMENTS)):
            self._reader.refused[path] = f"the repository's {by} names it, and only your own files may bring it"
        elif origin == Origin.PACKAGE and not is_own:
            self._reader.refused[path] = f"{by} names it, and only your own files may bring it"
        elif suits(real) or (is_own and os.path.isfile(real) and not os.path.islink(source)):
            self.add(path, origin, source=source, named=True)
        else:
            self._reader.refused[path] = f"{by} names it, but it is no script and no instruction"
        return path in self.copies

    def _private(self, real: str) -> str | None:
        """Object to the agent's records of the user's other work."""
        for pattern in self._agent.private:
            place = os.path.realpath(self.places.on_host(f"{self.places.home}/{pattern}"))
            if fnmatch.fnmatchcase(real, place) or fnmatch.fnmatchcase(real, f"{place}/*"):
                return "it is among the agent's records of your other work"
        return None

    def _follow_text(self, copy: Copy) -> None:
        places, file = self.places, copy.source
        by, folder = places.shown(file.path), os.path.dirname(file.path)
        for word in references.imports(copy.text) if copy.origin != Origin.PACKAGE else ():
            path = places.absolute(word, folder)
            beside_target = os.path.join(os.path.dirname(file.real), word)  # if the file is a link
            source = places.on_host(path) if os.path.exists(places.on_host(path)) else beside_target
            is_free = copy.origin == Origin.USER or places.in_repo(path) is not None
            if os.path.isfile(source):
                suits = os.path.isfile if is_free else _is_document
                if self._add_named(path, copy.origin, by, suits, source) and path.endswith(DOCUMENTS):
                    self.imported.append(path)
        if copy.origin != Origin.PROJECT:
            self._follow_mentions(copy)

    def _follow_mentions(self, copy: Copy) -> None:
        """Copy the scripts and documents in the agent's own folder that a command or a skill tells it to use."""
        for name in references.in_home(copy.text, self.places.home):
            path = self.places.absolute(name, self.places.home)
            is_wanted = path.startswith(self._folders) and path.endswith((*DOCUMENTS, *SCRIPTS))
            if is_wanted and self._add_named(path, copy.origin, self.places.shown(copy.source.path), _is_code_or_text):
                self._follow_script(path) if path.endswith(SCRIPTS) else None

    def _follow_settings(self, copy: Copy) -> None:
        places, file, document = self.places, copy.source, copy.document or {}
        rules, by, folder = self._rules(file.path), places.shown(file.path), os.path.dirname(file.path)
        if not rules and file.path.endswith(_MANIFESTS):
            return
        rules = rules or SettingsFilter()
        self.names += (name for name in config_formats.strings(document, rules.names) if "/" not in name)
        self.servers += ((file.path, name) for name, _ in config_formats.servers(document, rules, places.fields))
        memory = list(config_formats.strings(document, rules.memory)) if copy.origin != Origin.PROJECT else []
        self.memory += (places.absolute(word, folder) for word in memory)
        for word in (*config_formats.strings(document, rules.paths), *memory, *references.file_values(document)):
            word = references.expand(word, self._variables).removeprefix("file://")  # noqa: PLW2901
            for pattern in dict.fromkeys(places.absolute(word, base) for base in (folder, places.cwd) if "\0" not in word):
                for path in places.matches(pattern):
                    if self._add_named(path, copy.origin, by, lambda _: True) and path.endswith(SCRIPTS):
                        self._follow_script(path)
        for command in references.commands(document):
            self.commands.append((file.path, command))
            self._follow_command(command, copy.origin, by)

    def _follow_command(self, command: references.Command, origin: Origin, by: str) -> None:
        places, before = self.places, "cd" if command.directory else ""
        base, directory = places.cwd, references.expand(command.directory, self._variables)
        for word in (*filter(None, [directory]), *references.words(command, self._variables)):
            is_directory, before = before in _BEFORE_DIRECTORY, word
            if not (is_directory or "/" in word or word.endswith(SCRIPTS)) or "\0" in word:
                continue
            path = places.absolute(word, base)
            if is_directory and os.path.isdir(places.on_host(path)):
                base = path
                if origin in (Origin.USER, Origin.IGNORED) and places.in_repo(path) is None:
                    self._add_package(path)
            elif path not in ("/tmp", "/var/tmp"):
                self._add_program(path, origin, by)

    def _add_program(self, path: str, origin: Origin, by: str) -> None:
        """Copy a script with what it loads. Show an installed or compiled program instead."""
        places, source = self.places, self.places.on_host(path)
        if f"{path}/".startswith(self._readable) or not os.path.exists(source):
            return
        real, folder = os.path.realpath(source), os.path.dirname(path)
        if places.in_repo(path) is not None and not set(DEPENDENCIES).isdisjoint(path.split("/")):
            return  # `filesystem.carry` brings it
        is_installed = (
            "/node_modules/" in real
            or os.path.exists(f"{os.path.dirname(folder)}/pyvenv.cfg")
            or folder in places.env.get("PATH", "").split(":")
            or _starts_with(real, b"\x7fELF")
        )
        may_name = origin in (Origin.USER, Origin.IGNORED) and places.in_repo(path) is None
        if is_installed and may_name and is_program(real) and not self._secret_paths.objection(path, real):
            self.programs.append(path)
            if "/node_modules/" in real:
                self.show(real.partition("/node_modules/")[0] + "/node_modules")
        elif self._add_named(path, origin, by, _is_code_or_text) and is_program(real):
            self._follow_script(path)

    def _follow_script(self, path: str) -> None:
        """Copy the files around a script that it names, and show its interpreter and its installed packages."""
        if path in self._scripts or not (copy := self.copies.get(path)):
            return
        self._scripts.add(path)
        folder, real_folder = os.path.dirname(path), os.path.dirname(copy.source.real)
        if copy.origin == Origin.PROJECT:
            return
        if copy.text.startswith("#!/") and (interpreter := copy.text[2:256].split()[0]).isprintable():
            self.programs += [] if interpreter.startswith(_EVERYWHERE) else [interpreter]
        self._add_neighbours(folder, real_folder, references.names_in(copy.text), copy.origin, depth=3)
        for word in references.relative_paths(copy.text):
            for end in ("", ".js", ".ts", "/index.js", "/index.ts"):
                if (word + end).endswith((*SCRIPTS, *_DATA)):
                    self._add_loaded(os.path.normpath(f"{folder}/{word}{end}"), f"{real_folder}/{word}{end}", copy.origin)
        self._follow_mentions(copy)
        if self.places.in_repo(path) is None:
            for around in (one for one in ancestors(path)[:3] if not paths.is_within(self.places.home, one)):
                if self._add_manifests(around, copy.origin):
                    break

    def _add_neighbours(self, folder: str, real_folder: str, names: set[str], origin: Origin, depth: int) -> None:
        try:
            entries = list(os.scandir(real_folder))
        except OSError:
            return
        for entry in entries:
            stem, suffix = os.path.splitext(entry.name)
            if suffix in (".py", ".rb") and (stem in names or stem == "__init__"):
                self._add_loaded(f"{folder}/{entry.name}", entry.path, origin)
            elif entry.name not in names or entry.name in DEPENDENCIES:
                continue
            elif entry.is_dir(follow_symlinks=False) and depth:
                self._add_neighbours(f"{folder}/{entry.name}", entry.path, names, origin, depth - 1)
            elif suffix in (*SCRIPTS, *_DATA) or (suffix == ".txt" and folder.startswith(self._folders)):
                self._add_loaded(f"{folder}/{entry.name}", entry.path, origin)

    def _add_loaded(self, path: str, source: str, origin: Origin) -> None:
        """Copy a file that a script loads."""
        suffix = os.path.splitext(path)[1]
        if os.path.isfile(source) and self._add_named(path, origin, "a script", lambda p: p.endswith(suffix), source):
            self._follow_script(path) if suffix in SCRIPTS else None

    def _add_manifests(self, folder: str, origin: Origin) -> bool:
        """Copy a package's manifests, and show what is installed for it. Return whether the folder is a package."""
        source = self.places.on_host(folder)
        found = [name for name in _MANIFESTS if os.path.isfile(f"{source}/{name}")]
        for name in found:
            self._add_named(f"{folder}/{name}", origin, "a script", lambda real: real.endswith(_MANIFESTS))
        for name in DEPENDENCIES if origin != Origin.PACKAGE else ():
            self.show(f"{folder}/{name}")
        return bool(found)

    def _add_package(self, folder: str) -> None:
        """Copy the code of the package in which a command runs."""
        if paths.is_within(self.places.home, folder) or not self._add_manifests(folder, Origin.USER):
            return
        top = self.places.on_host(folder)
        for inner, folders, names in os.walk(top):
            folders[:] = [one for one in folders if one[0] != "." and one not in (*DEPENDENCIES, "venv", "tests")]
            for name in (one for one in names if one.endswith(SCRIPTS) or (inner == top and one == "README.md")):
                path, source = f"{folder}{inner[len(top) :]}/{name}", f"{inner}/{name}"
                self._add_named(path, Origin.USER, "a command", _is_code_or_text, source)
                self._scripts.add(path)


def _is_document(real: str) -> bool:
    return real.endswith(DOCUMENTS)


def _is_code_or_text(real: str) -> bool:
    return _is_document(real) or is_program(real)


def _starts_with(real: str, magic: bytes) -> bool:
    if not is_program(real):
        return False
    with open(real, "rb") as file:
        return file.read(len(magic)) == magic


def _some(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more
