"""What one task can make the proxy hold."""

import re
import threading
from pathlib import Path

import pytest

from agentguard.proxy import limits

from support.servers import API, BEARER, OTHER
from support.shell import Shell

CROWD = f"""
import os, socket, time
address = "127.0.0.1", int(os.environ["HTTP_PROXY"].rpartition(":")[2])
crowd = [socket.create_connection(address) for _ in range({limits.CONNECTIONS} - 1)]
for _ in range(2):
    crowd.append(last := socket.create_connection(address))
    last.sendall(b"GET http://{OTHER}/ HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n")
    print(last.makefile().readline().strip())
print("ready", flush=True)
time.sleep(100)
"""


def test_a_task_has_so_many_connections_and_another_has_its_own(user, network):
    network()
    user.commit({"crowd.py": CROWD})
    user.background("python3 crowd.py")
    assert user.ag("logs", "t").stdout.splitlines()[:2] == [
        "HTTP/1.1 200 OK",
        f"HTTP/1.1 503 agentguard: over {limits.CONNECTIONS} connections at once",
    ]
    assert user.inside(f"curl -fsS http://{OTHER}/") == "hello from the server"


def test_one_tasks_flood_does_not_stall_anothers_stream(user, network):
    """The flood never ends by itself, so the stream's events can only have come in the midst of it."""
    flooded = threading.Semaphore(0)

    def flood():
        while True:
            flooded.release()
            yield bytes(1 << 20)

    def events():
        for number in range(20):
            while flooded.acquire(blocking=False):
                pass
            assert flooded.acquire(timeout=60)
            yield b"%d " % number

    network(lambda exchange: exchange.stream(flood() if exchange.path == "/flood" else events()))
    downloads = f"for host in {API} {OTHER} {API} {OTHER}; do curl -so /dev/null https://$host/flood & done"
    user.background(f"{downloads}; echo ready; while :; do curl -s http://refused.test/ >/dev/null; done")
    assert user.inside(f"curl -fsS https://{API}/").split() == list(map(str, range(20)))
    assert user.show("t")["state"] == "running"


@pytest.mark.parametrize("size", [100 << 20, pytest.param(1 << 30, marks=pytest.mark.slow)])
def test_a_large_download_and_upload_add_little_to_the_daemon(user, network, size):
    def respond(exchange):
        if exchange.command == "GET":
            return exchange.stream(bytes(1 << 20) for _ in range(size >> 20 if exchange.path == "/large" else 1))
        return exchange.reply(str(sum(map(len, exchange.pieces()))))

    def kib(name):
        return int(re.search(rf"{name}:\s+(\d+)", (daemon / "status").read_text())[1])

    network(respond, source="command:echo $API_KEY")  # so that the proxy would like to keep the body for a 401
    shell = Shell(user)
    assert shell.run(f"curl -fsS {BEARER} https://{API}/ | wc -c")[1] == str(1 << 20)
    daemon = Path(f"/proc/{user.daemon_pid()}")
    (daemon / "clear_refs").write_text("5")
    before = kib("VmRSS")
    assert shell.run(f"curl -fsS {BEARER} https://{API}/large | (sleep 1; wc -c)")[1] == str(size)
    assert shell.run(f"head -c {size} /dev/zero | curl -fsS {BEARER} -T - https://{API}/")[1] == str(size)
    print(f"added {kib('VmHWM') - before} KiB")
    assert kib("VmHWM") - before < 20_000_000 / 1024
    shell.end()
