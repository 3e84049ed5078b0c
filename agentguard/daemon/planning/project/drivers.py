"""Decides which of git's filters and of its diff and merge drivers run in a task.

One runs if all that it needs is there, and nothing suggests that it needs a secret. In doubt it stays out, and the gate
holds what a filter that stays out should have cleaned.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator

from agentguard.daemon.planning.project import scripts
from agentguard.daemon.planning.project.setup import Project, ProjectSetup, read_small
from agentguard.gate.clean_filters import ENCRYPTS
from agentguard.gate.host_setup import shell
from agentguard.git import gitconfig
from agentguard.git.repository import read_optional
from agentguard.git.working_copy import folders_of
from agentguard.protocol.left_out import LeftOut
from agentguard.sandbox.capabilities import CAPABILITIES

_KEY = re.compile(
    r"(filter)\.(.+)\.(clean|smudge|process)|(diff)\.(.+)\.(textconv|command)|(merge)\.(.+)\.(driver)", re.DOTALL
)
_OWN_STORE = re.compile(r"\bgit[ -](annex|fat|media|lfs|bin|xet|theta)\b")
_NEEDS_SECRET = re.compile(
    r"(?<!s)crypt|secret|sops|vault|strongbox|gpg|gnupg|cipher|openssl|keyring|keychain|passw|passphrase"
    r"|key[_-]?(file|path)|\.(key|pem)\b|--key|(?<![\w.-])(r?age|pass|op|bw|aws|gcloud|ssh|curl|wget) +[-\w]",
    re.IGNORECASE,
)
# Ways to what a task lacks, which only running the script could follow.
_LOOKS_AROUND = re.compile(
    r"\.git/|git[^\n]{0,6}config|--git-(common-)?(dir|path)|GIT_DIR|expanduser|Path\.home|homedir|Dir\.home"
    r"|environ|getenv|process\.env|\bENV[\[{]"
)
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_ALWAYS_SET = frozenset({"HOME", "PATH", "PWD", "_"})
_INTERPRETER = re.compile(r"/bin/(python|node|ruby|perl)[\d.]*$")  # which is shown with its script
_WORD = re.compile(r"[\w./@+-]+")
_BUILT_IN = frozenset({":", ".", "cd", "exec", "exit", "command", "set", "export", "if", "for", "case", "while", "{"})


def add(project: Project, setup: ProjectSetup) -> None:
    """Add the drivers that can run, and name those in use that cannot."""
    drivers: dict[tuple[str, str], dict[str, str]] = {}
    local = set()
    for origin, key, value in project.repository.config:
        if found := _KEY.fullmatch(key):
            kind, name, variable = filter(None, found.groups())
            drivers.setdefault((kind, name), {})[variable] = value
            if not os.path.isabs(origin) or origin.startswith(project.repository.common_dir):
                local.add((kind, name))
    drivers.pop(("filter", "lfs"), None)
    attributes = _attributes(project) if drivers else []
    for (kind, name), given in drivers.items():
        if not (commands := {variable: command for variable, command in given.items() if command}):
            continue
        named = scripts.NamedFiles(project)
        if obstacle := _obstacle(project, name, "\n".join(commands.values()), named):
            if f"{kind}={name}" in attributes or (kind == "filter" and (kind, name) in local):
                setup.left_out.append(left_out(kind, name, *obstacle))
            continue
        named.add_to(setup, f"the git {kind} {name}")
        if kind == "filter":
            setup.filters[name] = commands
        else:
            setup.config += ((f"{kind}.{name}.{variable}", command) for variable, command in commands.items())


def in_use(project: Project, filters: Iterable[str]) -> list[str]:
    """Return those of the filters that an attribute of a tracked file, or of the user's, names."""
    attributes, git = _attributes(project), project.repository.git
    return [
        name
        for name in filters
        if f"filter={name}" in attributes or git.attempt("ls-files", "--", f":(attr:filter={name})").stdout
    ]


def left_out(kind: str, name: str, why: str, fix: str = "") -> LeftOut:
    if kind != "filter":
        return LeftOut(f"the git {kind} driver {name}", why, fix)
    why += ", so the task sees its files as they are stored, and a change to one is held"
    return LeftOut(f"the git filter {name}", why, fix or "agentguard release TASK PATH runs it on a held file")


def _attributes(project: Project) -> list[str]:
    """List the words of the attribute files, but for those in subdirectories, which only git could find."""
    texts = map(read_optional, gitconfig.attribute_files(project.repository, project.env))
    return " ".join((read_optional(f"{project.root}/.gitattributes", follow_symlinks=False), *texts)).split()


def _obstacle(project: Project, name: str, command: str, named: scripts.NamedFiles) -> tuple[str, str] | None:
    """Return why a driver cannot run in a task, and the fix."""
    if not project.policy.git.filters:
        return "git.filters is false", "git.filters = true"
    if _OWN_STORE.search(command):
        return "it keeps content in your git directory", ""
    named.follow(command)
    own = list(_files_of_checkout(project, command))
    on_path = (shutil.which(program, path=project.env.get("PATH")) for program in _programs(command))
    loose = [path for path in (*named.programs, *on_path) if path and not path.startswith(("/usr/bin/", "/bin/"))]
    texts = [command, *named.scripts.values(), *(read_small(os.path.join(project.root, one)) or "" for one in own)]
    texts += [text for text in map(read_small, loose) if text]
    text = re.sub(r"(?m)^[ \t]*#.*", "", "\n".join(texts))
    # A directory's name says nothing of what a program does.
    words = re.sub(r"/[^\s\"']*/", "/", text)
    if ENCRYPTS.search(name) or _NEEDS_SECRET.search(words) or named.redacted:
        return "it seems to need a secret", ""
    if scripts.without_secrets(project, text)[0] != text:
        return "it has a secret in it", ""
    if project.policy.image:
        return "the image has programs of its own", ""
    if CAPABILITIES[project.policy.backend].own_programs:
        return "this back end has programs of its own", ""
    if needed := _variable_or_file(project, text, own, named):
        return f"it needs {needed}", ""
    for program in _programs(command):
        if not shutil.which(program, path=project.env.get("PATH")):
            return f"{program} is not on PATH", ""
    return None


def _variable_or_file(project: Project, text: str, own: list[str], named: scripts.NamedFiles) -> str | None:
    """Name something that a driver's text needs, and a task lacks."""
    if found := _LOOKS_AROUND.search(text):
        return f"what a task may lack (`{found[0]}`)"
    for variable in _VARIABLE.findall(text):
        if variable in project.env and variable not in _ALWAYS_SET:
            return f"your ${variable}"
    everything = scripts.NamedFiles(project)
    everything.follow(text)
    for path in (*everything.missing, *everything.scripts, *everything.programs):
        if path not in named.scripts and path not in named.programs and not _is_on_path(project, path):
            return project.abbreviated(path)
    for path in _files_of_checkout(project, text):
        is_ignored = any(one in project.ignored for one in (path, *folders_of(path)))
        if not project.is_carried(path) and (is_ignored or (path in own and not project.is_in_worktree(path))):
            return f"{path}, which is not committed"
    return None


def _is_on_path(project: Project, path: str) -> bool:
    return os.path.dirname(path) in project.env.get("PATH", "").split(":") or bool(_INTERPRETER.search(path))


def _programs(command: str) -> Iterator[str]:
    """Yield the programs that a command looks for on PATH."""
    for line in command.split("\n"):
        for words in shell.simple_commands(line):
            program = next((word for word in words if not re.match(r"\w+=", word)), ":")
            if program in _BUILT_IN - {":"}:
                break  # the rest is a script
            if program != ":" and _WORD.fullmatch(program) and "/" not in program:
                yield program


def _files_of_checkout(project: Project, text: str) -> Iterator[str]:
    for word in dict.fromkeys((*_WORD.findall(text), *scripts.named_paths(project, text))):
        for path in {os.path.normpath(os.path.join(project.root, one)) for one in (word, word.lstrip("/"))}:
            if (inside := project.relative(path)) and os.path.isfile(path):
                yield inside
