"""Secrets, and the placeholders that stand for them inside a sandbox."""

import asyncio
import math
import re
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from urllib.parse import unquote

from agentguard.credentials import sources
from agentguard.credentials.sources import SecretNotFoundError, Source
from agentguard.errors import AgentGuardError
from agentguard.policy.schema import Policy

# Some programs check the kind of key by its start, which is public.
_KNOWN_PREFIX = re.compile(r"sk-ant-[a-z]{3}[0-9]{2}-|sk-ant-|sk-proj-|sk-|github_pat_|gh[pousr]_|glpat-|AIza|")
_VALID = re.compile(r"[ -~]{1,16384}")
_INVALID = "has a line break or a character that no header can carry"
_MIN_RANDOM = 20
# A shorter key, such as the dummy that a local gateway takes, turns up in ordinary text by chance.
MIN_SEARCHED = 8
# What the manuals of local servers say to give as a key. These are words, which a reply may well have.
_DUMMIES = frozenset({"lm-studio", "lmstudio", "not-needed", "dummy-key", "dummy-api-key", "sk-no-key-required"})
_RENEW_SECONDS = 5  # between renewals: a task can provoke any number of 401s
_REMEMBERED = 8


def public_start(key: str) -> str:
    """Return a key's well-known prefix, such as `sk-ant-`, or an empty string."""
    known = _KNOWN_PREFIX.match(key)
    return known[0] if known else ""


def is_searched(value: str) -> bool:
    """Tell whether a secret can be told from ordinary text, and so is replaced wherever it turns up."""
    return len(value) >= MIN_SEARCHED and value not in _DUMMIES


class Secret:
    """One credential of one task."""

    def __init__(self, name: str, value: str, source: Source | None, placeholder: str | None) -> None:
        self.name = name
        self.source = source
        self.origin: str | None = None  # the source as the policy names it
        self.values = deque([value], _REMEMBERED)  # the last is current; a server may still echo the others
        self.encodings: dict[bytes, bytes] = {}  # the latest forms in which it was sent, and their replacements
        self.on_failure: Callable[[SecretNotFoundError | OSError], None] = lambda error: None  # of a later read
        self._read_at = time.monotonic()
        self._renewed_at = -math.inf
        self._reading = asyncio.Lock()
        start = public_start(value) + "agentguard"
        # As long as the secret, so that one can stand in for the other in a reply.
        length = max(len(value) - len(start), _MIN_RANDOM)
        special = placeholder or (source and source.placeholder(value))
        self.placeholder = special or start + secrets.token_hex(length)[:length]

    def __repr__(self) -> str:
        return f"<Secret {self.name}>"

    def value(self) -> str:
        """Return the value as it was last read."""
        return self.values[-1]

    def note_encoding(self, sent: bytes, stand_in: bytes) -> None:
        """Remember an encoded form in which the secret was sent, so that responses are redacted of it too."""
        others = [pair for pair in self.encodings.items() if pair[0] != sent]
        self.encodings = dict([*others[-_REMEMBERED:], (sent, stand_in)])

    @property
    def may_change(self) -> bool:
        return self.source is not None and self.source.lasts < math.inf

    async def fresh(self) -> str:
        """Return the value, read again if it is stale, so that a token renewed at its source needs no restart."""
        async with self._reading:
            if self.source and time.monotonic() - self._read_at >= self.source.lasts:
                await self._read(self.source.read)
        return self.value()

    async def replaces(self, refused: str) -> bool:
        """Try to renew a value that a server has refused, and tell whether there is now another."""
        async with self._reading:
            source = self.source
            if source and self.value() == refused and time.monotonic() - self._renewed_at >= _RENEW_SECONDS:
                await self._read(lambda: source.renew(refused))
                self._renewed_at = time.monotonic() if self.value() == refused else self._renewed_at
        return self.value() != refused

    async def _read(self, read: Callable[[], str]) -> None:
        """Read the source in a thread. If it fails, the last value stays in use."""
        try:
            if not _VALID.fullmatch(value := await asyncio.to_thread(read)):
                raise SecretNotFoundError(f"it now {_INVALID}", "Set it to the key alone")
            if value != self.value():
                self.values.append(value)
        except (SecretNotFoundError, OSError) as error:
            self.on_failure(error)
        self._read_at = time.monotonic()


def read(name: str, text: str, env: Mapping[str, str], placeholder: str | None, more: sources.Kinds | None) -> Secret:
    """Read a secret from one source. Raises SecretNotFoundError."""
    source = sources.find(text, env, more)
    if not _VALID.fullmatch(value := source.read()):
        place = f"the command of {name}" if text.startswith("command:") else text
        raise AgentGuardError(f"the secret in {place} {_INVALID}.", "Set it to the key alone.")
    secret = Secret(name, value, source, placeholder)
    secret.origin = text
    return secret


def gather(
    policy: Policy, env: Mapping[str, str], placeholders: Mapping[str, str], more: sources.Kinds | None = None
) -> tuple[dict[str, Secret], list[str]]:
    """Read the policy's secrets, and return those found and the notices. Raise if a required one is missing.

    A resumed task keeps its `placeholders`, which its agent has stored.
    """
    found, notices = {}, []
    for name, credential in policy.credentials.items():
        missing = []
        for text in credential.sources:
            try:
                found[name] = read(name, text, env, placeholders.get(name), more)
                break
            except SecretNotFoundError as error:
                missing.append(error)
        if name in found:
            if len(found[name].value()) < MIN_SEARCHED:
                notices.append(f"{name} is too short to tell from other text, so replies are not searched for it.")
        elif credential.required:
            raise AgentGuardError(
                f"no key for {', '.join(credential.hosts)}: {missing[0].why}.",
                f"{missing[0].fix}, and run again. The key stays outside the sandbox.",
            )
        elif missing and name not in policy.agent.keys:
            notices.append(f"The task has no {name}: {missing[0].why}.")
    return found, notices


def files(known: Iterable[Secret]) -> list[str]:
    """Return the files that hold these secrets, which no sandbox may see."""
    return [path for secret in known if secret.source for path in secret.source.files]


def redact(text: str, known: Iterable[Secret]) -> str:
    """Replace secrets in a text with their placeholders, also where they are percent-encoded."""
    for secret in known:
        if is_searched(value := secret.value()):
            text = text.replace(value, secret.placeholder)
            if value in unquote(text):
                text = secret.placeholder.join(re.split("".join(map(_spellings, value)), text))
    return text


def _spellings(character: str) -> str:
    escapes = "".join(f"%{byte:02x}" for byte in character.encode(errors="surrogateescape"))
    return f"(?:(?i:{escapes})|{re.escape(character)})"
