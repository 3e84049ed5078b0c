"""Brings in what an agent's files name: imports, the scripts of hooks and servers, and what those load."""

import os
import re

from agentguard import paths
from agentguard.agents import config_formats, references
from agentguard.agents.references import DOCUMENTS, SCRIPTS
from agentguard.agents.setup_files import EVERYWHERE, MANIFESTS, Copy, Origin, SetupFiles
from agentguard.agents.user_config import DEPENDENCIES, is_program
from agentguard.policy.agent import SETTINGS_FORMATS, SettingsFilter
from agentguard.sandbox.mounts.path_resolver import ancestors

_PROJECT_VARIABLES = ("CLAUDE_PROJECT_DIR", "GEMINI_PROJECT_DIR", "workspaceFolder", "workspacePath")
_BEFORE_DIRECTORY = ("cd", "--directory", "--project", "--prefix", "--cwd", "--from", "-C")
_IN_NO_PATH = re.compile(r"[\0\ud800-\udfff]")  # JSON can spell them
_DATA = (*SETTINGS_FORMATS, *DOCUMENTS)


class ReferenceResolver:
    """Follows the references in the files of a SetupFiles, and in those that it adds."""

    def __init__(self, collector: SetupFiles) -> None:
        self._collector, self._places = collector, (places := collector.places)
        self._scripts: set[str] = set()
        self._variables = {"HOME": places.home, "PWD": places.cwd, **dict.fromkeys(_PROJECT_VARIABLES, places.repo)}

    def follow(self) -> None:
        """Copy what the files so far name, and so on."""
        while self._collector.pending:
            copy, named = self._collector.pending.popleft()
            if copy.document is not None:
                self._follow_settings(copy)
            elif copy.source.path.endswith(DOCUMENTS) or (named and copy.source.path not in self._scripts):
                self._follow_text(copy)

    def _follow_text(self, copy: Copy) -> None:
        places, file = self._places, copy.source
        by, folder = places.shown(file.path), os.path.dirname(file.path)
        for word in references.imports(copy.text) if copy.origin != Origin.PACKAGE else ():
            path = places.absolute(word, folder)
            source = places.on_host(path)
            if copy.origin != Origin.PROJECT and file.real != file.path and not os.path.exists(source):
                source = os.path.normpath(os.path.join(os.path.dirname(file.real), word))  # beside a link's target
            is_free = copy.origin == Origin.USER or places.in_repo(path) is not None
            if os.path.isfile(source):
                suits = os.path.isfile if is_free else _is_document
                if self._collector.add_named(path, copy.origin, by, suits, source) and path.endswith(DOCUMENTS):
                    self._collector.imported.append(path)
        if copy.origin != Origin.PROJECT:
            self._follow_mentions(copy)

    def _follow_mentions(self, copy: Copy) -> None:
        """Copy the scripts and documents in the agent's own folder that a command or a skill tells it to use."""
        for name in references.in_home(copy.text, self._places.home):
            path = self._places.absolute(name, self._places.home)
            is_wanted = path.startswith(self._collector.folders) and path.endswith((*DOCUMENTS, *SCRIPTS))
            by = self._places.shown(copy.source.path)
            is_copied = is_wanted and self._collector.add_named(path, copy.origin, by, _is_code_or_text)
            if is_copied and path.endswith(SCRIPTS):
                self._follow_script(path)

    def _follow_settings(self, copy: Copy) -> None:
        places, file, document = self._places, copy.source, copy.document or {}
        rules, by, folder = self._collector.rules(file.path), places.shown(file.path), os.path.dirname(file.path)
        if not rules:  # a script's data, or settings that the command line names
            rules = SettingsFilter(servers=("mcpServers",))
        for name in config_formats.strings(document, rules.names):
            if {"/", "*", "\0"}.isdisjoint(name) and (copy.origin != Origin.PROJECT or name.endswith(DOCUMENTS)):
                self._collector.names.setdefault(name, Origin.PROJECT if copy.origin == Origin.PROJECT else Origin.USER)
        self._collector.servers += (
            (file.path, name) for name, _ in config_formats.servers(document, rules, places.fields)
        )
        memory = list(config_formats.strings(document, rules.memory)) if copy.origin != Origin.PROJECT else []
        self._collector.memory += (places.absolute(word, folder) for word in memory)
        for word in (*config_formats.strings(document, rules.paths), *memory, *references.file_values(document)):
            if _IN_NO_PATH.search(filled := references.expand(word, self._variables).removeprefix("file://")):
                continue
            for pattern in dict.fromkeys(places.absolute(filled, base) for base in (folder, places.cwd)):
                for path in self._collector.search(pattern, copy.origin, by):
                    if self._collector.add_named(path, copy.origin, by, lambda _: True) and path.endswith(SCRIPTS):
                        self._follow_script(path)
        self._collector.name_directories(config_formats.strings(document, places.agent.directories))
        for command in references.commands(document):
            self._collector.commands.append((file.path, command))
            self._follow_command(command, copy.origin, by)

    def _follow_command(self, command: references.Command, origin: Origin, by: str) -> None:
        places, before = self._places, "cd" if command.directory else ""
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
        places, source = self._places, self._places.on_host(path)
        if self._collector.is_shown(path) or not os.path.exists(source):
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
        if is_installed and may_name and is_program(real) and not self._collector.secret_paths.objection(path, real):
            self._collector.programs.append(path)
            if "/node_modules/" in real:
                self._collector.show(real.partition("/node_modules/")[0] + "/node_modules")
        elif self._collector.add_named(path, origin, by, _is_code_or_text) and is_program(real):
            self._follow_script(path)

    def _follow_script(self, path: str) -> None:
        """Copy the files around a script that it names, and show its interpreter and its installed packages."""
        if path in self._scripts or not (copy := self._collector.copies.get(path)):
            return
        self._scripts.add(path)
        folder, real_folder = os.path.dirname(path), os.path.dirname(copy.source.real)
        if copy.origin == Origin.PROJECT:
            return
        if (
            copy.origin != Origin.PACKAGE
            and copy.text.startswith("#!/")
            and (interpreter := copy.text[2:256].split()[0]).isprintable()
        ):
            self._collector.programs += [] if interpreter.startswith(EVERYWHERE) else [interpreter]
        self._add_neighbours(folder, real_folder, references.names_in(copy.text), copy.origin, depth=3)
        for word in references.relative_paths(copy.text):
            for end in ("", ".js", ".ts", "/index.js", "/index.ts"):
                if (word + end).endswith((*SCRIPTS, *_DATA)):
                    self._add_loaded(
                        os.path.normpath(f"{folder}/{word}{end}"), f"{real_folder}/{word}{end}", copy.origin
                    )
        self._follow_mentions(copy)
        if self._places.in_repo(path) is None:
            for around in (one for one in ancestors(path)[:3] if not paths.is_within(self._places.home, one)):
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
            elif suffix in (*SCRIPTS, *_DATA) or (suffix == ".txt" and folder.startswith(self._collector.folders)):
                self._add_loaded(f"{folder}/{entry.name}", entry.path, origin)

    def _add_loaded(self, path: str, source: str, origin: Origin) -> None:
        """Copy a file that a script loads."""
        suffix = os.path.splitext(path)[1]
        if not os.path.isfile(source):
            return
        is_copied = self._collector.add_named(path, origin, "a script", lambda real: real.endswith(suffix), source)
        if is_copied and suffix in SCRIPTS:
            self._follow_script(path)

    def _add_manifests(self, folder: str, origin: Origin) -> bool:
        """Copy a package's manifests, and show what is installed for it. Return whether the folder is a package."""
        source = self._places.on_host(folder)
        found = [name for name in MANIFESTS if os.path.isfile(f"{source}/{name}")]
        for name in found:
            self._collector.add_named(f"{folder}/{name}", origin, "a script", lambda real: real.endswith(MANIFESTS))
        for name in DEPENDENCIES if origin != Origin.PACKAGE else ():
            self._collector.show(f"{folder}/{name}")
        return bool(found)

    def _add_package(self, folder: str) -> None:
        """Copy the code of the package in which a command runs."""
        if paths.is_within(self._places.home, folder) or not self._add_manifests(folder, Origin.USER):
            return
        top = self._places.on_host(folder)
        for inner, folders, names in os.walk(top):
            folders[:] = [one for one in folders if one[0] != "." and one not in (*DEPENDENCIES, "venv", "tests")]
            for name in (one for one in names if one.endswith(SCRIPTS) or (inner == top and one == "README.md")):
                path, source = f"{folder}{inner[len(top) :]}/{name}", f"{inner}/{name}"
                self._collector.add_named(path, Origin.USER, "a command", _is_code_or_text, source)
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
