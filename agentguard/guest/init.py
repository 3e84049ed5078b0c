"""Process 1 of a sandbox."""

import os
import signal

from agentguard.guest import command, handlers
from agentguard.protocol.frames import BlockingChannel

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def serve(channel_fd: int, *, gvisor: bool = False, limits: dict[str, int | None] | None = None) -> None:
    """Answer the daemon's requests until it disconnects.

    Set `gvisor` under gVisor, which neither protects process 1 from signals nor generates a terminal's signals.
    `limits` take the place of those in a request to run a command.
    """
    if os.getpid() != 1:
        raise RuntimeError("the guest signals every process that it can see: it must be process 1")
    # Process 1 gets only the signals that it handles, so with no handler nothing inside can end it.
    # Children inherit the defaults too, whatever the daemon's starter had ignored or blocked.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    for number in _ENDING if gvisor else ():
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    link = BlockingChannel(channel_fd)
    try:
        while True:
            request = link.receive_message()
            if request["op"] == "run":
                request["limits"] = request.get("limits", {}) | (limits or {})
                try:
                    command.run(link, {**request, "signals_by_hand": gvisor})
                except OSError as error:
                    handlers.report_failure(link, error)
            # Anything else was meant for a command that has ended since.
            elif request["op"] in handlers.HANDLERS:
                handlers.answer(link, request)
    except (EOFError, ConnectionError):
        return
