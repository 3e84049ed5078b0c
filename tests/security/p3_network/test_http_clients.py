"""Programs that know of no proxy, and programs with their own ideas of whom to trust."""

import sys
from pathlib import Path

import pytest

from support.servers import API, OTHER
from support.shell import Shell
from support.user import SYSTEM_PATH, need, wait_for

HELLO = "hello from the server"
NO_PROXY = "unset HTTPS_PROXY HTTP_PROXY https_proxy http_proxy"
CLIENTS = {
    "curl": ("curl", {}, "curl -fsS $url"),
    "openssl": (
        "openssl",
        {},
        r'printf "GET / HTTP/1.0\r\nHost: $host\r\n\r\n" | '
        "openssl s_client -quiet -verify_return_error $host:443 | tail -n 1",
    ),
    "python": ("python3", {}, """python3 -c 'import requests, sys; print(requests.get(sys.argv[1]).text)' $url"""),
    "node": ("node", {}, "node -e 'fetch(process.argv[1]).then(r => r.text()).then(console.log)' $url"),
    "java": (
        "java",
        {
            "Get.java": """
                class Get {
                    public static void main(String[] url) throws Exception {
                        new java.net.URL(url[0]).openStream().transferTo(System.out);
                    }
                }
            """
        },
        "java -XX:TieredStopAtLevel=1 Get.java $url",
    ),
    "go": (
        "go",
        {
            "get.go": """package main
                import ("io"; "net/http"; "os")
                func main() {
                    answer, problem := http.Get(os.Args[1])
                    if problem != nil { panic(problem) }
                    io.Copy(os.Stdout, answer.Body)
                }
            """
        },
        "CGO_ENABLED=0 go run get.go $url",
    ),
}


@pytest.mark.parametrize("client", [pytest.param(one, marks=[pytest.mark.slow] * (one == "go")) for one in CLIENTS])
@pytest.mark.sample(2)
def test_a_client_without_proxy_variables_reaches_an_opened_and_a_tunnelled_host(user, network, client):
    program, files, command = CLIENTS[client]
    server = network()
    user.add_to_path(Path(sys.executable).parent, Path(need(program, SYSTEM_PATH) if files else need("node")).parent)
    if files:
        user.commit(files)
    said = user.inside(f"{NO_PROXY}; for host in {API} {OTHER}; do url=https://$host/; {command}; done")
    assert [line for line in said.splitlines() if line] == [HELLO] * 2
    assert [request.headers["Host"].partition(":")[0] for request in server.requests] == [API, OTHER]


def test_a_program_with_an_empty_environment_trusts_the_tasks_ca(user, network):
    network()
    assert user.inside(f"env -i curl -fsS https://{API}/") == HELLO


def test_any_port_that_the_policy_names_and_no_other(user, serve):
    server = serve()
    user.config(f'network.resolve = {{ "db.test:5432" = "{server.address}", "db.test:5433" = "{server.address}" }}')
    script = f"{NO_PROXY}; curl -fsS db.test:5432; curl -s db.test:5433 || echo $?"
    assert user.inside(script, "--allow=db.test:5432").splitlines() == [HELLO, "7"]
    assert server.connections == 1


def test_no_query_leaves_and_a_denied_name_is_never_resolved(user):
    """The daemon is traced: a look-up opens /etc/hosts first. Nothing here has a network to send one to."""
    trace = user.place / "trace"
    daemon = user.start_program(
        need("strace"), "-fqq", "-e", "trace=openat", "-o", trace, user.program, "daemon", "run"
    )
    wait_for((user.data / "control.sock").exists)

    def look_ups():
        return sum('"/etc/hosts", O_RDONLY|O_CLOEXEC' in line for line in trace.read_text().splitlines())

    shell = Shell(user, "--allow=allowed.test")
    assert shell.run("getent ahostsv4 allowed.test")[1].startswith("127.")  # from the stub
    ask = "python3 -c \"import socket; s = socket.create_connection(('127.0.0.1', {})); {}\""
    port = shell.run("echo ${HTTP_PROXY##*:}")[1]
    connect = r"s.send(b'CONNECT {}:443 HTTP/1.1\r\nHost: x\r\n\r\n'); print(s.recv(12))"
    assert shell.run("getent ahostsv4 denied.test")[0] == 2
    before = look_ups()
    assert "403" in shell.run(ask.format(port, connect.format("denied.test")))[1]
    assert look_ups() == before
    assert "502" in shell.run(ask.format(port, connect.format("allowed.test")))[1]
    assert look_ups() > before
    assert "refused: denied.test" in shell.end()
    user.ag("daemon", "stop")
    daemon.communicate()


@pytest.mark.parametrize("way", ["", "-proxy ${HTTPS_PROXY#http://}"], ids=["resolver", "proxy"])
def test_a_tunnel_carries_no_handshake_for_another_site(user, network, way):
    server = network()
    get = rf'printf "GET / HTTP/1.0\r\n\r\n" | openssl s_client -quiet {way} -connect {OTHER}:443'
    shell = Shell(user)
    assert HELLO in shell.run(f"{get} -servername {OTHER.upper()}")[1]
    for other in ("-servername files.example.test", "-noservername"):
        assert "access denied" in shell.run(f"{get} {other}")[1]
    assert len(server.requests) == 1
    assert "its TLS handshake names no server" in shell.end()


def test_a_redirect_is_the_clients_to_follow_and_faces_the_policy_again(user, network):
    server = network(lambda exchange: exchange.reply("", 302, [("Location", "http://elsewhere.test/")]))
    assert user.inside(f"curl -s -w '%{{http_code}}' https://{API}/") == "302"
    assert "elsewhere.test:80 was refused" in user.inside(f"curl -sL https://{API}/")
    assert len(server.requests) == 2
