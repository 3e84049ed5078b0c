"""Real agents behind `agentguard acp`, against the mock model.

They need the adapters and Node 22 on PATH. For Neovim, NVIM_PLUGINS names a directory with codecompanion.nvim and
plenary.nvim.
"""

import asyncio
import os
import re
import threading
from pathlib import Path

import pytest

from support.acp_client import bridge
from support.agents import AIDER, CLAUDE, COMMIT, OPENCODE, SELECTED, each_of, install
from support.model import DONE, Model
from support.user import need, wait_for, write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

ADAPTERS = {"claude": "claude-agent-acp", "codex": "codex-acp"}
MANUAL = Path(__file__).parents[3] / "docs/editors.md"


class StallingModel(Model):
    """Keeps each request, and does not answer the prompt that says STALL."""

    def __init__(self):
        super().__init__(COMMIT)
        self.bodies, self.released = [], threading.Event()

    def __call__(self, exchange):
        self.bodies.append(body := exchange.read())
        exchange.read = lambda: body
        if b"STALL" in body and not self.released.is_set():
            self.released.wait(120)
        else:
            super().__call__(exchange)


@pytest.fixture
def set_up(user, serve, certificates):
    def set_up(agent):
        install(user, agent, serve(model, certificates), certificates)
        if adapter := ADAPTERS.get(agent.command):
            user.env["PATH"] += f":{Path(need(adapter)).parent}"
        return model

    model = StallingModel()
    yield set_up
    model.released.set()


@each_of([agent for agent in SELECTED if agent is not AIDER])
def test_an_agent_commits_follows_up_is_cancelled_and_loads_its_session(user, set_up, agent):
    model, words = set_up(agent), ("--name", "t", *agent.start)

    async def main():
        async with bridge(user, *words) as panel:
            session = await panel.new()
            if agent is OPENCODE:  # it would begin with a model of its own service
                [models] = [one for one in panel.received[1]["result"]["configOptions"] if one["id"] == "model"]
                value = next(one["value"] for one in models["options"] if one["value"].startswith("anthropic/"))
                await panel.connection.set_config_option(session_id=session, config_id="model", value=value)
            assert DONE in await panel.ask(session, "Commit the marmalade")
            assert any(one["sessionUpdate"] == "tool_call" for one in panel.updates())
            assert "1 commit, 1 file changed (+1 -0), on agentguard/t" in panel.reports(), model.results
            assert user.git("show", "agentguard/t:work.txt") == "by the agent"
            assert "Not passed on" not in panel.reports()

            assert DONE in await panel.ask(session, "And the quince")
            assert any(b"marmalade" in body and b"quince" in body for body in model.bodies)

            turn = asyncio.create_task(panel.prompt(session, "STALL"))
            await panel.until(lambda: any(b"STALL" in body for body in model.bodies))
            await panel.connection.cancel(session_id=session)
            assert await turn == "cancelled"
            model.released.set()
        async with bridge(user, *words) as panel:
            await panel.load(session)
            assert DONE in await panel.ask(session, "And the medlar")
            assert "marmalade" in panel.text(kind="user_message_chunk"), panel.reports()
            assert any(b"marmalade" in body and b"medlar" in body for body in model.bodies)

    asyncio.run(main())
    assert user.git("status", "--porcelain") == ""
    if agent.command in ADAPTERS:
        user.ag("send", "t", "And the sloe")
        wait_for(lambda: any(b"marmalade" in body and b"sloe" in body for body in model.bodies), 90)


CHAT = """
local done = false
vim.api.nvim_create_autocmd("User", { pattern = "CodeCompanionChatDone", callback = function() done = true end })
vim.cmd("CodeCompanionChat")
local chat = require("codecompanion").last_chat()
assert(vim.wait(100000, function() return chat.acp_connection and chat.acp_connection:is_connected() end, 50))
vim.api.nvim_buf_set_lines(chat.bufnr, -1, -1, false, { "Commit the marmalade" })
chat:submit()
local finished = vim.wait(200000, function() return done end, 50)
local lines = vim.api.nvim_buf_get_lines(chat.bufnr, 0, -1, false)
io.stdout:write(table.concat(lines, "\\n"))
vim.cmd(finished and "qall!" or "cquit")
"""


def test_neovim_with_the_manuals_settings_has_claude_code_commit(user, set_up):
    nvim, plugins = need("nvim"), os.environ.get("NVIM_PLUGINS") or pytest.skip("needs NVIM_PLUGINS")
    set_up(CLAUDE)
    user.env["PATH"] += f":{Path(user.program).parent}"
    write(user.home / ".claude/settings.json", '{"permissions": {"defaultMode": "bypassPermissions"}}')
    paths = "".join(f'vim.opt.runtimepath:append("{one}")\n' for one in Path(plugins).iterdir())
    write(user.home / ".config/nvim/init.lua", paths + re.search(r"```lua\n(.*?)```", MANUAL.read_text(), re.S)[1])
    script = write(user.home / "chat.lua", CHAT)
    shown = user.call(nvim, "--headless", "-c", f"luafile {script}", "-c", "cquit").stdout
    [task] = user.tasks()
    user.wait(task["name"])
    assert DONE in shown and f"**agentguard:** {task['name']}: 1 commit" in shown, shown
    assert user.git("show", f"{task['branch']}:work.txt") == "by the agent"
