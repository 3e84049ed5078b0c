"""A turn of the real Claude Code that commits, against a model that answers at once: bare, in srt and in agentguard."""

import functools
import json
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from network import serve_tls
from rig import Rig, Row

_HOST = "api.anthropic.com"
_COMMIT = "date +%N > work.txt && git add work.txt && git commit -qm work"
_TURN = "claude --dangerously-skip-permissions -p work"


class _Model(BaseHTTPRequestHandler):
    """Asks for one shell command, and then says that it is done."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.partition("?")[0] != "/v1/messages":
            self.send_error(404)
            return
        block: dict[str, Any] = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {}}
        delta, why = {"type": "input_json_delta", "partial_json": json.dumps({"command": _COMMIT})}, "tool_use"
        if b'"tool_result"' in request:
            block, delta, why = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}, "end_turn"
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": "msg_1", "role": "assistant", "model": json.loads(request)["model"], "content": []}
        events: dict[str, dict[str, Any]] = {
            "message_start": {"message": {**message, "type": "message", "usage": usage}},
            "content_block_start": {"index": 0, "content_block": block},
            "content_block_delta": {"index": 0, "delta": delta},
            "content_block_stop": {"index": 0},
            "message_delta": {"delta": {"stop_reason": why}, "usage": usage},
            "message_stop": {},
        }
        body = "".join(f"event: {kind}\ndata: {json.dumps({'type': kind, **one})}\n\n" for kind, one in events.items())
        head = f"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: {len(body)}\r\n\r\n"
        self.wfile.write((head + body).encode())

    do_GET = do_HEAD = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        pass


def turn(rig: Rig) -> Iterator[Row]:
    if not shutil.which("claude"):
        return
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        _run_with_only_loopback(rig)
        return
    with serve_tls(rig, _Model, _HOST, port=443):
        medians = rig.in_turn({way: functools.partial(_timed, rig, line) for way, line in _ways(rig).items()}, 15)
    bare = Row("bare", medians["bare"], "ms")
    yield from (Row(f"a turn of Claude Code, {way}", took, "ms", bare) for way, took in medians.items())


def _run_with_only_loopback(rig: Rig) -> None:
    """Run this part again in new namespaces, where the provider's name leads to loopback and nothing else exists."""
    (hosts := rig.home / "hosts").write_text(f"127.0.0.1 localhost {_HOST}\n")
    script = f"""
        ip link set lo up
        echo 443 > /proc/sys/net/ipv4/ip_unprivileged_port_start
        mount --bind {hosts} /etc/hosts
        exec setpriv --ambient-caps=-all --inh-caps=-all "$@"
    """
    unshare = ["unshare", "--net", "--mount", "--map-current-user", "--keep-caps", "sh", "-ec", script, "sh"]
    subprocess.run([*unshare, sys.executable, Path(__file__).with_name("run.py"), "claude"], check=True)


def _ways(rig: Rig) -> dict[str, str]:
    rig.env |= {"ANTHROPIC_API_KEY": "sk-ant-api03-made-up", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    rig.env["NODE_EXTRA_CA_CERTS"] = str(rig.home / "ca.pem")
    rig.config(f'network.resolve = {{ "{_HOST}:443" = "127.0.0.1:443" }}')
    files = {"denyRead": [], "allowWrite": [str(rig.home), "/tmp"], "denyWrite": []}
    hosts = {"allowedDomains": [_HOST, "127.0.0.1"], "deniedDomains": []}
    (rig.home / ".srt-settings.json").write_text(json.dumps({"network": hosts, "filesystem": files}))
    srt = {"in srt": f"srt -- {_TURN}"} if shutil.which("srt") else {}
    return {"bare": _TURN, **srt, "in agentguard": f"agentguard run {_TURN}"}


def _timed(rig: Rig, line: str) -> float:
    """Time a turn, and check that it has made one commit. A task is then removed, as a merged one would be."""
    before = int(rig.run("git rev-list --all --count"))
    took = rig.milliseconds(line)
    assert int(rig.run("git rev-list --all --count")) == before + 1, line
    for task in json.loads(rig.run("agentguard ls --json")):
        rig.run(f"sh -c 'agentguard rm {task['name']} && git branch -D {task['branch']}'")
    return took
