"""The `logs` command."""

import argparse
import codecs
import os
from collections.abc import Iterator

from agentguard.client import connection, daemon_control
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.terminal import ansi


class _AsText:
    """A filter for showing old output on a terminal. It keeps colours, and drops every other escape sequence."""

    def __init__(self) -> None:
        self._joiner = ansi.Joiner()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, data: bytes) -> bytes:
        data, position, text = self._joiner.feed(data), 0, b""
        for sequence in ansi.SEQUENCE.finditer(data):
            text += self._plain(data[position : sequence.start()])
            text += sequence[0] if ansi.COLOUR.fullmatch(sequence[0]) else b""
            position = sequence.end()
        return text + self._plain(data[position:])

    def _plain(self, data: bytes) -> bytes:
        return ansi.visible(self._decoder.decode(data), keep="\n\r\t\u00a0\u200d").encode()


def _frames(name: str, *, follow: bool) -> Iterator[tuple[int, bytes]]:
    """Yield each frame of a task's output once, whichever daemons send them."""
    position: str | None = ""  # None once a frame has come without one, as from release 0.1.0
    announced = None

    def fields() -> dict[str, object]:
        if position is None:
            raise connection.daemon_gone()
        return {"name": name, "follow": follow, "position": position}

    for kind, payload in daemon_control.follow("logs", fields):
        if kind != frames.MESSAGE:
            position, announced = announced, None
            yield kind, payload
        elif (message := connection.checked(payload))["event"] == "position":
            announced = message["next"]
        else:
            return


def _wants_text(args: argparse.Namespace) -> bool:
    """Tell whether to render the output: on request, or if a person would see an agent's redrawing of its screen."""
    if args.text or args.raw or args.follow or not os.isatty(1):
        return bool(args.text)
    task = connection.ask("show", name=args.task)
    return bool(task.get("agent_mode") == "interactive" and task["terminal"])


def logs(args: argparse.Namespace) -> int:
    if args.text and (args.follow or args.raw):
        raise AgentGuardError(
            "--text goes with neither --follow nor --raw.", f"To watch: agentguard attach {args.task}"
        )
    if _wants_text(args):
        frames.write_all(1, connection.ask("transcript", name=args.task).encode())
        return 0
    filters = {fd: _AsText() for fd in (1, 2) if os.isatty(fd)}
    try:
        for kind, payload in _frames(args.task, follow=args.follow):
            fd = 2 if kind == frames.STDERR else 1
            data = payload.replace(b"\r\n", b"\n") if kind == frames.TERMINAL else payload
            frames.write_all(fd, filters[fd].feed(data) if fd in filters else data)
    finally:
        for fd in filters:
            frames.write_all(fd, b"\x1b[0m")
    return 0
