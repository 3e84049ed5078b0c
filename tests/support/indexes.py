"""One server that is a Python index, an npm registry and a cargo registry, each with a package `demo`."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile


def _wheel():
    files = {
        "demo.py": "print('demo for python')\n",
        "demo-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n",
        "demo-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files["demo-1.0.dist-info/RECORD"] = "".join(f"{name},,\n" for name in files)
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return out.getvalue()


def _tarball(files):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return out.getvalue()


WHEEL_PATH = "/files/demo-1.0-py3-none-any.whl"
_WHEEL = _wheel()
_NPM = _tarball(
    {"package/package.json": '{"name": "demo", "version": "1.0.0"}', "package/index.js": "console.log('demo for node')"}
)
_CRATE = _tarball(
    {
        "demo-1.0.0/Cargo.toml": '[package]\nname = "demo"\nversion = "1.0.0"\n',
        "demo-1.0.0/src/lib.rs": "// demo for rust",
    }
)


class Index:
    """`files` is where its Python and cargo files are said to be. With a `token`, it serves nobody without."""

    def __init__(self, files=None, token=None):
        self.url = None
        self.files = files
        self.token = token

    def _pages(self):
        files = self.files or self.url
        link = f'<a href="{files}{WHEEL_PATH}#sha256={hashlib.sha256(_WHEEL).hexdigest()}">{WHEEL_PATH[7:]}</a>'
        dist = {"tarball": f"{self.url}/npm/demo.tgz", "shasum": hashlib.sha1(_NPM).hexdigest()}
        crate = {"name": "demo", "vers": "1.0.0", "deps": [], "features": {}}
        pages = {
            "/simple/demo/": f"<!DOCTYPE html><html><body>{link}</body></html>",
            "/simple/pip/": f'<a href="{files}/files/pip-1.0-py3-none-any.whl">pip</a>',
            WHEEL_PATH: _WHEEL,
            "/npm/demo.tgz": _NPM,
            "/cargo/config.json": json.dumps({"dl": f"{files}/files", "auth-required": bool(self.token)}),
            "/cargo/de/mo/demo": json.dumps(crate | {"cksum": hashlib.sha256(_CRATE).hexdigest()}),
            "/files/demo/1.0.0/download": _CRATE,
        }
        for name in ("demo", "@co/demo"):
            versions = {"1.0.0": {"name": name, "version": "1.0.0", "dist": dist}}
            page = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
            pages["/npm/" + name.replace("/", "%2f")] = json.dumps(page)
        return pages

    def _admits(self, header):
        return header in (
            self.token,
            f"Bearer {self.token}",
            f"Basic {base64.b64encode(f'ada:{self.token}'.encode()).decode()}",
        )

    def __call__(self, exchange):
        exchange.read()
        if self.token and not self._admits(exchange.headers["Authorization"]):
            return exchange.reply("who are you?", 401)
        if exchange.command in ("POST", "PUT"):
            return exchange.reply("{}", headers=[("Content-Type", "application/json")])
        page = self._pages().get(exchange.path)
        kind = "text/html" if exchange.path.startswith("/simple/") else "application/octet-stream"
        return exchange.reply(page or "{}", 200 if page else 404, [("Content-Type", kind)])
