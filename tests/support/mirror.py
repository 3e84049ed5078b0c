"""A company's mirror for every ecosystem, with the packages `demo` and `extra`. It serves nobody without its token."""

import base64
import gzip
import hashlib
import io
import json
import tarfile
import zipfile
from urllib.parse import unquote

NAMES = ("demo", "extra")


def _bytes(content):
    return content if isinstance(content, bytes) else content.encode()


def _zip(files):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return out.getvalue()


def _tar(files, mode="w:gz"):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(_bytes(content))
            archive.addfile(entry, io.BytesIO(_bytes(content)))
    return out.getvalue()


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


def _python(url, name):
    info, file = f"{name}-1.0.dist-info", f"{name}-1.0-py3-none-any.whl"
    files = {
        f"{name}.py": f"print('{name} works')\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    wheel = _zip(files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))})
    link = f'<a href="{url}/simple/files/{file}#sha256={_sha256(wheel)}">{file}</a>'
    return {f"/simple/{name}/": f"<!DOCTYPE html><html><body>{link}</body></html>", f"/simple/files/{file}": wheel}


def _npm(url, name):
    about = {"name": name, "version": "1.0.0"}
    package = _tar({"package/package.json": json.dumps(about), "package/index.js": f"console.log('{name} works')"})
    path = f"/npm/{name}/-/{name}-1.0.0.tgz"
    dist = {"tarball": url + path, "integrity": "sha512-" + base64.b64encode(hashlib.sha512(package).digest()).decode()}
    dist["shasum"] = hashlib.sha1(package).hexdigest()
    page = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": about | {"dist": dist}}}
    return {f"/npm/{name}": json.dumps(page | {"time": {"1.0.0": "2020-01-01T00:00:00.000Z"}}), path: package}


def _cargo(url, name):
    crate = _tar(
        {
            f"{name}-1.0.0/Cargo.toml": f'[package]\nname = "{name}"\nversion = "1.0.0"\n',
            f"{name}-1.0.0/src/lib.rs": f'pub const SAYS: &str = "{name} works";',
        }
    )
    entry = {"name": name, "vers": "1.0.0", "deps": [], "features": {}, "cksum": _sha256(crate)}
    return {
        "/cargo/config.json": json.dumps({"dl": f"{url}/crates", "auth-required": True}),
        f"/cargo/{name[:2]}/{name[2:4]}/{name}": json.dumps(entry),
        f"/crates/{name}/1.0.0/download": crate,
    }


def _go(url, name):
    module = f"example.test/{name}"
    files = {"go.mod": f"module {module}\n", "a.go": f'package {name}\nconst Says = "{name} works"\n'}
    return {
        f"/go/{module}/@v/list": "v1.0.0\n",
        f"/go/{module}/@v/v1.0.0.info": '{"Version": "v1.0.0"}',
        f"/go/{module}/@v/v1.0.0.mod": files["go.mod"],
        f"/go/{module}/@v/v1.0.0.zip": _zip({f"{module}@v1.0.0/{path}": text for path, text in files.items()}),
    }


def _maven(url, name, group="test.example", version="1.0"):
    stem = f"/maven/{group.replace('.', '/')}/{name}/{version}/{name}-{version}"
    about = f"<groupId>{group}</groupId><artifactId>{name}</artifactId><version>{version}</version>"
    files = {
        f"{stem}.pom": f"<project><modelVersion>4.0.0</modelVersion>{about}</project>",
        f"{stem}.jar": _zip({"says.txt": f"{name} works\n"}),
    }
    return files | {f"{path}.sha1": hashlib.sha1(_bytes(content)).hexdigest() for path, content in files.items()}


def _ruby(url, name):
    about = (
        f"--- !ruby/object:Gem::Specification\nname: {name}\nversion: !ruby/object:Gem::Version\n  version: '1.0'\n"
        f"platform: ruby\nauthors: [a]\ndate: 2020-01-01 00:00:00.000000000 Z\nfiles: [lib/{name}.rb]\n"
        "require_paths: [lib]\nrubygems_version: 3.0.0\nspecification_version: 4\nsummary: a\ndependencies: []\n"
    )
    data = _tar({f"lib/{name}.rb": f"puts '{name} works'"})
    gem = _tar({"metadata.gz": gzip.compress(about.encode()), "data.tar.gz": data}, "w")
    return {f"/ruby/gems/{name}-1.0.gem": gem, f"/ruby/info/{name}": f"---\n1.0 |checksum:{_sha256(gem)}\n"}


class Mirror:
    """Call `open` with the server's URL. `served` has the paths of the successful requests."""

    def __init__(self, token):
        self.token, self.pages, self.served = token, {}, []

    def open(self, url):
        self.url = url
        for make in (_python, _npm, _cargo, _go, _maven, _ruby):
            for name in NAMES:
                self.pages |= make(url, name)
        self.pages |= _maven(url, "plexus-utils", "org.codehaus.plexus", "1.1")  # Maven 3.8 adds it to an extension
        sums = {name: hashlib.md5(self.pages[f"/ruby/info/{name}"].encode()).hexdigest() for name in NAMES}
        self.pages["/ruby/versions"] = "---\n" + "".join(f"{name} 1.0 {digest}\n" for name, digest in sums.items())

    def __call__(self, exchange):
        exchange.read()
        basic = base64.b64encode(f"ada:{self.token}".encode()).decode()
        if exchange.headers["Authorization"] not in (self.token, f"Bearer {self.token}", f"Basic {basic}"):
            return exchange.reply("who are you?", 401, [("WWW-Authenticate", 'Basic realm="mirror"')])
        if not (page := self.pages.get(path := unquote(exchange.path))):
            return exchange.reply("{}", 404)
        self.served.append(path)
        headers = {
            "Content-Type": "text/html" if path.endswith("/") else "application/octet-stream",
            "ETag": f'"{hashlib.md5(_bytes(page)).hexdigest()}"',
            "Cache-Control": "max-age=3600",
            "Vary": "Authorization",  # with which a cache may keep the token
        }
        return exchange.reply(page, headers=headers.items())
