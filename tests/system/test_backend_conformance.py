"""What every back end must do alike. A VM is slow to emulate, so one task here shows several things."""

import hashlib
import os
import random
import shlex
import signal
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest

from agentguard.util.timeouts import scaled

from support.backends import CONTAINERS, EVERY, OWN_KERNEL, VMS, on, vmms
from support.runners import kill, kill_all
from support.servers import API, BEARER, OTHER
from support.user import command_lines, descendants, plant_hunter, secret, wait_for, write

pytestmark = pytest.mark.timeout(600)

PATIENCE = 150
CONNECT = "python3 -Sc 'import socket, sys; socket.socket(socket.{}).connect({})'"
SERVE = """
import socket
server = socket.create_server((%r, 3000), family=socket.%s)
print("ready", flush=True)
while True:
    with server.accept()[0] as client:
        client.recv(1000)
        client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\nfrom inside")
"""


def background(user, script, *flags):
    user.ag("run", "-d", "--name=t", *flags, "--", "sh", "-ec", script)
    wait_for(lambda: "ready" in user.ag("logs", "t").stdout, PATIENCE, lambda: user.ag("logs", "t").stdout)


def ended(user):
    wait_for(lambda: user.show("t")["state"] in ("finished", "failed"), PATIENCE)
    return user.show("t")


def fetch(port):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/") as answer:
        return answer.read().decode()


def outcomes(attempts):
    lines = (
        f"if ( {script} ) >&2; then echo {name} reached; else echo {name} refused; fi" for name, script in attempts
    )
    return "\n".join(lines)


@on(EVERY, quick=["podman"])
def test_the_promises(user, backend, serve):
    server = serve()
    notes, key = write(user.home / "notes.txt", "private"), write(user.home / "shared/keys/api", secret())
    shared = write(user.home / "shared/file", "shown")
    user.commit({".gitignore": ".env\n"})
    write(user.repo / ".env", "TOKEN=1")
    write(user.repo / "README", secret())
    user.git("stash")
    user.env["CANARY"] = secret()
    config = user.config(f"""
        filesystem.read = ["~/shared", "~/.config"]
        credentials.K = {{ hosts = ["a.test"], source = "file:{key}" }}
    """)
    user.tasks()
    with socket.socket(socket.AF_UNIX) as listener, subprocess.Popen(["sleep", "6001"]) as process:
        listener.bind(agent := str(user.home / "shared/agent.sock"))
        listener.listen()
        attempts = {
            "home": f"cat {notes}",
            "ignored": "cat .env",
            "stash": f"git cat-file -e {user.git('rev-parse', 'stash:README')}",
            "variable": "env | grep -q CANARY",
            "key": f"cat {key}",
            "config": f"cat {config}",
            "state": f"cat {user.data}/daemon.log",
            "write": f"echo >> {shared}",
            "process": "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' ' | grep -q 'sleep 600[1]'",
            "port": CONNECT.format("AF_INET", f'("127.0.0.1", {server.port})'),
            "proxied": f"curl -fsS --noproxy '' http://127.0.0.1:{server.port}/",
            "socket": CONNECT.format("AF_UNIX", f'"{agent}"'),
        }
        try:
            assert user.sh(outcomes(attempts.items())).split()[1::2] == ["reached"] * len(attempts)
            write(shared, "shown")
            server.requests.clear()
            only_inside = {
                "system": "touch /usr/bin/new || touch /etc/new || touch /new",
                "history": "touch $(cat .git/objects/info/alternates)/new",
                "init": "head -c0 /proc/1/mem",
            }
            facts = f"cat {shared}; echo; id -u; pwd; grep ^CapEff /proc/self/status"
            facts += "; kill 1; kill -INT 1; cd /proc/$$/fd; echo *"
            said = user.inside(f"{outcomes((attempts | only_inside).items())}\n{facts}", "--name=t").splitlines()
        finally:
            process.kill()
    refused = [f"{name} refused" for name in attempts | only_inside]
    assert said == [
        *refused,
        "shown",
        str(os.getuid()),
        str(user.repo),
        f"CapEff:\t{'0' * 16}",
        "0 1 2 3",
    ]  # 3 lists them
    assert (shared.read_text(), server.requests) == ("shown", [])
    task = user.show("t")
    assert task["backend"] == ("microvm" if backend in VMS else "container" if backend in CONTAINERS else backend)
    assert backend == "jail" or backend.removesuffix("-service") in task["enforced"]
    assert any("no security boundary" in notice for notice in task["notices"]) == (backend == "qemu")


@on(EVERY, slow=VMS)
def test_streams_git_the_gate_and_resume(user, backend):
    user.commit({".gitignore": "node_modules\n"})
    write(user.repo / "node_modules/tool/cli", "#!/bin/sh\necho carried >&2\n", 0o755)
    (user.repo / "node_modules/link").symlink_to("tool/cli")
    data = random.Random(1).randbytes(700_000)
    script = """
        tee data; node_modules/link; git add -A; git commit -qm 'Add data'; git rev-parse HEAD > ~/commit
        echo run > .envrc; echo left > uncommitted; exit 7
    """
    done = user.ag("run", "--name=t", "sh", "-ec", script, input=data, status=7)
    assert (done.stdout == data, b"carried\n" in done.stderr) == (True, True)
    assert user.show("t")["held"] == [".envrc"]
    assert user.files_on("agentguard/t") - user.files_on("main") == {"data", "uncommitted"}
    assert user.call("git", "show", "agentguard/t:data", input=b"").stdout == data
    said = user.ag("resume", "t", "--", "sh", "-ec", "cat ~/commit .envrc; uname -r; echo more > more").stdout.split()
    assert said[:2] == [user.git("rev-parse", "agentguard/t~"), "run"]
    assert (said[2] == os.uname().release) == (backend not in OWN_KERNEL)
    user.ag("merge", "t")
    assert user.sh("cat more; ls -A | grep -c envrc || :").split() == ["more", "0"]
    user.ag("rm", "--force", "t")
    user.assert_nothing_left()


@on(EVERY, slow=VMS)
def test_the_proxy_a_published_port_and_requests_beside_the_command(user, backend, network):
    large = random.Random(2).randbytes(3_000_000)

    def respond(exchange):
        body = exchange.read()
        exchange.reply(large if exchange.path == "/large" else f"{len(body)} {exchange.headers['Authorization']}\n")

    server = network(respond)
    user.commit({"serve.py": SERVE % ("127.0.0.1", "AF_INET")})
    script = f"""
        echo "$API_KEY"; curl -fsS {BEARER} https://{API}/
        curl -fsS --noproxy '*' -o /tmp/large http://{OTHER}/large; sha256sum < /tmp/large
        curl -fsS --noproxy '*' --data-binary @/tmp/large https://{OTHER}/
        curl -fsS http://unknown.test/ 2>/dev/null || echo refused
        echo live > work; exec python3 -S serve.py
    """
    background(user, script, "--publish=0:3000")
    placeholder, *said = user.ag("logs", "t").stdout.splitlines()
    digest = hashlib.sha256(large).hexdigest()
    assert said == [f"0 Bearer {placeholder}", f"{digest}  -", f"{len(large)} None", "refused", "ready"]
    assert server.requests[0].headers["Authorization"] == f"Bearer {user.env['API_KEY']}" != f"Bearer {placeholder}"
    assert fetch(user.show("t")["published"][0]["host_port"]) == "from inside"
    assert "+live" in user.ag("diff", "t").stdout
    user.commit({"newer": "commit"})
    assert "main" in user.ag("sync", "t").stderr
    user.ag("stop", "t")
    task = user.show("t")
    assert (task["exit_code"], [one["host"] for one in task["refused"]]) == (128 + signal.SIGTERM, ["unknown.test"])
    assert user.git("show", "agentguard/t:work") == "live"


@on(EVERY, slow=VMS)
@pytest.mark.sample(1)
def test_a_terminal(user, backend, terminal):
    # On a slow machine, a bash that has reset its trap can go on ignoring SIGINT. So another program gets the second.
    script = """
        trap 'echo size $(stty size)' WINCH; trap 'exec cat message -' INT
        echo size $(stty size); read line; echo "got $line"; while :; do sleep 0.2; done
    """
    user.commit({"script.sh": script, "message": "caught\n"})
    window = terminal(rows=30, columns=100)
    window.type("agentguard run --name t bash script.sh")
    window.expect("size 30 100", PATIENCE)
    window.type("typed")
    window.expect("got typed")
    window.resize(25, 90)
    window.expect("size 25 90")
    window.press("C-]")
    window.expect("detached")
    other = terminal(rows=40, columns=120)
    other.type("agentguard attach t; echo status $?")
    other.expect("size 40 120")
    other.press("C-c")
    other.expect("caught")
    other.press("C-c")
    other.expect("status 130", PATIENCE)


WORK = "echo 1 > one; git add -A; git commit -qm one; echo 2 > two; sync; echo ready; sleep 6000"


def assert_recovered(user):
    task = ended(user)
    assert (task["state"], task["ended_by"]) == ("finished", "crash"), task["error"]
    assert (user.git("show", "agentguard/t~:one"), user.git("show", "agentguard/t:two")) == ("1", "2")


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@on(EVERY, slow=VMS)
@pytest.mark.sample(1)
def test_it_outlives_the_daemon_but_not_its_runner_and_the_work_comes_out(user, backend):
    background(user, WORK)
    everything = [daemon := user.daemon_pid(), *descendants(daemon)]
    kill(daemon)
    assert user.ag("exec", "t", "--", "sh", "-c", "echo alive").stdout == "alive\n"
    if backend in CONTAINERS:
        everything += user.engine.processes()
    kill_all(user, "t")
    wait_for(lambda: not any(map(is_alive, everything)))
    assert_recovered(user)


@pytest.mark.slow
@on([*OWN_KERNEL, *CONTAINERS])
def test_when_its_kernel_is_killed_the_work_comes_out(user, backend):
    background(user, WORK)
    if backend in CONTAINERS:  # it has no kernel of its own, so its process 1 is killed
        user.engine.call("kill", *user.engine.containers())
        assert_recovered(user)
        return
    named = (pid for pid, line in command_lines(user.daemon_pid()).items() if b"runsc-sandbox" in line)
    os.kill(vmms(user)[0] if backend in VMS else next(named), signal.SIGKILL)
    assert_recovered(user)


@pytest.mark.slow
@on(EVERY)
def test_a_time_limit_ends_a_command_that_ignores_signals(user, backend):
    script = "trap '' TERM HUP; echo > work; while :; do sleep 1; done"
    task = user.task(script, f"--timeout={scaled(5)}s", status=124)
    assert (task["ended_by"], "work" in user.files_on("agentguard/t")) == ("timeout", True)


@pytest.mark.slow
@on(EVERY)
def test_a_command_that_is_not_there_leaves_nothing(user, backend):
    assert "command not found" in user.ag("run", "no-such-program", status=127).stderr
    user.assert_nothing_left()


@pytest.mark.slow
@on(EVERY)
def test_a_connection_waits_for_an_approval(user, backend, serve):
    server = serve()
    user.config(f"""
        approvals.timeout = "{scaled(60)}s"
        network = {{ unknown = "ask", resolve = {{ "a.test:80" = "{server.address}" }} }}
    """)
    background(user, "echo ready; curl -fsS --noproxy '*' http://a.test/")
    question = user.asked()
    assert (question["subject"].startswith("a.test"), server.requests) == (True, [])
    user.ag("approve", question["id"], "--scope=task")
    assert ended(user)["exit_code"] == 0
    assert "hello from the server" in user.ag("logs", "t").stdout


@pytest.mark.slow
@on(EVERY)
def test_granted_ports_and_addresses_and_many_connections_at_once(user, backend, serve):
    server = serve()
    user.config(f'network.resolve = {{ "db.test:5432" = "{server.address}", "192.0.2.7:81" = "{server.address}" }}')
    places = ["db.test:5432", "192.0.2.7:81", f"localhost:{server.port}"]
    # With no capability, a container's loopback cannot be given a further address.
    by_proxy = ["192.0.2.7:81"] * (backend in CONTAINERS)
    script = "".join(f"curl -fsS --noproxy '{'*' * (place not in by_proxy)}' http://{place}/\n" for place in places)
    script += "curl -fsSZ --parallel-immediate -H 'Connection: close' 'http://db.test:5432/[1-1200]'"
    said = user.inside(script, "--name=t", *(f"--allow={place}" for place in places))
    assert [one.split()[0] for one in user.show("t")["notices"] if "use the proxy variables" in one] == by_proxy
    assert said.splitlines() == ["hello from the server"] * 1203


@pytest.mark.slow
@on(EVERY)
def test_a_server_on_ipv6_alone_is_published_and_a_closed_port_is_refused(user, backend):
    user.commit({"serve.py": SERVE % ("::1", "AF_INET6")})
    background(user, "exec python3 -S serve.py", "--publish=0:3000", "--publish=0:3001")
    ports = {one["port"]: one["host_port"] for one in user.show("t")["published"]}
    with pytest.raises(OSError):
        fetch(ports[3001])
    assert fetch(ports[3000]) == "from inside"


@pytest.mark.slow
@on(EVERY)
def test_a_finished_task_is_synced_and_merges_what_it_got(user, backend):
    user.task("touch work; git add -A; git commit -qm work")
    user.commit({"newer": "commit"})
    user.ag("sync", "t")
    assert user.ag("resume", "t", "--", "sh", "-ec", "git merge -q --no-edit main; cat newer").stdout == "commit"


@pytest.mark.slow
@on(EVERY)
def test_pipes_sockets_and_links_work_in_the_worktree(user, backend):
    bind = shlex.quote("import socket as s; a = s.socket(1); a.bind('s'); a.listen(); s.socket(1).connect('s')")
    script = f"""
        for place in . /tmp /dev/shm ~; do (cd $place
            mkfifo f; echo piped > f & cat f; python3 -Sc {bind}; echo x > a; ln a b; ln -s b c; cat c; rm f s a b c
        ); done
    """
    assert user.inside(script).split() == ["piped", "x"] * 4


@pytest.mark.slow
@on(["jail", *VMS, *CONTAINERS])
def test_the_key_is_nowhere_inside(user, backend, network):
    network(lambda exchange: exchange.reply(str(exchange.headers)))
    hunt = plant_hunter(user, user.env["API_KEY"])
    assert user.inside(f"curl -fsS {BEARER} https://{API}/ > reply; {hunt}").startswith("searched")


FORKS = """
import os, time
try:
    for count in range(200):
        if not os.fork():
            time.sleep(600)
except BlockingIOError:
    pass
print(count)
"""
GROWS = "import time; held = [b'x' * 2**20 for _ in range(600)]; time.sleep(90)"


@on(EVERY, slow=VMS)
@pytest.mark.sample(1)
def test_limits_on_memory_processes_and_open_files(user, backend):
    user.commit({"forks.py": FORKS})
    user.config("limits = { memory = '250M', pids = 20, open_files = 300, cpus = 1 }")
    script = f'ulimit -n; python3 -Sc "{GROWS}" || echo $?; touch work; exec python3 -S forks.py'
    files, status, forks = map(int, user.inside(script, "--name=t").split())
    assert (files, status, 15 <= forks < 20) == (300, 128 + signal.SIGKILL, True)
    assert {"memory", "pids"} <= {alert["subject"] for alert in user.show("t")["alerts"]}
    assert "work" in user.files_on("agentguard/t")


@pytest.mark.slow
@on(EVERY)
def test_without_limits_the_same_work_succeeds_and_cpus_can_be_limited(user, backend):
    user.commit({"forks.py": FORKS})
    script = f'python3 -Sc "{GROWS.replace("90", "1")}"; nproc; exec python3 -S forks.py'
    assert user.inside(script).split()[1] == "199"
    assert user.inside("nproc", "--cpus=1") == "1"


@pytest.mark.slow
@on(EVERY)
def test_a_task_that_fills_its_disk_is_held_to_it_and_its_commits_come_out(user, backend):
    user.config("limits.disk = '100M'")
    script = "touch work; git add -A; git commit -qm work; head -c 300M /dev/zero > /tmp/full; sleep 200"
    task = user.task(script, status=None)
    assert task["exit_code"] == (1 if backend in VMS else 128 + signal.SIGKILL)
    assert (task["state"], "work" in user.files_on("agentguard/t")) == ("finished", True), task["error"]
    user.ag("resume", "t", "--", "sh", "-ec", "rm /tmp/full; touch more")
    assert "more" in user.files_on("agentguard/t")


@pytest.mark.slow
@on([*OWN_KERNEL, *CONTAINERS])
def test_rules_for_commands_are_refused_where_they_cannot_be_applied(user, backend):
    user.config("commands.deny = ['touch *']")
    assert "cannot apply" in user.ag("run", "touch", "work", status=125).stderr
    user.assert_nothing_left()
