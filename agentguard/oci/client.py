"""Asks a registry for one repository's manifests and blobs, and logs in when it is told to."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from urllib.parse import urlencode

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.oci import logins
from agentguard.oci.logins import RegistryLogin
from agentguard.oci.transport import RegistryResponse, TransferError, Transport, Url, is_this_machine
from agentguard.policy.image_reference import DOCKER_HUB, Reference
from agentguard.policy.schema import NetworkPolicy

_HUB_API = "registry-1.docker.io"
_SMALL_BYTES = 256 * 1024
_CHALLENGE = re.compile(r'([\w-]{1,64})(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')


class _Token(msgspec.Struct):
    token: str | None = None
    access_token: str | None = None


class _Problem(msgspec.Struct):
    message: str = ""


class _Problems(msgspec.Struct):
    errors: list[_Problem]


def challenges(headers: Iterable[str]) -> dict[str, dict[str, str]]:
    """Parse WWW-Authenticate headers (RFC 9110) into each scheme's parameters."""
    found: dict[str, dict[str, str]] = {}
    parameters: dict[str, str] = {}
    for name, quoted, plain in (match.groups() for match in _CHALLENGE.finditer(", ".join(headers))):
        if quoted is None and plain is None:
            parameters = found.setdefault(name.lower(), {})
        else:
            parameters[name.lower()] = plain or re.sub(r"\\(.)", r"\1", quoted or "")
    return found


class RegistryClient:
    """Reads one repository."""

    def __init__(self, reference: Reference, network: NetworkPolicy, env: Mapping[str, str]) -> None:
        self._reference, self._env = reference, env
        self._address = _HUB_API if reference.registry == DOCKER_HUB else reference.registry
        self._base = Url.parse(f"https://{self._address}/v2/")
        self._transport = Transport(self._base.target.host, network, env)
        self._authorization: dict[str, str] = {}
        self._login: RegistryLogin | None = None
        self._login_failure: AgentGuardError | None = None
        self._has_looked = False
        self._lock = asyncio.Lock()

    async def choose_scheme(self) -> None:
        """Use plain HTTP if the registry is on loopback and speaks it. A TLS server answers that with 400, or not."""
        if is_this_machine(self._base.target.host):
            plain = Url.parse(f"http://{self._address}/v2/")
            with contextlib.suppress(AgentGuardError):
                async with self._transport.request(plain, {}) as answer:
                    self._base = plain if answer.status != 400 and not answer.url.tls else self._base

    @contextlib.asynccontextmanager
    async def get(self, path: str, accept: str = "*/*") -> AsyncIterator[RegistryResponse]:
        """GET a path of the repository. Raise AgentGuardError for any status but 200."""
        url = self._base._replace(path=f"/v2/{self._reference.repository}/{path}")
        for may_log_in in (True, False):  # a token may also have run out since the last request
            sent = self._authorization
            async with self._transport.request(url, {"Accept": accept, **sent}) as answer:
                if answer.status == 200:
                    yield answer
                    return
                # Where a redirect has led elsewhere, that server does not get to ask for the login.
                if answer.status != 401 or answer.url.origin != url.origin or not may_log_in:
                    raise await self._failure(answer)
            async with self._lock:
                if self._authorization is sent:
                    await self._log_in(challenges(answer.headers("www-authenticate")))

    async def _log_in(self, offered: dict[str, dict[str, str]]) -> None:
        if not self._has_looked:
            self._has_looked = True
            try:
                self._login = await asyncio.to_thread(logins.find, self._reference, self._env)
            except AgentGuardError as failure:
                self._login_failure = failure  # a public image needs none
        if "bearer" in offered:
            self._authorization = {"Authorization": f"Bearer {await self._token(offered['bearer'])}"}
        elif "basic" in offered and self._login:
            self._authorization = {"Authorization": self._login.basic()}

    async def _token(self, challenge: dict[str, str]) -> str:
        realm, login = Url.parse(challenge.get("realm", "")), self._login
        fields = {key: challenge[key] for key in ("service",) if key in challenge}
        fields["scope"] = f"repository:{self._reference.repository}:pull"
        if login and login.identity_token:
            fields |= {"grant_type": "refresh_token", "refresh_token": login.identity_token, "client_id": "agentguard"}
            headers, body = {"Content-Type": "application/x-www-form-urlencoded"}, urlencode(fields).encode()
        else:
            realm = realm._replace(path=f"{realm.path}{'&' if '?' in realm.path else '?'}{urlencode(fields)}")
            headers, body = {"Authorization": login.basic()} if login else {}, b""
        async with self._transport.request(realm, headers, body) as answer:
            if answer.status != 200:
                raise await self._failure(answer)
            content = await answer.read(_SMALL_BYTES)
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            given = msgspec.json.decode(content, type=_Token)
            if re.fullmatch(r"[!-~]+", token := given.token or given.access_token or ""):
                return token
        raise AgentGuardError(f"{realm.authority} gave no token for {self._reference}.")

    async def _failure(self, answer: RegistryResponse) -> AgentGuardError:
        said, reference = "", self._reference
        with contextlib.suppress(AgentGuardError, msgspec.DecodeError, UnicodeError):
            problems = msgspec.json.decode(await answer.read(_SMALL_BYTES), type=_Problems).errors
            said = " ".join(" ".join(one.message for one in problems).split())
        secrets = [value.partition(" ")[2] for value in self._authorization.values()]
        secrets += [self._login.password, self._login.identity_token] if self._login else []
        said = f": {said[:200].rstrip('.')}" if said and not any(one in said for one in filter(None, secrets)) else ""
        where = answer.url.authority
        if answer.status in (401, 403):
            how = f"with the login from {self._login.origin}" if self._login else "without a login"
            return self._login_failure or AgentGuardError(
                f"{where} refuses {reference} {how}{said}.",
                f"Check the name, and log in: docker login {reference.registry} (or podman login)",
            )
        if answer.status == 404:
            return AgentGuardError(f"{where} does not have {reference}{said}.", "Check the name and the tag.")
        if answer.status == 429:
            return AgentGuardError(f"{where} limits how often you may pull{said}.", "Log in, or try again later.")
        kind = TransferError if answer.status >= 500 else AgentGuardError
        return kind(f"{where} answers with status {answer.status}{said}.", "Check that it is a registry; try again.")
