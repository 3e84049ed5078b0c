"""Reads and refreshes the user's Codex login, which stays in their auth.json.

A task gets placeholders of the same shape. A refresh token can be used once. So only the host uses it, under a lock,
and writes the next one back where the user's own Codex looks before it refreshes.
"""

import base64
import contextlib
import datetime
import errno
import fcntl
import json
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import msgspec

from agentguard import paths
from agentguard.credentials.sources import SecretNotFoundError, Source
from agentguard.policy.hosts import Target

ISSUER = Target("auth.openai.com", 443)
_CLIENT_ID = "app_EMoamEEZ73f0CkXaXp7hrann"  # public: the login was issued to it
_ACCOUNT_CLAIM = "https://api.openai.com/auth"
# Codex refreshes minutes before a token expires. Waiting longer than it does keeps the two from racing.
_MARGIN_SECONDS = 30
_PAUSE_SECONDS = 60  # between refreshes for a 401, of which a task can provoke any number, and after a failure
_RIVAL_SECONDS = 2  # for a Codex that has just spent the token to write the next
_NEVER = 4102444800  # the year 2100
_MAX_BYTES = 1 << 18
_SIGN_IN = "Run `codex login`"

Post = Callable[[Target, str, bytes], tuple[int, bytes]]  # raises OSError


class _Tokens(msgspec.Struct):
    id_token: str
    access_token: str
    refresh_token: str
    account_id: str | None = None


class _Auth(msgspec.Struct):
    key: str | None = msgspec.field(default=None, name="OPENAI_API_KEY")
    auth_mode: str | None = None
    tokens: _Tokens | None = None
    last_refresh: datetime.datetime | None = None


class _Answer(msgspec.Struct, omit_defaults=True):
    id_token: str | None = None
    access_token: str | None = None
    refresh_token: str | None = None


def _claims(token: str) -> dict[str, Any]:
    with contextlib.suppress(IndexError, ValueError):
        return msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="), type=dict[str, Any])
    return {}


def _stand_in(claims: Mapping[str, object]) -> str:
    """Build an unsigned JWT with these claims that expires in 2100."""
    parts = (b'{"alg":"none","kid":"agentguard"}', json.dumps({**claims, "exp": _NEVER}).encode(), os.urandom(24))
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


def _seconds_left(token: str) -> float:
    expiry = _claims(token).get("exp")
    return (expiry if isinstance(expiry, int | float) else _NEVER) - time.time()


class _File(Source):
    lasts = 0

    def __init__(self, env: Mapping[str, str]) -> None:
        folder = paths.expand(env.get("CODEX_HOME", ""), env)
        self.files = (os.path.join(folder if os.path.isabs(folder) else f"{paths.home(env)}/.codex", "auth.json"),)

    def _load(self) -> tuple[_Auth, dict[str, Any]]:
        """Read auth.json, as known fields and whole. Retry if malformed, since Codex writes it in place."""
        for _ in range(5):
            try:
                with open(self.files[0], "rb") as file:
                    content = file.read(_MAX_BYTES)
                return msgspec.json.decode(content, type=_Auth), msgspec.json.decode(content)
            except OSError:
                raise SecretNotFoundError(f"there is no login in {self.files[0]}", _SIGN_IN) from None
            except (msgspec.DecodeError, UnicodeError):
                time.sleep(0.05)
        raise SecretNotFoundError(f"{self.files[0]} is damaged", _SIGN_IN)


class StoredKey(_File):
    """The API key that `codex login --with-api-key` has stored."""

    def read(self) -> str:
        auth, _ = self._load()
        if not auth.key or auth.auth_mode not in (None, "apikey"):
            raise SecretNotFoundError(f"there is no key in {self.files[0]}", "Run `codex login --with-api-key`")
        return auth.key


class Subscription(_File):
    """The access token of a ChatGPT login, refreshed when it expires or is refused."""

    def __init__(self, env: Mapping[str, str], post: Post | None) -> None:
        """Use the login in auth.json. Without `post` it is never refreshed."""
        super().__init__(env)
        self._post = post
        self._first: _Tokens | None = None
        self._failure: tuple[float, SecretNotFoundError] | None = None

    def _current(self) -> tuple[_Tokens, datetime.datetime | None]:
        auth, _ = self._load()
        if not auth.tokens or not auth.tokens.access_token or auth.auth_mode not in (None, "chatgpt"):
            raise SecretNotFoundError(f"there is no ChatGPT login in {self.files[0]}", _SIGN_IN)
        self._first = self._first or auth.tokens
        if auth.tokens.account_id != self._first.account_id:
            raise SecretNotFoundError("Codex has been signed in to another account", "Start a new task")
        return auth.tokens, auth.last_refresh

    def read(self) -> str:
        token = self._current()[0].access_token
        if _seconds_left(token) > _MARGIN_SECONDS:
            return token
        return self._replace(token)

    def renew(self, refused: str) -> str:
        tokens, refreshed = self._current()
        recent = refreshed and abs(time.time() - refreshed.timestamp()) < _PAUSE_SECONDS
        return tokens.access_token if recent else self._replace(refused)

    def placeholder(self, value: str) -> str:
        return _stand_in(self._account())

    def _account(self) -> dict[str, object]:
        """Return the claims that Codex reads. They name the account, and grant no access."""
        assert self._first is not None
        claims = _claims(self._first.id_token)
        account = claims.get(_ACCOUNT_CLAIM)
        wanted = ("chatgpt_plan_type", "chatgpt_account_id", "chatgpt_user_id", "chatgpt_account_is_fedramp")
        known = {name: account[name] for name in wanted if name in account} if isinstance(account, dict) else {}
        return {"email": claims.get("email"), _ACCOUNT_CLAIM: known}

    def home(self, placeholder: str) -> dict[str, str]:
        assert self._first is not None
        refresh = f"agentguard{secrets.token_hex(16)}"
        tokens = _Tokens(_stand_in(self._account()), placeholder, refresh, self._first.account_id)
        auth = _Auth(None, "chatgpt", tokens, datetime.datetime.now(datetime.UTC))
        return {".codex/auth.json": msgspec.json.encode(auth).decode()}

    def _replace(self, stale: str) -> str:
        if not self._post:
            return self._current()[0].access_token
        path = os.path.realpath(self.files[0])
        try:
            with _locked(os.path.dirname(path)):
                tokens, _ = self._current()
                if tokens.access_token != stale:
                    return tokens.access_token
                if self._failure and time.monotonic() - self._failure[0] < _PAUSE_SECONDS:
                    raise self._failure[1]
                # Room for the next token is made sure of before this one is spent.
                with _spare(path) as spare:
                    if answer := self._spend(tokens, self._post):
                        self._write_back(tokens, answer, spare, path)
                return self._current()[0].access_token
        except OSError as error:
            raise SecretNotFoundError(
                f"{path} cannot be updated ({error.strerror})", "Make it and its folder writable"
            ) from None

    def _spend(self, tokens: _Tokens, post: Post) -> _Answer | None:
        """Exchange the refresh token for new tokens. Return None if the user's own Codex did so first."""
        body = {"client_id": _CLIENT_ID, "grant_type": "refresh_token", "refresh_token": tokens.refresh_token}
        failure = SecretNotFoundError(
            f"the ChatGPT login has expired, and {ISSUER.host} gave no new one", "Check the network"
        )
        with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeError):
            status, content = post(ISSUER, "/oauth/token", json.dumps(body).encode())
            if status == 200 and (answer := msgspec.json.decode(content, type=_Answer)) != _Answer():
                return answer
            if status in (400, 401):
                failure = SecretNotFoundError("the ChatGPT login has expired or was revoked", _SIGN_IN)
                for _ in range(_RIVAL_SECONDS * 10):
                    if self._current()[0].refresh_token != tokens.refresh_token:
                        return None
                    time.sleep(0.1)
            elif status == 403:
                failure = SecretNotFoundError(
                    f"the ChatGPT login has expired, and {ISSUER.host} or its firewall refused to renew it (403)",
                    "Run codex once outside agentguard, which renews it",
                )
        self._failure = time.monotonic(), failure
        raise failure

    def _write_back(self, spent: _Tokens, answer: _Answer, spare: IO[bytes], path: str) -> None:
        auth, document = self._load()
        if not auth.tokens or auth.tokens.refresh_token != spent.refresh_token:
            return  # the user has signed in afresh meanwhile, and that stands
        document["tokens"] |= msgspec.to_builtins(answer)
        document["last_refresh"] = datetime.datetime.now(datetime.UTC)
        content = msgspec.json.format(msgspec.json.encode(document))
        _fill(spare, content)
        try:
            os.replace(spare.name, path)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            with open(path, "r+b") as mounted:  # as in a container that is given this one file
                _fill(mounted, content)


def _fill(file: IO[bytes], content: bytes) -> None:
    file.write(content)
    file.truncate()
    file.flush()
    os.fsync(file.fileno())


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Lock a folder against every task of every daemon. The file cannot be the lock, since it is replaced."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


@contextlib.contextmanager
def _spare(path: str) -> Iterator[IO[bytes]]:
    """Yield a preallocated temporary file beside `path`."""
    with tempfile.NamedTemporaryFile(dir=os.path.dirname(path), prefix=".auth.", delete=False) as file:
        try:
            os.posix_fallocate(file.fileno(), 0, 2 * os.path.getsize(path) + 8192)
            yield file
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file.name)


class CodexPlaceholder(Subscription):
    """A dummy Codex login for a replay, which reads no real one."""

    def __init__(self, env: Mapping[str, str]) -> None:
        super().__init__(env, None)
        self._first = _Tokens("", "", "", "agentguard-replay")
