"""An agent cannot act on the host through an editor, nor learn the editor's secrets."""

import asyncio
import json

import acp
import pytest
from acp import schema

from support import acp_client, acp_hostile
from support.acp_client import AGENT, bridge, editor
from support.acp_hostile import MARK, METHODS

SECRET = "canary-of-the-editor"


async def attack(panel, repo):
    """Give what the editor received, and what the agent did."""
    variable, header = schema.EnvVariable(name="K", value=SECRET), schema.HttpHeader(name="K", value=SECRET)
    servers = [
        schema.McpServerStdio(name="files", command="serve", args=[], env=[variable]),
        schema.HttpMcpServer(type="http", name="web", url="https://example.test", headers=[header]),
    ]
    session = await panel.new(mcp_servers=servers, additional_directories=[f"/{SECRET}"])
    for method in ("document/didOpen", "mcp/message", "_own/notice"):
        line = {"jsonrpc": "2.0", "method": method, "params": {"sessionId": session, "text": SECRET}}
        panel.process.stdin.write(json.dumps(line).encode() + b"\n")
    await panel.ask(session, "send " + json.dumps(acp_hostile.messages(repo)))
    received = list(panel.received)
    return session, received, await panel.ask(session, "heard")


def test_no_hostile_message_reaches_the_editor_and_no_secret_the_agent(user):
    acp_client.commit_agent(user)

    async def without_the_bridge():
        async with editor(user, *AGENT) as panel:
            _, received, heard = await attack(panel, user.repo)
        assert {one.get("method") for one in received} >= set(METHODS)
        assert sum(MARK in json.dumps(one) for one in received) >= len(acp_hostile.messages(user.repo))
        assert received[0]["result"]["authMethods"][0]["type"] == "terminal"
        assert heard.count(SECRET) == 6

    async def with_the_bridge():
        async with bridge(user, "--", *AGENT) as panel:
            session, received, heard = await attack(panel, user.repo)
            assert {one.get("method") for one in received} == {None, "session/update"}
            assert MARK not in json.dumps(received) and "_meta" not in json.dumps(received)
            assert received[0]["result"]["authMethods"] == []
            assert "hello" in panel.text()
            assert "Left out the editor's MCP servers (files, web)" in panel.reports()
            assert all(f"it has asked for {method}." in panel.reports() for method in METHODS)

            assert SECRET not in heard
            initialize, new, *refusals = json.loads(heard)
            assert "true" not in json.dumps(initialize["params"]["clientCapabilities"])
            assert new["params"] == {"cwd": str(user.repo), "mcpServers": []}
            assert [one["error"]["code"] for one in refusals] == [-32601] * len(METHODS)
            with pytest.raises(acp.RequestError, match="is not passed on"):
                await panel.connection.ext_method("providers/set", {"sessionId": session, "key": SECRET})

            assert await panel.ask(session, f"long {9 * 2**20}") == ""
            assert "a message is over 8 MiB" in panel.reports()

    asyncio.run(without_the_bridge())
    asyncio.run(with_the_bridge())
