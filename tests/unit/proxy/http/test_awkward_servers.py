"""Keys in queries, answers that are compressed unasked, and cookies and tokens that a host issues, in both versions."""

import gzip
import importlib
import json
import random
import zlib
from urllib.parse import parse_qs, quote, urlsplit

import pytest

from agentguard.proxy import limits
from agentguard.proxy.http.compression import CODINGS, LIBRARIES
from agentguard.proxy.http.messages import RequestRejectedError

from support.proxy import KEY
from support.servers import API, BEARER

brotli, zstd = map(importlib.import_module, LIBRARIES)
COMPRESSORS = [
    ("gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ("br", lambda data: brotli.compress(data, quality=1)),
    ("zstd", lambda data: zstd.compress(data[:9]) + zstd.compress(data[9:])),
]
STRANGERS = "stranger-0123456789-0123456789"
ISSUED = "issued-0123456789-0123456789"


def test_a_key_goes_in_the_parameter_that_the_credential_names_and_no_echo_brings_it_back(
    proxy_to, serve, certificates, curl
):
    def echo(exchange):
        exchange.reply(f"{exchange.path} {quote(exchange.path)}", headers=[("Link", exchange.path.lower())])

    server = serve(echo, certificates)
    proxy = proxy_to(server.address, credential={"parameter": "k", "only": [f"{API}/v1/**"]})
    said = proxy.sh(f'{curl} -i "https://{API}/v1/$API_KEY?a=%7e+b&k=$API_KEY&key=$API_KEY&k=x$API_KEY"')
    assert "the parameter k has another key" in said
    said = proxy.sh(f'{curl} -i "https://{API}/v1/$API_KEY?a=%7e+b&k=$API_KEY&key=$API_KEY"')
    (request,) = server.requests
    assert request.path.startswith(f"/v1/{proxy.placeholder}?a=%7e+b&k=")
    assert parse_qs(urlsplit(request.path).query) == {"a": ["~ b"], "k": [KEY], "key": [proxy.placeholder]}
    assert (said.count(proxy.placeholder), KEY[-16:] in said) == (9, False)
    assert "API_KEY is not for this request" in proxy.sh(f"{curl} https://{API}/other?k=$API_KEY")


@pytest.mark.parametrize(("coding", "compress"), COMPRESSORS)
def test_a_body_is_decompressed_in_bounded_pieces_up_to_a_limit(coding, compress):
    chance = random.Random(1)
    content = chance.randbytes(3000) + bytes(3_000_000)
    whole = compress(content)
    for size in (1, 700, len(whole)):
        decompressor = CODINGS[coding.encode()](len(content))
        pieces = [one for at in range(0, len(whole), size) for one in decompressor.feed(whole[at : at + size])]
        assert (b"".join(pieces) == content, decompressor.is_whole) == (True, True)
        assert max(map(len, pieces)) <= 3 * limits.READ_BYTES
    list((decompressor := CODINGS[coding.encode()](len(content))).feed(whole[:-1]))
    assert not decompressor.is_whole
    with pytest.raises(RequestRejectedError, match="decodes to over 2 MiB"):
        list(CODINGS[coding.encode()](2 << 20).feed(whole))
    with pytest.raises(RequestRejectedError, match="not HTTP"):
        list(CODINGS[coding.encode()](len(content)).feed(whole + b"\xff" * 20))


def test_a_compressed_echo_is_decoded_and_redacted_or_else_refused(proxy_to, serve, certificates, curl):
    def echo(exchange):
        coding, compress = [*COMPRESSORS, ("compress", bytes)][int(exchange.path[1:])]
        exchange.reply(
            compress(f"{exchange.headers['Authorization']}\n".encode()), headers=[("Content-Encoding", coding)]
        )

    proxy = proxy_to(serve(echo, certificates).address)
    *decoded, refused = proxy.sh(f"{curl} --compressed {BEARER} https://{API}/[0-{len(COMPRESSORS)}]").splitlines()
    assert decoded == [f"Bearer {proxy.placeholder}"] * len(COMPRESSORS)
    assert "may hold a secret" in refused


def issuing(exchange):
    exchange.read()
    upload = {"href": f"https://{API}/v1/up", "header": {"Authorization": f"Basic {ISSUED}-lfs"}}
    answers = {
        "/v1/objects/batch": {"objects": [None, {"actions": {"upload": upload}}]},
        "/v1/oauth/token": {"access_token": ISSUED, "sent": {"token": STRANGERS}},
        "/v1/files/1": {"access_token": STRANGERS},
    }
    headers = [("Content-Type", "application/json"), ("Set-Cookie", "__cf_bm=a=b; Secure"), ("Set-Cookie", "lb=1")]
    exchange.reply(json.dumps(answers.get(exchange.path, "passed")), headers=headers)


def test_only_the_cookies_and_tokens_that_the_host_has_issued_go_back_to_it(proxy_to, serve, certificates, curl):
    server = serve(issuing, certificates)
    proxy = proxy_to(server.address, credential={"only": [f"{API}/v1/**"]})
    cookies = "-b 'lb=1; session=stranger; __cf_bm=a=b; lb=2'"
    proxy.sh(f"{curl} {cookies} https://{API}/v1/oauth/token https://{API}/v1/x https://{API}/account")
    assert [request.headers["Cookie"] for request in server.requests] == [None, "lb=1; __cf_bm=a=b", None]

    def passing(*values, path="v1/x"):
        said = proxy.sh("; ".join(f"{curl} -fH 'Authorization: {value}' https://{API}/{path}" for value in values))
        assert said.count('"passed"') + said.count("403") == len(values), said
        return said.count('"passed"')

    assert passing(f"Bearer {ISSUED}", f"Basic {ISSUED}-lfs") == 0
    proxy.sh(f"{curl} {BEARER} -d '' https://{API}/v1/{{objects/batch,oauth/token,files/1}}")
    assert passing(f"Bearer {ISSUED}", f"Basic {ISSUED}-lfs") == 2
    assert passing(f"Bearer {STRANGERS}", f"Bearer {STRANGERS} {ISSUED}", "cookie lb=1") == 0
    assert passing(f"Bearer {ISSUED}", path="account") == 0


def test_a_stored_file_that_looks_like_a_token_services_answer_issues_nothing(proxy_to, serve, certificates):
    plain = [("Content-Type", "application/json; charset=utf-8")]
    answers = {
        "/files/auth.json": plain,
        "/package/1.0.0-auth": plain,
        "/raw/token": [("Content-Type", "application/vnd.github.raw+json")],
        "/bucket/token": [*plain, ("Last-Modified", "Tue, 01 Jan 2030 00:00:00 GMT")],
        "/jwt/auth": plain,
    }

    def respond(exchange):
        exchange.reply(json.dumps({"token": STRANGERS}), headers=answers.get(exchange.path, ()))

    proxy = proxy_to(serve(respond, certificates).address)
    use = f"curl -so /dev/null -w '%{{http_code}} ' -H 'Authorization: Bearer {STRANGERS}' https://{API}/x"
    said = proxy.sh("; ".join(f"curl -so /dev/null {BEARER} https://{API}{path}; {use}" for path in answers))
    assert said.split() == ["403"] * 4 + ["200"]


def test_issued_keys_can_be_switched_off(proxy_to, serve, certificates):
    server = serve(issuing, certificates)
    proxy_to(server.address, credential={"issued_keys": False}).sh(f"curl -b lb=1 https://{API}/[1-2]")
    assert [request.headers["Cookie"] for request in server.requests] == [None, None]
