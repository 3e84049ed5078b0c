"""Serves a client's exec requests, one after another, each with its input, its output and its result."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.protocol import channel, frames
from agentguard.protocol.channel import Channel, ChannelClosedError
from agentguard.runner.command import Command
from agentguard.runner.exec import Exec, ExecDispatcher, ExecRequest, JavaScript, Python
from agentguard.runner.exec_streams import ExecStream

_Fields = dict[str, Any]
_STEERING = ("signal", "resize", "close")

_log = logging.getLogger(__name__)


class ExecSession:
    """One client's connection."""

    def __init__(self, command: Command, client: Channel) -> None:
        self._command, self._client = command, client
        self._exec_stream: ExecStream | None = None
        self._dispatcher: ExecDispatcher | None = None
        self._job: asyncio.Task[None] | None = None
        self._in_code = False
        self._has_stream = asyncio.Event()  # the request can take input, or has ended

    async def serve(self) -> None:
        """Serve exec requests until the client leaves."""
        try:
            while True:
                await self._take(*await self._client.receive())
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
            self._has_stream.clear()
            if request.get("op") not in ("python", "javascript"):  # which take no input, and may wait for their turn
                await self._has_stream.wait()

    async def _leave(self) -> None:
        """Cancel the open request. Code is only interrupted, since its variables belong to the sandbox."""
        if self._job:
            if self._dispatcher and self._in_code:
                self._dispatcher.expire()
            else:
                self._job.cancel()
            await asyncio.wait([self._job])
        if self._exec_stream:
            self._exec_stream.close()

    async def _answer(self, request: _Fields) -> None:
        name = self._command.name
        try:
            self._client.send_message(
                {"event": "result", "value": await self._run(msgspec.convert(request, ExecRequest))}
            )
        except msgspec.ValidationError as error:
            self._client.send_message(
                AgentGuardError(f"the request is not valid: {error}.", "Correct that argument.").to_message()
            )
        except AgentGuardError as error:
            self._client.send_message(error.to_message())
        except ChannelClosedError as error:
            lost = AgentGuardError(
                f"the process that served this request in {name} was killed, or could not start ({error}).",
                "Try again. If the task is at limits.pids or limits.memory, end some of its processes.",
            )
            self._client.send_message(
                (AgentGuardError(f"{name} has ended.") if self._command.ending else lost).to_message()
            )
        except Exception as error:
            if self._dispatcher:
                self._dispatcher.give_up()
            _log.exception("an exec request failed")
            failure = AgentGuardError(f"internal error: {type(error).__name__}.", "Please report it, with daemon.log.")
            self._client.send_message(failure.to_message())
        finally:
            self._dispatcher, self._in_code = None, False
            self._has_stream.set()

    async def _run(self, call: ExecRequest) -> _Fields:
        command = self._command
        if isinstance(call, Python | JavaScript):
            async with _interpreter(command, type(call)) as (exec_stream, job):
                self._dispatcher, self._in_code = ExecDispatcher(command, self._client, exec_stream, job), True
                return await self._dispatcher.evaluate(call)
        if not self._exec_stream or self._exec_stream.closed:
            if self._exec_stream:
                self._exec_stream.close()
            self._exec_stream = await command.exec_streams.open()
        self._has_stream.set()
        self._dispatcher = dispatcher = ExecDispatcher(
            command, self._client, self._exec_stream, command.exec_streams.new_job()
        )
        return await (dispatcher.execute(call) if isinstance(call, Exec) else dispatcher.transfer(call))


@contextlib.asynccontextmanager
async def _interpreter(command: Command, language: type) -> AsyncIterator[tuple[ExecStream, int]]:
    exec_streams, running = command.exec_streams, command.exec_streams.interpreters
    async with exec_streams.interpreter_turns[language]:
        if language in running and running[language][0].closed:
            stream, job = running.pop(language)
            exec_streams.end_job(job)
            stream.close()
        if language not in running:
            running[language] = await exec_streams.open(), exec_streams.new_job()
        yield running[language]
