"""The requests whose connections go to a runner: `run`, `resume`, `attach`, the SDK's sandboxes, and exec sessions."""

import msgspec

from agentguard.daemon.operations import sync
from agentguard.daemon.runners.startup import StartOptions, Startup
from agentguard.daemon.state.printed_notices import PrintedNotices
from agentguard.daemon.task_manager import TaskManager
from agentguard.errors import AgentGuardError
from agentguard.protocol import control, task_requests
from agentguard.protocol import runner as messages
from agentguard.protocol.channel import Channel

_SDK_COMMAND = ["(sdk)"]


class _Go(msgspec.Struct):
    """A client's answer to `ready`: it is still there, and has its terminal set up."""

    terminal: messages.TerminalInfo | None
    detach: bool = False
    remove: bool = False
    joined: bool = False


class RunOperations:
    """Starts tasks, and passes their clients on."""

    def __init__(self, manager: TaskManager) -> None:
        self._manager = manager

    async def run(self, client: Channel, request: task_requests.Run) -> object:
        return await self.start(client, await self._manager.create(request.request))

    async def resume(self, client: Channel, request: task_requests.Resume) -> object:
        return await self.start(client, await sync.resume(self._manager, request.name, request.request))

    async def start(self, client: Channel, startup: Startup) -> object:
        """Start a task. A client that detaches gets its record from us, and any other from the runner, at its end."""
        task = startup.task

        async def options() -> StartOptions:
            printed = PrintedNotices(self._manager.data_dir, task)
            client.send_message({"event": "ready", "task": task.public(), "new": printed.new()})
            go = control.convert(await client.receive_message(), _Go)
            printed.record()
            return StartOptions(go.terminal, go.joined, go.remove, None if go.detach else client)

        await self._manager.start(startup, client, options)
        return task.final_record()

    async def start_detached(self, startup: Startup, how: control.Detached) -> None:
        """Start a task for a caller that keeps no connection."""
        terminal = messages.TerminalInfo([0] if how.pipes else [0, 1, 2], True, how.rows, how.columns)

        async def options() -> StartOptions:
            return StartOptions(terminal, joined=not how.pipes, remove=how.rm)

        await self._manager.start(startup, None, options)

    async def keep_sandbox(self, client: Channel, request: task_requests.Sandbox) -> None:
        """Run a sandbox with no command until its owner sends any message or exits."""
        startup = await self._manager.create(request.request)
        startup.task.command = list(_SDK_COMMAND)  # the request's command is only what a resume would run
        argv = startup.launch.run["argv"]
        greeting = {"event": "ready", "setup": argv if argv != startup.launch.command else None}

        async def options() -> StartOptions:
            return StartOptions(client=client, role="owner", process=request.process, greeting=greeting)

        await self._manager.start(startup, client, options)

    async def attach(self, client: Channel, request: task_requests.Attach) -> None:
        runner = self._manager.running(name := request.name)
        if not runner.task.terminal:
            if runner.task.command == _SDK_COMMAND:
                raise AgentGuardError(
                    f"{name} is a program's sandbox, with no command.", f"agentguard exec {name} -- sh"
                )
            raise AgentGuardError(
                f"{name} was started on pipes, and has no terminal.", f"agentguard logs --follow {name}"
            )
        client.send_message({"event": "ready", "task": runner.task.public()})
        terminal = control.convert((await client.receive_message())["terminal"], messages.TerminalInfo)
        client.send_message({"event": "started"})
        await runner.pass_client(client, messages.Attach(terminal))

    async def serve_exec(self, client: Channel, request: task_requests.ExecSession) -> None:
        runner = self._manager.running(request.name, "To work in it: agentguard resume {} -- sh")
        await runner.pass_client(client, messages.ServeExec(request.watching))
