"""The daemon's event loop: listen, recover, serve, and end in order."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import uvloop

from agentguard import __version__, paths, wire
from agentguard.backends.interface import Backend
from agentguard.daemon.control import Control
from agentguard.daemon.database import Database
from agentguard.daemon.events import Events
from agentguard.daemon.faces import Parts
from agentguard.daemon.service import Service

_THREADS = 32  # they only wait, for git or the disk


def forever(data_dir: str, directory: int, backend: Backend, starter: int | None) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with contextlib.closing(Database(data_dir, Events())) as database:
        uvloop.run(_serve(data_dir, paths.socket_address(directory), database, backend, starter))


async def _serve(data_dir: str, address: str, database: Database, backend: Backend, starter: int | None) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, stopping.set)
    service = Service(data_dir, database, backend)
    parts = Parts(service)
    control = Control(parts, stopping.set)
    listening = contextlib.ExitStack()
    listening.enter_context(service.events.listening(parts.releases.on_event))
    service.recover()

    with contextlib.suppress(FileNotFoundError):
        os.unlink(address)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    os.chmod(address, 0o600)
    server = await asyncio.start_unix_server(control.accept, sock=listener, backlog=1024, limit=4 * wire.CHUNK)
    logging.info("agentguard %s is serving %s as process %d", __version__, data_dir, os.getpid())
    if starter is not None:
        with contextlib.suppress(BrokenPipeError):
            wire.Link(starter).say(event="result", value=None)
        os.close(starter)

    await stopping.wait()
    server.close()
    with contextlib.suppress(FileNotFoundError):
        os.unlink(address)
    listening.close()
    await service.close()
    await control.finish()
    await backend.close()
