"""Look-ups that hang take no thread that another task, git or the disk needs."""

import asyncio
import socket
import threading
from types import SimpleNamespace

from agentguard.daemon.runners.calls import RunnerCalls
from agentguard.protocol.runner import LookUp
from agentguard.proxy import limits

TASKS = 8


def test_each_task_has_its_own_few_lookups_and_the_daemon_keeps_its_threads(monkeypatch):
    stuck, release = [], threading.Event()

    def getaddrinfo(host, *_, **__):
        if host == "stuck.test":
            stuck.append(host)
            release.wait(60)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("192.0.2.1", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)

    async def run():
        *others, ours = (RunnerCalls(SimpleNamespace(task=None, services=None)) for _ in range(TASKS + 1))
        waiting = [asyncio.ensure_future(one.answer(LookUp("stuck.test"), {})) for one in others * 2 * limits.LOOKUPS]
        try:
            async with asyncio.timeout(30):
                while len(stuck) < TASKS * limits.LOOKUPS:
                    await asyncio.sleep(0.01)
                assert await ours.answer(LookUp("fine.test"), {}) == ["192.0.2.1"]
                assert await asyncio.to_thread(len, stuck) == TASKS * limits.LOOKUPS
        finally:
            release.set()
            await asyncio.wait(waiting)

    asyncio.run(run())
