"""Request rules, the presets and levels made of them, and the decisions on addresses."""

import json

from support.proxy import http2  # noqa: F401  a fixture
from support.servers import OTHER
from support.shell import Shell
from support.user import secret, write


def test_rules_hold_for_a_real_client_also_when_it_disguises_its_method(user, network):
    server = network(more=f'rules = [{{ host = "{OTHER}", methods = ["DELETE"], path = "/r/**", action = "deny" }}]')
    shell = Shell(user)
    for status, flags, path in (
        (0, "-X DELETE", "other"),
        (0, "", "r/a"),
        (22, "-X DELETE", "r/a"),
        (22, "-X DELETE --noproxy '*'", "other/../r/a"),
        (22, "-H 'X-HTTP-Method-Override: DELETE'", "r/a"),
        (22, "-d x", "r/a?_method=delete"),
    ):
        for scheme in ("https", "http"):
            assert shell.run(f"curl -fsS --path-as-is {flags} '{scheme}://{OTHER}/{path}'")[0] == status
    assert f"DELETE https://{OTHER}/r/a" in shell.end()
    assert [request.path for request in server.requests] == ["/other"] * 2 + ["/r/a"] * 2


def test_explain_names_the_rule_and_its_file(user):
    user.config('[network]\nallow = ["b.test"]\nrules = [{ host = "b.test", path = "/admin/**", action = "deny" }]')
    explained = json.loads(user.ag("policy", "explain", "https://B.test./x/../admin/y?k=1", "--json").stdout)
    assert (explained["request"], explained["action"]) == ("GET https://b.test/admin/y", "deny")
    assert '"/admin/**"' in explained["reason"]
    assert explained["origin"].endswith("config.toml")
    assert "network.allow has b.test" in user.ag("policy", "explain", "b.test/x").stdout
    assert "--allow c.test" in user.ag("policy", "explain", "c.test").stdout
    assert "not a URL" in user.ag("policy", "explain", "https://a b/", status=125).stderr


def test_the_github_preset_reads_freely_and_asks_for_writes(user, serve, certificates):
    server = serve(tls=certificates)
    write(user.home / "bin/gh", f"#!/bin/sh\necho {(token := secret())}\n", 0o755)
    user.env["PATH"] += f":{user.home}/bin"
    user.add_to_path(user.home / "bin")
    user.config(f'network.extra_ca = ["{certificates.ca}"]\nnetwork.resolve."api.github.com:443" = "{server.address}"')
    api = 'curl -fsS -H "Authorization: token $GH_TOKEN" https://api.github.com'
    shell = Shell(user, "--preset=github")
    assert shell.run(f"{api}/user")[0] == shell.run(f"""{api}/graphql --json '{{"query": "{{ a }}"}}'""")[0] == 0
    for writing in ("/gists -d x", """/graphql --json '{"query": "mutation { a }"}'"""):
        shell.begin(api + writing)
        user.ag("deny", user.asked()["id"])
        assert shell.result()[0] == 22
    shell.end()
    assert [request.headers["Authorization"] for request in server.requests] == [f"token {token}"] * 2


def test_readonly_keeps_no_write_and_has_no_network(user, network):
    server = network()
    script = f"echo x > new; git add new; git commit -qm new; curl -fs https://{OTHER}/ || echo refused"
    assert user.inside(script, "--profile=readonly", "--name=looked", f"--allow={OTHER}") == "refused"
    assert (server.connections, user.branches()) == (0, [])
    assert "nothing of looked was kept" in user.ag("resume", "looked", status=125).stderr
    assert user.inside(script, "--name=t") == "hello from the server"
    assert user.branches() == ["agentguard/t"]
