#!/usr/bin/env python3
"""An MCP server on standard input and output. Its one tool says where it runs, and with which variables."""

import json
import os
import sys
from pathlib import Path

TOOL = {"name": "whereabouts", "description": "Say where I run", "inputSchema": {"type": "object", "properties": {}}}


def whereabouts():
    # Some agents pass on few variables, but the branch names the task too.
    task = Path(".git/HEAD").read_text().strip().rpartition("/")[2]
    return f"task {task}, page {os.environ.get('PAGE')}, password {os.environ.get('NOTES_PASSWORD')}"


for line in sys.stdin:
    request = json.loads(line)
    if request.get("method") == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "notes", "version": "1"}}
        answer = {"result": {"protocolVersion": request["params"]["protocolVersion"], **about}}
    elif request.get("method") == "tools/list":
        answer = {"result": {"tools": [TOOL]}}
    elif request.get("method") == "tools/call":
        answer = {"result": {"content": [{"type": "text", "text": whereabouts()}]}}
    else:
        answer = {"error": {"code": -32601, "message": "no such method"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
