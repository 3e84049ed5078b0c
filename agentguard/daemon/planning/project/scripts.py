"""Copies the user's scripts without their secrets, and finds the files of this machine that they name."""

import os
import re
import shlex
from collections.abc import Iterator

from agentguard import paths
from agentguard.agents.redaction import LEFT_OUT, SettingsRedactor
from agentguard.credentials.secrets import redact
from agentguard.daemon.planning.project.setup import Project, ProjectSetup, read_small
from agentguard.protocol.left_out import LeftOut

# A shell's file with no #! line is for sourcing, and so is where variables and tokens are kept.
CODE_SUFFIXES = (".py", ".rb", ".pl", ".js", ".cjs", ".mjs", ".awk", ".sed", ".jq", ".php", ".lua")
SECRET_NAME = re.compile(
    r"token|secret|passw|passphrase|credential|private|api_?key|authorization|cookie|webhook|salt|signature"
    r"|(?<![a-z])(?:key|pat|pass|pwd?|auth|dsn|pin)(?![a-z])",
    re.IGNORECASE,
)

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/dev", "/proc", "/sys", "/nix/store", "/gnu/store")
_MAX_FILES = 100
_HOME = r"""(?:~|\$HOME|\$\{HOME\})"?"""
_NAMED = re.compile(
    rf"""(?<![\w.$}}/)-])(?:(?P<quote>["'])(?P<quoted>/[^"'\n$]+)(?P=quote)|(?P<home>{_HOME})?(?P<bare>/[^\s"'`;|&<>()$,:]+))"""
)
_XDG_CONFIG = re.compile(r"\$\{XDG_CONFIG_HOME(?::?-[^}]*)?\}|\$XDG_CONFIG_HOME")
_COMMENT = re.compile(r"^[ \t]*#(?!!).*", re.MULTILINE)
_LITERAL = r"(?P<secret>[\w+/=.~!@#%^-]++)(?![$(\[])"
_ASSIGNED = re.compile(rf"""(?<![\w-])(?P<name>[\w-]{{1,80}})["']?(?:=| = |: +)(?P<quote>["']?){_LITERAL}""")
_ELSEWHERE = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"://[^\s/:@]*:(?P<secret>[^\s/$]+)@",
        r"https?://(?P<secret>[\w-]{16,})@",
        r"https?://[^\s\"']{1,200}?/(?:services|webhooks?|hooks?|bot)(?P<secret>[\w/:-]{24,})",
        r"\b(?:Bearer|Basic|token) +(?P<secret>(?=[\w.~+/=-]{0,80}\d)[\w.~+/=-]{12,})",
        r"(?<![\w-])--[\w-]{0,30}(?:token|password|secret|key) +[\"']?(?P<secret>\w[\w+/=.-]{7,})",
        r"(?<![\w-])(?:-u|--user) +[\"']?[\w.@-]+:(?P<secret>[^\s\"'$]{4,})",
    )
)
# Long, and mixed as no word is. An object's id, of which hooks have many, is not a secret.
_OPAQUE = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{20,}")
_DIGEST_NAME = re.compile(r"id|(\w*_)?(sha\d*|md5|hash|checksum|digest|rev|commit)", re.IGNORECASE)
_OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def is_opaque(text: str) -> bool:
    return bool(_OPAQUE.search(text))


def without_secrets(project: Project, text: str) -> tuple[str, bool]:
    """Put placeholders for managed secrets, and take others out. Also return whether any was taken out."""
    text = redact(text, project.secrets)
    placeholders = [secret.placeholder for secret in project.secrets]

    def remove(found: re.Match[str]) -> str:
        if any(one in found[0] for one in placeholders):
            return found[0]
        start, end = (at - found.start() for at in found.span("secret"))
        return found[0][:start] + LEFT_OUT + found[0][end:]

    def assigned(found: re.Match[str]) -> str:
        value = found["secret"]
        if value.startswith(("/", "~/", "./", "../")):
            return found[0]
        # Without quotes and after a space it is code, as in `token = line.strip`.
        is_data = found["quote"] or " " not in found[0] or re.search(r"\d", value)
        is_named = SECRET_NAME.search(found["name"]) and len(value) >= 6 and is_data
        is_digest = _OBJECT_ID.fullmatch(value) or _DIGEST_NAME.fullmatch(found["name"])
        return remove(found) if is_named or (is_opaque(value) and not is_digest) else found[0]

    cleaned = SettingsRedactor({secret.name: secret for secret in project.secrets}, ()).prose(text)
    for pattern in _ELSEWHERE:
        cleaned = pattern.sub(remove, cleaned)
    cleaned = _ASSIGNED.sub(assigned, cleaned)
    return cleaned, cleaned != text


def named_paths(project: Project, text: str) -> Iterator[str]:
    """Yield the absolute paths in a script or a command, whether or not they exist."""
    text = _XDG_CONFIG.sub("$HOME/.config", _COMMENT.sub("", text))
    for found in _NAMED.finditer(text):
        home = paths.home(project.env) if found["home"] else ""
        yield os.path.normpath(found["quoted"] or home + found["bare"])
        if found["quoted"] and " " in found["quoted"]:  # it may be a whole command
            yield from named_paths(project, found["quoted"])


def is_program(path: str) -> bool:
    """Tell whether a file is an executable that the kernel can start, and not only data with that mode."""
    if not os.path.isfile(path) or not os.access(path, os.X_OK | os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))


class NamedFiles:
    """Follows a script or a command of the user's own to the programs and scripts outside the checkout that it names.

    Never give it a text from the checkout, whose author must not decide what a task can read.
    """

    def __init__(self, project: Project) -> None:
        self.programs: list[str] = []
        self.scripts: dict[str, str] = {}  # by path, without secrets
        self.redacted: list[str] = []
        self.missing: list[str] = []  # the files that are neither
        self._project, self._seen = project, set[str]()

    def follow(self, text: str) -> None:
        for path in named_paths(self._project, text):
            if path not in self._seen and len(self._seen) < _MAX_FILES and os.path.isfile(path):
                self._seen.add(path)
                self._add(path, os.path.realpath(path))

    def _add(self, path: str, real: str) -> None:
        project, home = self._project, paths.home(self._project.env)
        if any(paths.is_within(path, place) for place in _SYSTEM) and not paths.is_within(path, home):
            return
        if project.relative(path) or project.relative(real) or paths.is_within(real, project.repository.common_dir):
            return
        if project.is_shown(real) and not project.is_secret_place(real):
            return
        text = read_small(real)
        is_script = text is not None and (text.startswith("#!") or path.endswith(CODE_SUFFIXES))
        is_installed = os.path.basename(os.path.dirname(real)) == "bin" and os.path.dirname(real) != f"{home}/bin"
        if project.is_secret_place(real) or not project.shows_host_paths:
            self.missing.append(path)
        elif text is not None and is_script and not is_installed and paths.is_within(path, home):
            self.scripts[path], has_secret = without_secrets(project, text)
            self.redacted += [path] if has_secret else []
            self.follow(text)
        elif is_program(real) and not (text and without_secrets(project, text)[0] != text):
            self.programs.append(path)
        else:
            self.missing.append(path)

    def add_to(self, setup: ProjectSetup, user: str) -> None:
        """Add what was found to `setup`. `user` names what needs it, as in "a git hook"."""
        project = self._project
        setup.programs += self.programs
        for path, text in self.scripts.items():
            name = os.path.relpath(path, paths.home(project.env))
            setup.home_files[name] = text
            setup.home_executables += [name] if os.access(path, os.X_OK) else []
        setup.left_out += (secret_in(project, path) for path in self.redacted)
        for path in self.missing:
            name = project.abbreviated(path)
            fix = f"--read {shlex.quote(name)}" if project.shows_host_paths else ""
            setup.left_out.append(LeftOut(name, f"{user} names it, and it may hold secrets", fix))


def secret_in(project: Project, path: str) -> LeftOut:
    fix = "have it read a variable, and name that in [credentials] or with -e"
    return LeftOut(f"a secret in {project.abbreviated(path)}", f"the task's copy has `{LEFT_OUT}` in its place", fix)
