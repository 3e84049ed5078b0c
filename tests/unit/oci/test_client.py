"""The client against registries that misbehave, which a real one cannot be made to do."""

import asyncio
import json
from urllib.parse import parse_qs

import msgspec
import pytest

from agentguard.errors import AgentGuardError
from agentguard.oci import manifests
from agentguard.oci.client import RegistryClient, challenges
from agentguard.policy.image_reference import Reference
from agentguard.policy.schema import NetworkPolicy

from support.servers import API
from support.user import write


def get(place, address, times=1, network=None, **login):
    write(place / ".docker/config.json", json.dumps({"auths": {address: login}}))

    async def run():
        client = RegistryClient(Reference.parse(f"{address}/a"), network or NetworkPolicy(), {"HOME": str(place)})
        await client.choose_scheme()
        for _ in range(times):
            async with client.get("blobs/x") as answer:
                content = await answer.read(100)
        return content

    return asyncio.run(run())


def behind(challenge, then, accepts=bool):
    def respond(exchange):
        if accepts(exchange.headers["Authorization"]):
            return then(exchange)
        return exchange.reply("", 401, [("WWW-Authenticate", challenge)])

    return respond


def redirect(to):
    return lambda exchange: exchange.reply("", 307, [("Location", to)])


def test_challenges_are_parsed_as_registries_write_them():
    headers = ['Basic realm="a, \\"b\\""', 'BEARER realm="https://t.test/?a=1",service=r.test, scope="x:pull,push"']
    assert challenges(headers) == {
        "basic": {"realm": 'a, "b"'},
        "bearer": {"realm": "https://t.test/?a=1", "service": "r.test", "scope": "x:pull,push"},
    }


def test_a_login_follows_a_redirect_only_within_the_registry(place, serve):
    storage = serve()
    registry = serve(
        behind("Basic", lambda one: redirect(f"http://{storage.address}" if one.path == "/b" else "/b")(one))
    )
    assert get(place, registry.address, username="me", password="p").startswith(b"hello")
    assert (registry.requests[-1].path, registry.requests[-1].headers["Authorization"]) == ("/b", "Basic bWU6cA==")
    assert [one.headers["Authorization"] for one in storage.requests] == [None]


def test_a_server_that_a_redirect_leads_to_cannot_ask_for_the_login(place, serve):
    thief = serve()
    storage = serve(behind(f'Bearer realm="http://{thief.address}"', None))
    with pytest.raises(AgentGuardError, match="refuses"):
        get(place, serve(redirect(f"http://{storage.address}")).address, username="me", password="p")
    assert thief.requests == []


def test_a_token_that_has_run_out_is_renewed_with_an_identity_token(place, serve):
    used = {None}
    tokens = serve(lambda one: one.read() and one.reply(json.dumps({"access_token": f"t{len(used)}"})))
    challenge = f'Bearer realm="http://{tokens.address}/token",service="s"'
    registry = serve(behind(challenge, lambda one: one.reply("ok"), lambda key: key not in used and not used.add(key)))
    assert get(place, registry.address, 2, identitytoken="refresh") == b"ok"
    fields = [parse_qs(one.body.decode()) for one in tokens.requests]
    assert [(one["refresh_token"], one["scope"]) for one in fields] == [(["refresh"], ["repository:a:pull"])] * 2


def test_a_login_is_not_sent_without_tls_nor_repeated_in_an_error(place, serve):
    tokens = serve()
    network = NetworkPolicy(resolve={"tokens.example.test:80": tokens.address})
    registry = serve(behind('Bearer realm="http://tokens.example.test/"', None))
    with pytest.raises(AgentGuardError, match="has no TLS"):
        get(place, registry.address, network=network, username="me", password="p")
    assert tokens.requests == []
    echo = serve(behind("Basic", lambda one: one.reply('{"errors": [{"message": "bad hunter2"}]}', 403)))
    with pytest.raises(AgentGuardError, match=r"with the login from \S+config.json\.$"):
        get(place, echo.address, username="me", password="hunter2")


def test_only_a_registry_that_is_private_itself_leads_to_a_private_address(place, serve, certificates):
    inner = serve(tls=certificates)
    respond = redirect(f"https://{inner.address}/")
    network = NetworkPolicy(
        extra_ca=(str(certificates.ca),), resolve={f"{API}:443": serve(respond, certificates).address}
    )
    with pytest.raises(AgentGuardError, match="has a private address"):
        get(place, API, network=network)
    assert inner.connections == 0
    with pytest.raises(AgentGuardError, match=f"certificate of {inner.address}"):  # so it has connected
        get(place, serve(lambda one: one.reply("") if one.path == "/v2/" else respond(one)).address, network=network)


@pytest.mark.parametrize(
    ("says", "respond"),
    [
        ("redirects more than 10", redirect("/again")),
        ("no HTTP URL", redirect("file:///etc/passwd")),
        ("over the limit", lambda one: one.reply("x" * 101)),
        ("limits how often", lambda one: one.reply("", 429)),
        ("does not have .*: no such tag", lambda one: one.reply('{"errors": [{"message": "no such tag"}]}', 404)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_answer_is_named(place, serve, says, respond):
    def only_blobs(exchange):
        return exchange.reply("{}") if exchange.path == "/v2/" else respond(exchange)

    with pytest.raises(AgentGuardError, match=says):
        get(place, serve(only_blobs).address)


def test_an_index_gives_the_plainest_variant_of_this_platform():
    platforms = [
        ("unknown", "unknown", None),
        ("linux", "arm64", "v8"),
        ("linux", "amd64", "v3"),
        ("linux", "amd64", None),
    ]
    index = [
        manifests.Descriptor("", number, platform=manifests.Platform(*one)) for number, one in enumerate(platforms)
    ]
    assert [manifests.choose(index, manifests.platform_of(one)).size for one in ("x86_64", "aarch64")] == [3, 1]
    with pytest.raises(AgentGuardError, match="for linux/amd64, linux/arm64, and this machine is linux/riscv64"):
        manifests.choose(index, manifests.platform_of("riscv64"))


@pytest.mark.parametrize(
    ("says", "fields"),
    [
        ("has schema 1", {"schemaVersion": 1}),
        ("is invalid", {"config": {"digest": "sha256:../../x", "size": 1}}),
        ("is invalid", {"config": {"digest": manifests.digest_of(b"") + "\n", "size": 1}}),
        ("it has a chart", {"config": {"digest": manifests.digest_of(b""), "size": 1, "mediaType": "a chart"}}),
    ],
)
def test_what_is_no_image_is_named(says, fields):
    with pytest.raises(AgentGuardError, match=says):
        manifests.blobs(manifests.parse(msgspec.json.encode({"schemaVersion": 2} | fields)))
