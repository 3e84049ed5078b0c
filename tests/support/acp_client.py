"""An editor that is made of the official ACP SDK. It offers all that an editor can, and keeps each message."""

import asyncio
import contextlib
import shutil
import subprocess
from pathlib import Path

import acp
from acp import schema

from support import acp_agent

AGENT = ("python3", "acp_agent.py")


def commit_agent(user):
    shutil.copy(acp_agent.__file__, user.repo)
    user.commit({})


class Panel:
    def __init__(self, cwd):
        self.cwd = str(cwd)
        self.connection = None
        self.received = []  # as they were on the wire

    async def session_update(self, **_):
        pass

    async def request_permission(self, options, **_):
        chosen = next(one for one in options if one.kind == "allow_once")
        return schema.RequestPermissionResponse(
            outcome=schema.AllowedOutcome(outcome="selected", option_id=chosen.option_id)
        )

    def observe(self, event):
        if event.direction.value == "incoming":
            self.received.append(event.message)

    def updates(self, since=0):
        return [one["params"]["update"] for one in self.received[since:] if one.get("method") == "session/update"]

    def text(self, since=0, kind="agent_message_chunk", *, own=False):
        chunks = (one for one in self.updates(since) if one["sessionUpdate"] == kind)
        kept = (one for one in chunks if one.get("messageId", "").startswith("agentguard:") == own)
        return "".join(one["content"].get("text", "") for one in kept)

    def reports(self):
        return self.text(own=True)

    async def new(self, **options):
        return (await self.connection.new_session(cwd=self.cwd, **{"mcp_servers": [], **options})).session_id

    async def load(self, session):
        await self.connection.load_session(cwd=self.cwd, session_id=session, mcp_servers=[])

    async def prompt(self, session, text):
        return (
            await self.connection.prompt(session_id=session, prompt=[schema.TextContentBlock(type="text", text=text)])
        ).stop_reason

    async def ask(self, session, text):
        """Give the agent's text of a whole turn."""
        since = len(self.received)
        assert await self.prompt(session, text) == "end_turn"
        return self.text(since)

    async def until(self, condition):
        async with asyncio.timeout(150):
            while not condition():
                await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def editor(user, *argv):
    """Start a program as an editor does, outside the project. At the end close its input, and wait for it."""
    pipe = subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *argv, cwd=user.repo if argv == AGENT else Path("/"), env=user.env, stdin=pipe, stdout=pipe, limit=2**26
    )
    panel = Panel(user.repo)
    panel.process = process
    panel.connection = acp.connect_to_agent(panel, process.stdin, process.stdout, observers=[panel.observe])
    files = schema.FileSystemCapabilities(read_text_file=True, write_text_file=True)
    can = schema.ClientCapabilities(fs=files, terminal=True, field_meta={"terminal-auth": True})
    try:
        await panel.connection.initialize(protocol_version=1, client_capabilities=can)
        yield panel
    finally:
        process.stdin.close()
        await process.wait()
        await panel.connection.close()


def bridge(user, *words):
    return editor(user, user.program, "acp", *words)
