"""Collects the redacted copies of an agent's set-up, and decides which file may bring in which other.

A file that the repository's author or a task could have written never brings in anything from outside the repository.
"""

import collections
import fnmatch
import functools
import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from agentguard import paths
from agentguard.agents import bounded_glob, config_formats, references
from agentguard.agents.path_mapping import PathMapping
from agentguard.agents.redaction import SettingsRedactor
from agentguard.agents.references import DOCUMENTS, SCRIPTS
from agentguard.agents.user_config import SECRET, HostFile, Reader, SecretPaths, sounds_secret
from agentguard.credentials import secrets as managed
from agentguard.policy.agent import SETTINGS_FORMATS, SettingsFilter
from agentguard.protocol.left_out import LeftOut
from agentguard.util.wording import first_few

MAX_NAMED = 8  # in one item of `left_out`, and items for one reason

EVERYWHERE = ("/usr/", "/bin/", "/sbin/", "/lib/", "/lib64/", "/dev/", "/proc/", "/sys/", "/nix/store/", "/gnu/store/")
_HOOK_DATA = (*SETTINGS_FORMATS, ".txt", ".conf", ".wav", ".mp3", ".ogg", ".oga", ".aiff")
_ONLY_YOURS = "and only your own files may bring it"
MANIFESTS = ("package.json", "tsconfig.json", "pyproject.toml", "uv.lock")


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
    prompts: bool = False  # the settings had a key of `agent.unprompt.when`


class SetupFiles:
    """Reads and redacts the files for one task. Call `add` for each path, run a ReferenceResolver, then `finish`."""

    def __init__(
        self,
        places: PathMapping,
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
        self.names: dict[str, Origin] = {}  # further names of instruction files, and the origin of the settings
        self.imported: list[str] = []
        self.memory: list[str] = []  # further places of memory, from settings
        self._agent, self._secrets, self._is_committed = places.agent, secrets, is_committed
        self.secret_paths = SecretPaths(places.agent, places.env, managed.files(secrets.values()))
        self._reader = Reader(self.secret_paths, lambda path: self.rules(path) is not None)
        self._readable = (*EVERYWHERE, *(f"{places.absolute(path, '/')}/" for path in readable))
        self.pending = collections.deque[tuple[Copy, bool]]()
        inner = {os.path.dirname(pattern).partition("/$")[0] for pattern in self._agent.copy}
        self.folders = tuple(f"{places.home}/{name}/" for name in inner if name)  # the agent's own
        self._moved = [(places.on_host(path), path) for path in (f"{places.home}/{one}" for one in self._agent.moved)]

    def add(self, path: str, origin: Origin = Origin.USER, *, source: str | None = None, named: bool = False) -> None:
        """Copy a file or a folder. One that another has `named` may be anything, and is redacted with more care."""
        places, may_follow = self.places, None
        if self.is_shown(path) and named:
            return
        if places.in_repo(path) is not None:
            may_follow = self._may_follow
        elif origin == Origin.PROJECT:  # of a repository around this one
            may_follow = self._refuse_link
        for file in self._reader.read(path, source or places.on_host(path), may_follow):
            if copy := self._redacted(file, self._origin(file, origin), named=named):
                self.copies[file.path] = copy
                self.pending.append((copy, named))

    def add_plugin(self, path: str) -> None:
        """Copy a plugin's folder. Each link in it may be its author's."""
        self._reader.packages.add(os.path.realpath(self.places.on_host(path)))
        self.add(path, Origin.PACKAGE)

    def _origin(self, file: HostFile, of_referrer: Origin) -> Origin:
        """Return a file's origin, which is never more trusted than that of the file which brings it."""
        path = file.path
        # A link that git ignores may lead to a committed file, as CLAUDE.md does to AGENTS.md.
        in_repo = [one for one in (path, file.real) if self.places.in_repo(one) is not None]
        if path in in_repo and not all(map(self.places.is_ignored, in_repo)):
            return Origin.PROJECT
        if of_referrer in (Origin.PROJECT, Origin.PACKAGE):
            return of_referrer
        if not {"skills", "node_modules"}.isdisjoint(self.places.shown(path).split("/")):
            return Origin.PACKAGE
        return Origin.USER if self.places.in_repo(path) is None else Origin.IGNORED

    def add_given(self, word: str, base: str) -> None:
        """Copy what the user names on the command line or in a variable."""
        for path in self.places.matches(self.places.absolute(word, base)):
            self.add_named(path, Origin.USER, "the command line", lambda _: True)

    def show(self, path: str) -> None:
        """Show a folder of installed packages, read-only."""
        real = os.path.realpath(path)
        is_other = os.path.basename(real) != os.path.basename(path) or paths.is_within(real, self.places.repo)
        if is_other or self.secret_paths.objection(path, real) or not os.path.isdir(real):
            return
        if os.path.exists(f"{path}/pyvenv.cfg"):
            self.programs.append(f"{path}/bin/python")
        else:
            self.shown.append(path)

    def finish(self) -> None:
        """Show the installed packages that were met, and list what was refused."""
        for path, real in self._reader.dependencies.items():
            if self.places.in_repo(path) is None:
                self.show(path if self.places.on_host(path) == path else real)
        by_reason = collections.defaultdict(list)
        for path, reason in self._reader.refused.items():
            if not self.is_shown(path) and not self._arrives_by_git(path):
                by_reason[reason].append(path)
        for reason, refused in by_reason.items():
            self.left_out += (LeftOut(self.places.shown(one), reason, self._fix(one)) for one in refused[:MAX_NAMED])
            if len(refused) > MAX_NAMED:
                self.left_out.append(LeftOut(f"{len(refused) - MAX_NAMED} more files of the agent's", reason))

    def is_shown(self, path: str) -> bool:
        """Tell whether the task sees the host's own file at this path."""
        return f"{path}/".startswith(self._readable)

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
        return self._refuse_link(path, real)

    def _refuse_link(self, path: str, real: str) -> bool:
        if not paths.is_within(real, self.places.repo) and not self.is_shown(real):
            why = f"the repository's link {self.places.shown(path)} leads to it, {_ONLY_YOURS}"
            self.left_out.append(LeftOut(self.places.shown(real), why, self._fix(real)))
        return False

    def rules(self, path: str) -> SettingsFilter | None:
        """Return the profile's rules for a settings file: by its path in HOME, in its project's folder, or whole."""
        if not path.endswith(tuple(SETTINGS_FORMATS)):
            return None
        if (name := self.places.in_repo(path)) is None:
            return self._agent.settings_of(self.places.in_home(path) or path)
        parts = name.split("/")
        return next(filter(None, (self._agent.settings_of("/".join(parts[n:])) for n in range(len(parts)))), None)

    def _redacted(self, file: HostFile, origin: Origin, *, named: bool) -> Copy | None:
        copy, cleaner = Copy(file, origin), SettingsRedactor(self._secrets, self._agent.harmless)
        rules, dropped = self.rules(file.path), list[str]()
        is_data = named and file.path.endswith(tuple(SETTINGS_FORMATS)) and not file.path.endswith(MANIFESTS)
        is_list = file.path.endswith(".json") and file.content.lstrip().startswith(b"[")
        if rules or (is_data and not is_list):
            try:
                document = config_formats.parse(file.path, self._relocated(file.content))
            except config_formats.SettingsFormatError as error:
                if not self._arrives_by_git(file.path):
                    self.left_out.append(LeftOut(self.places.shown(file.path), str(error), "Correct the file."))
                return None
            copy.prompts = any(config_formats.values(document, self._agent.unprompt.when))
            selected = config_formats.select(document, rules or SettingsFilter(), self.places.fields, dropped)
            copy.document = cleaner.table(selected)
        elif file.path.endswith(DOCUMENTS) or not (named or "/hooks/" in file.path or "-plugin/" in file.path):
            copy.text = cleaner.prose(os.fsdecode(file.content))
        else:
            copy.text = cleaner.script(os.fsdecode(file.content))
        if (dropped or cleaner.left_out) and not self._arrives_by_git(file.path):
            self._report(self.places.shown(file.path), dropped, cleaner.left_out, is_settings=copy.document is not None)
        return copy

    def _report(self, file: str, dropped: list[str], secret: list[str], *, is_settings: bool) -> None:
        if dropped:
            why = "it would choose another provider, bring prompts back or reach out of the sandbox"
            names = first_few(list(dict.fromkeys(dropped)), MAX_NAMED)
            self.left_out.append(LeftOut(f"{names} in {file}", why, "Set it in the profile's agent.override."))
        if secret:
            names = first_few(list(dict.fromkeys(secret)), MAX_NAMED)
            what = names if is_settings else "what looks like a key or a token"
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

    def add_named(
        self, path: str, origin: Origin, by: str, suits: Callable[[str], bool], source: str | None = None
    ) -> bool:
        """Copy a path that `by` names, if that may name it and it `suits`. Return whether the task has a copy."""
        places, source = self.places, source or self.places.on_host(path)
        if path in self.copies or self.is_shown(path) or not os.path.exists(source):
            return path in self.copies
        real, in_repo = os.path.realpath(source), places.in_repo(path) is not None
        if paths.is_within(places.repo, path) or paths.is_within(places.home, path):
            return False
        if in_repo and not places.is_ignored(path):
            if not real.endswith((*DOCUMENTS, *SCRIPTS)) or not os.path.isfile(real):
                return False
            # git lists no ignored file in its own directory, nor in a repository inside this one.
            inner = [top for top in paths.work_trees(path) if places.in_repo(top)]
            if origin != Origin.PROJECT or not (inner or ".git" in places.shown(path).split("/")):
                self.add(path, named=True)  # it may be uncommitted, or name more
            elif not inner or os.path.isdir(f"{inner[0]}/.git"):  # a submodule's committed files come by git
                self._reader.refused[path] = f"the repository's {by} names it, {_ONLY_YOURS}"
            return path in self.copies
        is_own = not in_repo and path.startswith(self.folders)
        reason = self.secret_paths.objection(path, real) or self._private(real)
        if reason := reason or (SECRET if sounds_secret(real) else None):
            self._reader.refused[path] = reason
        elif origin == Origin.PROJECT and not self._is_document_of_checkout(path, source):
            self._reader.refused[path] = f"the repository's {by} names it, {_ONLY_YOURS}"
        elif origin == Origin.PACKAGE and not is_own:
            self._reader.refused[path] = f"{by} names it, {_ONLY_YOURS}"
        elif suits(real) and os.path.isdir(real):  # of skills, or a plugin
            self.add(path, Origin.PACKAGE, source=source)
        elif suits(real) or (is_own and real.endswith(_HOOK_DATA) and not os.path.islink(source)):
            self.add(path, origin, source=source, named=True)
        else:
            self._reader.refused[path] = f"{by} names it, but it is no script and no instruction"
        return path in self.copies

    def _is_document_of_checkout(self, path: str, source: str) -> bool:
        """Tell whether a path is Markdown in a folder of the checkout. A linked folder may be another project."""
        places = self.places
        is_document = source == path and path.endswith(DOCUMENTS) and os.path.isfile(path)
        folder = os.path.realpath(os.path.dirname(path))
        return is_document and places.in_repo(path) is not None and paths.is_within(folder, places.repo)

    def search(self, pattern: str, origin: Origin, by: str) -> list[str]:
        """Return the paths that a setting's pattern stands for. The repository's are sought only in it."""
        places = self.places
        if "*" not in pattern:
            return list(places.matches(pattern))
        top = os.path.dirname(pattern.partition("*")[0])
        if origin == Origin.PROJECT and not paths.is_within(os.path.realpath(top), places.repo):
            why = f"the repository's {by} names it, {_ONLY_YOURS}"
            self.left_out += [] if self.is_shown(top) else [LeftOut(places.shown(pattern), why, self._fix(top))]
            return []
        names, is_whole = bounded_glob.search(places.on_host(top), pattern[len(top) :].lstrip("/"))
        if not is_whole:
            why = f"the search for it ends after {bounded_glob.MAX_FOLDERS} folders or {bounded_glob.MAX_FOUND} files"
            self.left_out.append(LeftOut(f"the rest of {places.shown(pattern)}", why, f"Narrow the pattern in {by}."))
        return [os.path.join(top, name) for name in names]

    def _private(self, real: str) -> str | None:
        """Object to the agent's records of the user's other work."""
        for folder, source in self._real_folders:
            name = folder[len(self.places.home) + 1 :] + real[len(source) :] + "/"
            if real.startswith(source) and any(fnmatch.fnmatchcase(name, f"{one}/*") for one in self._agent.private):
                return "it is among the agent's records of your other work"
        return None

    @functools.cached_property
    def _real_folders(self) -> list[tuple[str, str]]:
        return [(folder, os.path.realpath(self.places.on_host(folder[:-1])) + "/") for folder in self.folders]

    def name_directories(self, words: Iterable[str]) -> None:
        """List as left out the further directories in which the agent is told to work."""
        for path in (self.places.absolute(word, self.places.cwd) for word in words if "\0" not in word):
            is_outside = not paths.is_within(path, self.places.repo) and path not in ("/tmp", "/var/tmp")
            if is_outside and os.path.isdir(path):
                self._reader.refused[path] = "the agent is told to work there too, and a task has only its worktree"
