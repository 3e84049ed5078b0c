"""The `logs` command."""

import argparse
import codecs
import os

from agentguard.client import connection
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


def logs(args: argparse.Namespace) -> int:
    link = connection.begin("logs", name=args.task, follow=args.follow)
    filters = {fd: _AsText() for fd in (1, 2) if os.isatty(fd)}
    try:
        for kind, payload in connection.data_frames(link):
            fd = 2 if kind == frames.STDERR else 1
            data = payload.replace(b"\r\n", b"\n") if kind == frames.TERMINAL else payload
            frames.write_all(fd, filters[fd].feed(data) if fd in filters else data)
    finally:
        for fd in filters:
            frames.write_all(fd, b"\x1b[0m")
    return 0
