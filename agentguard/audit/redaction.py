"""Removes from a record what the log promises not to have: a URL's password and query, and values of `env.set`."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, quote_plus

_MIN_LENGTH = 4  # a shorter value is in every command, and is no secret
_MIN_ANYWHERE = 8  # a shorter value counts only as a whole word
_SWITCHES = frozenset({"true", "false", "none", "null", "auto"})
# agentguard's own words and ids, and the facts by which a task is recovered.
_KEPT = frozenset(
    {"action", "kind", "state", "ended_by", "scope", "how", "backend", "enforced", "profile", "repository"}
    | {"id", "base", "tip", "head", "sha256", "policy_hash"}
)
_HOST = r"(?:\[[^\]]*\]|localhost|[\w-]+(?:\.[\w-]+)+)"
_HOST_AND_PORT = re.compile(rf"{_HOST}:[0-9]+")
# As curl reads `user:password@example.com/path`.
_WITHOUT_SCHEME = re.compile(r"(?<![^\s'\"=])[\w.%+-]++:[^\s/@:]++@(?=localhost|[\w.-]{1,253}\.[a-z]{2,}(?![\w.]))")
# After a scheme, or else with a name and a value. A quote ends it only at the end of a word.
_QUERY = re.compile(
    r"(?<![^\s'\"])(?:((?>[^\s'\"?]*://)[^\s'\"?]*+)\?|([^\s'\"?]+)\?[\w.%-]+=)(?:[^\s'\"]|['\"](?=[^\s,;)\]}]))*"
)


def _without_user(after_scheme: str) -> str:
    authority = after_scheme.partition("/")[0]
    user, _, host = authority.rpartition("@")
    if not re.search("['\"]", user.partition(":")[0]):
        after_scheme = after_scheme[len(user) :].removeprefix("@")
    # A colon that no port follows starts a password with a slash in it.
    is_password = re.match(r"[^'\"\[?]*:", host) and not _HOST_AND_PORT.fullmatch(host)
    return after_scheme.rpartition("@")[2] if is_password or (user and not re.match(_HOST, host)) else after_scheme


def _without_users(word: re.Match[str]) -> str:
    first, *rest = word[0].split("://")
    return "://".join([first, *map(_without_user, rest)])


def without_queries(text: str) -> str:
    """Remove the query, the user and the password of each URL."""
    if "@" in text:
        text = _WITHOUT_SCHEME.sub("", re.sub(r"\S+", _without_users, text))
    return _QUERY.sub(r"\1\2?...", text) if "?" in text else text


class Redactor:
    """Redacts the fields of one task's audit records."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        """Prepare to replace each value of `variables`, the task's `env.set`, with `${NAME}`."""
        spellings = {
            spelling: f"${{{name}}}"
            for name, value in variables.items()
            if len(value.strip()) >= _MIN_LENGTH and value.lower() not in _SWITCHES
            for spelling in _spellings(value.strip())
        }
        self._spellings = sorted(spellings.items(), key=lambda pair: -len(pair[0]))
        self._values = re.compile("|".join(f"({_pattern(text)})" for text, _ in self._spellings) or "(?!)")

    def fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Redact the fields of a record, at any depth."""
        return {key: value if key in _KEPT else self._value(key, value) for key, value in fields.items()}

    def _value(self, key: str, value: Any) -> Any:
        if isinstance(value, str):
            return without_queries(self._text(value))
        if key == "content":  # by path
            return {self._text(path): content for path, content in value.items()}
        if isinstance(value, dict):
            return self.fields(value)
        if key in ("argv", "command") and value:
            # A shell splits a value with spaces into several arguments.
            return list(map(without_queries, self._text("\0".join(value)).split("\0")))
        return [self._value("", item) for item in value] if isinstance(value, list | tuple) else value

    def _text(self, text: str) -> str:
        if not self._spellings:
            return text
        text = self._values.sub(lambda found: self._spellings[(found.lastindex or 1) - 1][1], text)
        # A long text has been cut, perhaps within a value.
        for spelling, name in self._spellings:
            start = text.find(spelling[:_MIN_ANYWHERE], max(len(text) - len(spelling), 0))
            if len(spelling) > _MIN_ANYWHERE and start >= 0 and spelling.startswith(text[start:]):
                return text[:start] + name
        return text


def _spellings(value: str) -> set[str]:
    """Return the value as it is, and as it appears in a URL, a JSON string, a shell's quotes or a redacted URL."""
    raw = value.encode(errors="surrogateescape")
    escaped = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    in_quotes = {value.replace("'", mark) for mark in ("'\\''", "'\"'\"'")}
    return {value, quote(raw), quote(raw, safe=""), quote_plus(raw), escaped, *in_quotes, without_queries(value)}


def _pattern(text: str) -> str:
    pattern = r"[\s\0]+".join(map(re.escape, text.split()))
    return pattern if len(text) >= _MIN_ANYWHERE else rf"(?<![A-Za-z0-9]){pattern}(?![A-Za-z0-9])"
