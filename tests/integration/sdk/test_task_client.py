"""The task client, beyond the manual's examples."""

import asyncio
import os
import signal

import pytest

from agentguard import AsyncTaskClient, DaemonLostError, TaskClient, TaskError

from support import scripted_agent
from support.sdk import program  # noqa: F401  a fixture


@pytest.fixture
def tasks(program):  # noqa: F811
    return TaskClient(program.repo)


def test_both_clients_have_the_same_methods():
    assert {*dir(TaskClient)} == {*dir(AsyncTaskClient)} >= {"start", "send", "wait", "events", "diff", "check", "cost"}


@pytest.mark.slow
def test_an_agent_is_sent_its_failed_check_and_only_what_passed_is_merged(user, tasks):
    scripted_agent.install(user, 'if told "fails with"; then touch mended; else touch work .envrc; fi; echo Done.')
    tasks.start(tasks.agent_command("scripted", "--help me"), name="t")
    assert tasks.wait("t")[0].last_message == "Done."
    failed = tasks.check("t", "test -e mended")
    with pytest.raises(TaskError, match="has not passed a check"):
        tasks.merge("t", checked=failed)

    assert tasks.send("t", failed.prompt) == "resumed"
    assert tasks.wait("t")[0].reason == "ended"

    assert (tasks.output("t"), "--help me" in tasks.output("t", stderr=True)) == ("Done.\nDone.\n", True)
    diff = tasks.diff("t", limit=10)
    assert (diff.text, diff.truncated, list(diff.held)) == ("diff --git", True, [".envrc"])
    assert tasks.merge("t", checked=tasks.check("t", ["test", "-e", "mended"])).files == 2
    with pytest.raises(TaskError, match="no task named gone"):
        tasks.get("gone")
    with pytest.raises(TypeError, match="no option 'alow'"):
        tasks.start("true", alow=[])


@pytest.mark.slow
def test_another_repositorys_branch_is_not_given_to_a_task(user, tasks):
    other = TaskClient(user.make_repo(user.home / "other"))
    tasks.wait(tasks.start("true").name, other.start("touch secret", name="theirs").name, end=True)
    with pytest.raises(TaskError, match="of another repository"):
        tasks.sync(next(name for name in tasks.names() if name != "theirs"), "theirs")


@pytest.mark.slow
def test_many_waits_and_events_outlive_the_daemon_and_a_cancelled_one_leaves_the_task(user, tasks):
    async def main():
        client = AsyncTaskClient(user.repo)
        await client.start("until [ -e /tmp/go ]; do sleep 0.1; done", name="t")
        events = client.events("t")
        assert (await anext(events)).task.state == "running"
        waits = [asyncio.create_task(client.wait("t", end=True)) for _ in range(40)]
        assert (await client.wait("t", timeout=0.2))[0].reason is None
        waits.pop().cancel()
        os.kill(user.daemon_pid(), signal.SIGKILL)
        assert (await anext(events)).name == "t"
        await asyncio.to_thread(user.ag, "exec", "t", "--", "touch", "/tmp/go", status=None)
        assert all(task.succeeded for [task] in await asyncio.gather(*waits))
        await asyncio.to_thread(user.ag, "daemon", "stop")
        with pytest.raises(DaemonLostError):
            async for _ in events:
                pass

    asyncio.run(main())
