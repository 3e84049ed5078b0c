"""AWS Signature Version 4, from a derived signing key. Nothing here does I/O.

botocore signs only with the secret access key, which a runner must not have.
"""

import datetime
import hashlib
import hmac
import posixpath
import re
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

import msgspec

Headers = list[tuple[bytes, bytes]]

PAYLOAD_HASH = b"x-amz-content-sha256"
_ALGORITHM = "AWS4-HMAC-SHA256"
_CREDENTIAL = re.compile(rb"AWS4-HMAC-SHA256 +Credential=(\w+)/\d{8}/([a-z0-9-]{1,40}/[a-z0-9-]{1,60})/aws4_request *,")
_REPLACED = frozenset({b"authorization", b"x-amz-date", b"x-amz-security-token"})


class SigningKeys(msgspec.Struct):
    """The value of an `aws:` source."""

    access_key: str
    token: str  # empty for a long-term key
    keys: dict[str, str]  # in hexadecimal, by DAY/REGION/SERVICE

    @classmethod
    def parse(cls, value: str) -> "SigningKeys":
        return msgspec.json.decode(value, type=cls)

    def covers(self, scope: str) -> bool:
        return any(name.partition("/")[2] == scope for name in self.keys)

    def quoted_token(self) -> list[bytes]:
        """Return the session token as AWS quotes it, in the request whose signature it refuses.

        S3 repeats that request in hexadecimal, as `CanonicalRequestBytes`.
        """
        if not (token := self.token.encode()):
            return []
        signs_for_s3 = any(is_s3(name.partition("/")[2]) for name in self.keys)
        return [token, token.hex(" ").encode()] if signs_for_s3 else [token]


class Signer(NamedTuple):
    """What a request's own signature says: the access key, and the scope as REGION/SERVICE."""

    access_key: str
    scope: str

    @classmethod
    def of(cls, headers: Headers) -> "Signer | None":
        values = [value for name, value in headers if name.lower() == b"authorization"]
        found = _CREDENTIAL.match(values[0]) if len(values) == 1 else None
        return cls(found[1].decode(), found[2].decode()) if found else None


def is_s3(scope: str) -> bool:
    """Tell whether a scope has the rules of S3: the path counts as it is, and a header names the body's hash."""
    return scope.partition("/")[2] in ("s3", "s3-object-lambda", "s3-outposts")


def without_signature(headers: Headers) -> Headers:
    return [one for one in headers if one[0].lower() not in _REPLACED]


def signing_key(secret_key: str, day_and_scope: str) -> bytes:
    """Derive the key for DAY/REGION/SERVICE, from which neither the secret nor another scope's key follows."""
    key = f"AWS4{secret_key}".encode()
    for part in (*day_and_scope.split("/"), "aws4_request"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key


def _canonical_path(path: bytes, scope: str) -> bytes:
    if is_s3(scope):
        return path
    normal = b"/" + posixpath.normpath(path).lstrip(b"/")
    return quote(normal + b"/" * (path.endswith(b"/") and normal != b"/")).encode()


def _canonical_query(query: bytes) -> bytes:
    pairs = (pair.partition(b"=")[::2] for pair in query.split(b"&") if pair)
    encoded = sorted([quote(unquote_to_bytes(part), safe="") for part in pair] for pair in pairs)
    return "&".join(map("=".join, encoded)).encode()


def sign(
    method: bytes,
    target: bytes,
    headers: Headers,
    payload_hash: bytes,
    keys: SigningKeys,
    scope: str,
    now: datetime.datetime,
) -> Headers:
    """Return the headers with a new signature. Raises KeyError if there is no key for that day and scope."""
    time, credential_scope = f"{now:%Y%m%dT%H%M%SZ}", f"{now:%Y%m%d}/{scope}"
    key = bytes.fromhex(keys.keys[credential_scope])
    headers = [
        *((name, payload_hash if name.lower() == PAYLOAD_HASH else text) for name, text in without_signature(headers)),
        (b"X-Amz-Date", time.encode()),
        *([(b"X-Amz-Security-Token", keys.token.encode())] if keys.token else []),
    ]
    signed: dict[bytes, list[bytes]] = {}
    for name, value in sorted(headers, key=lambda one: one[0].lower()):
        if name.lower() in (b"host", b"content-type", b"content-md5") or name.lower().startswith(b"x-amz"):
            signed.setdefault(name.lower(), []).append(b" ".join(value.split()))
    path, _, query = target.partition(b"?")
    lines = b"".join(name + b":" + b",".join(values) + b"\n" for name, values in signed.items())
    names = b";".join(signed)
    canonical = b"\n".join((method, _canonical_path(path, scope), _canonical_query(query), lines, names, payload_hash))
    text = "\n".join((_ALGORITHM, time, f"{credential_scope}/aws4_request", hashlib.sha256(canonical).hexdigest()))
    signature = hmac.digest(key, text.encode(), "sha256").hex()
    fields = f"Credential={keys.access_key}/{credential_scope}/aws4_request, SignedHeaders={names.decode()}"
    return [*headers, (b"Authorization", f"{_ALGORITHM} {fields}, Signature={signature}".encode())]
