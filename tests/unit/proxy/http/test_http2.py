"""Real clients and servers of both versions through the proxy, and dialogues of frames for its limits."""

import datetime
import itertools
import os
import random
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import h2.config
import h2.connection
import h2.events
import pytest
from h2.errors import ErrorCodes

from agentguard.proxy import limits
from agentguard.proxy.http.http2_frames import FrameJoiner
from agentguard.proxy.recording.format import NAME, VERSION, Header, Recording
from agentguard.proxy.recording.index import RecordingIndex
from agentguard.proxy.recording.player import Player
from agentguard.proxy.recording.recorder import Recorder
from agentguard.proxy.recording.writer import RecordingWriter, create

from support.proxy import KEY, Http2Server
from support.requirements import need
from support.servers import API, BEARER, OTHER
from support.user import wait_for

ECHO = f"""(request, response) => {{
    if (request.url == '/goaway') request.stream.session.close();
    response.write(`${{request.headers.authorization == 'Bearer {KEY}'}} ${{request.headers.authorization}} `);
    setTimeout(() => request.pipe(response), request.url == '/goaway' ? 100 : 0);
}}"""
NODE_CLIENT = f"""
    const port = new URL(process.env.https_proxy).port;
    require('http').request({{host: '127.0.0.1', port, method: 'CONNECT', path: '{API}:443'}})
    .on('connect', async (_, socket) => {{
        const createConnection = () => require('tls').connect({{socket, servername: '{API}', ALPNProtocols: ['h2']}});
        const session = require('http2').connect('https://{API}', {{createConnection}});
        const post = text => require('stream/consumers').text(
            session.request({{':method': 'POST', authorization: 'Bearer ' + process.env.API_KEY}}).end(text));
        console.log((await Promise.all([...Array(10).keys()].map(n => post(`${{n}}`)))).join('\\n'));
        process.exit();
    }}).end();
"""


def echo(exchange):
    key = exchange.headers["Authorization"]
    exchange.reply(f"{str(key == f'Bearer {KEY}').lower()} {key} ".encode() + exchange.read())


@pytest.mark.parametrize("server_speaks", ["2", "1.1"])
def test_curl_and_node_reach_a_server_of_either_version(proxy_to, serve, closing, certificates, server_speaks):
    server = closing(Http2Server(certificates, ECHO)) if server_speaks == "2" else serve(echo, certificates)
    proxy = proxy_to(server.address)
    start = f"true Bearer {proxy.placeholder} "
    for version, path in itertools.product(("2", "1.1"), ("", "goaway")):
        curl = f"curl -sS --http{version} {BEARER} -d up -w ' %{{http_version}};' https://{API}/{path} https://{API}/"
        assert proxy.sh(curl) == f"{start}up {version};" * 2
    assert proxy.run(need("node"), "-e", NODE_CLIENT).splitlines() == [f"{start}{n}" for n in range(10)]
    large = f"curl -sS {BEARER} -T up https://{API}/ | tail -c 3000000 | cmp - up && echo same"
    assert proxy.sh(f"head -c 3000000 /dev/urandom > up; {large}") == "same\n"


def test_http2_can_be_switched_off(proxy_to, serve, certificates):
    proxy = proxy_to(serve(tls=certificates).address, http2=False)
    assert proxy.sh(f"curl -so /dev/null -w %{{http_version}} https://{API}/") == "1.1"


def test_grpc_makes_all_four_kinds_of_call(proxy_to, certificates):
    def key(context):
        return dict(context.invocation_metadata())["authorization"]

    def unary(request, context):
        if request == b"fail":
            context.abort(grpc.StatusCode.NOT_FOUND, f"not for {key(context)}")
        context.set_trailing_metadata([("seen", key(context)), ("seen-bin", key(context).encode())])
        return f"{key(context) == f'Bearer {KEY}'} {key(context)}".encode()

    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(unary),
        "Down": grpc.unary_stream_rpc_method_handler(lambda request, _: iter([request * 500_000] * 3)),
        "Up": grpc.stream_unary_rpc_method_handler(lambda requests, _: b"".join(requests)),
        "Both": grpc.stream_stream_rpc_method_handler(lambda requests, _: (one.upper() for one in requests)),
    }
    handlers = [grpc.method_handlers_generic_handler("Test", methods)]
    server = grpc.server(ThreadPoolExecutor(2), handlers, compression=grpc.Compression.Gzip)
    pair = [certificates.ca.with_name(name).read_bytes() for name in ("key.pem", "cert.pem")]
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    server.start()
    proxy = proxy_to(f"127.0.0.1:{port}", rules=[{"host": API, "path": "/Test/Denied", "action": "deny"}])
    options = [("grpc.http_proxy", f"http://127.0.0.1:{proxy.port}")]
    bearer = f"Bearer {proxy.placeholder}"
    given = {"metadata": [("authorization", bearer)], "timeout": 60}
    try:
        with grpc.secure_channel(f"{API}:443", grpc.ssl_channel_credentials(proxy.ca.read_bytes()), options) as channel:
            answer, call = channel.unary_unary("/Test/Unary").with_call(b"", **given)
            assert answer.decode() == f"True {bearer}"
            trailers = dict(call.trailing_metadata())
            assert trailers["seen"] == bearer
            assert KEY[:20].encode() not in trailers["seen-bin"]
            assert list(channel.unary_stream("/Test/Down")(b"ab", **given)) == [b"ab" * 500_000] * 3
            assert channel.stream_unary("/Test/Up")(iter([b"a", b"b"]), **given) == b"ab"
            answered = threading.Semaphore(1)
            in_turn = (word for word in (b"one", b"two", b"three") if answered.acquire(timeout=30))
            both = channel.stream_stream("/Test/Both")(in_turn, **given)
            assert [answered.release() or one for one in both] == [b"ONE", b"TWO", b"THREE"]
            for method, code, text in (
                ("Unary", "NOT_FOUND", bearer),
                ("Denied", "PERMISSION_DENIED", "network.rules"),
            ):
                with pytest.raises(grpc.RpcError) as failed:
                    channel.unary_unary(f"/Test/{method}")(b"fail", **given)
                assert (failed.value.code().name, text in failed.value.details()) == (code, True)
    finally:
        server.stop(None).wait()


class Frames:
    """A client that sends whatever frames it is told to."""

    def __init__(self, proxy):
        plain = socket.create_connection(("127.0.0.1", proxy.port), timeout=60)
        plain.sendall(f"CONNECT {API}:443 HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        assert plain.recv(100).startswith(b"HTTP/1.1 200")
        context = ssl.create_default_context(cafile=proxy.ca)
        context.set_alpn_protocols(["h2"])
        self.socket = context.wrap_socket(plain, server_hostname=API)
        unchecked = h2.config.H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
        self.h2 = h2.connection.H2Connection(unchecked)
        self.h2.initiate_connection()
        self.close = self.socket.close

    def request(self, *headers, method="GET", path="/", host=API, end=True):
        number = self.h2.get_next_available_stream_id()
        fields = [(":method", method), (":scheme", "https"), (":authority", host), (":path", path), *headers]
        self.h2.send_headers(number, fields, end_stream=end)
        return number

    def until(self, *kinds):
        while True:
            self.socket.sendall(self.h2.data_to_send())
            data = self.socket.recv(1 << 16)
            assert data
            for event in self.h2.receive_data(data):
                if isinstance(event, kinds):
                    return event

    def outcome(self):
        event = self.until(h2.events.ResponseReceived, h2.events.StreamReset, h2.events.ConnectionTerminated)
        return int(dict(event.headers)[b":status"]) if hasattr(event, "headers") else ErrorCodes(event.error_code).name


def test_a_request_that_could_be_read_as_another_reaches_no_server(proxy_to, serve, certificates, closing):
    server = serve(tls=certificates)
    proxy = proxy_to(server.address)
    for headers, parts, outcome in (
        ([], {"host": OTHER}, 421),
        ([], {"path": f"https://{OTHER}/"}, 421),
        ([], {"path": "/ HTTP/1.1"}, 400),
        ([], {"method": "GET /other"}, 400),
        ([], {"path": "/" + "x" * limits.PATH_BYTES}, 414),
        ([("content-length", "5")], {}, 400),
        ([("host", OTHER)], {}, "PROTOCOL_ERROR"),
        ([("transfer-encoding", "chunked")], {}, "PROTOCOL_ERROR"),
        ([("note", "a\r\nhost: other")], {}, "PROTOCOL_ERROR"),
        ([("note", "x" * 1000)] * (limits.HEADER_BYTES // 1000), {}, "ENHANCE_YOUR_CALM"),
        ([], {}, 200),
    ):
        client = closing(Frames(proxy))
        client.request(*headers, **parts)
        assert client.outcome() == outcome, (headers[:1], parts)
    assert len(server.requests) == 1


def test_floods_of_streams_and_resets_meet_their_limits(proxy_to, closing, monkeypatch):
    for name, value in {"HTTP2_STREAMS": 4, "HTTP2_STREAMS_A_TASK": 6, "HTTP2_RESETS": 20}.items():
        monkeypatch.setattr(limits, name, value)
    silent = closing(socket.create_server(("127.0.0.1", 0)))
    proxy = proxy_to(f"127.0.0.1:{silent.getsockname()[1]}")

    def after(count, *, reset=False):
        client = closing(Frames(proxy))
        for _ in range(count):
            number = client.request()
            if reset:
                client.h2.reset_stream(number)
        return client

    def is_served(client):
        client.request(host=OTHER)
        return client.outcome() == 421

    assert is_served(after(3, reset=True))
    assert after(5).outcome() == "PROTOCOL_ERROR"
    assert is_served(after(3))
    assert after(4).outcome() == "REFUSED_STREAM"
    monkeypatch.setattr(limits, "HTTP2_STREAMS", 100)
    monkeypatch.setattr(limits, "HTTP2_RESETS_A_SECOND", 0)
    assert after(21, reset=True).outcome() == "ENHANCE_YOUR_CALM"


def test_a_stalled_stream_holds_one_window_and_stalls_no_other(proxy_to, certificates, closing):
    endless = """(request, response) => {
        const more = () => response.write(Buffer.alloc(16384), error => error || (global.sent += 16384, more()));
        if (request.url == '/endless') return global.sent = 0, more();
        setTimeout(() => response.setHeader('sent', global.sent) || response.end(), 300);
    }"""
    client = closing(Frames(proxy_to(closing(Http2Server(certificates, endless)).address)))
    client.h2.increment_flow_control_window(1 << 30)
    client.request(path="/endless")
    assert client.outcome() == 200
    client.request(path="/sent")
    sent = int(dict(client.until(h2.events.ResponseReceived).headers)[b"sent"])
    assert 0 < sent <= 2 * limits.HTTP2_RESPONSE_WINDOW + 65535  # one that waits, and one that is being sent


def test_a_frame_over_the_limit_and_a_flood_of_pings_end_the_connection(
    proxy_to, serve, certificates, closing, monkeypatch
):
    proxy = proxy_to(serve(tls=certificates).address)
    client = closing(Frames(proxy))
    client.socket.sendall(client.h2.data_to_send() + (limits.HTTP2_FRAME_BYTES + 1).to_bytes(3) + bytes(6))
    assert client.outcome() == "FRAME_SIZE_ERROR"
    monkeypatch.setattr(limits, "HTTP2_UNSENT_BYTES", 1000)
    client = closing(Frames(proxy))
    for _ in range(100):
        client.h2.ping(bytes(8))
    assert client.outcome() == "ENHANCE_YOUR_CALM"


def test_joined_frames_carry_what_the_separate_ones_did():
    chance, client = random.Random(2), h2.connection.H2Connection()
    client.initiate_connection()
    for number in (1, 3):
        client.send_headers(number, [(":method", "POST"), (":scheme", "https"), (":authority", API), (":path", "/")])
    for _ in range(200):
        data = chance.randbytes(chance.randrange(200))
        client.send_data(chance.choice([1, 1, 1, 3]), data, pad_length=chance.choice([None] * 9 + [7]))
    client.send_data(1, b"end", end_stream=True)
    wire = client.data_to_send()

    def received(pieces):
        server = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        events = [event for piece in pieces for event in server.receive_data(piece)]
        data = [one for one in events if isinstance(one, h2.events.DataReceived)]
        content = [(one.stream_id, byte) for one in data for byte in one.data]
        return len(data), (content, server.inbound_flow_control_window, type(events[-1]))

    count, expected = received([wire])
    for size in (7, 1000, len(wire)):
        joined, found = received(map(FrameJoiner(24).feed, (wire[at : at + size] for at in range(0, len(wire), size))))
        assert found == expected
    assert joined < count * 0.7


def test_grpc_calls_are_recorded_with_their_trailers_and_replayed(proxy_to, certificates, place):
    def unary(request, context):
        context.set_trailing_metadata([("note", "last")])
        return request if request else context.abort(grpc.StatusCode.NOT_FOUND, "nothing")

    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(unary),
        "Both": grpc.stream_stream_rpc_method_handler(lambda requests, _: (one.upper() for one in requests)),
    }
    server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Test", methods)])
    pair = [certificates.ca.with_name(name).read_bytes() for name in ("key.pem", "cert.pem")]
    proxy = proxy_to(f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', grpc.ssl_server_credentials([pair]))}")
    options, context = [("grpc.http_proxy", f"http://127.0.0.1:{proxy.port}")], proxy.context
    given = {"metadata": [("authorization", f"Bearer {proxy.placeholder}")], "timeout": 60}

    def calls():
        with grpc.secure_channel(f"{API}:443", grpc.ssl_channel_credentials(proxy.ca.read_bytes()), options) as channel:
            answer, call = channel.unary_unary("/Test/Unary").with_call(b"\xff\0", **given)
            both = list(channel.stream_stream("/Test/Both")(iter([b"a", b"b"]), **given))
            failed = channel.unary_unary("/Test/Unary").future(b"", **given)
            return answer, dict(call.trailing_metadata()), both, failed.code().name

    path, warnings = str(place / "run.jsonl"), []
    header = Header(NAME, VERSION, "0", datetime.datetime.now(datetime.UTC), "test", "/", None, "", {"API_KEY": ""})
    writer = RecordingWriter(path, create(path), header, lambda *why: warnings.append(why))
    context.record_replay = Recorder(writer, context.settings, str(place), lambda *why: warnings.append(why))
    server.start()
    try:
        live = calls()
    finally:
        server.stop(None).wait()
    assert live == (b"\xff\0", {"note": "last"}, [b"A", b"B"], "NOT_FOUND")
    wait_for(lambda: writer.exchanges == 3)
    proxy.call(context.record_replay.close)
    index = RecordingIndex(Recording(path, os.open(path, os.O_RDONLY)))
    context.record_replay = Player(index, context.settings, str(place), lambda *why: warnings.append(why))
    assert (calls(), warnings) == (live, [])
    proxy.call(context.record_replay.close)
