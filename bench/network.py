"""Downloads and small requests over TLS, from a server of the benchmark's own on loopback."""

import contextlib
import functools
import json
import shutil
import ssl
import statistics
import subprocess
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from rig import Rig, Row

_MEBIBYTE = bytes(1 << 20)
_MEBIBYTES = 1024
_REQUESTS = 1000
_HTTP2_SERVER = """
    const [key, cert] = process.argv.slice(1, 3).map(path => require('fs').readFileSync(path));
    const piece = Buffer.alloc(1 << 20);
    const server = require('http2').createSecureServer({key, cert}, (_, response) => {
        const send = left => left ? response.write(piece, () => send(left - 1)) : response.end();
        send(Number(process.argv[3]));
    });
    server.listen(0, '127.0.0.1', () => console.log(server.address().port));
"""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        pieces = [_MEBIBYTE] * _MEBIBYTES if self.path == "/large" else []
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % sum(map(len, pieces)))
        for piece in pieces:
            self.wfile.write(piece)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextlib.contextmanager
def serve_tls(rig: Rig, handler: type[BaseHTTPRequestHandler], *hosts: str, port: int = 0) -> Iterator[int]:
    """Serve on loopback with a new certificate, which is `ca.pem` in HOME, and yield the port."""
    key, names = rig.home / "key.pem", ",".join(f"DNS:{host}" for host in ("localhost", *hosts))
    rig.run(
        f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench -keyout {key} "
        f"-out {rig.home}/ca.pem -addext subjectAltName={names}"
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(rig.home / "ca.pem", key)
    with ThreadingHTTPServer(("127.0.0.1", port), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.socket.getsockname()[1]
        server.shutdown()


@contextlib.contextmanager
def _http2_server(rig: Rig) -> Iterator[int]:
    """Node's, which speaks no other version. It takes the certificate that `serve_tls` has made."""
    command = ["node", "-e", _HTTP2_SERVER, str(rig.home / "key.pem"), str(rig.home / "ca.pem"), str(_MEBIBYTES)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as node:
        try:
            assert node.stdout is not None
            yield int(node.stdout.readline())
        finally:
            node.kill()


def _ways(rig: Rig, port: int) -> dict[str, str]:
    """Each is a command that a path completes."""
    rig.env["KEY"] = "made-up-key-for-the-benchmark"
    rig.config(f"""
        credentials.KEY = {{ hosts = ["opened.test"], source = "env:KEY" }}
        [network]
        allow = ["tunnelled.test"]
        extra_ca = ["{rig.home}/ca.pem"]
        resolve = {{ "tunnelled.test:443" = "127.0.0.1:{port}", "opened.test:443" = "127.0.0.1:{port}" }}
    """)
    files = dict.fromkeys(("denyRead", "allowWrite", "denyWrite"), ())
    hosts = {"allowedDomains": ["localhost", "127.0.0.1"], "deniedDomains": []}
    (rig.home / ".srt-settings.json").write_text(json.dumps({"network": hosts, "filesystem": files}))
    curl = """curl -fsS --noproxy '' -H "Authorization: Bearer $KEY" -w '%{time_total} ' -o /dev/null"""
    (rig.repo / "get").write_text(f'exec {curl} "$@"')
    rig.run("sh -c 'git add get && git commit --allow-empty -qm get'")
    here = f"sh get --cacert {rig.home}/ca.pem https://localhost:{port}"
    return {
        "direct": here,
        **({"srt": f"srt -- {here}"} if shutil.which("srt") else {}),
        "tunnelled": "agentguard run --rm sh get https://tunnelled.test",
        "with a credential": "agentguard run --rm sh get https://opened.test",
    }


def _medians(rig: Rig, ways: dict[str, str], path: str) -> dict[str, float]:
    def seconds(command: str) -> float:
        return statistics.median(map(float, rig.run(command).split()))

    return rig.in_turn({way: functools.partial(seconds, start + path) for way, start in ways.items()}, 5, warm_up=1)


def _downloads(rig: Rig, ways: dict[str, str], version: str) -> Iterator[Row]:
    rates = {way: (_MEBIBYTES << 20) / 1e6 / took for way, took in _medians(rig, ways, "/large").items()}
    srt = Row("srt", rates["srt"], "MB/s") if "srt" in rates else None
    return (Row(f"1 GiB over {version}, {way}", rate, "MB/s", srt) for way, rate in rates.items())


def transfers(rig: Rig) -> Iterator[Row]:
    with serve_tls(rig, _Handler, "tunnelled.test", "opened.test") as port:
        ways = _ways(rig, port)
        # Left to itself, curl speaks HTTP/2 to the proxy, whatever the server speaks.
        ways["translated from HTTP/2"] = ways["with a credential"]
        ways["with a credential"] = ways["with a credential"].replace("sh get", "sh get --http1.1")
        yield from _downloads(rig, ways, "HTTP/1.1")
        times = _medians(rig, ways, f"/[1-{_REQUESTS}]")
        direct = times.pop("direct")
        yield from (
            Row(f"added to a keep-alive request, {way}", (took - direct) * 1000, "ms") for way, took in times.items()
        )
    if shutil.which("node"):
        with _http2_server(rig) as port:
            yield from _downloads(rig, _ways(rig, port), "HTTP/2")
