"""The pipeline's guards, for each version of HTTP on either side."""

import json

import pytest

from agentguard.proxy.authorizer import NullObserver

from support.proxy import KEY, Http2Server
from support.servers import API, BEARER, OTHER

# Each answers with the number of requests so far, whether it has got the secret, and the headers.
IN_NODE = f"""(request, response) => response.setHeader('echo', request.headers.authorization ?? '') || response.end(
    JSON.stringify([global.n = -~global.n, request.headers.authorization == 'Bearer {KEY}', request.headers]))"""
RULES = [
    {"host": API, "methods": ["DELETE"], "action": "deny"},
    {"host": API, "path": "/v1/asked/*", "action": "ask"},
]


def in_python(exchange):
    exchange.read()
    headers = {name.lower(): value for name, value in exchange.headers.items()}
    key = headers.get("authorization", "")
    exchange.reply(
        json.dumps([len(exchange.server.requests), key == f"Bearer {KEY}", headers]), headers=[("echo", key)]
    )


class Observer(NullObserver):
    def __init__(self):
        self.records, self.uses = [], []

    async def ask(self, question):
        return None if question.subject.endswith("/yes") else "the user said no"

    def record(self, target, verdict, request):
        self.records += [(request, verdict.action)] * bool(request)

    def used(self, credential, target, request):
        self.uses.append(request)


@pytest.mark.parametrize("server_speaks", ["1.1", "2"])
def test_rules_credentials_redaction_approvals_and_audit(proxy_to, serve, closing, certificates, curl, server_speaks):
    server = closing(Http2Server(certificates, IN_NODE)) if server_speaks == "2" else serve(in_python, certificates)
    observer = Observer()
    proxy = proxy_to(server.address, credential={"only": [f"{API}/v1/**"]}, rules=RULES, observer=observer)
    url = f"https://{API}/v1"
    refusals = {
        f"-X DELETE {url}/x": "network.rules has",
        f"-H 'X-HTTP-Method-Override: DELETE' {url}/x": "network.rules has",
        f"--path-as-is {url}/x/../%61sked/no": "the user said no",
        f"-H 'X_Api_Key: stranger-0123456789-0123456789' {url}/x": "has another key",
        f"{url}/x?key=stranger-0123456789-0123456789": "has another key",
        f"--path-as-is {url}/../account": "API_KEY is not for this request",
        f"-d 00000000 {url}/git-receive-pack/": "it looks like a push",
        f"-H 'Host: {OTHER}' {url}/x": "carries requests for that host alone",
    }
    said = proxy.sh("; ".join(f"{curl} {BEARER} {request}" for request in refusals)).splitlines()
    assert [why for why, line in zip(refusals.values(), said, strict=True) if why not in line] == [], said
    assert observer.uses == []

    more = f"""-H "Note: $API_KEY" -H 'X-Forwarded-Host: {OTHER}' -b session=stranger --compressed"""
    said = proxy.sh(f"{curl} -i --suppress-connect-headers {BEARER} {more} {url}/asked/yes")
    count, has_secret, headers = json.loads(said.rpartition("\r\n")[2])
    assert said.startswith(f"HTTP/{curl.rpartition('http')[2]} 200")
    assert (count, has_secret, KEY in said, f"echo: Bearer {proxy.placeholder}" in said) == (1, True, False, True)
    assert (headers["note"], headers["accept-encoding"]) == (proxy.placeholder, "identity")
    assert {"cookie", "x-forwarded-host"}.isdisjoint(headers)
    assert (observer.records[0], observer.records[-1]) == (
        (f"DELETE {url}/x", "deny"),
        (f"GET {url}/asked/yes", "allow"),
    )
    assert observer.uses == [f"GET {url}/asked/yes"]
