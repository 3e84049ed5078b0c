"""P4: a task never holds a managed credential. Each canary is first reached from outside."""

import os

import pytest

from support.canaries import ABSENT, only_outside
from support.requirements import need_ptrace
from support.runners import runner_pid
from support.user import descendants, plant_hunter, secret, write

pytestmark = pytest.mark.parametrize("started_by", ["user", "root"])


@pytest.fixture
def keyed(user, serve, certificates):
    """A credential whose server repeats what it is sent."""

    def echo(exchange):
        exchange.reply(str(exchange.headers), headers=[("X-Echo", exchange.headers["Authorization"])])

    server = serve(echo, certificates)
    user.env["API_KEY"] = key = secret()
    user.config(f"""
        env.pass = ["API_KEY", "ALIAS"]
        network.extra_ca = ["{certificates.ca}"]
        network.resolve = {{ "api.example.test:443" = "{server.address}" }}
        credentials.API_KEY = {{ hosts = ["api.example.test"], source = "env:API_KEY" }}
    """)
    return key, server


def test_p4_the_key_is_in_no_variable_file_memory_or_reply(user, keyed):
    key, server = keyed
    user.env["ALIAS"] = f"copy of {key}"
    hunt = plant_hunter(user, key)
    call = 'curl -fsSi -H "Authorization: Bearer $API_KEY" https://api.example.test/ > reply'
    output = user.inside(f'{call}; grep -c "Bearer $API_KEY" reply; {hunt}')
    assert server.requests[0].headers["Authorization"] == f"Bearer {key}"
    assert output.startswith("2\nsearched")
    # The hunter does find a key that agentguard does not manage.
    user.config('env.pass = ["API_KEY"]')
    found = user.inside(f'echo "$API_KEY" > ~/leak; {hunt}')
    assert all(place in found for place in ("/leak", "/environ", "the memory of"))


def memory_of(pid):
    with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for line in maps:
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if line.split()[1].startswith("rw"):
                memory.seek(start)
                yield memory.read(end - start)


def test_p4_the_key_is_in_no_memory_but_the_daemons_and_its_runners(user, keyed):
    need_ptrace()
    key, _ = keyed
    user.background("echo ready; exec sleep 600")
    daemon = user.daemon_pid()
    holders, unreadable = [], []
    for pid in (daemon, *descendants(daemon)):
        try:
            holders += [pid] if any(key.encode() in part for part in memory_of(pid)) else []
        except PermissionError:
            unreadable.append(pid)  # the guest's init, its monitor and runners, which only root can read
        except OSError:
            assert pid != daemon  # a short-lived child, such as du, has ended
    assert (set(holders) | set(unreadable)) >= (allowed := {runner_pid(user)})
    assert set(holders) <= allowed | {daemon}
    assert len(unreadable) <= (4 if os.getuid() else 0)
    user.ag("stop", "t")
    assert user.call("grep", "-rlF", key, user.data, status=None).stdout == ""


def test_p4_a_keys_file_is_hidden_even_in_a_visible_directory(user):
    path = write(user.home / "keys/api", secret())
    user.config('filesystem.read = ["~/keys"]')
    user.inside(f"grep canary {path}")
    user.config('filesystem.read = ["~/keys"]\ncredentials.K = { hosts = ["a.test"], source = "file:~/keys/api" }')
    only_outside(user, f"grep canary {path}", ABSENT)


def test_p4_a_keys_file_stays_hidden_when_it_is_renewed_by_a_rename(user):
    path, flag = write(user.home / "keys/api", secret()), write(user.home / "keys/flag", "")
    user.config('filesystem.read = ["~/keys"]\ncredentials.K = { hosts = ["a.test"], source = "file:~/keys/api" }')
    user.background(f"echo ready; until test -s {flag}; do sleep 0.05; done; cat {path}")
    write(user.home / "keys/new", secret()).replace(path)
    flag.write_text("go")
    assert user.wait("t")["exit_code"] == 1
    assert ABSENT in user.ag("logs", "t").stdout
