"""Real clients in a real jail, through the proxy, to servers on loopback."""

import base64
import gzip
import sys
import textwrap
import threading
from pathlib import Path

import pytest
from websockets.sync.server import serve as serve_websocket

from support.proxy import http2  # noqa: F401  a fixture
from support.servers import API, BEARER, OTHER
from support.user import need, write


def python(user, source, *args):
    return user.ag("run", "python3", "-uc", textwrap.dedent(source), *args).stdout.strip()


def raw(user, request):
    source = """
        import os, socket, sys
        proxy = socket.create_connection(("127.0.0.1", int(os.environ["HTTP_PROXY"].rpartition(":")[2])))
        proxy.sendall(sys.stdin.buffer.read())
        print(proxy.makefile().readline())
    """
    return user.ag("run", "python3", "-c", textwrap.dedent(source), input=request).stdout.decode()


def test_nothing_is_allowed_by_default_and_the_refusal_explains_itself(user, serve):
    server = serve()
    user.config(f'network.resolve = {{ "a.test:80" = "{server.address}", "a.test:8443" = "{server.address}" }}')
    done = user.ag(
        "run",
        "--name=t",
        "sh",
        "-c",
        "curl -si http://a.test/; curl -si https://a.test:8443/; curl -s a.test",
    )
    assert done.stdout.count("HTTP/1.1 403 ") == 2
    assert "\nagentguard: a.test:80 was refused: it is not an allowed host." in done.stdout
    assert "--allow a.test:8443 " in done.stdout
    assert "refused: a.test:80 (2 times); to allow it, run with --allow a.test " in done.stderr
    assert [(one["port"], one["count"]) for one in user.show("t")["refused"]] == [(80, 2), (8443, 1)]
    assert server.connections == 0
    assert user.inside("curl -fsS http://a.test/", "--allow=A.test.") == "hello from the server"


def test_deny_beats_allow_and_a_credential(user, network):
    server = network(more=f'deny = ["{API}", "{OTHER}"]')
    for host in (API, OTHER):
        assert "network.deny names it" in user.inside(f"curl -si https://{host}/ || :", f"--allow={host}")
    assert server.connections == 0


def test_a_quiet_host_is_refused_without_a_word_unless_it_is_allowed(user, serve):
    user.config(f'[network]\nquiet = ["a.test"]\nresolve = {{ "a.test:80" = "{serve().address}" }}')
    done = user.ag("run", "curl", "-fs", "http://a.test/", status=22)
    assert "refused" not in done.stderr
    user.ag("run", "--allow=a.test", "curl", "-fs", "http://a.test/")


def test_an_allowed_name_that_leads_to_this_machine_is_refused(user, serve):
    server = serve()
    fetch = f"curl -s --noproxy '' http://{{}}:{server.port}/"
    assert "private address" in user.inside(fetch.format("localhost"), f"--allow=*:{server.port}")
    assert "private address" in user.inside(fetch.format("127.0.0.1"), f"--allow=*:{server.port}")
    assert server.connections == 0
    assert user.inside(fetch.format("127.0.0.1"), f"--allow={server.address}") == "hello from the server"


def test_only_a_credentials_host_is_opened_and_each_task_has_its_own_ca(user, network):
    network()
    script = f"for host in {API} {OTHER}; do curl -sv https://$host/ 2>&1 | sed -n 's/.*issuer: CN=//p'; done"
    (first, tunnelled), (second, _) = (user.inside(script).splitlines() for _ in range(2))
    assert tunnelled == "test CA"
    assert first.startswith("agentguard task")
    assert first != second


def test_the_secret_goes_only_in_the_authentication_header_to_its_own_host_over_tls(user, network):
    server = network()
    placeholder = user.inside(
        f"for url in https://{API} https://{OTHER} http://{API}; do "
        f'curl -fsS -o /dev/null {BEARER} -H "X-Note: $API_KEY"'
        ' -d "$API_KEY" "$url/$API_KEY"; done; echo $API_KEY'
    )
    key = user.env["API_KEY"]
    assert [request.headers["Authorization"][7:] for request in server.requests] == [
        key,
        placeholder,
        placeholder,
    ]
    first = server.requests[0]
    assert (first.headers["X-Note"], first.body.decode(), first.path[1:]) == (placeholder,) * 3
    elsewhere = f'curl -sS -H "Authorization: Bearer {placeholder}" https://{API}/'
    assert "another key than this task's own" in user.inside(elsewhere)
    assert len(server.requests) == 3


def test_basic_authentication_and_its_echo(user, network):
    server = network(lambda exchange: exchange.reply(exchange.headers["Authorization"]))
    reply = user.inside(f'curl -fsS -u "ada:$API_KEY" https://{API}/')
    real = base64.b64encode(f"ada:{user.env['API_KEY']}".encode()).decode()
    assert server.requests[0].headers["Authorization"] == f"Basic {real}"
    assert base64.b64decode(reply[6:]).startswith(b"ada:agentguard")


def test_no_number_of_basic_headers_brings_the_secret_back(user, network):
    network(lambda exchange: exchange.reply("\n".join(exchange.headers.get_all("Authorization"))))
    header = '-H "Authorization: Basic $(printf {}:$API_KEY | base64 -w0)"'
    reply = user.inside(f"curl -fsS {' '.join(header.format('u' * n) for n in range(1, 13))} https://{API}/")
    echoed = [base64.b64decode(line[6:]) for line in reply.splitlines()]
    assert (len(echoed), [one for one in echoed if user.env["API_KEY"][2:10].encode() in one]) == (12, [])


def test_a_request_for_another_site_on_an_opened_connection_is_refused(user, network):
    server = network()
    for trick in (f"-H 'Host: {OTHER}'", f"--request-target https://{OTHER}/"):
        assert user.inside(f"curl -so /dev/null -w '%{{http_code}}' {BEARER} {trick} https://{API}/") == "421"
    assert server.requests == []


def test_the_secret_is_not_sent_to_a_server_that_cannot_be_verified(user, network):
    server = network()
    config = user.home / ".config/agentguard/config.toml"
    user.config("\n".join(line for line in config.read_text().splitlines() if "extra_ca" not in line))
    assert "network.extra_ca" in user.inside(f"curl -sS {BEARER} https://{API}/")
    assert server.requests == []


def test_an_echo_is_scrubbed_byte_by_byte_and_a_compressed_one_is_decoded_or_refused(user, network):
    def echo(exchange):
        value = exchange.headers["Authorization"].encode()
        if encoding := exchange.path[1:]:
            exchange.reply(gzip.compress(value + b" can"), headers=[("Content-Encoding", encoding)])
        else:
            exchange.stream(bytes([byte]) for byte in value + b" can")

    server = network(echo)
    same = f'test "$(curl -fsS --compressed {BEARER} https://{API}/$path)" = "Bearer $API_KEY can"'
    assert "may hold a secret" in user.inside(
        f"for path in '' gzip; do {same}; done; curl -sS {BEARER} https://{API}/compress"
    )
    assert server.requests[0].headers.get_all("Accept-Encoding") == ["identity"]


def test_a_token_that_changes_in_its_file_is_used_at_once(user, network):
    path = write(user.home / "token", "first-token\n")

    def renew(exchange):
        path.write_text("second-token\n")
        exchange.reply("")

    server = network(renew, source="file:~/token")
    user.inside(f"curl -fsS {BEARER} https://{API}/ https://{API}/")
    assert [request.headers["Authorization"] for request in server.requests] == [
        "Bearer first-token",
        "Bearer second-token",
    ]
    assert server.connections == 1


def test_a_credential_without_its_secret_allows_nothing_and_says_so(user, serve):
    user.config('credentials.K = { hosts = ["a.test"], source = "env:UNSET" }')
    done = user.ag("run", "curl", "-fs", "http://a.test/", status=22)
    assert "The task has no K: UNSET is not set." in done.stderr


@pytest.mark.parametrize("url", [f"https://{API}", f"https://{OTHER}", f"http://{OTHER}"])
def test_events_and_uploads_pass_piece_by_piece(user, network, url):
    """Each side waits for the other's last piece before it sends the next, so a buffer would stop both."""
    arrived, acknowledged = threading.Semaphore(0), threading.Semaphore(0)

    def events():
        for number in range(3):
            yield b"data: %d\n\n" % number
            assert acknowledged.acquire(timeout=20)

    def respond(exchange):
        if exchange.path == "/events":
            return exchange.stream(events())
        if exchange.path == "/upload":
            for _ in exchange.pieces():
                arrived.release()
        elif exchange.path == "/acknowledge":
            acknowledged.release()
        else:
            assert arrived.acquire(timeout=20)
        return exchange.reply("")

    network(respond)
    source = """
        import sys
        from urllib.request import urlopen
        for line in urlopen(sys.argv[1] + "/events"):
            if line.strip():
                print(line.decode().strip())
                urlopen(sys.argv[1] + "/acknowledge").read()
        def pieces():
            for _ in range(3):
                yield b"piece"
                urlopen(sys.argv[1] + "/arrived").read()
        print(urlopen(sys.argv[1] + "/upload", pieces()).status)
    """
    assert python(user, source, url).splitlines() == ["data: 0", "data: 1", "data: 2", "200"]


@pytest.mark.parametrize("host", [API, OTHER])
def test_large_bodies_arrive_whole(user, network, host):
    network(lambda exchange: exchange.reply(exchange.read()))
    script = (
        f"head -c 30000000 /dev/urandom > /tmp/up; curl -fsS -T /tmp/up https://{host}/ | cmp - /tmp/up && echo same"
    )
    assert user.inside(script) == "same"


def test_tunnels_at_once_to_slow_readers_do_not_mix(user, network):
    network(lambda exchange: exchange.reply(exchange.path[1:].encode() * 8_000_000))
    one = f"curl -fsS https://{OTHER}/$n | (sleep 0.$n; cat) > /tmp/$n && echo $(wc -c < /tmp/$n) $(tr -d $n < /tmp/$n)"
    assert user.inside(f"for n in 1 2 3 4; do {one} & done; wait").split() == ["8000000"] * 4


def test_a_server_that_closes_between_requests_is_dialled_again(user, network):
    def once(exchange):
        exchange.reply("x")
        exchange.close_connection = True

    server = network(once)
    assert (
        user.inside(f"curl -fsS --rate 5/s https://{API}/ https://{API}/; curl -fsSIo /dev/null https://{API}/") == "xx"
    )
    assert server.connections == 3


def test_a_client_that_leaves_frees_the_server(user, network):
    left = write(user.home / "shared/file", "").with_name("left")
    arrived = left.with_name("arrived")

    def silent(exchange):
        arrived.touch()
        exchange.rfile.read(1)
        left.touch()

    network(silent, more='[filesystem]\nread = ["~/shared"]')
    wait = "until test -e {}; do sleep 0.05; done".format
    user.inside(f"curl -s https://{API}/ & {wait(arrived)}; kill $!; {wait(left)}", "--timeout=60s")


@pytest.mark.parametrize("host", [API, OTHER])
def test_websockets(user, network, certificates, host):
    seen = []

    def echo(connection):
        seen.append(header := connection.request.headers["Authorization"])
        connection.send([header[:20], header[20:]])  # one message in two frames
        for message in connection:
            connection.send(message)

    with serve_websocket(echo, "127.0.0.1", 0, ssl=certificates.context) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        network(address=f"127.0.0.1:{server.socket.getsockname()[1]}")
        user.add_to_path(Path(sys.executable).parent)
        # Not the threaded client: at its close, one thread sets a timeout that can fail the other's TLS read.
        source = """
            import asyncio, os, sys
            from websockets.asyncio.client import connect
            header = "Bearer " + os.environ["API_KEY"]
            async def talk():
                async with connect(f"wss://{sys.argv[1]}/", additional_headers={"Authorization": header}) as socket:
                    assert await socket.recv() == header
                    for message in ("ends as the key starts: can", "é" * 200000, os.urandom(500000), ""):
                        await socket.send(message)
                        assert await socket.recv() == message
                    await asyncio.wait_for(await socket.ping(), 20)
                print(socket.close_code)
            asyncio.run(talk())
        """
        assert python(user, source, host) == "1000"
    assert (seen == [f"Bearer {user.env['API_KEY']}"]) == (host == API)


def test_strict_verifiers_and_other_clients_trust_the_tasks_ca(user, network):
    server = network()
    user.add_to_path(Path(need("node")).parent)
    source = f"""
        import ssl, urllib.request
        context = ssl.create_default_context()
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        print(urllib.request.urlopen("https://{API}/", context=context).status)
    """
    assert python(user, source) == "200"
    user.inside(f"git ls-remote https://{API}/git || :; npm ping --registry https://{API}/npm/ || :")
    assert {request.path.split("/")[1] for request in server.requests} >= {"git", "npm"}


def test_a_private_key_in_an_extra_ca_file_stays_out(user, certificates):
    both = write(user.home / "both.pem", certificates.ca.read_text() + certificates.ca.with_name("ca.key").read_text())
    user.config(f'network.extra_ca = ["{both}"]')
    assert user.inside("cat $NODE_EXTRA_CA_CERTS") == certificates.ca.read_text().strip()


@pytest.mark.parametrize(
    ("request_text", "status"),
    [
        (b"GET http://other.example.test/ HTTP/1.1\r\nHost: x\r\n\r\n", 200),
        (b"nonsense\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: other.example.test\r\n\r\n", 400),
        (b"GET http://other.example.test@evil.test/ HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"CONNECT evil.test\0.example.test:443 HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"CONNECT evil.test%00.example.test:443 HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"CONNECT other.example.test HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"CONNECT other.example.test:22 HTTP/1.1\r\nHost: x\r\n\r\n", 403),
        (
            b"PUT http://other.example.test/ HTTP/1.1\r\nHost: x\r\n"
            b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
            400,
        ),
        (b"GET http://other.example.test/ HTTP/1.1\r\nHost: x\r\nBig: " + b"x" * 70000, 431),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_malformed_requests_reach_no_server(user, network, request_text, status):
    server = network()
    assert raw(user, request_text).startswith(f"HTTP/1.1 {status} ")
    assert [request.headers["Host"] for request in server.requests] == [OTHER] * (status == 200)


def test_a_dummy_key_garbles_nothing(user, network):
    server = network(lambda exchange: exchange.reply("run pytest"))
    user.env["API_KEY"] = "test"
    done = user.ag("run", "sh", "-c", f"curl -fsS {BEARER} https://{API}/; git config user.email")
    assert done.stdout == "run pytestada@example.test\n"
    assert "too short" in done.stderr
    assert server.requests[0].headers["Authorization"] == "Bearer test"
