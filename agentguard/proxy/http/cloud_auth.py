"""The steps of the pipeline for a cloud's credentials: signing a request again, and answering for a Google token."""

import contextlib
import datetime
import hashlib
import json
import re
from collections.abc import AsyncIterator, Sequence
from urllib.parse import parse_qsl

from agentguard.credentials.cloud import sigv4
from agentguard.credentials.cloud.sigv4 import Signer, SigningKeys
from agentguard.credentials.injection import ForeignCredentialError, InjectedHeaders
from agentguard.credentials.secrets import Secret
from agentguard.policy.clouds import GOOGLE_TOKEN_SERVICE
from agentguard.policy.schema import Credential
from agentguard.policy.verdicts import Verdict
from agentguard.proxy import limits
from agentguard.proxy.context import ProxyContext
from agentguard.proxy.http.body import Body
from agentguard.proxy.http.messages import Client, Headers, RequestRejectedError, Response, header
from agentguard.proxy.http.request_validation import RequestHead

_PRESIGNED = frozenset({"x-amz-credential", "awsaccesskeyid"})
_EXPIRED = re.compile(rb"expiredtoken|unrecognizedclient|invalidclienttoken")


def signing_secret(head: RequestHead, known: Sequence[tuple[Secret, Credential]]) -> Secret | None:
    """Return the secret with whose placeholder a request is signed. Raises ForeignCredentialError."""
    if not (signing := [secret for secret, credential in known if credential.signs]):
        return None
    parameters = {name.lower() for name, _ in parse_qsl(head.request.query)}
    if parameters & _PRESIGNED and not any(credential.other_keys for _, credential in known):
        raise ForeignCredentialError("the presigned URL")
    signer = Signer.of(head.headers) if head.request.tls else None
    return next((secret for secret in signing if signer and secret.placeholder == signer.access_key), None)


def redactions(known: Sequence[tuple[Secret, Credential]]) -> dict[bytes, bytes]:
    """Return the session tokens to take out of an answer, in each form in which AWS may quote them."""
    every = (SigningKeys.parse(value) for secret, credential in known if credential.signs for value in secret.values)
    return {form: b"" for keys in every for form in keys.quoted_token()}


def is_expired(response: Response) -> bool:
    """Tell whether AWS has refused a session's credentials, for which it has no 401."""
    return response.status in (400, 403) and bool(_EXPIRED.search(header(response.headers, b"x-amzn-errortype")))


def _declared_hash(head: RequestHead, signer: Signer) -> bytes:
    """Return what an S3 request says of its body. S3 checks that itself, so the body can stream."""
    values = (value for name, value in head.headers if name.lower() == sigv4.PAYLOAD_HASH)
    return next(values, b"") if sigv4.is_s3(signer.scope) else b""


def _signature(
    proxy_context: ProxyContext, head: RequestHead, keyed: InjectedHeaders
) -> tuple[str, SigningKeys, Signer] | None:
    for secret, value in keyed.used.items():
        credential = proxy_context.policy.credentials.get(secret.name)
        if credential and credential.signs and (signer := Signer.of(head.headers)):
            return secret.name, SigningKeys.parse(value), signer
    return None


@contextlib.asynccontextmanager
async def ready_to_sign(
    proxy_context: ProxyContext, head: RequestHead, body: Body, keyed: InjectedHeaders
) -> AsyncIterator[None]:
    """Refuse a request that cannot be signed, and hold the body of one whose signature covers it."""
    async with contextlib.AsyncExitStack() as stack:
        if signature := _signature(proxy_context, head, keyed):
            name, keys, signer = signature
            if not keys.covers(signer.scope):
                fix = f"add {signer.scope} to credentials.{name}.source"
                verdict = Verdict("deny", f"{name} does not sign for {signer.scope}", fix)
                raise proxy_context.authorizer.refuse(head.request.target, verdict, str(head.request))
            if (declared := _declared_hash(head, signer)).startswith(b"STREAMING-AWS4"):
                raise RequestRejectedError(400, "chunks that are signed one by one cannot be signed again.")
            if not declared and not await body.gather(limits.REPLAY_BYTES):
                await stack.enter_async_context(proxy_context.large_signed_bodies)
                if not await body.gather(limits.SIGNED_BYTES):
                    raise RequestRejectedError(413, f"a body to sign is over the limit of {limits.SIGNED_BYTES} bytes.")
        yield


def signed(proxy_context: ProxyContext, head: RequestHead, body: Body, keyed: InjectedHeaders) -> Headers:
    """Return the request's headers, with the real signature if it had the placeholder's."""
    if not (signature := _signature(proxy_context, head, keyed)):
        return keyed.headers
    name, keys, signer = signature
    if not (payload_hash := _declared_hash(head, signer)):
        body.kept.seek(0)
        digest = hashlib.sha256()
        while data := body.kept.read(limits.READ_BYTES):
            digest.update(data)
        payload_hash = digest.hexdigest().encode()
    now = datetime.datetime.now(datetime.UTC)
    try:
        return sigv4.sign(head.method, head.path, keyed.headers, payload_hash, keys, signer.scope, now)
    except KeyError:
        raise RequestRejectedError(403, f"the signing keys of {name} have expired. The user must log in.") from None


def google_secrets(proxy_context: ProxyContext, head: RequestHead) -> list[Secret]:
    """Return the task's Google credentials if the request is to Google's token service."""
    if head.request.target.host != GOOGLE_TOKEN_SERVICE.host:
        return []
    credentials = proxy_context.policy.credentials
    return [one for name, one in proxy_context.settings.secrets.items() if credentials[name].is_google]


async def answer_for_token(
    proxy_context: ProxyContext, head: RequestHead, body: Body, client: Client, secrets: Sequence[Secret]
) -> None:
    """Answer a refresh with the placeholder. Nothing reaches the real service, which would give tokens to the task."""
    request = head.request
    if (head.method, request.path) == (b"POST", "/token") and await body.gather(limits.HEADER_BYTES):
        given = dict(parse_qsl(body.kept.read().decode("latin-1"))).get("refresh_token")
        if any(given == secret.placeholder for secret in secrets):
            token = {"access_token": given, "token_type": "Bearer", "expires_in": 3600}
            return await client.answer(b"application/json", json.dumps(token).encode())
    verdict = Verdict("deny", f"only the placeholder of {secrets[0].name} is refreshed there")
    raise proxy_context.authorizer.refuse(request.target, verdict, str(request))
