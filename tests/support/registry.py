"""A real registry server on loopback, and images for it that are made of local files."""

import base64
import gzip
import hashlib
import io
import json
import os
import platform
import re
import shutil
import ssl
import subprocess
import tarfile
import tempfile
import urllib.request
from pathlib import Path

import pytest

from agentguard.sandbox.images.store import ROOT, ImageStore, StoredImage

from support import roots
from support.user import SYSTEM_PATH, need, wait_for, write

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
OCI = {
    "index": "application/vnd.oci.image.index.v1+json",
    "manifest": "application/vnd.oci.image.manifest.v1+json",
    "config": "application/vnd.oci.image.config.v1+json",
    "layer": "application/vnd.oci.image.layer.v1.tar+gzip",
}
DOCKER = {
    "index": "application/vnd.docker.distribution.manifest.list.v2+json",
    "manifest": "application/vnd.docker.distribution.manifest.v2+json",
    "config": "application/vnd.docker.container.image.v1+json",
    "layer": "application/vnd.docker.image.rootfs.diff.tar.gzip",
}


def digest(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def layer(*members):
    """A tar archive. A member is (name, content) or (name, content, fields of a TarInfo). A directory ends with /."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content, *fields in members:
            info, data = tarfile.TarInfo(name), content.encode() if isinstance(content, str) else content
            info.type, info.mode, info.size = tarfile.DIRTYPE if name.endswith("/") else info.type, 0o755, len(data)
            for field, value in (fields[0] if fields else {}).items():
                setattr(info, field, value)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def symlink(name, target):
    return name, "", {"type": tarfile.SYMTYPE, "linkname": str(target)}


def hard_link(name, target):
    return name, "", {"type": tarfile.LNKTYPE, "linkname": str(target)}


def layer_of(directory):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.add(directory, ".")
    return buffer.getvalue()


def busybox_root(root, *programs):
    """A root of 2 MiB with a shell and the usual tools, and with neither git nor a libc unless `programs` need one."""
    (root / "bin").mkdir(parents=True)
    shutil.copy(busybox := need("busybox", SYSTEM_PATH), root / "bin/busybox")
    for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("/bin/busybox")
    write(root / "etc/os-release", "ID=test-image\n")
    if programs:
        roots.add(root, *(need(name, SYSTEM_PATH) for name in programs))
        for name in ("lib", "lib64"):
            if not (root / name).exists():
                (root / name).symlink_to(f"usr/{name}")
    return root


def install(user, root, name, env=None, labels=None):
    """Put a copy of a directory into a user's store, with no registry. Give the image's digest."""
    user.data.mkdir(parents=True, exist_ok=True)
    staged = Path(tempfile.mkdtemp(dir=user.data))
    shutil.copytree(root, staged / ROOT, symlinks=True, copy_function=os.link)
    image = StoredImage(digest=digest(os.urandom(16)), name=name, env=env or {}, labels=labels or {})
    (store := ImageStore(str(user.data))).add(str(staged), image)
    store.name(name, image.digest, source=str(root), command="true")
    return image.digest


class Registry:
    """Debian's docker-registry. `settings` join its config; `tls` is a certificate's file and its key's."""

    def __init__(self, directory, *, tls=None, **settings):
        self.directory, self.headers = directory, {}
        http = {"addr": "127.0.0.1:0", **({"tls": {"certificate": str(tls[0]), "key": str(tls[1])}} if tls else {})}
        storage = {"filesystem": {"rootdirectory": str(directory / "storage")}}
        config = write(
            directory / "config.yml", json.dumps({"version": "0.1", "storage": storage, "http": http, **settings})
        )
        self._log = directory / "log"
        with open(self._log, "wb") as log:
            self._process = subprocess.Popen([need("docker-registry"), "serve", config], env={}, stdout=log, stderr=log)
        said = wait_for(
            lambda: re.search(r"listening on (\S+:(\d+))", self._log.read_text()), explain=self._log.read_text
        )
        self.address, self.port = said[1], int(said[2])
        self._url = f"{'https' if tls else 'http'}://{self.address}"
        self._context = ssl._create_unverified_context() if tls else None

    def close(self):
        self._process.kill()
        self._process.wait()

    def log_in(self, name, password):
        self.headers["Authorization"] = "Basic " + base64.b64encode(f"{name}:{password}".encode()).decode()

    def _send(self, method, url, content=b"", kind="application/octet-stream"):
        url = url if "://" in url else self._url + url
        request = urllib.request.Request(url, content, {"Content-Type": kind, **self.headers}, method=method)
        with urllib.request.urlopen(request, context=self._context) as response:
            return response.headers

    def push_blob(self, repository, content, kind):
        place = self._send("POST", f"/v2/{repository}/blobs/uploads/")["Location"]
        self._send("PUT", f"{place}&digest={digest(content)}", content)
        return {"mediaType": kind, "digest": digest(content), "size": len(content)}

    def push_manifest(self, name, fields):
        """Push a manifest or an index as REPOSITORY:TAG, and give its descriptor."""
        repository, _, tag = name.partition(":")
        content = json.dumps({"schemaVersion": 2, **fields}).encode()
        self._send("PUT", f"/v2/{repository}/manifests/{tag or 'latest'}", content, fields["mediaType"])
        return {"mediaType": fields["mediaType"], "digest": digest(content), "size": len(content)}

    def push_image(self, name, *layers, env=(), labels=None, types=OCI, compress=None, **config):
        """Push tar archives as REPOSITORY[:TAG], and give the manifest's descriptor. `config` overrides its keys."""
        repository = name.partition(":")[0]
        compress = compress or (lambda content: gzip.compress(content, 1, mtime=0))
        fields = {
            "architecture": ARCHITECTURE,
            "os": "linux",
            "config": {"Env": list(env), "Labels": labels},
            "rootfs": {"type": "layers", "diff_ids": list(map(digest, layers))},
        }
        manifest = {
            "mediaType": types["manifest"],
            "config": self.push_blob(repository, json.dumps(fields | config).encode(), types["config"]),
            "layers": [self.push_blob(repository, compress(one), types["layer"]) for one in layers],
        }
        return self.push_manifest(name, manifest)

    def push(self, name, *layers, **options):
        """Do as `push_image`, and give the reference. A layer may also be a directory."""
        self.push_image(name, *(layer_of(one) if isinstance(one, Path) else one for one in layers), **options)
        return f"{self.address}/{name}"

    def blob_file(self, of):
        """Where the server keeps the blob with this digest."""
        number = of.partition(":")[2]
        return self.directory / "storage/docker/registry/v2/blobs/sha256" / number[:2] / number / "data"

    def fetched(self):
        """The digests of the blobs that have been asked for."""
        return re.findall(r'"GET /v2/\S+/blobs/(sha256:\w+) HTTP', self._log.read_text())


@pytest.fixture
def registry(place):
    server = Registry(place / "registry")
    yield server
    server.close()
