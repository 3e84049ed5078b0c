"""Sandboxes for programs. `sandbox` keeps one for as long as its owner lives, and `errands` works in any task.

An `errands` connection carries one errand after another, each with its input, its output and its result.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec

from agentguard.daemon.api.errors import failure_of
from agentguard.daemon.operations.exec import Errand, Exec, ExecDispatcher, Python
from agentguard.daemon.operations.run import report_waiting
from agentguard.daemon.planning.request import StartRequest
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.protocol import channel, frames
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.runner.exec_streams import ExecStream
from agentguard.runner.task_runner import TaskRunner
from agentguard.sandbox import syscalls
from agentguard.sandbox.netns import ready
from agentguard.util.aio import run_until

_Fields = dict[str, Any]
_STEERING = ("signal", "resize", "close")


def operations(service: TaskManager) -> dict[str, Callable[[Channel, _Fields], object]]:
    return {
        "sandbox": lambda client, f: _keep(service, client, f),
        "errands": lambda client, f: _Caller(service, client, f["name"]).serve(watching=f.get("watching", False)),
    }


async def _keep(service: TaskManager, client: Channel, fields: _Fields) -> _Fields:
    """Any message from the owner asks for the end. The answer is the task's last record."""
    session = await service.create(msgspec.convert(fields["request"], StartRequest))
    task, launch = session.task, session.launch
    session.idle, task.command = True, ["(sdk)"]  # the request's command is only what a resume would run
    try:
        await run_until(session.prepare(), client.receive(), ChannelClosedError())
        await service.start(session, None, joined=False, viewer=None)
    except Exception:
        await service.abandon(session)
        raise
    session.lanes.open_ahead()
    setup = launch.run["argv"] if launch.run["argv"] != launch.command else None
    client.say({"event": "ready", "task": task.public(), "setup": setup})
    ended, asked = asyncio.create_task(service.wait(task)), asyncio.create_task(client.receive())
    waits = ended, asked, asyncio.create_task(_death_of(fields["process"]))
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if not session.ending:
            session.stop("exit" if asked.done() and not asked.exception() else "stop")
        await ended
    finally:
        for job in waits:
            job.cancel()
        await asyncio.gather(*waits, return_exceptions=True)
    return task.public()


async def _death_of(process: int) -> None:
    """Its connection may outlive it, in a process that it has forked."""
    try:
        pidfd = syscalls.pidfd_open(process)
    except ProcessLookupError:
        return
    except OSError:  # it is in a PID namespace that we cannot see
        await asyncio.Event().wait()
    try:
        await ready(pidfd)
    finally:
        os.close(pidfd)


class _Caller:
    def __init__(self, service: TaskManager, client: Channel, name: str) -> None:
        session = service.running(name, "To work in it: agentguard resume {} -- sh")
        self._service, self._client, self._session = service, client, session
        self._lane: ExecStream | None = None
        self._runner: ExecDispatcher | None = None
        self._job: asyncio.Task[None] | None = None
        self._in_python = False

    async def serve(self, *, watching: bool) -> None:
        """Until the caller leaves. One who is `watching` hears whether a question waits."""
        client, name = self._client, self._session.task.name
        try:
            with report_waiting(self._service, client, name) if watching else contextlib.nullcontext():
                while True:
                    await self._take(*await client.receive())
        finally:
            await self._leave()

    async def _take(self, kind: int, payload: bytes) -> None:
        """What comes too late for an errand is dropped."""
        if kind == frames.STDIN:
            if self._runner:
                self._runner.lane.send(kind, payload)
        elif (request := channel.parse(payload)).get("op") in _STEERING:
            if self._runner:
                self._runner.lane.say(request)
        elif self._job and not self._job.done():
            raise ChannelClosedError("an errand came before the last one's end")
        else:
            self._job = asyncio.create_task(self._answer(request))
            await asyncio.sleep(0)  # so that it has its lane when its input is read

    async def _leave(self) -> None:
        """Python is only interrupted: its variables belong to the sandbox, and not to this connection."""
        if self._job:
            if self._runner and self._in_python:
                self._runner.expire()
            else:
                self._job.cancel()
            await asyncio.wait([self._job])
        if self._lane:
            self._lane.close()

    async def _answer(self, request: _Fields) -> None:
        name = self._session.task.name
        try:
            self._client.say({"event": "result", "value": await self._run(msgspec.convert(request, Errand))})
        except msgspec.ValidationError as error:
            self._client.say(
                AgentGuardError(f"the request is not valid: {error}.", "Correct that argument.").to_message()
            )
        except AgentGuardError as failure:
            self._client.say(failure.to_message())
        except ChannelClosedError as error:
            lost = AgentGuardError(
                f"the process that served this request in {name} was killed, or could not start ({error}).",
                "Try again. If the task is at limits.pids or limits.memory, end some of its processes.",
            )
            self._client.say((AgentGuardError(f"{name} has ended.") if self._session.ending else lost).to_message())
        except Exception as error:
            if self._runner:
                self._runner.give_up()
            self._client.say(failure_of(error, self._service.data_dir).to_message())
        finally:
            self._runner, self._in_python = None, False

    async def _run(self, errand: Errand) -> _Fields:
        session = self._session
        if isinstance(errand, Python):
            async with _interpreter(session) as (lane, family):
                self._runner, self._in_python = ExecDispatcher(session, self._client, lane, family), True
                return await self._runner.evaluate(errand)
        if not self._lane or self._lane.closed:
            self._lane = session.lanes.open()
        self._runner = runner = ExecDispatcher(session, self._client, self._lane, session.lanes.new_family())
        return await (runner.execute(errand) if isinstance(errand, Exec) else runner.transfer(errand))


@contextlib.asynccontextmanager
async def _interpreter(session: TaskRunner) -> AsyncIterator[tuple[ExecStream, int]]:
    lanes = session.lanes
    async with lanes.python_turn:
        if lanes.python and lanes.python[0].closed:
            lanes.end_family(lanes.python[1])
            lanes.python = None
        lanes.python = lanes.python or (lanes.open(), lanes.new_family())
        yield lanes.python
