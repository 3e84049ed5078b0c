"""The preset asks the real pip, uv, npm and cargo. Only the indexes' pages are made up."""

import asyncio
import base64
import json
import os
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from agentguard.policy.hosts import Target
from agentguard.toolchains import cache, host_env, index_finder
from agentguard.toolchains.index_finder import IndexFinder
from agentguard.toolchains.preset import Packages

from support.user import SYSTEM_PATH, need, secret, write

INDEX = Target("index.example.test", 443)
FILES = Target("files.example.test", 443)
URL = "https://index.example.test/simple"
PIP, UV, CARGO = ".config/pip/pip.conf", ".config/uv/uv.toml", ".cargo/config.toml"
TOOLS = Path(sys.executable).parent


class Indexes(Packages):
    """What the daemon has read of the user's settings, together with what a runner makes of it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        finder = IndexFinder.in_daemon(self)
        self.find, self.saw, self.configured = finder.find, finder.saw, finder.configured


class Machine:
    def __init__(self, place):
        self.home, self.repo, self.cache, self.bin = (place / name for name in ("own", "repo", "cache", "bin"))
        for folder in (self.home, self.repo, self.bin):
            folder.mkdir()
        self.env = {"HOME": str(self.home), "PATH": f"{self.bin}:{TOOLS}:{SYSTEM_PATH}"}

    def packages(self, placeholders=None, **env):
        if not (self.home / PIP).exists():
            env = {"PIP_CONFIG_FILE": os.devnull} | env  # this machine's own file would cost each test a second
        return Indexes(self.env | env, str(self.repo), str(self.cache), placeholders or {})

    def only(self, *names):
        for name in names:
            (self.bin / name).symlink_to(need(name, f"{SYSTEM_PATH}:{TOOLS}"))
        self.env["PATH"] = str(self.bin)

    def count_runs(self, name):
        log = write(self.bin / f"{name}.log", "")
        real = need(name, f"{TOOLS}:{SYSTEM_PATH}")
        write(self.bin / name, f'#!/bin/sh\necho "$@" >> {log}\nexec {real} "$@"\n', 0o755)
        return lambda: len(log.read_text().splitlines())

    def stored(self):
        return "".join(path.read_text() for path in self.cache.glob("*"))


class Pages:
    def __init__(self, pages=None):
        self.pages = pages or {}
        self.asked = []

    async def __call__(self, target, tls, path, headers):
        self.asked.append((target, path, headers))
        await asyncio.sleep(0)
        page = self.pages.get(path) if target == INDEX else None
        if isinstance(page, OSError):
            raise page
        return (404, b"") if page is None else (200, page.encode())

    def paths(self):
        return [path for target, path, _ in self.asked if target == INDEX]


@pytest.fixture
def machine(place):
    return Machine(place)


@pytest.fixture
def mirrored(machine):
    """A machine whose one tool is set to INDEX."""
    machine.only("uv")
    machine.env["UV_DEFAULT_INDEX"] = URL
    return machine


def find(packages, host, pages=None):
    return asyncio.run(packages.find(host, pages or Pages()))


def restart_daemon():
    cache._slots.clear()


def link(host, attributes=""):
    return f'<a {attributes} href="https://{host}/p/demo-1-py3-none-any.whl#sha256=00">demo</a>'


def probed(packages):
    pages = Pages()
    assert find(packages, "other.example.test", pages) == {}
    return {path.rsplit("/", 2)[-2] or "cargo": target for target, path, _ in pages.asked}


# Defaults


@pytest.fixture
def default_python_index(machine):
    """From pip's own code, where the preset does not look."""
    from pip._internal.models.index import PyPI

    return Target(PyPI.netloc, 443)


@pytest.mark.parametrize("programs", [["pip"], ["uv"], ["python3"]])
def test_any_one_python_tool_names_the_default_index(machine, default_python_index, programs, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(machine.repo / ".venv/bin/python"))
    machine.only(*programs)
    packages = machine.packages(PIP_CONFIG_FILE="")
    assert (packages.configured, packages.home_files, packages.notices) == ([], {}, [])
    assert find(packages, default_python_index.host) == {default_python_index: False}


def test_npm_names_its_default_registry(machine, user):
    url = user.call(need("npm", SYSTEM_PATH), "config", "get", "registry").stdout
    host = url.split("/")[2]
    assert find(machine.packages(), host) == {Target(host, 443): False}
    assert find(machine.packages(npm_config_registry=URL), host) == {}


def test_cargo_names_the_index_that_it_would_ask(machine):
    cargo = need("cargo", SYSTEM_PATH)
    target = probed(machine.packages())["cargo"]
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        env = {"CARGO_HTTP_PROXY": f"127.0.0.1:{proxy.getsockname()[1]}", "CARGO_NET_RETRY": "0"}
        with subprocess.Popen([cargo, "install", "none"], cwd=machine.repo, env=machine.env | env):
            with proxy.accept()[0] as connection:
                request = connection.recv(4096)
            proxy.close()
    assert request.startswith(f"CONNECT {target} ".encode())


def test_a_tool_at_its_defaults_is_asked_late_and_once(machine):
    runs = machine.count_runs("uv")
    tasks = [machine.packages() for _ in range(3)]
    assert runs() == 0

    async def many():
        await asyncio.gather(*(one.find(f"h{n}.example.test", Pages()) for one in tasks for n in range(5)))

    asyncio.run(many())
    restart_daemon()
    find(machine.packages(), "other.example.test")
    assert runs() == 1


def test_a_mirror_replaces_the_default_and_an_extra_index_does_not(machine, default_python_index):
    host = default_python_index.host
    assert find(machine.packages(PIP_INDEX_URL=URL, UV_INDEX_URL=URL), host) == {}
    assert find(machine.packages(PIP_EXTRA_INDEX_URL=URL, UV_INDEX_URL=URL), host) == {default_python_index: False}


def test_asking_leaves_nothing_in_home(machine):
    need("cargo", SYSTEM_PATH)
    files = {write(machine.home / ".npmrc", "prefix=/nonexistent\n")}
    files.add(write(machine.home / "pip.conf", f"[global]\nextra-index-url = {URL}\nlog = {machine.home}/log\n"))
    assert probed(machine.packages(PIP_CONFIG_FILE=str(machine.home / "pip.conf"))).keys() == {"pip", "cargo"}
    assert set(machine.home.rglob("*")) == files
    assert {path.suffix for path in machine.cache.iterdir()} == {".json"}


# The cache


def test_an_answer_is_kept_until_the_settings_change(machine):
    runs = machine.count_runs("pip")
    config = write(machine.home / ".config/pip/pip.conf", f"[global]\nindex-url = {URL}\n")
    assert machine.packages().configured == [INDEX]
    restart_daemon()
    assert machine.packages().configured == [INDEX]
    assert runs() == 1
    config.write_text("[global]\nindex-url = https://a.test/\n[install]\nindex-url = https://files.example.test/\n")
    assert machine.packages().configured == [FILES]
    assert machine.packages(PIP_INDEX_URL=URL).configured == [INDEX]


@pytest.mark.parametrize("content", ["", "[]", '{"version": 2, "expires": 1e12, "answer": {}}'])
def test_a_stored_answer_that_is_damaged_or_newer_is_not_used(machine, content):
    machine.packages(PIP_INDEX_URL=URL)
    (stored,) = machine.cache.glob("pip-*")
    stored.write_text(content)
    restart_daemon()
    assert machine.packages(PIP_INDEX_URL=URL).configured == [INDEX]


# The repository


def test_nothing_in_the_repository_is_run_or_read(machine, monkeypatch):
    ran = machine.home / "ran"
    for name in ("pip", "python3", "uv", "npm", "node", "cargo"):
        write(machine.repo / "bin" / name, f"#!/bin/sh\ntouch {ran}\n", 0o755)
    (machine.bin / "pip").symlink_to(machine.repo / "bin/pip")
    write(machine.bin / "uv", f"#!{machine.repo}/bin/python3\n", 0o755)
    (machine.home / "linked").symlink_to(machine.repo / "bin")
    write(machine.repo / "pip.conf", f"[global]\nindex-url = {URL}\n")
    write(machine.repo / "uv.toml", f'index-url = "{URL}"\n')
    write(machine.repo / ".npmrc", f"registry={URL}\n")
    write(machine.repo / ".cargo/config.toml", f'[registries.own]\nindex = "sparse+{URL}/"\n')
    names = {"PIP_CONFIG_FILE": "pip.conf", "UV_CONFIG_FILE": "uv.toml", "NPM_CONFIG_USERCONFIG": ".npmrc"}
    env = {name: str(machine.repo / file) for name, file in (names | {"CARGO_HOME": ".cargo"}).items()}
    monkeypatch.chdir(machine.repo)
    packages = machine.packages(**env, PATH=f"bin::{machine.repo}/bin:{machine.home}/linked:{machine.env['PATH']}")
    assert find(packages, INDEX.host) == {}
    assert not ran.exists()
    # The same settings count when they are not the repository's.
    elsewhere = Indexes(machine.env | env | {"PATH": SYSTEM_PATH}, "/nonexistent", str(machine.cache), {})
    assert len(elsewhere.home_files) == 4


def test_a_config_file_that_links_into_the_repository_is_reported(machine):
    (machine.home / ".npmrc").symlink_to(write(machine.repo / "npmrc", f"registry={URL}\n"))
    packages = machine.packages()
    assert packages.configured == []
    assert ".npmrc is part of the repository" in packages.notices[0]


# Credentials

NPM = f"@co:registry={URL}/\n//index.example.test/simple/"
OWN = f'[registries.own-co]\nindex = "sparse+{URL}/"\n'
CREDENTIALS = {
    "pip password": ({PIP: "[global]\nindex-url = https://ada:KEY@index.example.test/simple"}, {}),
    "pip token as user": ({}, {"PIP_EXTRA_INDEX_URL": "https://KEY@index.example.test/simple"}),
    "netrc": ({".netrc": "machine index.example.test login ada password KEY\n"}, {"PIP_INDEX_URL": URL}),
    "uv url": ({UV: '[pip]\nindex-url = "https://ada:KEY@index.example.test/simple"'}, {}),
    "uv variable": ({UV: f'[[index]]\nname = "own-co"\nurl = "{URL}"'}, {"UV_INDEX_OWN_CO_PASSWORD": "KEY"}),
    "npm token": ({".npmrc": f'{NPM}:_authToken = "KEY"'}, {}),
    "npm variable": ({".npmrc": NPM + ":_authToken=${TOKEN} ; from the vault"}, {"TOKEN": "KEY"}),
    "npm token alone": ({".npmrc": "//index.example.test/:_authToken=KEY"}, {}),
    "npm auth": ({".npmrc": f"{NPM}:_auth=PAIR64"}, {}),
    "npm password": ({".npmrc": f"{NPM}:_password=ALONE64\n//index.example.test/simple/:username=ada"}, {}),
    "npm url": ({}, {"NPM_CONFIG_REGISTRY": "https://ada:KEY@index.example.test/"}),
    "cargo file": ({CARGO: OWN, ".cargo/credentials.toml": '[registries.own-co]\ntoken = "Bearer KEY"'}, {}),
    "cargo variable": ({CARGO: OWN}, {"CARGO_REGISTRIES_OWN_CO_TOKEN": "KEY"}),
}


@pytest.mark.parametrize(("files", "env"), CREDENTIALS.values(), ids=CREDENTIALS)
def test_a_credential_becomes_a_placeholder_that_a_resume_keeps(machine, files, env):
    def forms(key):
        encoded = (base64.b64encode(text.encode()).decode() for text in (f"ada:{key}", key))
        return dict(zip(("KEY", "PAIR64", "ALONE64"), (key, *encoded), strict=True))

    def fill(text):
        for name, form in forms(key).items():
            text = text.replace(name, form)
        return text

    key = secret()
    for path, text in files.items():
        write(machine.home / path, fill(text))
    env = {name: fill(value) for name, value in env.items()}
    packages = machine.packages(**env)
    ((name, held),) = packages.secrets.items()
    assert (held.value(), packages.secret_hosts, packages.notices) == (key, {name: [str(INDEX)]}, [])
    assert find(packages, INDEX.host) == {INDEX: True}
    visible = json.dumps(packages.home_files) + machine.stored()
    assert not any(form in visible for form in forms(key).values())
    assert any(form in visible for form in forms(held.placeholder).values())
    assert machine.packages({name: held.placeholder}, **env).home_files == packages.home_files


def test_credentials_that_no_index_needs_stay_out(machine):
    write(machine.home / ".netrc", f"machine git.example.test login a password {secret()}\ndefault password b\n")
    write(machine.home / ".cargo/credentials.toml", f'[registry]\ntoken = "{secret()}"\n')
    write(machine.home / CARGO, OWN)
    packages = machine.packages(PIP_INDEX_URL=URL)
    assert (packages.secrets, set(packages.home_files)) == ({}, {PIP, CARGO})


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("http://ada:KEY@index.example.test/simple", "has no TLS"),
        ("https://index.example.test/simple?token=KEY", "has a query"),
        ("https://ada:12/KEY@index.example.test/simple", "unescaped password"),
        ("https://ada:KEY/x@index.example.test/simple", "not a valid"),
        ("https://ada:KEY%0A@index.example.test/simple", "control character"),
    ],
)
def test_a_credential_that_cannot_be_kept_safe_is_left_out_with_a_notice(machine, url, reason):
    key = secret()
    packages = machine.packages(PIP_INDEX_URL=url.replace("KEY", key))
    assert reason in packages.notices[0]
    assert "index-url = " in packages.home_files[PIP]  # or pip would turn to its default one
    assert packages.secrets == {}
    assert key not in f"{packages.home_files}{packages.notices}{machine.stored()}"


# Other settings


@pytest.mark.parametrize(
    ("path", "text"),
    [(PIP, "index-url KEY"), (UV, "index-url = KEY"), (UV, 'index = "KEY"'), (CARGO, 'registries = ["KEY"]')],
)
def test_broken_settings_give_a_notice_that_does_not_quote_them(machine, path, text):
    key = secret()
    write(machine.home / path, text.replace("KEY", key))
    packages = machine.packages(npm_config_registry=URL)
    (notice,) = packages.notices
    assert "its settings are not known" in notice
    assert key not in notice
    assert packages.configured == [INDEX]


def test_a_tool_that_hangs_is_given_up_on(machine, monkeypatch):
    monkeypatch.setattr(host_env, "TIMEOUT", 0.2)
    write(machine.bin / "npm", "#!/bin/sh\nsleep 600\n", 0o755)
    write(machine.home / ".npmrc", f"registry={URL}\n")
    assert any("npm gave no answer" in notice for notice in machine.packages().notices)


def test_local_indexes_are_left_out(machine):
    write(machine.home / PIP, f"[global]\nfind-links = /wheels\nextra-index-url =\n  file:///index\n  {URL}\n")
    write(machine.home / CARGO, '[source.crates-io]\nreplace-with = "v"\n[source.v]\ndirectory = "/vendor"\n')
    assert machine.packages().home_files == {PIP: f"[global]\nextra-index-url = {URL}\n"}


def test_uvs_variables_come_before_its_file(machine):
    write(machine.home / UV, '[[index]]\nname = "co"\nurl = "https://files.example.test/"\ndefault = true\n')
    assert tomllib.loads(machine.packages(UV_DEFAULT_INDEX=URL).home_files[UV])["index"] == [
        {"url": URL, "default": True},
        {"name": "co", "url": "https://files.example.test/", "explicit": True},
    ]


def test_private_cas_are_found_and_a_useless_one_is_reported(machine, certificates):
    write(machine.home / ".npmrc", f"cafile={certificates.ca}\n")
    packages = machine.packages(PIP_CERT=os.devnull)
    assert packages.ca_files == [str(certificates.ca)]
    assert "no certificate can be read" in packages.notices[0]


# Hosts that hold files


@pytest.mark.parametrize(
    "page",
    [
        link(FILES.host),
        '<base href="https://files.example.test/"><a href="demo-1.tar.gz">demo</a>',
        '<a href="//files.example.test/demo-1.tar.gz">demo</a>',
        '{"files": [{"url": "https://files.example.test/demo-1.tar.gz"}]}',
    ],
)
def test_a_file_host_is_learned_before_the_task_has_asked_for_any_page(mirrored, page):
    packages, pages = mirrored.packages(), Pages({"/simple/pip/": page})
    assert find(packages, FILES.host, pages) == {FILES: False}
    assert find(packages, "other.example.test", pages) == {}
    assert pages.paths() == ["/simple/pip/"]


def test_a_file_host_is_learned_from_a_page_that_the_task_asked_for(mirrored):
    packages = mirrored.packages(UV_DEFAULT_INDEX=f"https://ada:{secret()}@index.example.test/simple")
    pages = Pages({"/simple/demo/": link(FILES.host)})
    assert find(packages, FILES.host, pages) == {}
    packages.saw(INDEX, "/simple/demo/")
    assert find(packages, FILES.host, pages) == {FILES: False}
    (held,) = packages.secrets.values()
    assert base64.b64decode(pages.asked[-1][2]["Authorization"][6:]).decode() == f"ada:{held.placeholder}"


def test_nothing_that_an_author_writes_opens_a_host(mirrored):
    elsewhere = ["/project/demo/", "/simple/demo/demo-1.zip", "/simple/../project/", "/simple/%2e%2e/", "/demo"]
    page = link(FILES.host, 'rel="download"') + f'<a href="https://{FILES.host}/">home</a>'
    pages = Pages({"/simple/demo/": page} | dict.fromkeys(elsewhere, link(FILES.host)))
    packages = mirrored.packages(npm_config_registry="https://index.example.test/")
    for path in pages.pages:
        packages.saw(INDEX, path)
    assert find(packages, FILES.host, pages) == {}
    assert pages.paths() == ["/simple/pip/", "/simple/demo/"]


def test_cargos_file_host_is_learned_and_its_api_is_not(machine):
    machine.only("cargo")
    write(machine.home / CARGO, OWN)
    config = {"dl": "https://files.example.test/{crate}/{version}", "api": "https://api.example.test"}
    packages, pages = machine.packages(), Pages({"/simple/config.json": json.dumps(config)})
    assert find(packages, FILES.host, pages) == {FILES: False}
    assert find(packages, "api.example.test", pages) == {}


@pytest.mark.parametrize("host", ["localhost", "a.localhost", "intranet", "192.0.2.1", "::1", INDEX.host])
def test_no_index_is_asked_where_that_cannot_help(mirrored, host):
    pages = Pages()
    find(mirrored.packages(), host, pages)
    assert pages.asked == []


@pytest.mark.parametrize("page", [OSError("down"), "{", '{"files": [1]}', '<a href="https://[x/a.whl">', "<![x"])
def test_an_index_that_fails_opens_nothing(mirrored, page):
    assert find(mirrored.packages(), FILES.host, Pages({"/simple/pip/": page})) == {}


def test_an_index_that_was_down_is_asked_again(mirrored, monkeypatch):
    monkeypatch.setattr(index_finder, "KEEP_FAILURE", 0)
    packages = mirrored.packages()
    assert find(packages, FILES.host, Pages({"/simple/pip/": OSError("down")})) == {}
    assert find(packages, FILES.host, Pages({"/simple/pip/": link(FILES.host)})) == {FILES: False}


def test_npms_harmless_switches_are_copied_and_nothing_else(machine):
    write(
        machine.home / ".npmrc", "fund=false\nignore-scripts = true\naudit=KEY\nscript-shell=/x\nupdate-notifier=true"
    )
    files = machine.packages(npm_config_update_notifier="false").home_files
    assert files[".npmrc"] == "fund=false\nignore-scripts=true\nupdate-notifier=false\n"
