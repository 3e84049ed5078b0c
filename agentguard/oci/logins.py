"""Finds the user's login for a registry, where `docker login` and `podman login` keep it."""

import base64
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.policy.image_reference import DOCKER_HUB, Reference
from agentguard.util import timeouts
from agentguard.util.search_path import SearchPath

_HUB_KEY = "https://index.docker.io/v1/"
_HUB_TOKEN_KEYS = (f"{_HUB_KEY}access-token", f"{_HUB_KEY}refresh-token")  # Docker's own, after a login by browser
_HUB_NAMES = ("index.docker.io", "registry-1.docker.io")
_HELPER_SECONDS = timeouts.scaled(120)  # it may ask for a passphrase
_NOT_FOUND = "credentials not found"
_IS_TOKEN = "<token>"  # a helper's user name for an identity token


class RegistryLogin(NamedTuple):
    """A user's name and password, or else an identity token, which a token server takes as a refresh token."""

    origin: str  # the file or the helper that had it
    user: str = ""
    password: str = ""
    identity_token: str = ""

    def basic(self) -> str:
        return "Basic " + base64.b64encode(os.fsencode(f"{self.user}:{self.password}")).decode()

    def __repr__(self) -> str:
        return f"the login from {self.origin}"


class _AuthEntry(msgspec.Struct):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _AuthFile(msgspec.Struct, rename="camel"):
    auths: dict[str, _AuthEntry] | None = None
    creds_store: str | None = None
    cred_helpers: dict[str, str] | None = None


class _HelperAnswer(msgspec.Struct, rename="pascal"):
    username: str
    secret: str


def find(reference: Reference, env: Mapping[str, str]) -> RegistryLogin | None:
    """Return the first login for this repository that a file has, or the credential helper that a file names."""
    for path in _files(env):
        if not (file := _read(path)):
            continue
        helpers = {_normalized(key): name for key, name in (file.cred_helpers or {}).items()}
        helper = helpers.get(reference.registry, file.creds_store)
        if login := (helper and _ask(helper, reference.registry, path, env)) or _stored(file, reference, path):
            return login
    return None


def _files(env: Mapping[str, str]) -> Iterator[str]:
    """Yield the files in the order of containers-auth.json(5)."""
    if named := env.get("REGISTRY_AUTH_FILE"):
        yield named
    if runtime := env.get("XDG_RUNTIME_DIR"):
        yield f"{runtime}/containers/auth.json"
    yield f"{paths.xdg(env, 'XDG_CONFIG_HOME', '.config')}/containers/auth.json"
    yield f"{env.get('DOCKER_CONFIG') or f'{paths.home(env)}/.docker'}/config.json"


def _read(path: str) -> _AuthFile | None:
    try:
        with open(path, "rb") as file:
            content = file.read().removeprefix(b"\xef\xbb\xbf")
        return msgspec.json.decode(content, type=_AuthFile) if content.strip() else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, msgspec.DecodeError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise AgentGuardError(f"cannot read the logins in {path}: {why}.", "Correct or delete that file.") from None


def _normalized(key: str) -> str:
    """Return a key as REGISTRY[/NAMESPACE]. Of a URL, which Docker writes, only the host counts."""
    host, slash, namespace = (key.partition("://")[2].partition("/")[0] if "://" in key else key).partition("/")
    return (DOCKER_HUB if host in _HUB_NAMES else host.lower()) + (slash + namespace).rstrip("/")


def _stored(file: _AuthFile, reference: Reference, path: str) -> RegistryLogin | None:
    auths = file.auths or {}
    keys = (key for key in auths if key not in _HUB_TOKEN_KEYS and auths[key] != _AuthEntry())
    entries = {_normalized(key): auths[key] for key in sorted(keys, key=len, reverse=True)}  # a name overrules a URL
    name = f"{reference.registry}/{reference.repository}"
    if not (key := max((one for one in entries if paths.is_within(name, one) and one), key=len, default=None)):
        return None
    entry = entries[key]
    try:
        user, _, password = os.fsdecode(base64.b64decode(entry.auth)).partition(":")
    except ValueError:
        raise AgentGuardError(f"the login for {key} in {path} is not base64.", "Log in again.") from None
    return RegistryLogin(path, user or entry.username, password or entry.password, entry.identitytoken)


def _ask(helper: str, registry: str, path: str, env: Mapping[str, str]) -> RegistryLogin | None:
    name, search = f"docker-credential-{helper}", SearchPath(env, os.getcwd())
    if not re.fullmatch(r"[\w.-]+", helper) or not (program := search.which(name)):
        raise AgentGuardError(f"{path} names {name}, which is not on PATH.", "Install it, or correct that file.")
    try:
        done = subprocess.run(
            [program, "get"],
            input=(_HUB_KEY if registry == DOCKER_HUB else registry).encode(),
            env=search.environment(),
            cwd="/",
            capture_output=True,
            timeout=_HELPER_SECONDS,
        )
        if not done.returncode:
            answer = msgspec.json.decode(done.stdout, type=_HelperAnswer)
            if answer.username == _IS_TOKEN:
                return RegistryLogin(name, identity_token=answer.secret)
            return RegistryLogin(name, answer.username, answer.secret) if answer.secret else None
        # A helper writes its errors to stdout, and its secret only when it succeeds.
        why = " ".join((done.stderr + done.stdout).decode(errors="replace").split())[:200]
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        why = "its answer is no login" if isinstance(error, msgspec.DecodeError) else str(error)
    if _NOT_FOUND in why:
        return None
    raise AgentGuardError(f"{name} failed: {why.rstrip('.')}.", f"Log in again: docker login {registry}")
