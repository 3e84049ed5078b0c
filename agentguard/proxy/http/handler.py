"""The pipeline that every request passes, in either version of HTTP.

In order: the host's authorization, recording or replay, the credentials' checks, the rules and their approvals, the
check of a push, the context's middleware, the credentials' injection, and the exchange with its redaction.
"""

import asyncio
import functools
from collections.abc import Callable, Collection

from agentguard.credentials import injection
from agentguard.credentials.cloud import sigv4
from agentguard.credentials.injection import InjectedHeaders
from agentguard.credentials.redaction import ResponseRedactor
from agentguard.credentials.secrets import Secret
from agentguard.policy import requests
from agentguard.policy.hosts import HostPattern, Target
from agentguard.policy.schema import Credential
from agentguard.policy.verdicts import Verdict
from agentguard.proxy import dial, git_push, limits
from agentguard.proxy.authorizer import ConnectionRefusal
from agentguard.proxy.context import Forward, Middleware, ProxyContext
from agentguard.proxy.http import cloud_auth, forward
from agentguard.proxy.http.body import Body
from agentguard.proxy.http.messages import Client, Request, Response, UpstreamError, header
from agentguard.proxy.http.pool import ConnectionPool, Lease, Origin
from agentguard.proxy.http.request_validation import RequestHead


class _SendAgainError(Exception):
    """The server has not acted on a request, or has refused its secret and there is a newer one."""


def admits_later(proxy_context: ProxyContext, target: Target) -> bool:
    """Tell whether a host's authorization waits for the request, which `network.quiet_requests` may deny unasked."""
    hosts = (HostPattern.parse(place.partition("/")[0]) for place in proxy_context.policy.network.quiet_requests)
    return any(host.matches(target, (443,)) for host in hosts) and proxy_context.rules.connection(target).unknown


class HttpHandler:
    """Handles the requests of one client connection, several at once over HTTP/2."""

    def __init__(self, proxy_context: ProxyContext, pushes: git_push.Pushes) -> None:
        self._context = proxy_context
        self._pushes = pushes
        self._pool = ConnectionPool(proxy_context.connect)
        self._admitted: dict[Target, bool] = {}  # the last host, and whether it took a person's yes

    def admitted(self, target: Target, *, by_person: bool) -> None:
        """Note that a target is already authorized, and whether that needed the user's approval."""
        self._admitted = {target: by_person}

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def answer(self, head: RequestHead, client: Client) -> None:
        """Authorize one request, and forward, record or replay it."""
        proxy_context, target = self._context, head.request.target
        self._look_for_placeholders(head)
        if target not in self._admitted:
            if admits_later(proxy_context, target) and injection.is_for(
                proxy_context.policy.network.quiet_requests, head.request
            ):
                verdict = Verdict("deny", "network.quiet_requests names it", f"run with --allow {target.host}", True)
                raise proxy_context.authorizer.refuse(target, verdict, str(head.request))
            self.admitted(target, by_person=await proxy_context.authorizer.connection(target, client))
        body = Body(client)
        if google := cloud_auth.google_secrets(proxy_context, head):
            return await cloud_auth.answer_for_token(proxy_context, head, body, client, google)
        if not proxy_context.record_replay:
            return await self._pass_on(head, body, client)
        if proxy_context.record_replay.offline and proxy_context.intercepts(target):
            await self._decide(head, body, client)
        pass_on = functools.partial(self._pass_on, body=body, client=client)
        return await proxy_context.record_replay.answer(head, body, client, pass_on)

    async def _pass_on(self, head: RequestHead, body: Body, client: Client) -> None:
        proxy_context, target = self._context, head.request.target
        head = head.unambiguous() if (opened := proxy_context.intercepts(target)) else head
        keyed = await self._keyed(head)  # first, so that nobody is asked about what is refused anyway
        if opened:
            await self._decide(head, body, client)
        if proxy_context.rules.credentials_for(target):
            proxy_context.issued.watch(head.request, client, has_own_key=bool(keyed.used))

        async def last(changed: RequestHead, body: Body, client: Client) -> None:
            final = keyed if changed is head else await self._keyed(changed)
            async with cloud_auth.ready_to_sign(proxy_context, changed, body, final):
                await self._forward(changed, body, client, final)

        send: Forward = last
        for middleware in reversed(proxy_context.middleware):
            send = functools.partial(_through, middleware, send)
        if git_push.is_push(head):
            async with self._pushes.judged(head, body, client) as may_pass:
                if may_pass:
                    await send(head, body, client)
        else:
            body.limit = limits.REPLAY_BYTES if any(secret.may_change for secret in keyed.used) else limits.READ_BYTES
            await send(head, body, client)

    def _look_for_placeholders(self, head: RequestHead) -> None:
        """Report placeholders that are sent to the wrong host.

        The body is not searched, since what an agent tells its model may well quote its environment.
        """
        target = head.request.target
        own = {secret for secret, _ in self._context.credentials(target, tls=head.request.tls)}
        if others := [secret for secret in self._context.settings.secrets.values() if secret not in own]:
            text = b"\n".join((head.path, *(injection.basic(value) or value for _, value in head.headers)))
            for secret in others:
                if secret.placeholder.encode() in text:
                    self._context.observer.alert_wrong_host(secret.name, target)

    async def _decide(self, head: RequestHead, body: Body, client: Client) -> None:
        proxy_context, request = self._context, head.request
        target, rules = request.target, proxy_context.rules
        is_json = header(head.headers, b"content-type").partition(b";")[0].strip() == b"application/json"
        if rules.reads_bodies(target) and is_json and not request.query and await body.gather(limits.REPLAY_BYTES):
            request = request._replace(is_graphql_query=requests.is_graphql_query(body.kept.read()))
        verdict = rules.request(request._replace(has_body=head.has_body))
        if verdict.unknown and self._admitted[target]:
            verdict = Verdict("allow", "the user has allowed this connection")
        await proxy_context.authorizer.settle(target, verdict, client, str(request))
        if proxy_context.settings.indexes and target in rules.indexes:
            proxy_context.settings.indexes.saw(target, request.path)

    async def _keyed(self, head: RequestHead) -> InjectedHeaders:
        """Return the headers with credentials injected. Refuse a foreign key, and a use outside `only`."""
        request = head.request
        if not (known := self._context.credentials(request.target, tls=request.tls)):
            self._check_exposed(head, own=(), has_other_key=False)
            return InjectedHeaders(head.headers, {}, {})
        try:
            signing = cloud_auth.signing_secret(head, known)
            headers = sigv4.without_signature(head.headers) if signing else head.headers
            sends = request.tls or self._context.sends_in_plain(request.target)
            keyed = await injection.inject_credentials(
                headers, request.query, known, tls=sends, issued=self._issued(request, known)
            )
        except injection.ForeignCredentialError as where:
            name = next((secret.name for secret, _ in known if secret.name in self._context.policy.credentials), "")
            fix = f"set credentials.{name}.other_keys = true" if name else ""
            verdict = Verdict("deny", f"{where} has another key than this task's own", fix)
            raise self._context.authorizer.refuse(request.target, verdict, str(request)) from None
        if signing:
            keyed.used[signing] = await signing.fresh()
        keyed.undo.update(cloud_auth.redactions(known))
        for secret, credential in known:
            if secret in keyed.used and not injection.is_for(credential.only, request):
                raise self._not_for(secret.name, request)
        self._check_exposed(head, own=[secret for secret, _ in known], has_other_key=bool(keyed.used))
        return keyed

    def _issued(
        self, request: requests.RequestFacts, known: Collection[tuple[Secret, Credential]]
    ) -> Callable[[bytes], bool]:
        """Return the test for what the host has issued. That stands for the credential, so `only` limits it too."""
        return lambda value: (
            request.tls
            and self._context.issued.has(request.target, value)
            and all(one.issued_keys and injection.is_for(one.only, request) for _, one in known)
        )

    def _check_exposed(self, head: RequestHead, *, own: Collection[Secret], has_other_key: bool) -> None:
        """Enforce `only` for a secret that is exposed to the task, on each host that would accept it.

        The task could put it anywhere in a request, so at the secret's own hosts every request counts as carrying it.
        """
        request = head.request
        for secret in self._context.settings.secrets.values():
            if injection.is_exposed(secret):
                credential = self._context.policy.credentials[secret.name]
                accepted = secret in own or credential.guards(request.target.host)
                carried = accepted and injection.carries(secret, head.path, head.headers)
                counts = carried or (secret in own and not has_other_key)
                if counts and not injection.is_for(credential.only, request):
                    raise self._not_for(secret.name, request)

    def _not_for(self, credential: str, request: requests.RequestFacts) -> ConnectionRefusal:
        verdict = Verdict("deny", f"{credential} is not for this request", f"add it to credentials.{credential}.only")
        return self._context.authorizer.refuse(request.target, verdict, str(request))

    async def _forward(self, head: RequestHead, body: Body, client: Client, keyed: InjectedHeaders) -> None:
        try:
            await self._exchange(head, body, client, keyed, may_repeat=True)
        except _SendAgainError:
            if (job := asyncio.current_task()) and job.cancelling():  # a task group lets an error hide that
                raise ConnectionResetError from None
            await self._exchange(head, body, client, keyed, may_repeat=False)

    async def _exchange(
        self, head: RequestHead, body: Body, client: Client, keyed: InjectedHeaders, *, may_repeat: bool
    ) -> None:
        upgrades = bool(header(head.headers, b"upgrade"))
        lease = await self._pool.acquire(Origin(head.request.target, head.request.tls, upgrades))
        try:
            if keyed.may_change:  # while a person was asked, or since the server refused it
                keyed = await self._keyed(head)
            request = await lease.connection.addressed(await self._outgoing(head, body, keyed))
            # An upstream proxy's own error pages may quote the request that it was sent.
            passwords = (value for name, value in request.headers if name.lower().startswith(b"proxy-"))
            undo = keyed.undo | {value.partition(b" ")[2]: b"" for value in passwords}
            check = functools.partial(_check, lease, keyed, body if may_repeat else None)
            await forward.exchange(client, lease.server, request, body, ResponseRedactor(undo), check)
        except UpstreamError as error:
            harmless = error.unprocessed or (lease.reused and head.method in (b"GET", b"HEAD"))
            if may_repeat and harmless and body.is_kept and not client.answered:
                raise _SendAgainError from None
            if lease.reused and not client.answered:
                # The server had closed it, as it may. So do we, and the client tries again as it would outside.
                raise ConnectionResetError from None
            raise
        finally:
            await self._pool.release(lease)

    async def _outgoing(self, head: RequestHead, body: Body, keyed: InjectedHeaders) -> Request:
        """Return the request as its server is to get it. Nothing changes it after this, so a signature belongs here."""
        for secret in keyed.used:
            self._context.observer.used(secret.name, head.request.target, str(head.request))
        head = head._replace(path=keyed.in_path(head.path))
        return Request(head.method, head.path, cloud_auth.signed(self._context, head, body, keyed))


async def _through(middleware: Middleware, following: Forward, head: RequestHead, body: Body, client: Client) -> None:
    await middleware(head, body, client, following)


async def _check(lease: Lease, keyed: InjectedHeaders, body: Body | None, response: Response) -> None:
    if response.status == 407 and (via := lease.connection.via):
        raise dial.refused_by(via, lease.connection.origin.target, response.status)
    if (response.status == 401 or cloud_auth.is_expired(response)) and body:
        renewed = [await secret.replaces(value) for secret, value in keyed.used.items()]
        if any(renewed) and body.is_kept:
            raise _SendAgainError
