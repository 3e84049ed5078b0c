"""The SDK's requests: `sandbox` keeps a sandbox as long as its owner lives, and `errands` runs exec requests.

An `errands` connection works on any running task. It carries one exec request after another, each with its input, its
output and its result.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from agentguard.daemon.api.errors import failure_of
from agentguard.daemon.operations.exec import Exec, ExecDispatcher, ExecRequest, Python
from agentguard.daemon.operations.run import report_waiting
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.protocol import channel, control, frames
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.protocol.loopback import ready
from agentguard.runner.exec_streams import ExecStream
from agentguard.runner.task_runner import TaskRunner
from agentguard.sandbox import syscalls
from agentguard.util.aio import run_until

_Fields = dict[str, Any]
_STEERING = ("signal", "resize", "close")


async def serve_exec(manager: TaskManager, client: Channel, request: control.ExecSession) -> None:
    """Serve exec requests in a running task until the client leaves."""
    await _Caller(manager, client, request.name).serve(watching=request.watching)


async def keep_sandbox(manager: TaskManager, client: Channel, request: control.Sandbox) -> _Fields:
    """Run a sandbox with no command until its owner sends any message or exits. Return the task's last record."""
    runner = await manager.create(request.request)
    task, launch = runner.task, runner.launch
    runner.idle, task.command = True, ["(sdk)"]  # the request's command is only what a resume would run
    async with manager.starting(runner):
        await run_until(runner.prepare(), client.receive(), ChannelClosedError())
        await manager.start(runner, None, joined=False, viewer=None)
    runner.exec_streams.open_ahead()
    setup = launch.run["argv"] if launch.run["argv"] != launch.command else None
    client.send_message({"event": "ready", "task": task.public(), "setup": setup})
    ended, asked = asyncio.create_task(manager.wait(task)), asyncio.create_task(client.receive())
    waits = ended, asked, asyncio.create_task(_death_of(request.process))
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if not runner.ending:
            runner.stop("exit" if asked.done() and not asked.exception() else "stop")
        await ended
    finally:
        for job in waits:
            job.cancel()
        await asyncio.gather(*waits, return_exceptions=True)
    return task.public()


async def _death_of(process: int) -> None:
    """Wait for a process to exit. Its connection may outlive it, in a process that it has forked."""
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
    def __init__(self, manager: TaskManager, client: Channel, name: str) -> None:
        runner = manager.running(name, "To work in it: agentguard resume {} -- sh")
        self._manager, self._client, self._runner = manager, client, runner
        self._exec_stream: ExecStream | None = None
        self._dispatcher: ExecDispatcher | None = None
        self._job: asyncio.Task[None] | None = None
        self._in_python = False

    async def serve(self, *, watching: bool) -> None:
        """Serve exec requests until the client leaves. With `watching`, also report whether an approval is waiting."""
        client, name = self._client, self._runner.task.name
        try:
            with report_waiting(self._manager, client, name) if watching else contextlib.nullcontext():
                while True:
                    await self._take(*await client.receive())
        finally:
            await self._leave()

    async def _take(self, kind: int, payload: bytes) -> None:
        """Handle one frame from the client. Input for a request that has ended is dropped."""
        if kind == frames.STDIN:
            if self._dispatcher:
                self._dispatcher.exec_stream.send(kind, payload)
        elif (request := channel.parse(payload)).get("op") in _STEERING:
            if self._dispatcher:
                self._dispatcher.exec_stream.send_message(request)
        elif self._job and not self._job.done():
            raise ChannelClosedError("a call came before the last one's end")
        else:
            self._job = asyncio.create_task(self._answer(request))
            await asyncio.sleep(0)  # so that it has its exec stream before its input is read

    async def _leave(self) -> None:
        """Cancel the open request. Python is only interrupted, since its variables belong to the sandbox."""
        if self._job:
            if self._dispatcher and self._in_python:
                self._dispatcher.expire()
            else:
                self._job.cancel()
            await asyncio.wait([self._job])
        if self._exec_stream:
            self._exec_stream.close()

    async def _answer(self, request: _Fields) -> None:
        name = self._runner.task.name
        try:
            self._client.send_message(
                {"event": "result", "value": await self._run(msgspec.convert(request, ExecRequest))}
            )
        except msgspec.ValidationError as error:
            self._client.send_message(
                AgentGuardError(f"the request is not valid: {error}.", "Correct that argument.").to_message()
            )
        except AgentGuardError as failure:
            self._client.send_message(failure.to_message())
        except ChannelClosedError as error:
            lost = AgentGuardError(
                f"the process that served this request in {name} was killed, or could not start ({error}).",
                "Try again. If the task is at limits.pids or limits.memory, end some of its processes.",
            )
            self._client.send_message(
                (AgentGuardError(f"{name} has ended.") if self._runner.ending else lost).to_message()
            )
        except Exception as error:
            if self._dispatcher:
                self._dispatcher.give_up()
            self._client.send_message(failure_of(error, self._manager.data_dir).to_message())
        finally:
            self._dispatcher, self._in_python = None, False

    async def _run(self, call: ExecRequest) -> _Fields:
        runner = self._runner
        if isinstance(call, Python):
            async with _interpreter(runner) as (exec_stream, job):
                self._dispatcher, self._in_python = ExecDispatcher(runner, self._client, exec_stream, job), True
                return await self._dispatcher.evaluate(call)
        if not self._exec_stream or self._exec_stream.closed:
            self._exec_stream = runner.exec_streams.open()
        self._dispatcher = dispatcher = ExecDispatcher(
            runner, self._client, self._exec_stream, runner.exec_streams.new_job()
        )
        return await (dispatcher.execute(call) if isinstance(call, Exec) else dispatcher.transfer(call))


@contextlib.asynccontextmanager
async def _interpreter(runner: TaskRunner) -> AsyncIterator[tuple[ExecStream, int]]:
    exec_streams = runner.exec_streams
    async with exec_streams.python_turn:
        if exec_streams.python and exec_streams.python[0].closed:
            exec_streams.end_job(exec_streams.python[1])
            exec_streams.python = None
        exec_streams.python = exec_streams.python or (exec_streams.open(), exec_streams.new_job())
        yield exec_streams.python
