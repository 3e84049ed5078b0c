"""Secrets, and the placeholders that stand for them inside a sandbox."""

import base64
import binascii
import re
import secrets
from collections.abc import Iterable, Mapping

from agentguard import paths
from agentguard.errors import Failure
from agentguard.policy.schema import Policy

AUTHENTICATION_HEADERS = frozenset(
    {b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key", b"private-token", b"x-auth-token"}
)

# Some programs check the kind of key by its start, which is public.
_KNOWN_PREFIX = re.compile(r"sk-ant-[a-z]{3}[0-9]{2}-|sk-ant-|sk-proj-|sk-|github_pat_|gh[pousr]_|glpat-|AIza|")
_VALID = re.compile(r"[ -~]{1,16384}")
_MIN_RANDOM = 20
# A shorter key, such as the dummy that a local gateway takes, turns up in ordinary text by chance.
MIN_SEARCHED = 8


class Secret:
    """One credential of one task."""

    def __init__(self, name: str, value: str, file: str | None, placeholder: str | None) -> None:
        self.name = name
        self.file = file
        self._value = value
        known = _KNOWN_PREFIX.match(value)
        start = (known[0] if known else "") + "agentguard"
        # As long as the secret, so that one can stand in for the other in a reply.
        length = max(len(value) - len(start), _MIN_RANDOM)
        self.placeholder = placeholder or start + secrets.token_hex(length)[:length]

    def __repr__(self) -> str:
        return f"<Secret {self.name}>"

    def value(self) -> str:
        """A file is read each time, so a token that is renewed there needs no restart."""
        if self.file and _VALID.fullmatch(renewed := _read(self.file)):
            self._value = renewed
        return self._value


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(1 << 16).strip()
    except OSError:
        return ""


def gather(
    policy: Policy, env: Mapping[str, str], placeholders: Mapping[str, str]
) -> tuple[dict[str, Secret], list[str]]:
    """The secrets that are there to be had, and a notice for each that is not. A resumed task keeps
    its `placeholders`, which its agent has stored."""
    found, notices = {}, []
    for name, credential in policy.credentials.items():
        for source in credential.sources:
            kind, _, place = source.partition(":")
            file = paths.expand(place, env) if kind == "file" else None
            if value := (_read(file) if file else env.get(place, "").strip()):
                if not _VALID.fullmatch(value):
                    raise Failure(
                        f"the secret in {source} has a line break or a character that no header can carry.",
                        "Set it to the key alone.",
                    )
                found[name] = Secret(name, value, file, placeholders.get(name))
                if len(value) < MIN_SEARCHED:
                    notices.append(f"{name} is too short to tell from other text, so replies are not searched for it.")
                break
        else:
            kind, _, place = credential.sources[0].partition(":")
            missing = f"{place} is not set" if kind == "env" else f"{place} is missing or empty"
            if credential.required:
                how = f"export {place}=..." if kind == "env" else f"Put the key in {place}"
                raise Failure(
                    f"no key for {', '.join(credential.hosts)}: {missing}.",
                    f"{how}, and run again. The key stays outside the sandbox.",
                )
            if name not in policy.agent.keys:
                notices.append(f"The task has no {name}: {missing}.")
    return found, notices


def disguise(text: str, known: Iterable[Secret]) -> str:
    for secret in known:
        if len(value := secret.value()) >= MIN_SEARCHED:
            text = text.replace(value, secret.placeholder)
    return text


def swap(header: bytes, known: Iterable[Secret]) -> tuple[bytes, dict[bytes, bytes]]:
    """An authentication header with its placeholders made real, and how to undo that in a reply."""
    scheme, _, encoded = header.partition(b" ")
    try:
        text = base64.b64decode(encoded, validate=True) if scheme.lower() == b"basic" else None
    except binascii.Error:
        text = None
    swapped, undo = text or header, {}
    for secret in known:
        value, placeholder = secret.value().encode(), secret.placeholder.encode()
        swapped = swapped.replace(placeholder, value)
        undo[value] = placeholder
    if text and swapped != text:
        undo[base64.b64encode(swapped)] = encoded
        return scheme + b" " + base64.b64encode(swapped), undo
    return header if text else swapped, undo
