"""The worker's end of its connection: the repository that it works in, its data, and its queries to the daemon."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.gate import worker_messages as messages
from agentguard.gate.rules import GateRules
from agentguard.gate.worker.check import Checkout
from agentguard.gate.worker.trees import Trees
from agentguard.git.command import Git
from agentguard.protocol import frames


class Link:
    """Gives a request's handler the quarantine's git and the daemon."""

    def __init__(self, channel: frames.BlockingChannel, git: Git, input_dir: str) -> None:
        self._channel = channel
        self.git = git
        self.input_dir = input_dir
        self.checkout = Checkout(
            ignored=lambda paths: [path for some in _batches(paths) for path in self.ask(messages.Ignored(some))],
            has_commit=lambda path, oid: bool(self.ask(messages.HasCommit(path, oid))),
            filter_names=lambda paths: {
                path: name for some in _batches(paths) for path, name in self.ask(messages.FilterNames(some)).items()
            },
        )

    def trees(self) -> Trees:
        return Trees(self.git.directory)

    def send(self, message: messages.Message) -> None:
        self._channel.send_message(**msgspec.to_builtins(message))

    def ask(self, query: messages.Query) -> Any:
        self.send(query)
        return self._channel.receive_message()["value"]

    def send_data(self, pieces: Iterable[bytes], most: int | None = None) -> None:
        """Send bytes as data frames, up to `most` of them."""
        for piece in pieces:
            data = piece[:most]
            for start in range(0, len(data), frames.CHUNK):
                self._channel.send(frames.PACK, data[start : start + frames.CHUNK])
            if most is not None and not (most := most - len(data)):
                return

    def send_list(self, paths: Mapping[str, object]) -> None:
        """Send a mapping from paths as data, for the daemon to store unread."""
        packer = zlib.compressobj(1)
        rows = (json.dumps(row).encode() + b"\n" for row in ({"version": messages.LIST_FORMAT}, *paths.items()))
        self.send_data(map(packer.compress, rows))
        self.send_data([packer.flush()])

    def read_list(self, name: str) -> dict[str, Any]:
        """Read a list that an earlier worker has sent."""
        with open(os.path.join(self.input_dir, "lists", name), "rb") as file:
            head, *rows = map(json.loads, zlib.decompress(file.read()).splitlines())
        if head["version"] > messages.LIST_FORMAT:
            raise AgentGuardError(f"the task's list {name} has a newer format.", "Upgrade agentguard.")
        return dict(rows)

    def with_all_releases(self, rules: GateRules) -> GateRules:
        """Return the rules with the releases of their path list in `released`."""
        if not rules.released_list:
            return rules
        return msgspec.structs.replace(rules, released={**self.read_list(rules.released_list), **rules.released})


def _batches(paths: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for path in paths:
        if (size := size + len(path) + 1) > messages.MAX_QUERY_CHARACTERS:
            yield batch
            batch, size = [], len(path)
        batch.append(path)
    if batch:
        yield batch
