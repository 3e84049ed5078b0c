"""Keeps the caller's environment for later daemons, which need it to read a task's secrets again.

It may hold secrets that are not the task's, so it is on no disk and in no runner's reach: the runner keeps it
encrypted, and the key is in the task's directory, which the runner cannot read.
"""

import json

import msgspec
from cryptography.fernet import Fernet, InvalidToken


class CallerContext(msgspec.Struct):
    """The environment that started a run, and the source of each of its secrets as the policy names it."""

    env: dict[str, str]
    sources: dict[str, str]


def seal(context: CallerContext) -> tuple[str, str]:
    """Return a new key, and the context encrypted with it."""
    key = Fernet.generate_key()
    return key.decode(), Fernet(key).encrypt(json.dumps(msgspec.to_builtins(context)).encode()).decode()


def unseal(key: str, sealed: str) -> CallerContext:
    """Decrypt a context. Raise ValueError if it is not what `seal` returned with that key."""
    try:
        return msgspec.convert(json.loads(Fernet(key).decrypt(sealed)), CallerContext)
    except InvalidToken:
        raise ValueError("the runner has not returned what it was given") from None
