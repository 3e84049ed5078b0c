"""The real pip, uv, npm and cargo in a real jail, against indexes on loopback."""

import json
import sys
from pathlib import Path

import pytest

from support.indexes import WHEEL_PATH, Index
from support.servers import Certificates
from support.user import SYSTEM_PATH, need, plant_hunter, secret, write

INDEX, FILES = "index.example.test", "files.example.test"
URL = f"https://{INDEX}"

CRATE = {"Cargo.toml": '[package]\nname = "a"\nedition = "2021"\n[dependencies]\ndemo = "1"\n', "src/lib.rs": ""}
INSTALL = {
    "pip": "pip install -q --retries 0 --disable-pip-version-check --target lib demo; python3 lib/demo.py",
    "uv": "uv pip install -q --python /usr/bin/python3 --target lib demo; python3 lib/demo.py",
    "npm": "npm install --fetch-retries 0 demo >&2; node node_modules/demo",
    "cargo": "cargo fetch --config net.retry=0; cat ~/.cargo/registry/src/*/demo-1.0.0/src/lib.rs",
}
every_tool = pytest.mark.parametrize("tool", INSTALL)


def settings(tool, url, token=None):
    """The files in HOME that point a tool at a mirror."""
    scheme, _, host = url.partition("://")
    python = f"{scheme}://ada:{token}@{host}/simple" if token else f"{url}/simple"
    cargo = f'[source.crates-io]\nreplace-with = "co"\n[registries.co]\nindex = "sparse+{url}/cargo/"\n'
    return {
        "pip": {".config/pip/pip.conf": f"[global]\nindex-url = {python}\n"},
        "uv": {".config/uv/uv.toml": f'[[index]]\nurl = "{python}"\ndefault = true\n'},
        "npm": {".npmrc": f"registry={url}/npm/\n" + (f"//{host}/npm/:_authToken={token}\n" if token else "")},
        "cargo": {
            ".cargo/config.toml": cargo,
            ".cargo/credentials.toml": f'[registries.co]\ntoken = "{token}"\n' if token else "",
        },
    }[tool]


@pytest.fixture
def developer(user):
    for program in ("npm", "cargo"):
        need(program, SYSTEM_PATH)
    user.add_to_path(Path(sys.executable).parent)
    user.commit({"package.json": '{"name": "a", "version": "1.0.0"}', **CRATE})
    return user


def configure(user, certificates, places, presets=("packages",)):
    resolve = ", ".join(f'"{host}:443" = "{server.address}"' for host, server in places.items())
    user.config(f"""
        [network]
        presets = {json.dumps(presets)}
        extra_ca = ["{certificates.ca}"]
        resolve = {{ {resolve} }}
    """)


@pytest.fixture
def mirror(developer, serve, certificates):
    def mirror(tool=None, *, files=None, token=None, presets=("packages",)):
        server = serve(index := Index(files, token), certificates)
        index.url = URL
        configure(developer, certificates, {INDEX: server, FILES: server}, presets)
        for path, text in settings(tool, URL, token).items() if tool else ():
            write(developer.home / path, text)
        return server

    return mirror


def hosts(server):
    return {request.headers["Host"] for request in server.requests}


def fails(user, script, *flags):
    done = user.ag("run", *flags, "--", "sh", "-ec", script, status=None)
    assert done.returncode not in (0, 125, 126, 127), done.stdout + done.stderr
    return done.stderr


@every_tool
@pytest.mark.sample(2)
def test_a_tool_installs_from_a_mirror_whose_token_cannot_be_found_inside(developer, mirror, tool):
    mirror(tool, token=(token := secret()))
    hunt = plant_hunter(developer, token, sys.prefix, sys.base_prefix)
    output = developer.inside(f"{INSTALL[tool]}; echo; {hunt}")
    assert "demo for" in output
    assert "searched" in output
    assert "FOUND" not in output
    assert developer.call("grep", "-rlsF", token, developer.data, developer.home / ".cache", status=None).stdout == ""


@every_tool
@pytest.mark.sample(1)
def test_a_tool_installs_from_a_mirror_on_localhost(developer, serve, certificates, tool):
    server = serve(index := Index())
    index.url = f"http://localhost:{server.port}"
    configure(developer, certificates, {})
    for path, text in settings(tool, index.url).items():
        write(developer.home / path, text)
    assert "demo for" in developer.inside(INSTALL[tool])


@pytest.mark.slow
def test_a_mirror_on_an_odd_port_is_trusted_by_the_ca_in_the_tools_own_settings(developer, serve, certificates):
    own = Certificates(developer.place / "own", ["localhost"])
    server = serve(index := Index(token=secret()), own)
    index.url = f"https://localhost:{server.port}"
    configure(developer, certificates, {})
    npmrc = write(developer.home / ".npmrc", settings("npm", index.url, index.token)[".npmrc"])
    fails(developer, INSTALL["npm"])
    npmrc.write_text(f"{npmrc.read_text()}cafile={own.ca}\n")
    assert developer.inside(INSTALL["npm"]) == "demo for node"


@pytest.mark.parametrize("tool", ["pip", "uv", "cargo"])
@pytest.mark.slow
def test_files_may_be_on_a_second_host(developer, mirror, tool):
    server = mirror(tool, files=f"https://{FILES}")
    assert "demo for" in developer.inside(INSTALL[tool])
    assert hosts(server) == {INDEX, FILES}


@pytest.mark.slow
def test_a_locked_install_goes_straight_to_the_host_that_the_index_names(developer, mirror):
    install = INSTALL["pip"].replace("lib demo", f"lib https://{FILES}{WHEEL_PATH}")
    server = mirror("pip")
    assert f"refused: {FILES}:443" in fails(developer, install)
    assert FILES not in hosts(server)
    server.respond.files = f"https://{FILES}"
    assert developer.inside(install) == "demo for python"


@pytest.mark.slow
def test_the_default_indexes_work_with_no_settings_at_all(developer, serve, certificates):
    """The default hosts' names come from the tools, and lead to the mock."""
    from pip._internal.models.index import PyPI

    registry = developer.sh("npm config get registry").split("/")[2]
    names = [PyPI.netloc, registry, FILES]
    own = Certificates(developer.place / "own", names)
    index = Index(files=f"https://{FILES}")
    index.url = f"https://{registry}"

    def respond(exchange):
        exchange.path = "/npm/demo" if exchange.path == "/demo" else exchange.path
        index(exchange)

    server = serve(respond, own)
    configure(developer, own, dict.fromkeys(names, server))
    script = "; rm -rf lib; ".join(INSTALL[tool] for tool in ("pip", "uv", "npm"))
    assert developer.inside(script).splitlines() == ["demo for python", "demo for python", "demo for node"]
    assert hosts(server) == set(names)


@pytest.mark.slow
def test_a_netrc_password_and_a_scopes_token_from_a_variable_work(developer, mirror):
    mirror(token=(token := secret()))
    write(developer.home / ".netrc", f"machine {INDEX} login ada password {token}\n", 0o600)
    write(developer.home / ".npmrc", f"@co:registry={URL}/npm/\n//{INDEX}/npm/:_authToken=${{TOKEN}}\n")
    developer.env |= {"TOKEN": token, "PIP_INDEX_URL": f"{URL}/simple", "UV_DEFAULT_INDEX": f"{URL}/simple"}
    scoped = "npm install --no-audit --no-update-notifier @co/demo >&2; node node_modules/@co/demo"
    output = developer.inside(f"{INSTALL['pip']}; rm -r lib; {INSTALL['uv']}; {scoped}")
    assert output.splitlines() == ["demo for python", "demo for python", "demo for node"]


@pytest.mark.slow
def test_a_resumed_task_still_has_the_token(developer, mirror):
    mirror("npm", token=secret())
    developer.task("true")
    developer.ag("daemon", "stop")
    assert developer.ag("resume", "t", "--", "sh", "-ec", INSTALL["npm"]).stdout.strip() == "demo for node"


def test_publishing_is_refused_until_the_host_is_allowed(developer, mirror):
    server = mirror("npm", token=secret())

    def writes():
        return [(request.command, request.path) for request in server.requests if request.command != "GET"]

    assert "403" in fails(developer, "npm publish")
    assert writes() == []
    developer.inside("npm publish", "--allow", INDEX)
    assert writes() == [("PUT", "/npm/a")]


@pytest.mark.slow
def test_npm_may_audit(developer, mirror):
    mirror("npm")
    assert "found 0 vulnerabilities" in developer.inside(f"{INSTALL['npm']}; npm audit")


@pytest.mark.slow
def test_without_the_preset_an_index_is_a_host_like_any_other(developer, mirror):
    server = mirror("pip", presets=())
    install = INSTALL["pip"].replace("lib demo", f"lib --index-url {URL}/simple demo")
    assert f"refused: {INDEX}:443" in fails(developer, f"test ! -e ~/.config/pip; {install}")
    assert server.connections == 0
    assert developer.inside(install, "--allow", INDEX) == "demo for python"


@pytest.mark.parametrize(
    ("tool", "path"), [("pip", "pip.conf"), ("uv", "uv.toml"), ("npm", ".npmrc"), ("cargo", ".cargo/config.toml")]
)
@pytest.mark.sample(1)
def test_a_repositorys_own_settings_widen_nothing(developer, mirror, tool, path):
    server = mirror()
    developer.commit({path: next(iter(settings(tool, URL).values()))})
    developer.env["PIP_CONFIG_FILE"] = str(developer.repo / "pip.conf")
    install = f"export PIP_CONFIG_FILE=pip.conf UV_HTTP_RETRIES=0; {INSTALL[tool]}"
    assert f"refused: {INDEX}:443" in fails(developer, install)
    assert server.connections == 0
    assert "demo for" in developer.inside(install, "--allow", INDEX)


def test_a_password_in_a_variable_that_is_passed_in_becomes_a_placeholder(developer, mirror):
    mirror(token=(token := secret()))
    developer.env["PIP_INDEX_URL"] = f"https://ada:{token}@{INDEX}/simple"
    config = developer.home / ".config/agentguard/config.toml"
    config.write_text('env.pass = ["PIP_*"]\n' + config.read_text())
    output = developer.inside(f"printenv PIP_INDEX_URL; {INSTALL['pip']}")
    assert "demo for" in output
    assert token not in output


def test_cargo_works_from_where_rustup_puts_it(developer, mirror):
    mirror("cargo", token=secret())
    write(developer.home / ".cargo/bin/cargo", f'#!/bin/sh\nexec {need("cargo", SYSTEM_PATH)} "$@"\n', 0o755)
    developer.add_to_path(developer.home / ".cargo/bin")
    assert "demo for" in developer.inside(INSTALL["cargo"])


@pytest.mark.parametrize("token", [None, "a-password-for-the-mirror"])
@pytest.mark.sample(1)
def test_a_readable_config_directory_shows_no_password_and_pip_still_works(developer, mirror, token):
    mirror("pip", token=token)
    write(developer.home / ".config/pip/note", "shown\n")
    config = developer.home / ".config/agentguard/config.toml"
    config.write_text('filesystem.read = ["~/.config/pip"]\n' + config.read_text())
    output = developer.inside(f"cat ~/.config/pip/*; {INSTALL['pip']}")
    assert "shown" in output
    assert "demo for" in output
    assert "a-password" not in output
