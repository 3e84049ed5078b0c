"""The daemon's event loop: listen, recover, serve, and end in order."""

import asyncio
import contextlib
import logging
import os
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import uvloop

from agentguard import __version__, paths
from agentguard.daemon.activation import Activation
from agentguard.daemon.api.control_socket import ControlServer
from agentguard.daemon.api.dbus_manager import BusManager
from agentguard.daemon.api.dispatch import Dispatcher
from agentguard.daemon.app import App
from agentguard.daemon.export import worker_pool
from agentguard.daemon.planning import recovery
from agentguard.daemon.runners.pool import RunnerPool
from agentguard.daemon.state.database import Database
from agentguard.daemon.state.events import Events
from agentguard.daemon.task_manager import TaskManager
from agentguard.protocol import frames
from agentguard.sandbox.jail import cgroups
from agentguard.sandbox.registry import BackendRegistry
from agentguard.util import installation

_THREADS = 32  # they only wait, for git or the disk
_LOG_BYTES = 1024 * 1024
_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4}  # syslog's; 3 is an error


class _JournalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        priority = _PRIORITIES.get(record.levelno, 3)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).split("\n"))


def _start_logging(data_dir: str, *, journal: bool) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if journal:
        handlers[0].setFormatter(_JournalFormatter())
        # Error messages send the user to this file, however the daemon was started.
        with contextlib.suppress(OSError):
            handlers.append(logging.FileHandler(path := os.path.join(data_dir, "daemon.log")))
            if os.path.getsize(path) > _LOG_BYTES:
                os.truncate(path, 0)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=handlers)


def serve_forever(data_dir: str, directory: int, backend: BackendRegistry, activation: Activation) -> None:
    """Open the database, recover lost records, and serve until the daemon is told to stop."""
    runners = RunnerPool()  # first, since it forks
    _start_logging(data_dir, journal=activation.journal)
    with contextlib.closing(Database(data_dir, Events())) as database:
        recovery.recover(data_dir, database)
        uvloop.run(_serve(data_dir, paths.socket_address(directory), database, backend, runners, activation))


def _bind(address: str) -> socket.socket:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(address)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    os.chmod(address, 0o600)
    return listener


async def _serve(
    data_dir: str,
    address: str,
    database: Database,
    backend: BackendRegistry,
    runners: RunnerPool,
    activation: Activation,
) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, stopping.set)
    workers = worker_pool.open_pool(data_dir)
    manager = TaskManager(data_dir, database, backend, runners)
    app = App(manager, stopping)
    loop.add_signal_handler(signal.SIGUSR1, lambda: app.shut_down(keep_tasks=cgroups.tasks_outlive_daemon()))
    await app.release.recover()
    dispatcher = Dispatcher(app)
    buses = BusManager(dispatcher)
    control = ControlServer(dispatcher, buses)
    listening = contextlib.ExitStack()
    listening.enter_context(manager.events.listening(app.releases.on_event))
    listening.enter_context(manager.events.listening(buses.on_event))
    listening.enter_context(manager.events.listening(app.audit_listener.on_event))
    listening.enter_context(manager.events.listening(workers.on_event))
    listening.enter_context(app.forecast.watching())
    listening.enter_context(app.live_branches.watching())
    manager.recover()

    listener = _bind(address) if activation.listener is None else socket.socket(fileno=activation.listener)
    is_called = bool(select.select([listener], [], [], 0)[0])  # the socket has started us, and not the bus
    # From Python 3.13 on, start_unix_server would remove systemd's socket at the end.
    server = await asyncio.start_server(control.accept, sock=listener, backlog=1024, limit=4 * frames.CHUNK)
    logging.info("agentguard %s is serving %s as process %d", __version__, data_dir, os.getpid())
    if activation.starter is not None:
        with contextlib.suppress(BrokenPipeError):
            frames.BlockingChannel(activation.starter).send_message(event="result", value=None)
        os.close(activation.starter)
    activation.report("READY=1")
    if activation.bus and is_called:
        buses.expect(activation.bus)
    elif activation.bus:
        buses.join(activation.bus, delay=0)
    with contextlib.suppress(OSError):  # it is being replaced just now
        await asyncio.to_thread(installation.pin)

    await stopping.wait()
    activation.report("STOPPING=1")
    server.close()
    if activation.listener is None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(address)
    listening.close()
    if app.keep_tasks:
        control.drop_followers()
    await manager.close(keep_tasks=app.keep_tasks)
    await asyncio.gather(control.finish(), buses.close())
    await asyncio.gather(workers.close(), backend.close())
