"""Stores the Claude Code subscription login that agentguard keeps for its tasks.

Anthropic reserves such a login for its own programs. So Claude Code alone signs in, refreshes and sends the token;
nothing here calls Anthropic or swaps a placeholder. A task is given the access token, never the refresh token, and
nothing is taken back from a task.
"""

import os
import time
from collections.abc import Mapping
from typing import Annotated

import msgspec

from agentguard import paths
from agentguard.credentials.sources import EnvSource, SecretNotFoundError, Source
from agentguard.util import atomic

COMMAND = "claude"
SIGN_IN = (COMMAND, "auth", "login", "--claudeai")
HOSTS = ("platform.claude.com", "api.anthropic.com")
QUIET = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
FILE = ".claude/.credentials.json"  # in a sandbox's HOME
MAX_BYTES = 1 << 16
FORMAT = 1
FIX = "Run `agentguard login claude`"

_EARLY_SECONDS = 3600

_Token = Annotated[str, msgspec.Meta(pattern=r"\A[!-~]{8,4096}\Z")]
_Word = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_:.-]{1,100}\Z")]


class Tokens(msgspec.Struct, frozen=True, rename="camel"):
    """The OAuth tokens in Claude Code's credentials file. Its other fields are not kept."""

    access_token: _Token
    refresh_token: _Token
    expires_at: Annotated[int, msgspec.Meta(ge=0, le=2**53)]  # in milliseconds
    scopes: Annotated[tuple[_Word, ...], msgspec.Meta(min_length=1, max_length=50)]
    subscription_type: _Word | None = None
    rate_limit_tier: _Word | None = None

    def __repr__(self) -> str:
        return "<Tokens>"


class _Written(msgspec.Struct):
    tokens: Tokens = msgspec.field(name="claudeAiOauth")


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class Login(_Versioned, frozen=True):
    """A stored login: the tokens, and when they were obtained."""

    tokens: Tokens
    obtained: float

    @property
    def expired(self) -> bool:
        return time.time() >= self.tokens.expires_at / 1000

    @property
    def due(self) -> bool:
        """Tell whether to refresh the token: an hour before it expires, or halfway if it is short-lived."""
        expiry = self.tokens.expires_at / 1000
        return time.time() >= expiry - min(_EARLY_SECONDS, (expiry - self.obtained) / 2)

    def renewal(self) -> dict[str, str]:
        """Return the variables with which signing in refreshes the token and opens no browser."""
        return {
            "CLAUDE_CODE_OAUTH_REFRESH_TOKEN": self.tokens.refresh_token,
            "CLAUDE_CODE_OAUTH_SCOPES": " ".join(self.tokens.scopes),
        }

    def home_files(self) -> dict[str, str]:
        """Return the files for a task's HOME: the credentials file without the refresh token."""
        tokens = msgspec.to_builtins(self.tokens) | {"refreshToken": None}
        return {FILE: msgspec.json.encode({"claudeAiOauth": tokens}).decode()}


def from_sandbox(content: bytes) -> Login | None:
    """Parse the credentials file that the login sandbox wrote. Return None if it is invalid or too large."""
    try:
        tokens = msgspec.json.decode(content, type=_Written).tokens if len(content) <= MAX_BYTES else None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return Login(FORMAT, tokens, time.time()) if tokens else None


class LoginStore:
    """The file in the data directory that holds the login."""

    def __init__(self, data_dir: str) -> None:
        self.folder = os.path.join(data_dir, "logins")
        self.path = os.path.join(self.folder, "claude.json")

    def load(self) -> Login:
        """Read the stored login. Raises SecretNotFoundError."""
        try:
            with open(self.path, "rb") as file:
                content = file.read(MAX_BYTES)
            if msgspec.json.decode(content, type=_Versioned).version > FORMAT:
                raise SecretNotFoundError(f"{self.path} is from a newer release", "Upgrade agentguard")
            return msgspec.json.decode(content, type=Login)
        except FileNotFoundError:
            raise SecretNotFoundError("it has no login of its own", FIX) from None
        except (OSError, msgspec.DecodeError, UnicodeError):
            raise SecretNotFoundError(f"{self.path} cannot be read", FIX) from None

    def save(self, login: Login) -> None:
        atomic.replace(self.path, msgspec.json.encode(login), durable=True)

    def remove(self) -> bool:
        try:
            os.unlink(self.path)
        except FileNotFoundError:
            return False
        return True


class ExposedToken(Source):
    """The access token that a task holds itself. The proxy reads it to tell it from a foreign one."""

    lasts = 0
    exposed = True

    def __init__(self, env: Mapping[str, str]) -> None:
        self._store = LoginStore(paths.data_dir(env))

    def read(self) -> str:
        return self._store.load().tokens.access_token


class ClaudePlaceholder(EnvSource):
    """A dummy Claude Code login for a replay, which reads no real one."""

    def home(self, placeholder: str) -> dict[str, str]:
        tokens = Tokens(placeholder, placeholder, 2**42, ("user:inference", "user:profile"))
        return Login(FORMAT, tokens, 0).home_files()
