"""`image pull`, from a real registry."""

import base64
import contextlib
import gzip
import json
import os
import select
import socket
import ssl
import tarfile
import threading
import time
import urllib.request

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from agentguard.sandbox.images.archives import zstd

from support.registry import ARCHITECTURE, DOCKER, OCI, Registry, digest, layer, symlink
from support.servers import API
from support.user import wait_for, write

PASSWORD, BCRYPT = "made-up", "$2b$04$cZR3koHkk9DL5LRJBSp/MesqhTOJn5FpKvo5Buev9yUYzTk9nbMwW"
BASIC = base64.b64encode(f"ada:{PASSWORD}".encode()).decode()


def pull(user, *words):
    return json.loads(user.ag("image", "pull", "--json", *words).stdout)


def files(user, name):
    """The files at the top of an image, with their content."""
    (found,) = (one for one in json.loads(user.ag("image", "ls", "--json").stdout) if one["name"] == name)
    root = user.data / "image-store/roots" / found["digest"].replace(":", "-") / "rootfs"
    return {path.name: path.read_text() for path in root.iterdir()}


def test_an_index_is_followed_and_nothing_is_fetched_twice(user, registry):
    base, top = layer(("base", "1"), ("gone", "")), layer((".wh.gone", ""))
    entries = [
        registry.push_image(f"a:{cpu}", base, last, types=DOCKER, architecture=cpu)
        | {"platform": {"os": "linux", "architecture": cpu}}
        for cpu, last in (("s390x", layer(("other", ""))), (ARCHITECTURE, top))
    ]
    index = registry.push_manifest("a", {"mediaType": DOCKER["index"], "manifests": entries})
    said = user.ag("image", "pull", name := f"{registry.address}/a").stderr
    assert "downloading: 100%" in said and "unpacking: 100%" in said
    assert files(user, f"{name}:latest") == {"base": "1"}
    assert len(fetched := registry.fetched()) == 3
    assert pull(user, f"{name}@{index['digest']}")["digest"] == entries[1]["digest"]
    assert registry.fetched() == fetched

    registry.push("a", base, layer(symlink("link", user.home), ("link/planted", "")))
    assert "layer 2 of 2 is refused: 'link/planted'" in user.ag("image", "pull", name, status=125).stderr
    assert (len(registry.fetched()), (user.home / "planted").exists()) == (5, False)
    assert files(user, f"{name}:latest") == {"base": "1"}


def zeros(size):
    """A gzip file of one member that is all zeros, and is made without compressing each of them."""
    (info := tarfile.TarInfo("zeros")).size = size
    return gzip.compress(info.tobuf()) + gzip.compress(bytes(1 << 20)) * ((size >> 20) + 1)


@pytest.mark.slow
def test_what_is_wrong_or_harmful_is_refused_and_leaves_no_root(user, registry):
    def with_changed_blob(name, change):
        reference = registry.push(name, content := layer((name, "x")), compress=bytes)
        write(registry.blob_file(digest(content)), change(content))
        return reference

    honest = registry.push_image("manifest", layer(("a", "")))
    write(file := registry.blob_file(honest["digest"]), file.read_bytes() + b" ")
    disk = ("dev/sda", "", {"type": tarfile.BLKTYPE})
    cases = {
        "a layer has the wrong digest": with_changed_blob("flipped", lambda content: content[:-1] + b"!"),
        "a layer has the wrong size": with_changed_blob("longer", lambda content: content * 2),
        "the manifest has the wrong digest": f"{registry.address}/manifest@{honest['digest']}",
        "unpacks to the wrong digest": registry.push("diff", layer(), rootfs={"diff_ids": [digest(b"other")]}),
        "its config lists 0": registry.push("few", layer(), rootfs={"diff_ids": []}),
        "'dev/sda' is a device": registry.push("device", layer(disk)),
        "as a bomb does": registry.push("bomb", b"", compress=lambda content: zeros(4 << 30)),
        "is for linux/s390x": registry.push("other", layer(), architecture="s390x"),
        "does not have": f"{registry.address}/none",
        "is no reference": "Capital",
    }
    for says, reference in cases.items():
        said = user.ag("image", "pull", reference, status=125).stderr
        assert (says in said, "Fix: " in said) == (True, True), said
    assert (user.ag("image", "ls", "--json").stdout, list(user.data.glob("image-store/roots/*"))) == ("[]\n", [])
    user.ag("gc")
    assert list(user.data.glob("image-store/*/*")) == []


@pytest.mark.slow
def test_an_interrupted_pull_leaves_the_old_image_and_two_at_once_agree(user, registry, serve):
    stall, stalled = threading.Event(), threading.Event()

    def relay(exchange):
        if "/blobs/" in exchange.path and stall.is_set():
            stalled.set()
            exchange.close_connection = not exchange.rfile.read(1)
            return
        request = urllib.request.Request(
            f"http://{registry.address}{exchange.path}", headers={"Accept": OCI["manifest"]}
        )
        with urllib.request.urlopen(request) as response:
            exchange.reply(response.read())

    name = f"{serve(relay).address}/a:latest"
    registry.push("a", layer(("version", "1")))
    pull(user, name)
    zstd_types = OCI | {"layer": "application/vnd.oci.image.layer.v1.tar+zstd"}
    registry.push("a", layer(("version", "2")), types=zstd_types, compress=zstd.compress)
    stall.set()
    with user.start("image", "pull", name) as pulling:
        assert stalled.wait(120)
        pulling.kill()
    wait_for(lambda: not list(user.data.glob("image-store/staging/*")))
    assert files(user, name) == {"version": "1"}
    stall.clear()
    with user.start("image", "pull", name) as one, user.start("image", "pull", name) as other:
        assert (one.wait(), other.wait()) == (0, 0)
    assert (files(user, name), len(list(user.data.glob("image-store/roots/*")))) == ({"version": "2"}, 1)


@pytest.mark.slow
def test_a_password_is_sent_to_a_registry_and_not_to_its_storage(user, serve):
    storage = serve(lambda one: one.reply((registry.directory / "storage" / one.path[1:]).read_bytes()))
    settings = {
        "auth": {"htpasswd": {"realm": "test", "path": str(write(user.place / "htpasswd", f"ada:{BCRYPT}\n"))}},
        "middleware": {"storage": [{"name": "redirect", "options": {"baseurl": f"http://{storage.address}"}}]},
    }
    with contextlib.closing(registry := Registry(user.place / "registry", **settings)):
        registry.log_in("ada", PASSWORD)
        reference = registry.push("a", layer(("a", "1")))
        assert "without a login" in user.ag("image", "pull", reference, status=125).stderr
        write(user.home / ".config/containers/auth.json", json.dumps({"auths": {registry.address: {"auth": BASIC}}}))
        assert pull(user, reference)["made"] == ["root"]
    assert [one.headers["Authorization"] for one in storage.requests] == [None, None]


def signed_token(folder, actions):
    """A token as a registry takes it: a JWT that is signed with the key of the certificate in `folder`."""

    def encoded(part):
        return base64.urlsafe_b64encode(part if isinstance(part, bytes) else json.dumps(part).encode()).rstrip(b"=")

    chain = [base64.b64encode(ssl.PEM_cert_to_DER_cert((folder / "cert.pem").read_text())).decode()]
    claims = {"iss": "test", "aud": "test", "sub": "ada", "exp": int(time.time()) + 3600, "nbf": 0, "iat": 0}
    claims["access"] = [{"type": "repository", "name": "team/a", "actions": actions}]
    text = encoded({"alg": "ES256", "typ": "JWT", "x5c": chain}) + b"." + encoded(claims)
    key = serialization.load_pem_private_key((folder / "key.pem").read_bytes(), None)
    numbers = utils.decode_dss_signature(key.sign(text, ec.ECDSA(hashes.SHA256())))
    return (text + b"." + encoded(b"".join(one.to_bytes(32) for one in numbers))).decode()


@pytest.mark.slow
def test_a_company_registry_behind_a_proxy_with_tokens_and_a_credential_helper(user, serve, certificates):
    folder = certificates.ca.parent

    def issue(exchange):
        actions = ["pull"] * (exchange.headers["Authorization"] == f"Basic {BASIC}")
        exchange.reply(json.dumps({"token": signed_token(folder, actions)}))

    def tunnel(exchange):
        with socket.create_connection(("127.0.0.1", ports[exchange.path])) as server:
            exchange.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {server: exchange.connection, exchange.connection: server}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
        exchange.close_connection = True

    token = {"realm": "https://other.example.test/token", "service": "test", "issuer": "test"}
    auth = {"token": token | {"rootcertbundle": str(certificates.ca)}}
    registry = Registry(user.place / "registry", tls=(folder / "cert.pem", folder / "key.pem"), auth=auth)
    ports = {f"{API}:443": registry.port, "other.example.test:443": serve(issue, certificates).port}
    user.env["HTTPS_PROXY"] = f"http://{(proxy := serve(tunnel)).address}"
    with contextlib.closing(registry):
        registry.headers["Authorization"] = f"Bearer {signed_token(folder, ['pull', 'push'])}"
        registry.push("team/a", layer(("a", "1")))
        assert "is not trusted" in user.ag("image", "pull", name := f"{API}/team/a", status=125).stderr
        user.config(f'network.extra_ca = ["{certificates.ca}"]')
        assert f"docker login {API}" in user.ag("image", "pull", name, status=125).stderr
        answer = json.dumps({"Username": "ada", "Secret": PASSWORD})
        user.add_to_path(write(user.home / "bin/docker-credential-mine", f"#!/bin/sh\necho '{answer}'", 0o755).parent)
        write(user.home / ".docker/config.json", '{"credsStore": "mine"}')
        assert pull(user, name)["made"] == ["root"]
    assert {one.path for one in proxy.requests} == set(ports)
    assert not any(os.fsencode(PASSWORD) in path.read_bytes() for path in user.data.rglob("*") if path.is_file())
