"""Where secrets come from, and that only a task's own key reaches a credential's host."""

import subprocess
from pathlib import Path

import pytest

from support.proxy import http2  # noqa: F401  a fixture
from support.servers import API, BEARER
from support.shell import Shell
from support.user import command_lines, need, secret, wait_for, write

GET = f"curl -fsS {BEARER} https://{API}/"


def keys(server):
    return [request.headers["Authorization"].removeprefix("Bearer ") for request in server.requests]


def with_credential(user, more):
    config = user.home / ".config/agentguard/config.toml"
    config.write_text(config.read_text().replace("source =", f"{more}, source ="))


def test_a_commands_answer_is_cached_and_fetched_again_on_a_401(user, network):
    token = write(user.home / "token", (wanted := ["first-token"])[0])

    def respond(exchange):
        body = exchange.read()
        exchange.reply(body, 200 if exchange.headers["Authorization"] == f"Bearer {wanted[0]}" else 401)

    server = network(respond, source="command:echo >> runs; cat token")
    shell = Shell(user)
    assert shell.run(GET)[0] == shell.run(GET)[0] == 0
    assert (user.home / "runs").read_text() == "\n"
    wanted[0] = "second-token"
    token.write_text(wanted[0])
    assert shell.run(f"{GET} -d kept") == (0, "kept")
    assert keys(server) == ["first-token"] * 3 + ["second-token"]
    assert user.alerts() == {}
    token.unlink()
    wanted[0] = "third-token"
    shell.run(GET)
    assert "API_KEY: it could not be read again" in shell.end()


def test_a_failing_command_is_named_but_not_quoted(user, network):
    network(source="command:echo $API_KEY >&2; exit 3")
    said = user.ag("run", "true").stderr
    assert "its command ended with status 3" in said
    assert user.env["API_KEY"] not in said


@pytest.fixture
def secret_service(user):
    run = user.place / "run"
    run.mkdir(mode=0o700)
    user.env |= {"DBUS_SESSION_BUS_ADDRESS": f"unix:path={run}/bus", "XDG_RUNTIME_DIR": str(run)}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    bus = user.start_program(need("dbus-daemon"), "--session", f"--address=unix:path={run}/bus", **quiet)
    wait_for((run / "bus").exists)
    service = user.start_program(need("gnome-keyring-daemon"), "--foreground", "--unlock", "-c", "secrets", **quiet)
    service.stdin.write(b"password")
    service.stdin.close()
    names = "dbus-send --session --print-reply --dest=org.freedesktop.DBus / org.freedesktop.DBus.ListNames"
    wait_for(lambda: "org.freedesktop.secrets" in user.sh(names))
    yield
    for process in (service, bus):
        process.terminate()
        process.wait()


def test_the_keyring(user, network, secret_service):
    server, key = network(source="keyring:example"), secret()
    assert "the keyring has no example" in user.ag("run", "true").stderr
    user.ag("secret", "set", "example", input=key + "\n")
    user.inside(GET)
    assert keys(server) == [key]
    assert list(user.home.glob(".local/share/keyrings/*.keyring"))
    user.ag("secret", "rm", "example")
    assert "has no example" in user.ag("secret", "rm", "example", status=125).stderr


def test_without_a_keyring_the_error_names_the_other_sources(user):
    assert "file: or command:" in user.ag("secret", "set", "example", input="key", status=125).stderr


def test_each_scheme_and_a_named_header(user, network):
    server = network()
    with_credential(user, 'header = "X-Service-Token"')
    forms = [("Authorization", "token {}"), ("X-Api-Key", "{}"), ("X-Service-Token", "{}")]
    user.inside("; ".join(f'curl -fsS -H "{name}: {form.format("$API_KEY")}" https://{API}/' for name, form in forms))
    assert [request.headers[name] for request, (name, _) in zip(server.requests, forms, strict=True)] == [
        form.format(user.env["API_KEY"]) for _, form in forms
    ]


STRANGER = "sk-0123456789abcdefghijklmn"
FOREIGN = (
    f"-H 'Authorization: Bearer {STRANGER}'",
    f"{BEARER} -H 'x-api-key: {STRANGER}'",
    f"{BEARER} -H 'X_Api_Key: {STRANGER}'",
    f'-H "Authorization: Bearer {STRANGER} $API_KEY"',
    f'-u "{STRANGER}:$API_KEY"',
    f"{BEARER} -G -d key={STRANGER}",
)


@pytest.mark.parametrize("other_keys", [False, True])
def test_a_strangers_key_is_refused_unless_the_user_wants_other_keys(user, network, other_keys):
    server = network()
    with_credential(user, f"other_keys = {str(other_keys).lower()}")
    script = "".join(f"curl -sS {flags} {scheme}://{API}/;" for flags in FOREIGN for scheme in ("https", "http"))
    done = user.ag("run", "--name=t", "sh", "-c", f"{script} {GET} -b session=strangers")
    assert done.stdout.count("another key than this task's own") == 2 * len(FOREIGN) * (not other_keys)
    assert len(server.requests) == 1 + 2 * len(FOREIGN) * other_keys
    assert ("Cookie" in server.requests[-1].headers) == other_keys
    assert STRANGER not in done.stderr + str(user.show("t")["refused"])


def test_no_secret_is_in_a_file_of_ours_or_in_any_command_line(user, network):
    key = secret()
    write(user.home / "token", key)
    network(lambda exchange: exchange.reply(exchange.headers["Authorization"], 500), source="command:cat token")
    shell = Shell(user)
    assert shell.run(f"curl -sv {BEARER} https://{API}/")[0] == 0
    daemon = user.daemon_pid()
    for line in (Path(f"/proc/{daemon}/cmdline").read_bytes(), *command_lines(daemon).values()):
        assert key.encode() not in line
    said = shell.end() + user.ag("show", "t", "--json").stdout + user.ag("policy", "show").stdout
    assert key not in said
    assert user.sh(f"grep -rl {key} {user.home}") == str(user.home / "token")
