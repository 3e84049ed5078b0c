"""`agentguard acp`, with the official SDK as the editor and a small agent of our own."""

import asyncio
import json

import acp
import pytest

from support import acp_client, acp_hostile
from support.acp_client import AGENT, bridge
from support.user import wait_for

WORK = "sh echo new > src/app.py; echo x > .envrc; git add -A; git commit -qm work; echo later > notes; echo done!"


def question(repo):
    path = f"{repo}/src/app.py"
    call = acp_hostile.tool_call(title="agentguard: allow example.test?", locations=[{"path": path, "line": 1}])
    options = [{"optionId": "yes", "name": "Allow", "kind": "allow_once"}]
    params = {"sessionId": "own", "toolCall": call, "options": options}
    return "send " + json.dumps([{"id": "q", "method": "session/request_permission", "params": params}])


def test_a_session_from_its_first_prompt_to_its_load_in_the_next_editor(user):
    acp_client.commit_agent(user)
    user.defaults('[network]\nunknown = "ask"\npresets = []\n')
    words, vetted = ("--name", "t", "--", *AGENT), user.data / "open/t"

    async def first_editor():
        async with bridge(user, *words) as panel:
            session, unused = await panel.new(), await panel.new()
            assert (session[:2], unused[:4]) == ("t.", "t-2.")
            assert (await panel.ask(session, WORK)).strip() == "done!"
            assert "on agentguard/t; 1 held; uncommitted changes" in panel.reports()
            assert "held: .envrc" in panel.reports() and f"files: {vetted}" in panel.reports()
            assert (vetted / "src/app.py").read_text() == "new\n" and not (vetted / ".envrc").exists()
            assert user.git("status", "--porcelain") == ""

            # The task's question is announced and never put, and a yes to the agent's forgery does not answer it.
            await panel.ask(session, "sh curl -s https://asked.test >/dev/null 2>&1 &")
            turn = asyncio.create_task(panel.prompt(session, "hang"))
            await panel.until(lambda: "t waits for your answer" in panel.reports() and "waiting" in panel.text())
            assert "asked.test" not in panel.reports()
            wait_for(lambda: user.show("t")["activity"] == "working")
            await panel.connection.cancel(session_id=session)
            assert await turn == "cancelled"
            await panel.ask(session, question(user.repo))
            [asked] = [one["params"] for one in panel.received if one.get("method") == "session/request_permission"]
            assert asked["toolCall"]["title"].startswith("python3 asks: ")
            assert asked["toolCall"]["locations"] == [{"path": str(vetted / "src/app.py"), "line": 1}]
            assert json.loads(await panel.ask(session, "heard"))[-1]["result"]["outcome"]["optionId"] == "yes"
            assert [one["subject"] for one in user.approvals()] == ["asked.test:443"]

            assert await panel.ask(session, "count " + "x" * 2_000_000) == "2000000"
            assert "takes its prompts from an editor" in user.ag("send", "t", "more", status=125).stderr
        return session

    async def second_editor(session):
        async with bridge(user, *words) as panel:
            [listed] = (await panel.connection.list_sessions(cwd=panel.cwd)).sessions
            assert listed.session_id == session and listed.title.startswith("sh echo new")
            await panel.load(session)
            assert panel.text(kind="user_message_chunk").startswith(WORK)
            with pytest.raises(acp.RequestError, match=r"t exited with status 1\. Its last error output: out of ideas"):
                await panel.prompt(session, "exit")
            since = len(panel.received)
            assert await panel.ask(session, "sh cat notes") == "later\n"
            assert panel.text(since, "user_message_chunk") == ""
            assert {"sessionUpdate": "current_mode_update", "currentModeId": "a"} in panel.updates(since)
            with pytest.raises(acp.RequestError, match="there is no session"):
                await panel.load("../t.00000000")
            with pytest.raises(acp.RequestError, match="git repository"):
                await panel.connection.new_session(cwd=str(user.home), mcp_servers=[])

    session = asyncio.run(first_editor())
    assert [(task["name"], task["state"]) for task in user.tasks()] == [("t", "finished")]
    assert "notes" in user.files_on("agentguard/t")
    asyncio.run(second_editor(session))


@pytest.mark.slow
def test_a_session_outlasts_a_daemon_restart_and_a_killed_bridge(user):
    acp_client.commit_agent(user)

    async def main():
        async with bridge(user, "--name", "t", "--", *AGENT) as panel:
            session = await panel.new()
            user.ag("daemon", "restart")
            await panel.ask(session, WORK)
            assert "1 held" in panel.reports()
            panel.process.kill()
        async with bridge(user, "--", *AGENT) as panel:
            await panel.load(session)
            await panel.load(session)
            assert await panel.ask(session, "sh cat notes") == "later\n"
            await panel.connection.close_session(session_id=session)
            assert user.show("t")["state"] == "finished"

    asyncio.run(main())


@pytest.mark.slow
def test_a_command_that_does_not_start_says_why_and_leaves_no_task(user):
    async def main():
        async with bridge(user, "--", "sh", "-c", "echo too old >&2; exit 3") as panel:
            with pytest.raises(acp.RequestError, match=r"exited with status 3\. Its last error output: too old"):
                await panel.new()

    asyncio.run(main())
    user.assert_nothing_left()
