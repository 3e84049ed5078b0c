"""The `secret set` and `secret rm` commands. A value is never an argument, which `ps` and shell history would show."""

import argparse
import getpass
import os
import re
import sys

from agentguard.cli import output
from agentguard.credentials import keyring
from agentguard.errors import AgentGuardError
from agentguard.util import coredumps


def _value(name: str) -> str:
    try:
        text = getpass.getpass(f"{name}: ") if os.isatty(0) else sys.stdin.buffer.read(1 << 16).decode("utf-8-sig")
    except (EOFError, UnicodeDecodeError):
        text = ""
    if not re.fullmatch(r"[ -~]{1,16384}", text := text.strip()):
        raise AgentGuardError(
            "that is empty, or has a character that no header can carry.", "Give the key alone, on one line."
        )
    return text


def secret(args: argparse.Namespace) -> int:
    name = args.name
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}", name):
        raise AgentGuardError("that cannot be a secret's name.", "Use letters, digits, dots, dashes and underscores.")
    if args.action == "set":
        coredumps.disable()
        coredumps.exit_on_fatal_signals()
        keyring.store(name, _value(name))
        output.note(f'agentguard: stored. A credential gets it with source = "keyring:{name}"')
    elif keyring.remove(name):
        output.note(f"agentguard: removed {name}.")
    else:
        raise AgentGuardError(f"the keyring has no {name}.", "Check its spelling.")
    return 0
