"""Redacts secrets from the user's settings and instructions.

A managed credential is known, and becomes its placeholder. Any other is recognized by its place or its shape. Where
secrets are usual, in blocks of variables and headers, only what is known to be harmless stays.
"""

import fnmatch
import hashlib
import re
from collections.abc import Mapping
from typing import Any

from agentguard.credentials.secrets import Secret, redact

LEFT_OUT = "left-out"

_BLOCK = re.compile(r"env|environment|(\w*[_-])?headers|\w+Headers|query_params|set[_-]env")
_SECRET_WORD = (
    r"(?:(?:api|access|secret|private|license|auth|app)[_-]?keys?|token|secret|passw(?:or)?d|passphrase"
    r"|credentials?|authorization|cookie|bearer|(?<![a-z])(?<!env_)(?:key|pat|pass|pwd|auth|dsn))"
)
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}$", re.IGNORECASE)
_SECRET_OPTION = re.compile(rf"--?[\w-]*?{_SECRET_WORD}|-H|--headers?", re.IGNORECASE)
_REFERENCE = r"\$\{\w+\}|\$[A-Z_][A-Z0-9_]*|\{env:\w+\}"
_PLAIN = re.compile(r"|true|false|yes|no|on|off|[0-9]{1,7}|debug|info|warn|warning|error|production|development", re.I)
_PLACEHOLDER = re.compile(rf"(?:(?:Bearer|Basic|token) )?(?:{_REFERENCE}|\0+)")

# Providers give their keys a prefix by which scanners can know them.
_KNOWN = re.compile(
    r"""(?<![\w-])(?: (?:sk-|sk_live_|rk_live_|glpat-|xox[abeprs]-|github_pat_|gh[pousr]_|npm_|pypi-|hf_|AIza|ntn_
                        |lin_api_|sntry[su]_|tvly-) (?=[\w-]{0,80}[0-9]) [\w-]{20,}
                    | A[KS]IA[0-9A-Z]{16} | eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]* )
    | -----BEGIN[ A-Z]*PRIVATE[ ]KEY----- [\w\s+/=:,\\]{40,} (?:-----END[ A-Z]*-----)?""",
    re.VERBOSE | re.ASCII,
)
_VALUE = r"""(?P<secret>"[^"]*"|'[^']*'|[^\s"'&;]+)"""
# In each, the group `secret` is what is removed.
_IN_SETTINGS = tuple(
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        r"://[^\s/:@]*:(?P<secret>[^\s/]+)@",
        r"https?://(?P<secret>[^\s/:@]+)@",
        r"\b(?:Bearer|Authorization: *(?:Basic|token)) +(?P<secret>[\w.~+/=-]+)",
        rf"{_SECRET_WORD}[\"']?(?:=|: *+)(?!Bearer |Basic |token ){_VALUE}",
        rf"(?<![\w-])--[\w-]{{0,40}}?{_SECRET_WORD} +(?!-){_VALUE}",
        r"(?<![\w-])(?:-u|--user) +[^\s:]+:(?P<secret>[^\s\"']+)",
    )
)
_URL = re.compile(r"(?<![a-z])[a-z]+://[^\s\"']+")
_QUERY_VALUE = re.compile(r"[?&][^=&#]*=(?P<secret>[^&#]+)")
# Long, and mixed as no word is. After `@` or `sha256:` it is a commit or a digest.
_OPAQUE = re.compile(
    r"(?<![A-Za-z0-9@])(?<!sha256:)(?P<secret>(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{20,}"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
)
_ASSIGNED = re.compile(
    r"""((?:key|token|secret|password|passwd)["']?[ \t]{0,9}[=:][ \t]{0,9}["']?|Bearer )"""
    r"""(?=[A-Za-z_+/=-]{0,200}[0-9])([\w+/=-]{12,})(?=["'\s;]|\Z)""",
    re.IGNORECASE | re.ASCII,
)
_PATH_VALUE = re.compile(r"(?:\$\{\w+\}|\$[A-Z_]+|~|\.)?(?:/[\w.@-]+)+/?")
_MAX_CLEAN = 20_000
_clean: set[bytes] = set()  # hashes of texts that have no key in them; searching takes far longer than hashing
_WORD = re.compile(r"\S+")
_PATH = re.compile(r"[\"']?(?:/|~/|\$\{?HOME)")


class SettingsRedactor:
    """Redacts one file, and lists the keys that it has left out."""

    def __init__(self, secrets: Mapping[str, Secret], harmless: tuple[str, ...]) -> None:
        self.left_out: list[str] = []  # dotted keys, never values
        self._secrets = secrets
        self._harmless = harmless

    def prose(self, text: str) -> str:
        """Redact instructions or a script. These are full of examples, so only keys of a known shape are removed."""
        text = redact(text, self._secrets.values())
        if (digest := hashlib.sha256(text.encode(errors="surrogatepass")).digest()) in _clean:
            return text
        text, count = _KNOWN.subn(lambda found: self._instead(found[0], ""), text)
        if not count and len(_clean) < _MAX_CLEAN:
            _clean.add(digest)
        return text

    def script(self, text: str) -> str:
        """Redact a script that a hook or a server runs. A literal that it assigns to a secret's name goes too."""
        return _ASSIGNED.sub(lambda found: found[1] + self._instead(found[2], ""), self.prose(text))

    def table(self, table: dict[str, Any], where: str = "") -> dict[str, Any]:
        """Return a redacted copy of a table of settings. `where` is its dotted key."""
        cleaned: dict[str, Any] = {}
        for name, value in table.items():
            key = f"{where}.{name}" if where else str(name)
            if self._is_block(str(name), key) and isinstance(value, dict):
                cleaned[name] = self._block(value, key)
            elif self._is_block(str(name), key) or (_SECRET_NAME.search(str(name)) and _is_text(value)):
                if isinstance(value, str) and self._stands_in(value := redact(value, self._secrets.values())):
                    cleaned[name] = value
                else:
                    self.left_out.append(key)
            else:
                cleaned[name] = self._value(value, key)
        return cleaned

    @staticmethod
    def _is_block(name: str, key: str) -> bool:
        # Codex's `env_http_headers` holds the names of variables.
        return key.endswith("environment_policy.set") or (bool(_BLOCK.fullmatch(name)) and name != "env_http_headers")

    def _block(self, block: dict[str, Any], where: str) -> dict[str, Any]:
        kept = {}
        for name, value in block.items():
            text = redact(str(value), self._secrets.values())
            if self._stands_in(text):
                kept[name] = text
            elif name in self._secrets:
                kept[name] = self._secrets[name].placeholder
            elif (_PLAIN.fullmatch(text) or _is_path(text)) and not _SECRET_NAME.search(str(name)):
                kept[name] = value
            elif any(fnmatch.fnmatchcase(str(name), pattern) for pattern in self._harmless):
                kept[name] = text
            else:
                self.left_out.append(f"{where}.{name}")
        return kept

    def _value(self, value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return self.table(value, key)
        if isinstance(value, list):
            return [self._item(before, item, key) for before, item in zip([None, *value], value, strict=False)]
        return self._text(value, key) if isinstance(value, str) else value

    def _item(self, before: object, item: Any, key: str) -> Any:
        """Redact an item of a list, which the argument before it may mark as a secret."""
        if not isinstance(before, str) or not isinstance(item, str) or item.startswith("-"):
            return self._value(item, key)
        item = redact(item, self._secrets.values())
        if before in ("-H", "--header", "--headers", "-e", "--env") and (pair := re.match(r"[\w-]+(=|: *)", item)):
            value = item[pair.end() :]
            return (
                item
                if _PLAIN.fullmatch(value) and not _SECRET_NAME.search(item[: pair.start(1)])
                else pair[0] + self._instead(value, key)
            )
        if before in ("-u", "--user") and ":" in item:
            return f"{item.partition(':')[0]}:{self._instead(item.partition(':')[2], key)}"
        return self._instead(item, key) if _SECRET_OPTION.fullmatch(before) else self._text(item, key)

    def _text(self, text: str, key: str) -> str:
        def without(pattern: re.Pattern[str], text: str, spare: re.Pattern[str] | None = None) -> str:
            def replace(found: re.Match[str]) -> str:
                start, end = (at - found.start() for at in found.span("secret"))
                if spare and spare.fullmatch(found["secret"]):
                    return found[0]
                return found[0][:start] + self._instead(found["secret"], key) + found[0][end:]

            return pattern.sub(replace, text)

        text = _KNOWN.sub(lambda found: self._instead(found[0], key), redact(text, self._secrets.values()))
        for pattern in _IN_SETTINGS:
            text = without(pattern, text)
        text = _URL.sub(lambda url: without(_QUERY_VALUE, url[0], _PLAIN), text)
        return _WORD.sub(lambda word: word[0] if _PATH.match(word[0]) else without(_OPAQUE, word[0]), text)

    def _stands_in(self, text: str) -> bool:
        """Tell whether a text is only a placeholder or a variable reference, with at most a scheme before it."""
        for secret in self._secrets.values():
            text = text.replace(secret.placeholder, "\0")
        return bool(_PLACEHOLDER.fullmatch(text.strip("\"'")))

    def _instead(self, found: str, key: str) -> str:
        part = len(found) >= 20 and any(found in secret.placeholder for secret in self._secrets.values())
        if part or found in (LEFT_OUT, "*", "*)") or self._stands_in(found):
            return found
        self.left_out.append(key)
        return LEFT_OUT


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and any(isinstance(item, str) for item in value))


def _is_path(text: str) -> bool:
    return bool(_PATH_VALUE.fullmatch(text)) and not _OPAQUE.search(text) and not _KNOWN.search(text)
