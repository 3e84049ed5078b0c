"""The Firecracker driver, against a server that holds each request to Firecracker's own API definition.

FIRECRACKER_API names that file: `firecracker.yaml` of Firecracker's source.
"""

import asyncio
import contextlib
import json
import os
import re
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import jsonschema
import pytest
import yaml

from agentguard.protocol.channel import ChannelClosedError
from agentguard.sandbox.microvm import firecracker, vmm


def spec(cpus=2):
    return vmm.Spec(vmm.Vmm("firecracker", "firecracker"), "k", "i", "r", cpus, 512 << 20, 1 << 30)


@pytest.fixture(scope="module")
def definition():
    path = os.environ.get("FIRECRACKER_API") or pytest.skip("needs FIRECRACKER_API, the path of firecracker.yaml")
    loaded = yaml.safe_load(Path(path).read_text())
    for schema in loaded["definitions"].values():
        if "properties" in schema:
            schema["additionalProperties"] = False  # Firecracker refuses what it does not know
    return loaded


def validate(definition, method, path, body):
    for pattern, operations in definition["paths"].items():
        if match := re.fullmatch(re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", pattern), path):
            (schema,) = (one["schema"] for one in operations[method.lower()]["parameters"] if one["in"] == "body")
            jsonschema.Draft4Validator({"allOf": [schema], "definitions": definition["definitions"]}).validate(body)
            assert match.groupdict().items() <= body.items()
            return
    raise LookupError(path)


class Api(BaseHTTPRequestHandler):
    def do_PUT(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.command, self.path, body))
        fault = b'{"fault_message": "no such kernel"}' if self.path == self.server.refused else b""
        self.wfile.write(b"HTTP/1.1 %d \r\nContent-Length: %d\r\n\r\n%s" % (400 if fault else 204, len(fault), fault))

    do_PATCH = do_PUT


class Vsock(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.requests.append(self.rfile.readline())
        if len(self.server.requests) > 2:  # until then the guest is booting
            self.wfile.write(b"OK 1073741824\nthe guest's first bytes")


@pytest.fixture
def drive(place):
    with contextlib.ExitStack() as stack:

        def serve(name, handler, refused=None):
            server = stack.enter_context(socketserver.UnixStreamServer(str(place / name), handler))
            server.requests, server.refused = [], refused
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return server.requests

        def drive(wanted, refused=None):
            requests, calls = serve("api.sock", Api, refused), serve("wire.sock", Vsock)
            asyncio.run(firecracker.start(wanted, str(place)))
            if wanted.template:
                asyncio.run(firecracker.save(str(place)))
            return requests, calls, stack.enter_context(asyncio.run(firecracker.connect(str(place))))

        yield drive


@pytest.mark.parametrize(("cpus", "given"), [(1, 1), (2, 2), (3, 4), (64, 32)])
def test_every_request_fits_the_definition(definition, drive, cpus, given):
    requests, _, _ = drive(spec(cpus))
    for request in requests:
        validate(definition, *request)
    bodies = {path: body for _, path, body in requests}
    assert list(bodies) == ["/machine-config", "/boot-source", "/drives/root", "/drives/disk", "/vsock", "/actions"]
    assert bodies["/machine-config"] == {"vcpu_count": given, "mem_size_mib": 512}
    assert (bodies["/drives/root"]["is_read_only"], bodies["/drives/disk"]["is_read_only"]) == (True, False)


@pytest.mark.parametrize(
    ("how", "last"),
    [({"template": True}, ["/actions", "/vm", "/snapshot/create"]), ({"restored_from": "s"}, ["/snapshot/load"])],
)
def test_the_requests_for_snapshots_fit_the_definition(definition, drive, how, last):
    requests, _, _ = drive(spec()._replace(**how))
    for request in requests:
        validate(definition, *request)
    assert [path for _, path, _ in requests][-3:] == last


@pytest.mark.parametrize(
    "body", [{"guest_cid": 2, "uds_path": "v"}, {"guest_cid": 3}, {"guest_cid": 3, "uds_path": "v", "x": 1}]
)
def test_the_definition_does_refuse_a_wrong_request(definition, body):
    with pytest.raises(jsonschema.ValidationError):
        validate(definition, "PUT", "/vsock", body)


def test_it_calls_until_the_guest_listens_and_loses_none_of_its_bytes(drive):
    _, calls, connection = drive(spec())
    connection.setblocking(True)
    assert (calls, connection.recv(100)) == ([b"CONNECT 1024\n"] * 3, b"the guest's first bytes")


def test_a_refusal_is_quoted(drive):
    with pytest.raises(ChannelClosedError, match=r"refused /boot-source: .*no such kernel"):
        drive(spec(), refused="/boot-source")


def test_a_link_in_place_of_its_socket_is_not_followed(place, monkeypatch):
    async def give_up():
        raise TimeoutError

    monkeypatch.setattr(vmm, "pause", give_up)
    with socketserver.UnixStreamServer(str(place / "other.sock"), Vsock):
        asyncio.run(vmm.connect(str(place), "other.sock")).close()
        (place / "api.sock").symlink_to("other.sock")
        with pytest.raises(TimeoutError):
            asyncio.run(vmm.connect(str(place), "api.sock"))
