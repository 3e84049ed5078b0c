"""Taking secrets out of what is recorded. A replay does the same to each request, so the two still match."""

import copy
import re
from collections.abc import Iterable
from urllib.parse import quote

from agentguard.credentials import injection
from agentguard.credentials.redaction import StreamReplacer
from agentguard.credentials.secrets import MIN_SEARCHED, Secret
from agentguard.proxy.http.messages import Headers

HIDDEN = b"~agentguard-hidden~"
_NAMED = b"~agentguard~"
_MIN_LEARNED = 12  # a cookie's shorter value, such as en-US, is ordinary text too
_MAX_LEARNED = 64

_ACCOUNT_HEADERS = (b"chatgpt-account-id",)
_SENSITIVE_HEADER = re.compile(rb"auth|cookie|credential|key|passw|secret|session|signature|token")
_HARMLESS_HEADER = re.compile(rb"www-authenticate|sec-websocket-key|access-control-.*|.*rate-?limit.*")
# No other thread runs during a search, and this one is slow. So it stops every 4 KiB, with a match of no group.
_PARAMETER = re.compile(
    rb"(?is)(.{0,4096}?(?:^|[?&;#])(?:[\w.-]{0,40}(?:password|passwd|secret|access_token|api_?key)=(?=[^&;#])"
    rb"|(?:[\w.-]{0,40}[_-])?(?:auth|code|credential|jwt|key|sig|signature|token)=(?=[^&;#\s]{12})))([^&;#\s>]*)"
    rb"|.{1,4096}"
)
_TOKENS = rb"(?:access|refresh|id|session)_?token|client_?secret"
_ISSUED = re.compile(rb'(?i)("(?:%s)"\s*:\s*")((?:[^"\\]++|\\.)++)' % _TOKENS)
_PRESENTED = re.compile(rb'(?i)("(?:%s|password|api_?key)"\s*:\s*")((?:[^"\\]++|\\.)++)' % _TOKENS)
_FIELD = re.compile(
    rb'(?i)(; name="[\w.-]{0,40}(?:password|passwd|secret|token|api_?key)"(?:\r\n[^\r\n]{1,200}){0,4}\r\n\r\n)([^\r]++)'
)
_USER = re.compile(rb"://[^/?#@\s]+@")


def marker(name: str) -> bytes:
    """Return the text that stands for a named credential in a recording."""
    return _NAMED + name.encode() + b"~"


def is_sensitive(name: bytes) -> bool:
    return bool(_SENSITIVE_HEADER.search(name.lower())) and not _HARMLESS_HEADER.fullmatch(name.lower())


def _hide(found: re.Match[bytes]) -> bytes:
    return found[0] if found[2] is None or found[2].startswith(_NAMED) else found[1] + HIDDEN


class RecordingRedactor:
    """Redacts one exchange: the task's credentials become their names, and others in its headers are hidden."""

    def __init__(self, secrets: Iterable[Secret], headers: Headers, carriers: Iterable[bytes] = ()) -> None:
        self.names: list[str] = []  # of the credentials that the headers carry
        self._carriers = set(carriers)
        self._swaps: dict[bytes, bytes] = {}
        shown = b"\n".join(injection.basic(value) or value for _, value in headers)
        for secret in secrets:
            # In a reply the placeholder has been cut to the secret's length.
            forms = (secret.placeholder, secret.placeholder[: max(len(secret.value()), 16)], *secret.values)
            own = {text.encode() for form in forms for text in (form, quote(form, safe=""))}
            own = {form for form in own | set(secret.encodings) if len(form) >= MIN_SEARCHED}
            self._swaps |= dict.fromkeys(own, marker(secret.name))
            self.names += [secret.name] * any(form in shown for form in own)
        # A replay has a made-up account, and the client looks for that in answers.
        self.own = {marker(name.lower().decode()): value for name, value in headers if name.lower() in _ACCOUNT_HEADERS}
        self._swaps |= {value: name for name, value in self.own.items() if len(value) >= MIN_SEARCHED}
        self._learn(headers)

    def _is_sensitive(self, name: bytes) -> bool:
        return is_sensitive(name) or name.lower() in self._carriers

    def for_answer(self, headers: Headers) -> "RecordingRedactor":
        """Return a copy that also hides the secrets in these response headers.

        It is not for the request, where a replay could not hide them.
        """
        redactor = copy.copy(self)
        redactor._swaps = dict(self._swaps)
        redactor._learn(headers)
        return redactor

    def _learn(self, headers: Headers) -> None:
        found = []
        for name, value in headers:
            if name.lower().startswith((b"cookie", b"set-cookie")):
                pairs = value.split(b";")[: None if name.lower() == b"cookie" else 1]
                found += [pair.partition(b"=")[2].strip(b' "') for pair in pairs]
            elif self._is_sensitive(name):
                found += [value.rpartition(b" ")[2], (injection.basic(value) or b"").partition(b":")[2]]
        for value in [value for value in found if len(value) >= _MIN_LEARNED][:_MAX_LEARNED]:
            self._swaps.setdefault(value, HIDDEN)

    def stream(self) -> StreamReplacer:
        return StreamReplacer(self._swaps)

    def plain(self, content: bytes) -> bytes:
        """Replace the known secrets in some content."""
        return self.stream().whole(content)

    def url(self, content: bytes) -> bytes:
        """Redact a URL, a form's body, or a header that holds a URL."""
        return _PARAMETER.sub(_hide, _USER.sub(b"://", self.plain(content)))

    def sent(self, content: bytes, content_type: bytes) -> bytes:
        """Redact a request's body, including its password and token fields."""
        if b"multipart/form-data" in content_type:
            return _FIELD.sub(_hide, self.plain(content))
        # curl calls any body a form.
        is_form = b"x-www-form-urlencoded" in content_type and not content.lstrip().startswith((b"{", b"["))
        return self.url(content) if is_form else _PRESENTED.sub(_hide, self.plain(content))

    def issued(self, content: bytes, content_type: bytes) -> bytes:
        """Redact a whole short response, including any tokens that the server issues in it."""
        return self.url(content) if b"urlencoded" in content_type else _ISSUED.sub(_hide, self.plain(content))

    def headers(self, headers: Headers) -> list[tuple[str, str]]:
        kept = ((self.plain(name), self.url(value)) for name, value in headers if not self._is_sensitive(name))
        return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in kept]
