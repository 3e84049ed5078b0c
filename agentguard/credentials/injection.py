"""Replaces placeholders with secrets in requests to a credential's host, and rejects foreign credentials.

With a foreign key, a task could store whatever it has read in another account at an allowed host.
"""

import base64
import binascii
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote_plus, unquote_to_bytes

from agentguard.credentials.secrets import MIN_SEARCHED, Secret, is_searched
from agentguard.policy import globs
from agentguard.policy.hosts import HostPattern
from agentguard.policy.requests import READINGS, RequestFacts
from agentguard.policy.schema import Credential
from agentguard.proxy.http.messages import Headers

HEADERS = frozenset({b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key", b"private-token", b"x-auth-token"})
PARAMETERS = frozenset({"key", "api_key", "api-key", "apikey", "access_token", "private_token"})

# With these a server could send the secret back compressed.
_OBSCURING = frozenset(
    {b"accept-encoding", b"sec-websocket-extensions", b"te", b"grpc-accept-encoding", b"connect-accept-encoding"}
)
# In Basic authentication either half may be the key. A user's name has no such run of characters.
_LIKE_A_KEY = re.compile(rb"(?=[\w-]{0,64}[0-9])[\w-]{20}")
# What may stand around a placeholder: `Bearer `, `token `, `Token token="` and the like.
_SCHEME = re.compile(rb'(?:[A-Za-z-]{1,19} +)?(?:[A-Za-z_]{1,19}=)?"?')


class ForeignCredentialError(Exception):
    """A request carries a credential that is not the task's. The message says where."""


class InjectedHeaders(NamedTuple):
    """A request's headers with secrets injected, and what is needed to redact the response."""

    headers: Headers
    used: dict[Secret, str]
    undo: dict[bytes, bytes]  # what to replace in the reply, and by what
    may_change: bool = False  # one of the host's secrets has a source that can give another
    query: str | None = None  # set if a secret has gone into it

    def in_path(self, path: bytes) -> bytes:
        """Return a request's path and query as its server is to get them."""
        return path if self.query is None else path.partition(b"?")[0] + b"?" + self.query.encode("latin-1")


def basic(value: bytes) -> bytes | None:
    """Decode a Basic authorization value to `user:password`. Return None for any other value."""
    scheme, _, encoded = value.partition(b" ")
    try:
        return base64.b64decode(encoded.strip(), validate=True) if scheme.lower() == b"basic" else None
    except binascii.Error:
        return None


def _is_ours(value: bytes, placeholders: set[bytes]) -> bool:
    if (pair := basic(value)) is not None:
        halves = pair.split(b":", 1)
        others = [half for half in halves if half not in placeholders]
        return len(others) < len(halves) and not any(_LIKE_A_KEY.search(half) for half in others)
    return any(
        after in (b"", b'"') and found and _SCHEME.fullmatch(before)
        for before, found, after in map(value.partition, placeholders)
    )


def _is_issued(value: bytes, issued: Callable[[bytes], bool]) -> bool:
    scheme, space, token = value.rpartition(b" ")
    return bool(_SCHEME.fullmatch(scheme + space)) and issued(token)


def is_exposed(secret: Secret) -> bool:
    """Tell whether the task is given the secret itself rather than a placeholder."""
    return secret.source is not None and secret.source.exposed


def carries(secret: Secret, path: bytes, headers: Headers) -> bool:
    """Tell whether a request's head has the secret itself anywhere, in any encoding that a server undoes."""
    text = unquote_to_bytes(b"\n".join((path, *(basic(value) or value for _, value in headers))))
    return any(value.encode() in text for value in secret.values)


def is_for(only: Sequence[str], request: RequestFacts) -> bool:
    """Tell whether a request is within `only` (an empty one allows all), however a server reads its path."""
    places = (place.partition("/") for place in only)
    patterns = [f"/{path}" for host, _, path in places if HostPattern.parse(host).matches(request.target, None)]
    return not only or all(
        any(globs.matches(reading(pattern), reading(request.path)) for pattern in patterns) for reading in READINGS
    )


def asking_for_plain(headers: Headers) -> Headers:
    """Return a request's headers without its offers of compression. gRPC needs `TE: trailers`, which is none."""
    kept = [one for one in headers if one[0].lower() not in _OBSCURING or one[1].lower() == b"trailers"]
    return [*kept, (b"Accept-Encoding", b"identity")]


async def inject_credentials(
    headers: Headers,
    query: str,
    known: Sequence[tuple[Secret, Credential]],
    *,
    tls: bool,
    issued: Callable[[bytes], bool] = lambda _: False,
) -> InjectedHeaders:
    """Replace placeholders in the headers and the query with secrets, but only over TLS. Raises ForeignCredentialError.

    `issued` tells whether the host itself has given the task a token or a cookie.
    """
    carriers = HEADERS | {one.header.lower().encode() for _, one in known if one.header}
    placeholders = {
        secret.placeholder.encode(): secret for secret, one in known if not (is_exposed(secret) or one.signs)
    }
    ours = set(placeholders)
    for secret in (secret for secret, _ in known if is_exposed(secret)):
        await secret.fresh()
        ours.update(value.encode() for value in secret.values)
    strict = not any(one.other_keys for _, one in known)
    named = {secret: one.parameter for secret, one in known if one.parameter}
    for parameter, text in parse_qsl(query.replace(";", "&")) if strict and query else ():
        may_be_key = (parameter.lower() in PARAMETERS or parameter in named.values()) and _LIKE_A_KEY.search(
            text.encode()
        )
        if may_be_key and text.encode() not in placeholders and not issued(text.encode()):
            raise ForeignCredentialError(f"the parameter {parameter}")
    keyed = InjectedHeaders([], {}, {}, any(one.may_change for one, _ in known))
    for name, value in asking_for_plain(headers) if tls else headers:
        # Some servers read an underscore in a header's name as a dash.
        if (lowered := name.lower()) in carriers or lowered.replace(b"_", b"-") in carriers:
            if (
                strict
                and value
                and value.lower() != b"bearer"
                and not (_is_ours(value, ours) or _is_issued(value, issued))
            ):
                raise ForeignCredentialError(f"the header {name.decode()}")
            keyed.headers.append((name, await _swapped(value, placeholders, keyed) if tls else value))
        elif not (strict and lowered == b"cookie"):
            keyed.headers.append((name, value))
        elif kept := [pair for pair in map(bytes.strip, value.split(b";")) if issued(b"cookie " + pair)]:
            keyed.headers.append((name, b"; ".join(kept)))  # any other may be a stranger's session
    for placeholder, secret in placeholders.items() if tls and named else ():
        if secret in named:
            keyed = await _in_query(keyed, keyed.query or query, named[secret], secret)
            for text in secret.values:
                keyed.undo.update(dict.fromkeys(_percent_encoded(text), placeholder))
    for placeholder, secret in placeholders.items() if tls else ():
        for real in map(str.encode, filter(is_searched, secret.values)):
            keyed.undo.update(_stand_ins(real, placeholder))
        keyed.undo.update(secret.encodings)
    return keyed._replace(
        undo={value: stand_in for value, stand_in in keyed.undo.items() if len(value) >= MIN_SEARCHED}
    )


async def _in_query(keyed: InjectedHeaders, query: str, parameter: str, secret: Secret) -> InjectedHeaders:
    """Put a secret where a parameter's whole value is its placeholder. The rest of the query stays as it is."""
    pairs = query.split("&")
    for index, (name, _, text) in enumerate(pair.partition("=") for pair in query.split("&")):
        if name == parameter and unquote_plus(text) == secret.placeholder:
            keyed.used[secret] = await secret.fresh()
            pairs[index] = f"{name}={quote(keyed.used[secret], safe='')}"
            keyed = keyed._replace(query="&".join(pairs))
    return keyed


def _percent_encoded(text: str) -> Iterator[bytes]:
    """Yield the forms in which a server may quote a parameter: in a URL, or in a URL within another."""
    once = quote(text, safe="")
    for form in (once, quote(text), quote(once, safe="")):
        yield form.encode()
        yield re.sub(rb"%(25)?..", lambda escape: escape[0].lower(), form.encode())


@functools.lru_cache(maxsize=64)
def _stand_ins(real: bytes, placeholder: bytes) -> dict[bytes, bytes]:
    return dict(zip((real, *_in_base64(real)), (placeholder, *_in_base64(placeholder)), strict=True))


def _in_base64(text: bytes) -> Iterator[bytes]:
    """Yield, for each of the three base64 alignments, the characters that depend on this text alone."""
    for before in range(3):
        yield base64.b64encode(bytes(before) + text)[(0, 2, 3)[before] : (before + len(text)) * 4 // 3]


async def _swapped(value: bytes, placeholders: dict[bytes, Secret], keyed: InjectedHeaders) -> bytes:
    pair = basic(value)
    real = pair or value
    for placeholder, secret in placeholders.items():
        if placeholder in real:
            keyed.used[secret] = await secret.fresh()
            real = real.replace(placeholder, keyed.used[secret].encode())
    if not pair:
        return real
    scheme, _, encoded = value.partition(b" ")
    for secret in keyed.used if real != pair else ():
        secret.note_encoding(base64.b64encode(real), encoded.strip())
    return scheme + b" " + base64.b64encode(real)
