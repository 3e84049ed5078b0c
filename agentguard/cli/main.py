"""The entry point: parse, dispatch, and turn a failure into a message and a status."""

import os
import sys

from agentguard.cli import output, plain_run
from agentguard.client import connection
from agentguard.errors import FAILED, AgentGuardError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace


def _parse(words: list[str]) -> "Namespace":
    from agentguard.cli.parser import parse

    return parse(words)


def main() -> int:
    # A closed standard descriptor would be taken by the first socket or file that we open.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    try:
        args = plain_run.parse(sys.argv[1:]) or _parse(sys.argv[1:])
        module, _, function = args.handler.partition(":")
        if (running := connection.other_release()) and module not in ("daemon", "completions"):
            from agentguard.cli.upgrade import offer_restart

            offer_restart(running)
        # An audit log may be that of a removed task, whose name begins another's.
        if getattr(args, "task", None) and module != "audit":
            from agentguard.cli.task_names import expand

            [args.task] = expand([args.task])
        status: int = getattr(__import__(f"agentguard.cli.{module}", fromlist=[function]), function)(args)
    except AgentGuardError as failure:
        output.failure(failure)
        return failure.status
    except KeyboardInterrupt:
        return 128 + 2
    except BrokenPipeError:
        return 128 + 13
    except OSError as error:
        output.failure(AgentGuardError(f"{error.filename or 'a system call failed'}: {error.strerror}."))
        return FAILED
    return status


def script() -> int:
    """Run `main` as the installed command.

    After `run`, which buffers nothing, skip Python's shutdown: it would be a twentieth of a short run's time.
    """
    status = main()
    if sys.argv[1:2] == ["run"]:
        os._exit(status)
    return status
