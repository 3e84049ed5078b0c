"""Servers on loopback that stand in for remote services, with real TLS."""

import contextlib
import copy
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.requirements import need

API, OTHER = "api.example.test", "other.example.test"
BEARER = '-H "Authorization: Bearer $API_KEY"'


class Certificates:
    """A private CA and one certificate from it, made by openssl and not by the code under test."""

    def __init__(self, folder, names):
        folder.mkdir(exist_ok=True)
        self.ca = folder / "ca.pem"
        new = [need("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        authority = [
            "-subj",
            "/CN=test CA",
            "-keyout",
            "ca.key",
            "-out",
            "ca.pem",
            "-addext",
            "keyUsage=keyCertSign",
        ]
        leaf = [
            "-subj",
            "/CN=test",
            "-keyout",
            "key.pem",
            "-out",
            "cert.pem",
            "-CA",
            "ca.pem",
            "-CAkey",
            "ca.key",
        ]
        leaf += ["-addext", "basicConstraints=CA:FALSE"]
        leaf += ["-addext", "subjectAltName=" + ",".join(f"DNS:{name}" for name in names)]
        for arguments in (authority, leaf):
            subprocess.run(
                [*new, *arguments], cwd=folder, env={"PATH": "/usr/bin:/bin"}, check=True, capture_output=True
            )
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(folder / "cert.pem", folder / "key.pem")


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def _serve(self):
        exchange = copy.copy(self)  # one handler serves all the requests of a connection
        self.server.requests.append(exchange)
        self.server.respond(exchange)
        self.close_connection = exchange.close_connection

    do_GET = do_POST = do_PUT = do_HEAD = do_DELETE = do_PATCH = do_CONNECT = _serve

    def pieces(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            yield self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size + 2)[:-2]
        self.rfile.readline()

    def read(self):
        self.body = b"".join(self.pieces())
        return self.body

    def reply(self, body, status=200, headers=()):
        body = body if isinstance(body, bytes) else body.encode()
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", len(body))):
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def stream(self, pieces, content_type="text/event-stream"):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, respond, certificates=None):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.respond = respond
        self.requests = []
        self.connections = 0
        self.certificates = certificates
        self.port = self.server_address[1]
        self.address = f"127.0.0.1:{self.port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, request, address):
        self.connections += 1
        with contextlib.suppress(OSError):
            if self.certificates:
                request = self.certificates.context.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, address)

    def close(self):
        self.shutdown()
        self.socket.close()


def hello(exchange):
    exchange.read()
    exchange.reply("hello from the server\n")
