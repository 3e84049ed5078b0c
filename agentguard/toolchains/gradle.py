"""Reads Gradle's repositories from the user's init scripts and `gradle.properties`.

A script is a program, and is never run here. It is copied only if each credential in it has a form that is known, and
can be replaced with a placeholder.
"""

import re
from collections.abc import Mapping

from agentguard.toolchains import maven
from agentguard.toolchains.host_env import HostEnv
from agentguard.toolchains.project import listing
from agentguard.toolchains.settings import IndexSettings, locate
from agentguard.toolchains.toolchain import Cache, TaskSetup, Toolchain

_PROPERTIES = ".gradle/gradle.properties"
_PROPERTY = re.compile(r"^[ \t]*([^#!\s=:]+)[ \t]*[=: ][ \t]*((?:\\\r?\n|\\.|[^\\\r\n])*)", re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:\r?\n[ \t]*|(.))")  # before a line's end, a backslash joins the next line to it
_HARMLESS = re.compile(r"(org\.gradle|kotlin|android)\.[\w.-]+")
_SENSITIVE = re.compile(r"passw|token|secret|api.?key|credentials|authorization", re.IGNORECASE)
_COMMENT_OR_STRING = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|//[^\n]*|/\*.*?\*/""", re.DOTALL)
_URL = re.compile(r"""(?<=["'])https?://[^\s"'$]+(?=["'])""")
_CREDENTIALS = re.compile(r"\bcredentials\s*(?:\([^()]*\))?\s*\{((?:[^{}]|\$\{[^{}]*\})*)\}")
_ASSIGNMENT = re.compile(r"(username|password)\b\s*=?\s*(.+)")
_LOOKUP = re.compile(
    r"""(?:System\.getenv|providers\.environmentVariable)\(["'](?P<variable>\w+)["']\)|System\.env\.(?P<short>\w+)"""
    r"""|(?:\w+\.)*(?:findProperty|property|gradleProperty)\(["'](?P<property>[\w.-]+)["']\)|(?:\w+\.)?(?P<name>\w+)"""
)
_LIKE_A_KEY = re.compile(r"""["'](?=[\w+/=-]*[0-9])[\w+/=-]{20,}["']""")


def _home(outside: HostEnv) -> str:
    return outside.path("GRADLE_USER_HOME") or f"{outside.home}/.gradle"


def _properties(outside: HostEnv) -> dict[str, str]:
    text = "".join(outside.read([f"{_home(outside)}/gradle.properties"]).values())
    found = {name: _ESCAPE.sub(r"\1", value).rstrip() for name, value in _PROPERTY.findall(text)}
    prefix = "ORG_GRADLE_PROJECT_"
    return {name.removeprefix(prefix): value for name, value in outside.env.items() if name.startswith(prefix)} | found


def _lines(properties: Mapping[str, str]) -> str:
    return "".join("{}={}\n".format(name, value.replace("\\", "\\\\")) for name, value in properties.items())


def _value(expression: str, properties: Mapping[str, str], env: Mapping[str, str]) -> str:
    """Evaluate a string, a variable or a property. Raises LookupError for anything else."""
    if literal := re.fullmatch(r"""\(?(?:'([^'\\]*)'|"([^"$\\]*)")\)?""", expression):
        return literal[1] or literal[2] or ""
    inner = re.sub(r"""^"\$\{?|\}?"$|\.get\(\)$|\.toString\(\)$| as String\??$""", "", expression)
    if not (found := _LOOKUP.fullmatch(inner)):
        raise LookupError
    return (
        env[name] if (name := found["variable"] or found["short"]) else properties[found["property"] or found["name"]]
    )


def _enclosing_block(text: str, start: int, end: int) -> str:
    depth = 0
    while start and (depth := depth + (text[start - 1] == "}") - (text[start - 1] == "{")) >= 0:
        start -= 1
    depth = 0
    while end < len(text) and (depth := depth + (text[end] == "{") - (text[end] == "}")) >= 0:
        end += 1
    return text[start:end]


def _script(settings: IndexSettings, text: str, properties: Mapping[str, str]) -> str:
    """Translate an init script. Raises LookupError if a secret might stay in it."""
    text = _COMMENT_OR_STRING.sub(lambda found: found[1] or "", text)
    rest = _URL.sub("", _CREDENTIALS.sub("", text))
    if _SENSITIVE.search(rest) or _LIKE_A_KEY.search(rest) or re.search(r"://[^/\s]*@", rest):
        raise LookupError

    def credentials(block: re.Match[str]) -> str:
        statements = [_ASSIGNMENT.fullmatch(line.strip()) for line in re.split(r"[;\n]", block[1]) if line.strip()]
        urls = _URL.findall(_enclosing_block(text, block.start(), block.end())) or _URL.findall(text)
        if not all(statements) or len({locate("maven", url).target for url in urls}) != 1:
            raise LookupError
        given = {one[1]: _value(one[2].strip(), properties, settings.outside.env) for one in statements if one}
        login = settings.login(locate("maven", urls[0]), given["username"], given["password"])
        if not login or re.search(r'["$\\]', login[0]):
            raise LookupError
        return 'credentials {{ username = "{}"; password = "{}" }}'.format(*login)

    return _URL.sub(lambda url: settings.add(url[0]) or settings.unreachable, _CREDENTIALS.sub(credentials, text))


def read(settings: IndexSettings) -> None:
    if not settings.is_used:
        return
    outside, home = settings.outside, _home(settings.outside)
    properties = _properties(outside)
    names = ["init.gradle", "init.gradle.kts", *(f"init.d/{name}" for name in sorted(listing(f"{home}/init.d").names))]
    for path, text in outside.read(f"{home}/{name}" for name in names if name.endswith((".gradle", ".kts"))).items():
        try:
            settings.files[f".gradle{path.removeprefix(home)}"] = _script(settings, text, properties)
        except (LookupError, ValueError):
            settings.uses_default = False
            fix = "keep secrets only in `credentials { username = ...; password = ... }`, beside the repository's URL"
            settings.leave_out(f"init script {path}", "it may hold a secret that cannot be replaced", fix)
    settings.uses_default &= not settings.indexes
    inside: dict[str, str] = {}
    for name, value in properties.items():
        # Gradle's convention for the credentials of a repository NAME is NAMEUsername and NAMEPassword.
        if (found := re.fullmatch(r"(.*?[_.]?)(?i:url)", name)) and (url := settings.add(value)):
            inside[name] = url
            beside = {key[len(found[1]) :].lower(): key for key in properties if key.startswith(found[1])}
            keys = [beside.get("username") or beside.get("user"), beside.get("password") or beside.get("token")]
            if keys[0] and keys[1]:
                login = settings.login(locate("maven", url), properties[keys[0]], properties[keys[1]])
                inside |= {keys[0]: login[0], keys[1]: login[1]} if login else {}
    if inside:
        settings.files[_PROPERTIES] = _lines(inside)
    in_scripts = {secret.value() for secret, _ in settings.secrets.values()}
    in_scripts.update(re.findall(r'username = "([^"]*)"', "".join(settings.files.values())))
    rest = properties.keys() - inside.keys() - _harmless(properties).keys()
    if unknown := sorted(name for name in rest if properties[name] not in in_scripts):
        fix = "for NAMEPassword add NAMEUrl to gradle.properties; for another, -e ORG_GRADLE_PROJECT_NAME=VALUE"
        settings.leave_out(f"properties {', '.join(unknown[:5])}", "they may be secrets", fix)


def _harmless(properties: Mapping[str, str]) -> dict[str, str]:
    return {
        name: one for name, one in properties.items() if _HARMLESS.fullmatch(name) and not _SENSITIVE.search(name + one)
    }


def set_up(setup: TaskSetup, folders: list[str]) -> None:
    properties = _harmless(_properties(setup.outside))
    homes = (setup.outside.path("JAVA_HOME"), properties.get("org.gradle.java.home"))
    setup.programs += (f"{home}/bin/java" for home in homes if home)
    setup.files |= {_PROPERTIES: _lines(properties)} if properties else {}


def _cache(path: str, *hide: str) -> Cache:
    return Cache((f"$GRADLE_USER_HOME/{path}", f"~/.gradle/{path}"), hide=hide)


TOOLCHAIN = Toolchain(
    "gradle",
    "maven",
    programs=("gradle", "java"),
    markers=("build.gradle", "build.gradle.kts", "settings.gradle", "settings.gradle.kts"),
    read=read,
    default=maven.default,
    carried=("gradle/wrapper/gradle-wrapper.jar",),
    # The other caches hold what Gradle has compiled, of every project. A lock names the host's daemon.
    caches=(_cache("caches/modules-2", "modules-2.lock"), _cache("wrapper/dists"), _cache("jdks")),
    set_up=set_up,
)
