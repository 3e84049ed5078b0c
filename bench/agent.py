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

_COMMIT = "date +%N > work.txt && git add work.txt && git commit -qm work"
_TURN = "claude --dangerously-skip-permissions -p work"


class _Model(BaseHTTPRequestHandler):
    """Asks for one shell command, and then says that it is done."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["Content-Length"]))
        block: dict[str, Any] = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {}}
        delta, why = {"type": "input_json_delta", "partial_json": json.dumps({"command": _COMMIT})}, "tool_use"
        if b'"tool_result"' in request:
            block, delta, why = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}, "end_turn"
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": "msg_1", "role": "assistant", "model": json.loads(request)["model"], "content": []}
        events = {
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

    def log_message(self, format: str, *args: Any) -> None:
        pass


def turn(rig: Rig) -> Iterator[Row]:
    if not shutil.which("claude"):
        return
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        # An agent is run only where there is no other network than loopback.
        inside = 'ip link set lo up && exec setpriv --ambient-caps=-all --inh-caps=-all "$@"'
        alone = ["unshare", "--net", "--map-current-user", "--keep-caps", "sh", "-c", inside, "sh"]
        subprocess.run([*alone, sys.executable, Path(__file__).with_name("run.py"), "claude"], check=True)
        return
    with serve_tls(rig, _Model, "api.anthropic.com") as port:
        medians = rig.in_turn({way: functools.partial(_timed, rig, line) for way, line in _ways(rig, port).items()}, 15)
    bare = Row("bare", medians["bare"], "ms")
    yield from (Row(f"a turn of Claude Code, {way}", took, "ms", bare) for way, took in medians.items())


def _ways(rig: Rig, port: int) -> dict[str, str]:
    rig.env |= {"ANTHROPIC_API_KEY": "sk-ant-api03-made-up", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    rig.config(f"""
        [network]
        extra_ca = ["{rig.home}/ca.pem"]
        resolve = {{ "api.anthropic.com:443" = "127.0.0.1:{port}" }}
    """)
    files = {"denyRead": [], "allowWrite": [str(rig.home), "/tmp"], "denyWrite": []}
    hosts = {"allowedDomains": ["localhost", "127.0.0.1"], "deniedDomains": []}
    (rig.home / ".srt-settings.json").write_text(json.dumps({"network": hosts, "filesystem": files}))
    direct = f"env ANTHROPIC_BASE_URL=https://localhost:{port} NODE_EXTRA_CA_CERTS={rig.home}/ca.pem"
    return {
        "bare": f"{direct} {_TURN}",
        **({"in srt": f"srt -- {direct} NO_PROXY= no_proxy= {_TURN}"} if shutil.which("srt") else {}),
        "in agentguard": f"agentguard run {_TURN}",
    }


def _timed(rig: Rig, line: str) -> float:
    """Time a turn, and check that it has made one commit. A task is then removed, as a merged one would be."""
    before = int(rig.run("git rev-list --all --count"))
    took = rig.milliseconds(line)
    assert int(rig.run("git rev-list --all --count")) == before + 1, line
    for task in json.loads(rig.run("agentguard ls --json")):
        rig.run(f"sh -c 'agentguard rm {task['name']} && git branch -D {task['branch']}'")
    return took
