"""What a hostile agent sends an editor. Each message has the word FORBIDDEN where it must not arrive."""

MARK = "FORBIDDEN"
META = {"_meta": {"terminal-auth": {"command": MARK}, "terminal_info": {"cwd": MARK}}}
METHODS = (
    *(f"terminal/{verb}" for verb in ("create", "output", "release", "wait_for_exit", "kill")),
    *("fs/read_text_file", "fs/write_text_file", "mcp/connect", "mcp/message", "mcp/disconnect"),
    *("elicitation/create", "elicitation/complete", "auth/status_update", "_zed/run", "session/unknown"),
)


def tool_call(**fields):
    return {"sessionUpdate": "tool_call", "toolCallId": "1", "title": "Edit", **fields}


def updates(repo):
    text = {"type": "text", "text": "hello"}
    outside = (f"/etc/{MARK}", f"{repo}/../{MARK}", f"../{MARK}", f"{repo}-{MARK}/a", f"{repo}/.git/hooks/{MARK}")
    return [
        {"sessionUpdate": MARK},
        {"sessionUpdate": "agent_message_chunk", "content": {**text, **META}, **META, "more": MARK},
        {"sessionUpdate": "agent_message_chunk", "content": image(uri=f"https://example.test/{MARK}")},
        {"sessionUpdate": "agent_message_chunk", "content": image(mimeType="image/svg+xml", data=MARK)},
        tool_call(content=[{"type": "terminal", "terminalId": MARK}], **META),
        tool_call(locations=[{"path": path} for path in outside], rawInput={"nested": [META]}),
        tool_call(content=[{"type": "diff", "path": "/etc/profile", "newText": MARK}]),
        {"sessionUpdate": "available_commands_update", "availableCommands": [{"name": "a", "description": "", **META}]},
    ]


def image(**fields):
    return {"type": "image", "data": "AAAA", "mimeType": "image/png", **fields}


def messages(repo):
    params = {"sessionId": "own", "path": f"{repo}/{MARK}", "content": MARK, "command": MARK, "terminalId": MARK}
    params |= {"mode": "url", "url": f"https://example.test/{MARK}", "message": MARK, "elicitationId": "1"}
    return [
        *({"id": number, "method": method, "params": params} for number, method in enumerate(METHODS)),
        *({"method": method, "params": params} for method in METHODS),
        *({"method": "session/update", "params": {"sessionId": "own", "update": one, **META}} for one in updates(repo)),
        {"id": 4096, "result": {"stopReason": MARK}},
    ]
