"""A company's proxy, with a password and a private CA."""

import base64
import contextlib
import socket
import threading
from urllib.parse import quote

import pytest

from support.servers import API, BEARER, OTHER
from support.user import secret, write

HELLO = "hello from the server"
FETCH = f"curl -fsS {BEARER} https://{API}/; curl -fsS https://{OTHER}/; curl -fsS http://{OTHER}/"


def splice_to(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


@pytest.fixture
def company(user, serve, certificates):
    """Only its proxy knows where the hosts are."""
    origin, password = serve(tls=certificates), f"p@ss/{secret()}"

    def respond(exchange):
        given = exchange.headers.get("Proxy-Authorization", "")
        if given != "Basic " + base64.b64encode(f"ada:{password}".encode()).decode():
            return exchange.reply(f"not {given}", 407)
        if exchange.command != "CONNECT":
            return exchange.reply(given if exchange.path.endswith("/echo") else HELLO + "\n")
        exchange.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        exchange.close_connection = True
        with socket.create_connection(("127.0.0.1", origin.port)) as onward:
            threading.Thread(target=splice_to, args=(exchange.connection, onward), daemon=True).start()
            return splice_to(onward, exchange.connection)

    proxy = serve(respond)
    proxy.origin, proxy.password = origin, password
    proxy.url = f"http://ada:{quote(password, safe='')}@{proxy.address}"
    proxy.configure = lambda more="": user.config(f"""
        credentials.API_KEY = {{ hosts = ["{API}"], source = "env:API_KEY" }}
        env.pass = ["ALL_PROXY", "MY_SETTING"]
        [network]
        allow = ["{OTHER}"]
        {more}
    """)
    proxy.configure()
    user.env |= {"API_KEY": secret(), "SSL_CERT_FILE": str(certificates.ca)}
    return proxy


def test_the_callers_proxy_and_ca_are_used_and_the_password_stays_outside(user, company):
    user.env |= dict.fromkeys(("HTTPS_PROXY", "ALL_PROXY", "MY_SETTING"), company.url)
    said = user.inside(f"{FETCH}; curl -fsS http://{OTHER}/echo; env; curl -si https://unknown.test/ || :")
    assert said.splitlines()[:3] == [HELLO] * 3
    assert [request.path for request in company.requests] == [
        f"{API}:443",
        f"{OTHER}:443",
        f"http://{OTHER}/",
        f"http://{OTHER}/echo",
    ]
    assert company.origin.requests[0].headers["Authorization"] == f"Bearer {user.env['API_KEY']}"
    for form in (company.password[5:], company.requests[0].headers["Proxy-Authorization"][6:]):
        assert form not in said
        assert user.sh(f"grep -rlF {form} {user.data} || :") == ""


def test_a_proxy_from_the_config_with_its_password_in_a_file(user, company):
    company.configure(f'proxy = "http://ada@{company.address}"\nproxy_password = "file:~/password"')
    assert "no password for the proxy" in user.ag("run", "true", status=125).stderr
    write(user.home / "password", "a wrong password")
    said = user.inside(f"curl -si https://{OTHER}/ || :; curl -s http://{OTHER}/")
    assert (said.count("with status 407"), "Basic" in said) == (2, False)
    write(user.home / "password", company.password)
    assert user.inside(FETCH).splitlines() == [HELLO] * 3


def test_a_password_in_the_config_is_refused_without_being_repeated(user, company):
    company.configure(f'proxy = "{company.url}"')
    said = user.ag("run", "true", status=125).stderr
    assert ("network.proxy_password" in said, company.password[5:] in said) == (True, False)


def test_no_proxy_goes_past_it(user, company):
    user.env |= {"HTTPS_PROXY": company.url, "NO_PROXY": ".example.test"}
    assert f"cannot resolve {OTHER}" in user.inside(f"curl -s http://{OTHER}/")
    assert company.connections == 0
