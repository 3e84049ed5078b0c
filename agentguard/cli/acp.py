"""The `acp` command: serves an editor on standard input and output."""

import functools
import os
import signal
from argparse import Namespace

from agentguard.acp.jsonrpc import Editor
from agentguard.acp.launch import TaskLauncher
from agentguard.acp.server import Bridge
from agentguard.cli import output, run
from agentguard.protocol import frames


def acp(args: Namespace) -> int:
    launcher = TaskLauncher(run.request_of_run(args, "acp"), args.rm)
    if os.isatty(0):
        output.note("agentguard: this command is for an editor to start, and waits for its messages. Ctrl-D ends it.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    Bridge(launcher, Editor(functools.partial(frames.write_all, 1))).serve(0)
    return 0
