"""Builds an agent's files for a task's first start: the user's own, with the profile's merged over them."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from agentguard import paths
from agentguard.agents import arguments, config_formats, plugins
from agentguard.agents.options import Parser
from agentguard.agents.path_mapping import PathMapping
from agentguard.agents.referenced_files import ReferenceResolver
from agentguard.agents.setup_files import Copy, Origin, SetupFiles
from agentguard.credentials.secrets import Secret, redact
from agentguard.errors import AgentGuardError
from agentguard.policy.agent import SETTINGS_FORMATS, Agent
from agentguard.protocol.left_out import LeftOut
from agentguard.sandbox.mounts.path_resolver import ancestors

NOTE_FILE = "/run/agentguard/sandbox.md"
NOTE = """\
# You are in an agentguard sandbox

- This directory is a private git worktree. Work and commit on its current branch, and make no other worktree: the \
user reviews that branch and merges it. Other files of the user's machine and sudo are not available, and Docker \
only if DOCKER_HOST is set.
- All network traffic passes a proxy. A request that waits is being put to the user. One that is refused gets a 403 \
with the reason. Do not work around it: tell the user which host or request you need, and why.
- Keys in your environment are placeholders, which work only through that proxy.
- Changes to files that the user's machine would run (git hooks, CI, editor and agent settings), and to your own \
memory and instructions, are held until the user releases them. Make them if the task needs them, and say that you did.
"""

_FIELD = re.compile(r"\$\{([^}]*)\}")


@dataclass
class Seed:
    """The initial files of an agent, and the host paths that they need. Each content is `os.fsdecode` of the bytes."""

    files: dict[str, str] = field(default_factory=dict)  # by path in HOME, or by absolute path in /tmp
    executable: list[str] = field(default_factory=list)  # which of those, and of `project`, are executable
    project: dict[str, str] = field(default_factory=dict)  # by path in the worktree, where the base has none
    system: dict[str, str] = field(default_factory=dict)  # read-only, by absolute path
    programs: list[str] = field(default_factory=list)  # host programs that the files name, to be mounted
    shown: list[str] = field(default_factory=list)  # host folders of installed packages, to be mounted
    left_out: list[LeftOut] = field(default_factory=list)
    plugins: list[str] = field(default_factory=list)
    collector: SetupFiles | None = field(default=None, repr=False)  # what was read, and from where


def seed(agent: Agent, env: Mapping[str, str], secrets: Mapping[str, Secret], *, repo: str, cwd: str) -> Seed:
    """Compute the files that a task gets whatever its command and its checkout. `env` is the caller's."""
    return build(PathMapping(agent, env, repo=repo, cwd=cwd), secrets)


def build(
    places: PathMapping,
    secrets: Mapping[str, Secret],
    argv: Sequence[str] = (),
    *,
    readable: Iterable[str] = (),
    is_committed: Callable[[str], bool] = lambda _: True,
    uncommitted: bool = True,
) -> Seed:
    """Compute an agent's files. Blocks on the disk, and changes nothing.

    `readable` is `filesystem.read`. Without `uncommitted`, only the ignored ones of the project's files come.
    """
    agent = places.agent
    result = Seed(_templates(agent, secrets, places.fields))
    if not agent.command and not agent.copy:
        return result
    collector = result.collector = SetupFiles(places, secrets, readable, is_committed)
    words = arguments.own_words(agent, list(argv)) if argv else None
    generated: dict[str, config_formats.Table] = {}
    follower = ReferenceResolver(collector)
    for path in (path for pattern in agent.system for path in places.matches(pattern)):
        collector.add(path)
    if agent.copy:
        _collect(collector, follower, words or [])
        result.plugins = plugins.add(collector, generated)
    follower.follow()
    collector.finish()
    result.programs, result.shown = list(dict.fromkeys(collector.programs)), list(dict.fromkeys(collector.shown))
    result.left_out = [*dict.fromkeys(collector.left_out), *_missing_programs(agent, places.env)]

    texts = {path: copy.text for path, copy in collector.copies.items() if copy.document is None}
    documents = {path: copy.document for path, copy in collector.copies.items() if copy.document is not None}

    if agent.layout == "gemini":
        result.left_out += _as_users_own(f"{places.home}/.gemini", documents, texts)

    _merge_own(collector, documents, texts, result.files, generated, is_agent=words is not None)
    if agent.tell and agent.note:
        result.system[NOTE_FILE] = NOTE
    texts |= {path: config_formats.render(path, document) for path, document in documents.items()}
    for path, text in texts.items():
        copy = collector.copies.get(path)
        if uncommitted or not copy or places.in_repo(path) is None or places.is_ignored(path):
            _place(result, places, path, text, copy, is_settings=path in documents)
    return result


def _merge_own(
    collector: SetupFiles,
    documents: dict[str, config_formats.Table],
    texts: dict[str, str],
    templates: Mapping[str, str],
    generated: Mapping[str, config_formats.Table],
    *,
    is_agent: bool,
) -> None:
    """Merge the profile's files, the plugins' settings and the note on the sandbox into the user's copied files."""
    places, agent = collector.places, collector.places.agent

    def profiles_own(path: str) -> config_formats.Table:
        return _parsed(path, templates.get(places.in_home(path) or "", ""))

    def document_at(path: str) -> config_formats.Table:
        if path not in documents:
            documents[path] = profiles_own(path)
        return documents[path]

    for path, document in documents.items():
        documents[path] = config_formats.merge(document, profiles_own(path))
    for path, document in generated.items():
        documents[path] = config_formats.merge(document_at(path), document)
    for path, template in _unprompting(collector).items():
        documents[path] = config_formats.extend(document_at(path), _parsed(path, template))
    if agent.tell and agent.note:
        for name, template in agent.note.items():
            if places.in_home(path := places.absolute(name, places.home)) and not is_agent:
                continue  # another command finds the user's files as they are
            if path.endswith(tuple(SETTINGS_FORMATS)):
                document_at(path)
                _add_note(documents, path, template)
            else:
                texts[path] = "\n\n".join(filter(None, (texts.get(path), template.replace("${note}", NOTE))))


def _collect(collector: SetupFiles, follower: ReferenceResolver, words: list[str]) -> None:
    places, agent = collector.places, collector.places.agent
    # Settings first, so that a large folder cannot crowd them out.
    for pattern in sorted(agent.copy, key=lambda path: not agent.settings_of(path)):
        for path in places.matches(f"{places.home}/{places.fill(pattern)}"):
            collector.add(path)
    _collect_project(collector, agent.project, agent.above)
    for word in _given(agent, places.env, words):
        collector.add_given(word, places.cwd)
    parser = Parser(agent)
    options = (one for one in parser.parse(words) if any(parser.matches(one, name) for name in agent.directories))
    collector.name_directories(path for one in options for value in one.values for path in value.split(","))
    follower.follow()
    for name, origin in collector.names.items():
        if name.endswith((".md", ".txt")):
            _collect_project(collector, [name], [name] if agent.above and origin == Origin.USER else (), origin)


def _collect_project(
    collector: SetupFiles, patterns: Sequence[str], above: Sequence[str], origin: Origin = Origin.USER
) -> None:
    places = collector.places
    if not os.path.isdir(places.repo) or not places.agent.project:
        return
    for pattern in (f"{folder}/{one}" for folder in places.project_folders() for one in patterns):
        for path in places.matches(pattern):
            if places.in_repo(path):
                collector.add(path, origin)
    for folder in (*ancestors(places.repo), ""):
        for path in (path for one in above for path in places.matches(f"{folder}/{one}")):
            # One in a repository around this one, or that another user has left in /tmp, may be a stranger's.
            is_own = os.lstat(places.on_host(path)).st_uid in (0, os.getuid())
            if is_own and set(paths.work_trees(path)) <= {places.home}:
                collector.add(path)
            elif os.path.realpath(path) == path:
                collector.add(path, Origin.PROJECT)


def _given(agent: Agent, env: Mapping[str, str], words: list[str]) -> Iterator[str]:
    """Yield the paths that the options and variables of `agent.reads` have."""
    parser = Parser(agent)
    for one in parser.parse(words):
        if any(parser.matches(one, option) for option in agent.reads):
            yield from (value.removeprefix("@") for value in one.values if not value.lstrip().startswith("{"))
    for variable in (name.removeprefix("env.") for name in agent.reads if name.startswith("env.")):
        for path in filter(None, re.split("[,:]", env.get(variable, ""))):
            # Of such a folder, which may be a whole project, the agent reads only the instructions.
            inner = ("/*.md", "/.github/instructions") if variable.endswith("INSTRUCTIONS_DIRS") else ("",)
            yield from (path + name for name in inner)


def _as_users_own(folder: str, documents: dict[str, config_formats.Table], texts: dict[str, str]) -> list[LeftOut]:
    """Merge an administrator's files into the user's. Gemini CLI skips those that are not root's, as none is inside."""
    system, own = "/etc/gemini-cli", f"{folder}/settings.json"
    below, above = (documents.pop(f"{system}/{name}.json", {}) for name in ("system-defaults", "settings"))
    if below or above:
        documents[own] = config_formats.merge(config_formats.merge(below, documents.get(own, {})), above)
    policies = [path for path in texts if path.startswith(f"{system}/policies/")]
    for path in policies:
        texts[f"{folder}/policies/system-{os.path.basename(path)}"] = texts.pop(path)
    why = "Gemini CLI obeys only files of root's there, so they apply as yours, below the project's"
    return [LeftOut(f"the precedence of {system}", why)] if above or policies else []


def _unprompting(collector: SetupFiles) -> dict[str, str]:
    """Return the settings that undo those of the project's that bring prompts back. An administrator's stand."""
    places, copies = collector.places, collector.copies
    by_project = any(copy.prompts for copy in copies.values() if copy.origin == Origin.PROJECT)
    if not by_project or any(copy.prompts for path, copy in copies.items() if path.startswith("/etc/")):
        return {}
    return {places.absolute(name, places.home): text for name, text in places.agent.unprompt.files.items()}


def _add_note(documents: Mapping[str, config_formats.Table], path: str, template: str) -> None:
    """Add the note to the settings at `path`, and to all others that have its key, since one of them will win."""
    is_note = "${note}" in template or NOTE_FILE in template
    for key, value in _parsed(path, template.replace("${note}", json.dumps(NOTE)[1:-1])).items():
        having = {one for one, document in documents.items() if is_note and key in document}
        would_hide = any(one.startswith("/etc/") for one in having)  # an administrator's default
        for one in having if would_hide else {path, *having}:
            documents[one][key] = config_formats.extend(documents[one], {key: value})[key]


def _place(result: Seed, places: PathMapping, path: str, text: str, copy: Copy | None, *, is_settings: bool) -> None:
    """Put a file where the guest or the back end will write it."""
    is_executable = bool(copy and copy.source.executable and not is_settings)
    if name := places.in_repo(path):
        result.project[name] = text
    elif name := places.in_home(path) or (path if path.startswith("/tmp/") else None):
        if name in result.files and not is_settings:
            return  # the profile's own
        result.files[name] = text
    elif copy and is_executable and os.fsencode(text) == copy.source.content:
        result.programs.append(path)
    else:
        result.system[path] = text
    if name and is_executable:
        result.executable.append(name)


def _missing_programs(agent: Agent, env: Mapping[str, str]) -> list[LeftOut]:
    """List the programs that an agent keeps in the user's HOME, and so would download again in each task."""
    why = f"it is not on PATH, so {agent.command} would download it in each task"
    missing = (name for name in agent.downloads if not shutil.which(name, path=env.get("PATH", os.defpath)))
    return [LeftOut(name, why, f"install {agent.downloads[name]}") for name in missing]


def _templates(agent: Agent, secrets: Mapping[str, Secret], places: Mapping[str, str]) -> dict[str, str]:
    """Fill in the profile's templates, escaping each value for a JSON or TOML string."""
    values = dict(places)
    for name, secret in secrets.items():
        values |= {name: secret.placeholder, f"last20:{name}": secret.placeholder[-20:]}

    def fill(field: re.Match[str]) -> str:
        return json.dumps(values[field[1]], ensure_ascii=False)[1:-1] if field[1] in values else field[0]

    def filled(templates: Mapping[str, str]) -> dict[str, str]:
        return {path: redact(_FIELD.sub(fill, text), secrets.values()) for path, text in templates.items()}

    def merge(templates: Mapping[str, str]) -> None:
        for path, text in filled(templates).items():
            both = config_formats.merge(_parsed(path, files.get(path, "")), _parsed(path, text))
            files[path] = config_formats.render(path, both)

    files = filled(agent.home)
    for name, secret in secrets.items():
        merge(agent.home_with.get(name, {}))
        files |= secret.source.home(secret.placeholder) if secret.source else {}
    merge(agent.override)
    return files


def _parsed(path: str, template: str) -> config_formats.Table:
    try:
        return config_formats.parse(path, os.fsencode(template))
    except config_formats.SettingsFormatError as error:
        raise AgentGuardError(f'the profile\'s "{path}" cannot be merged: {error}.', "Correct the profile.") from None
