"""A task signs, and refreshes a token, with placeholders alone, and reaches only what its provider's model needs."""

import json

import pytest

from support.agents import route
from support.clouds import Aws, Google
from support.metered_model import PRICES, TOKENS, MeteredModel
from support.servers import API, OTHER, hello
from support.user import QUIET_DEFAULTS, secret, write

SCRIPT = """
ask() { label=$1; shift; echo "$label $(curl -sS -w ' %{http_code}' "$@" | tr '\\n' ' ')"; }
sign() {
    label=$1 scope=$2; shift 2
    ask "$label" --aws-sigv4 "aws:amz:$scope" -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" "$@"
}
"""


def answers(output):
    return dict(line.split(" ", 1) for line in output.splitlines())


def test_the_proxy_signs_again_within_the_scopes_and_paths_and_renews_a_session(user, serve, certificates):
    def respond(exchange):
        if exchange.path == "/v1/expire":
            aws.expired.update(aws.sessions)
        if exchange.path == "/v1/mismatch":
            aws.refuse_signature(exchange)
        else:
            exchange.reply(f"got {len(exchange.read())} with {exchange.headers['X-Amz-Security-Token']}")

    aws = Aws(respond)
    user.env |= aws.log_in(user.home, serve(aws.portal)) | {"AWS_SESSION_TOKEN": secret(), "AWS_PROFILE": "work"}
    route(user, server := serve(aws, certificates), certificates, API)
    source = "aws:work@eu-west-1/execute-api,eu-west-1/s3"
    user.defaults(f"""
        env.pass = ["AWS_*"]
        credentials.CLOUD = {{ hosts = ["{API}"], source = "{source}", only = ["{API}/v1/**"] }}
        {QUIET_DEFAULTS}
    """)
    url, scope = f"https://{API}/v1", "eu-west-1:execute-api"
    seen = answers(
        user.inside(f"""{SCRIPT}
            head -c 3000000 /dev/zero > /tmp/large; head -c 34000000 /dev/zero > /tmp/huge
            sign post {scope} -d hello '{url}/a%3Ab?b=2&a=1'
            sign old {scope} --http1.1 --data-binary @/tmp/large {url}/large
            sign s3 eu-west-1:s3 -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' -T /tmp/huge {url}/a%20b
            sign huge {scope} --data-binary @/tmp/huge {url}/huge
            sign scope eu-west-1:sts {url}/a
            sign path {scope} https://{API}/admin
            ask foreign --aws-sigv4 aws:amz:{scope} -u AKIAOFASTRANGER12345:theirs {url}/a
            ask presigned '{url}/a?X-Amz-Credential=AKIAOFASTRANGER12345'
            ask bearer -H "Authorization: Bearer $CLOUD" {url}/a
            sign mismatch eu-west-1:s3 {url}/mismatch
            sign expire {scope} {url}/expire
            sign renewed {scope} -d again {url}/b
            echo "variables ${{AWS_SESSION_TOKEN-none}} ${{AWS_PROFILE-none}}"
        """)
    )
    for label, size in (("post", 5), ("old", 3000000), ("s3", 34000000), ("renewed", 5)):
        assert (seen[label].split(" with *")[0], seen[label][-3:]) == (f"got {size}", "200"), seen
    assert "over the limit" in seen["huge"]
    assert "does not sign for eu-west-1/sts" in seen["scope"]
    assert "CLOUD is not for this request" in seen["path"]
    assert all("another key than this task's own" in seen[label] for label in ("foreign", "presigned", "bearer")), seen
    assert seen["variables"] == "none none"
    assert (aws.rejected, len(server.requests)) == ([], len(aws.accepted) + 1)  # and the one with the expired session
    assert b"oken: ".hex(" ") + " ***" in seen["mismatch"], seen["mismatch"]
    for token in (session.token for session in aws.sessions.values()):
        assert token not in str(seen)
        assert token.encode().hex(" ") not in str(seen)


def test_a_google_token_is_refreshed_outside_and_the_token_service_gives_a_task_nothing(user, serve, certificates):
    def respond(exchange):
        exchange.reply(f"got {exchange.headers['Authorization']}")
        google.tokens.clear()  # so the next request gets a 401

    google = Google(respond)
    user.env |= google.log_in(user.home, serve(google.token_service))
    route(user, server := serve(google, certificates), certificates, API, "oauth2.googleapis.com")
    credential = f'{{ hosts = ["{API}"], source = "google:cloud-platform" }}'
    user.defaults(f'filesystem.read = ["~/keys"]\ncredentials.TOKEN = {credential}\n{QUIET_DEFAULTS}')
    write(user.home / "keys/other", "shown")
    service = "https://oauth2.googleapis.com"
    seen = answers(
        user.inside(f"""{SCRIPT}
            echo "placeholder $TOKEN"
            echo "file $(tr -d '\\n' < ~/.config/gcloud/application_default_credentials.json)"
            echo "keys $(ls {user.home}/keys | tr '\\n' ' ')"
            ask refresh -d "grant_type=refresh_token&refresh_token=$TOKEN" {service}/token
            ask foreign -d "grant_type=refresh_token&refresh_token=theirs" {service}/token
            ask info -H "Authorization: Bearer $TOKEN" {service}/tokeninfo
            ask first -H "Authorization: Bearer $TOKEN" https://{API}/a
            ask second -H "Authorization: Bearer $TOKEN" https://{API}/b
        """)
    )
    placeholder = seen["placeholder"]
    assert json.loads(seen["file"])["refresh_token"] == json.loads(seen["refresh"][:-4])["access_token"] == placeholder
    assert seen["keys"].split() == ["other"]
    assert all("only the placeholder of TOKEN is refreshed there" in seen[label] for label in ("foreign", "info"))
    assert seen["first"] == seen["second"] == f"got Bearer {placeholder} 200"
    assert [one.path for one in server.requests] == ["/a", "/b", "/b"]


@pytest.mark.parametrize("cloud", ["bedrock", pytest.param("vertex", marks=pytest.mark.slow)])
def test_a_budget_counts_and_stops_requests_with_a_clouds_credentials(user, serve, certificates, cloud):
    if cloud == "bedrock":
        service, source = Aws(model := MeteredModel()), "aws:work@eu-west-1/bedrock"
        user.env |= service.log_in(user.home, serve(service.portal))
        call = 'sign "$1" eu-west-1:bedrock'
        paths = ("/model/mock%3A0/invoke-with-response-stream", "/model/mock/converse", "/openai/v1/chat/completions")
    else:
        service, source = Google(model := MeteredModel()), "google:cloud-platform"
        user.env |= service.log_in(user.home, serve(service.token_service))
        call, place = 'ask "$1" -H "Authorization: Bearer $CLOUD"', "/v1/projects/p/locations/l"
        paths = [f"{place}/publishers/a/models/mock:{verb}" for verb in ("streamRawPredict", "generateContent")]
        paths.append(f"{place}/endpoints/openapi/chat/completions")
    user.config(f"""
        network.extra_ca = ["{certificates.ca}"]
        network.resolve."{API}:443" = "{serve(service, certificates).address}"
    """)
    user.defaults(f"""
        {PRICES}
        approvals.timeout = "1s"
        credentials.CLOUD = {{ hosts = ["{API}"], source = "{source}" }}
        {QUIET_DEFAULTS}
    """)
    # The meter keeps the large body in a file, and rewrites the one for Chat Completions before it is signed.
    script = f"""{SCRIPT}
        call() {{ {call} -H Content-Type:application/json --data-binary "@/tmp/$2" -o /tmp/out "https://{API}$3"; }}
        echo '{{"model": "mock", "stream": true}}' > /tmp/stream
        printf '{{"text": "%2000000s"}}' '' > /tmp/large
        call first stream {paths[0]}; call large large {paths[1]}; call chat stream {paths[2]}
        call over stream {paths[0]}; echo "why $(cat /tmp/out)"
    """
    seen = answers(user.inside(script, "--name", "t", "--budget", "2.5"))
    assert [seen[label].strip() for label in ("first", "large", "chat", "over")] == ["200", "200", "200", "400"], seen
    assert "has spent $3.00 of its budget of $2.50" in seen["why"]
    assert (service.rejected, len(model.requests)) == ([], 3)
    assert model.requests[2]["stream_options"] == {"include_usage": True}
    assert user.show("t")["tokens"] == {kind: 3 * count for kind, count in TOKENS.items()}


def test_a_local_model_is_reached_on_its_inference_paths_alone_and_its_key_stays_outside(user, serve):
    model, other = serve(hello), serve(hello)
    url = f"http://localhost:{model.port}"
    script = f"""#!/bin/sh{SCRIPT}
        ask model -d {{}} -H "x-api-key: $ANTHROPIC_API_KEY" $ANTHROPIC_BASE_URL/v1/messages
        ask pull -d {{}} $ANTHROPIC_BASE_URL/api/pull
        ask proxied --noproxy '' -d {{}} $ANTHROPIC_BASE_URL/api/pull
        ask other --noproxy '' -d {{}} http://localhost:{other.port}/v1/messages
        echo "key $ANTHROPIC_API_KEY"
    """
    user.add_to_path(write(user.home / "bin/claude", script, 0o755).parent)
    user.env |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": (key := secret())}
    seen = answers(user.ag("run", "claude").stdout)
    assert (seen["model"][-3:], "agentguard" in seen["key"]) == ("200", True)
    assert all("network.rules has" in seen[label] for label in ("pull", "proxied"))
    assert "it is a private address" in seen["other"]
    assert ([(one.path, one.headers["x-api-key"]) for one in model.requests], other.requests) == (
        [("/v1/messages", key)],
        [],
    )
    assert answers(user.ag("run", "--allow", f"localhost:{model.port}", "claude").stdout)["pull"][-3:] == "200"


@pytest.mark.parametrize("plain_http", [False, True])
@pytest.mark.slow
def test_a_key_goes_without_tls_only_if_its_credential_says_so(user, serve, plain_http):
    server = serve(hello)
    user.env["API_KEY"] = key = secret()
    user.config(f"""
        network.resolve."{OTHER}:8080" = "{server.address}"
        [credentials.API_KEY]
        hosts = ["{OTHER}:8080"]
        source = "env:API_KEY"
        plain_http = {json.dumps(plain_http)}
    """)
    user.inside(f'curl -fsS -H "x-api-key: $API_KEY" http://{OTHER}:8080/')
    assert (server.requests[0].headers["x-api-key"] == key) == plain_http
