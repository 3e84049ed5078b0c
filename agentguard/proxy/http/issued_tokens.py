"""Remembers the cookies and tokens that a credential's host has issued to the task, so that they may go back to it."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator

from agentguard.policy.hosts import Target
from agentguard.policy.requests import RequestFacts
from agentguard.proxy import limits
from agentguard.proxy.http.messages import Client, End, Response, ResponseEvent, header
from agentguard.proxy.streams import Stream

# Other answers may quote what the task has stored there, such as a stranger's key.
_TOKEN_ENDPOINT = re.compile(r"(?i)(?:[a-z_-]*[_-])?(?:(?:access)?token|o?auth|authenticate|login|session)s?")
_JSON = (b"application/json", b"application/vnd.git-lfs+json")
_OF_A_FILE = (b"last-modified", b"content-disposition", b"content-range")
_LFS_ENDPOINT = "/objects/batch"
_TOKEN_FIELDS = ("access_token", "accessToken", "id_token", "token")


def _lfs_tokens(answer: object) -> Iterator[object]:
    """Yield the values of the headers that Git LFS's batch API tells a client to send."""
    match answer:
        case {"objects": list(objects)}:
            for actions in (one.get("actions") for one in objects if isinstance(one, dict)):
                for action in actions.values() if isinstance(actions, dict) else ():
                    match action:
                        case {"header": dict(headers)}:
                            yield from headers.values()


def _oauth_tokens(answer: object) -> Iterator[object]:
    return map(answer.get, _TOKEN_FIELDS) if isinstance(answer, dict) else iter(())


class IssuedTokens:
    """Digests of the latest values that hosts have issued to one task."""

    def __init__(self) -> None:
        self._digests: dict[tuple[Target, bytes], None] = {}

    def add(self, target: Target, value: bytes) -> None:
        key = (target, hashlib.sha256(value).digest())
        self._digests.pop(key, None)
        self._digests[key] = None
        if len(self._digests) > limits.ISSUED_VALUES:
            del self._digests[next(iter(self._digests))]

    def has(self, target: Target, value: bytes) -> bool:
        """Tell whether a target has issued a token, or a cookie, which is given as `cookie NAME=VALUE`."""
        return (target, hashlib.sha256(value).digest()) in self._digests

    def watch(self, request: RequestFacts, client: Client, *, has_own_key: bool) -> None:
        """Note what the response to a request issues. A token counts only in exchange for the task's own key."""
        tokens = None
        if has_own_key and request.path.endswith(_LFS_ENDPOINT) and request.methods == ("POST",):
            tokens = _lfs_tokens
        elif has_own_key and _TOKEN_ENDPOINT.fullmatch(request.path.rstrip("/").rpartition("/")[2][:100]):
            tokens = _oauth_tokens
        client.taps.append(_IssuedTap(functools.partial(self.add, request.target), tokens))


class _IssuedTap:
    def __init__(self, add: Callable[[bytes], None], tokens: Callable[[object], Iterator[object]] | None) -> None:
        self._add, self._tokens = add, tokens
        self._body = bytearray()

    def heard(self, event: bytes | End) -> None:
        pass

    def said(self, event: ResponseEvent) -> None:
        if isinstance(event, Response):
            for name, value in event.headers:
                if name.lower() == b"set-cookie":
                    self._add(b"cookie " + b"=".join(map(bytes.strip, value.partition(b";")[0].split(b"=", 1))))
            if self._tokens and event.status >= 200:
                is_json = header(event.headers, b"content-type").partition(b";")[0].strip() in _JSON
                is_file = any(header(event.headers, name) for name in _OF_A_FILE)
                self._tokens = self._tokens if is_json and not is_file and event.status < 300 else None
        elif self._tokens and isinstance(event, bytes):
            self._body += event
            self._tokens = self._tokens if len(self._body) <= limits.ISSUING_BYTES else None
        elif self._tokens:
            with contextlib.suppress(ValueError, RecursionError):
                for token in self._tokens(json.loads(self._body)):
                    if isinstance(token, str):
                        self._add(token.rpartition(" ")[2].encode())

    def upgraded(self, stream: Stream) -> Stream:
        return stream
