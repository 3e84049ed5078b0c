"""Names the ignored `.env` files that a task lacks, or gives it copies whose secrets are placeholders or blank."""

import os
import re
import shlex
from collections.abc import Iterator

from agentguard.credentials.secrets import redact
from agentguard.daemon.planning.project import scripts
from agentguard.daemon.planning.project.setup import Project, ProjectSetup, read_small
from agentguard.protocol.left_out import LeftOut

_NAME = re.compile(r"\.env(\.[\w.-]+|-\w+)?|[\w.-]+\.env|\.dev\.vars(\.\w+)?|\.flaskenv")
_ASSIGNMENT = re.compile(
    r"""[ \t]*(?P<start>(?:export[ \t]+)?(?P<name>[A-Za-z_][\w.-]{0,99}))[ \t]*(?:=|:[ \t])[ \t]*
    (?:(?P<quote>["'`])(?P<quoted>(?:\\.|\\\Z|[^\\])*?)(?:(?P=quote)|\Z)[^\n]*|(?P<bare>[^\n]*))""",
    re.VERBOSE | re.DOTALL,
)
# What a value may look like and stay: a number, a word, a host, a path, a version, or a list of these.
_ITEM = r"(?:[0-9]{1,6}[a-zA-Z]{0,2}|v?[0-9]{1,4}(?:\.[0-9]{1,4}){1,3}|[A-Z]?[a-z]{1,16}|[A-Z]{1,12}|\$\{?\w+\}?|s3|h2)"
_PLAIN = re.compile(rf"[./~*]*(?:{_ITEM}(?:(?:[-_./:,@*]{{1,3}}|,? ){_ITEM}){{0,11}}/?)?")
_URL = re.compile(r"(?P<start>[a-z][a-z0-9+.-]*://)(?:(?P<user>[^:/@]*)(?P<password>:.*)?@)?(?P<rest>[^@?#]*)(\?.*)?")
_NUMBER_OR_SWITCH = re.compile(r"true|false|yes|no|on|off|[01]", re.IGNORECASE)
_PEM_OR_TRIPLE = re.compile(
    r'(?s)=[ \t]*(?:"""(?:.*?"""|.*)|\'\'\'(?:.*?\'\'\'|.*)|-----BEGIN(?:.*?-----END[^\n]*|.*))'
)
_MAX_NAMED = 8


def is_dotenv(root: str, path: str) -> bool:
    return bool(_NAME.fullmatch(os.path.basename(path))) and os.path.isfile(os.path.join(root, path))


def is_redacted(root: str, path: str) -> bool:
    """Tell whether `filesystem.dotenv` applies to an ignored path. A link may lead to any of the user's files."""
    full = os.path.join(root, path)
    return is_dotenv(root, path) and not os.path.islink(full) and read_small(full) is not None


def ways_to_bring(root: str, path: str) -> str:
    without_secrets = '; filesystem.dotenv = "redacted" brings it without its secrets' * is_redacted(root, path)
    return f"--carry {shlex.quote(path)} brings it as it is{without_secrets}"


def add(project: Project, setup: ProjectSetup) -> None:
    for path in project.ignored:
        if not is_dotenv(project.root, path) or project.is_carried(path):
            continue
        full = os.path.join(project.root, path)
        can_carry = "filesystem.carry" not in project.policy.fixed
        carry = f"--carry {shlex.quote(path)}" if can_carry else ""
        if not can_carry or not is_redacted(project.root, path) or os.path.realpath(full) in project.hidden:
            if carry and os.path.islink(full) and not project.relative(real := os.path.realpath(full)):
                carry += f" --read {shlex.quote(project.abbreviated(real))}"
            setup.left_out.append(LeftOut(path, "git ignores it, and it may hold secrets", carry))
        elif project.policy.filesystem.dotenv == "none":
            fix = ways_to_bring(project.root, path)
            setup.left_out.append(LeftOut(path, "git ignores it, and it may hold secrets", fix))
        else:
            text, blanked = redacted(project, read_small(full) or "")
            setup.files[path] = "file", text
            if blanked:
                names = ", ".join(blanked[:_MAX_NAMED]) + " and more" * (len(blanked) > _MAX_NAMED)
                fix = f"name each in [credentials] to get a placeholder, or {carry}"
                setup.left_out.append(LeftOut(f"{names} of {path}", "what may be a secret is blank", fix))


def redacted(project: Project, text: str) -> tuple[str, list[str]]:
    """Rewrite a file with only the values that are known to be harmless. Also return the names of the others.

    Comments go too, since they often hold a former key.
    """
    lines, blanked = ["# agentguard has taken out the comments, and each value that may be a secret.\n"], []
    for found in _assignments(text):
        name, quote = found["name"], found["quote"] or ""
        value = found["quoted"] if quote else re.sub(r"(^|\s+)#.*", "", found["bare"]).strip()
        if scripts.is_opaque(name) or (not value.strip("=") and not re.fullmatch(r"[A-Z][A-Z0-9_]*", name)):
            continue  # the last line of some base64
        kept = _harmless(project, name, value)
        if kept != redact(value, project.secrets) and not any(kept == one.placeholder for one in project.secrets):
            blanked.append(name)
        lines.append(f"{found['start']}={quote}{kept}{quote}\n")
    return "".join(lines), list(dict.fromkeys(blanked))


def names(text: str) -> list[str]:
    """List the variables that a file sets."""
    return [found["name"] for found in _assignments(text)]


def _assignments(text: str) -> Iterator[re.Match[str]]:
    text, at = _PEM_OR_TRIPLE.sub("=?", text.removeprefix("\ufeff").replace("\r\n", "\n")), 0
    while at < len(text):
        if found := _ASSIGNMENT.match(text, at):
            yield found
        at = text.find("\n", found.end() if found else at) + 1 or len(text)


def _harmless(project: Project, name: str, value: str) -> str:
    """Return what may stay of a value."""
    for secret in project.secrets:
        if name == secret.name or value == secret.value():
            return secret.placeholder
    if url := _URL.fullmatch(value):
        if not _PLAIN.fullmatch(url["rest"]) or re.search(r"hook|secret|token", name, re.IGNORECASE):
            return ""
        user = url["user"] if url["password"] and _PLAIN.fullmatch(url["user"]) else ""
        return f"{url['start']}{user}{'@' * bool(user)}{url['rest']}"
    if scripts.SECRET_NAME.search(name) or re.search(r"key|pass|pw|seed|mnemonic|code", name, re.IGNORECASE):
        return value if _NUMBER_OR_SWITCH.fullmatch(value) else ""
    return value if _PLAIN.fullmatch(value) and value.count(" ") < 4 else ""
