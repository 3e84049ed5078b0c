"""The SDK's connections to the daemon: one that keeps a sandbox alive, and a pool that carries its calls."""

import contextlib
import json
import os
import socket
import weakref
from typing import Any

from agentguard import paths
from agentguard.client import connection, daemon_control
from agentguard.client.connection import Connection
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames
from agentguard.sdk import calls, code_warnings
from agentguard.sdk.options import Options
from agentguard.sdk.results import ExecResult, Outcome, SandboxError
from agentguard.util import wording

MAX_CALLS = 32  # at once; further ones wait
_MAX_IDLE = 8  # each has a process inside
_ENDINGS = wording.ENDINGS | {"exit": "has been closed", "timeout": "has timed out", "crash": "has died"}


def gone() -> SandboxError:
    return SandboxError.of(connection.connection_lost("the sandbox"))


class ConnectionPool:
    """One sandbox's owner connection, and its idle connections for calls."""

    def __init__(self, request: dict[str, Any], options: Options) -> None:
        """Request the sandbox, starting a daemon if need be. Pass the reply to `begin`."""
        self.name: str = request["name"]
        self.python = calls.as_word(options.get("python") or "python3")
        self._node = calls.as_word(options.get("node") or "node")
        self._keep_figures = bool(options.get("keep_figures"))
        self._reader = code_warnings.WarningVisitor()
        self.notices: list[str] = []
        self.closing = False
        self._last: dict[str, Any] | None = None
        self._idle: list[Connection] = []
        self._process = os.getpid()
        self._data_dir = paths.data_dir(os.environ)
        try:
            self._directory = connection.open_data_dir()
            self._close_directory = weakref.finalize(self, os.close, self._directory)
            self.owner = connection.begin("sandbox", request=request)
        except AgentGuardError as failure:
            raise SandboxError.of(failure) from None

    @property
    def is_ours(self) -> bool:
        """Tell whether this is the process that made the sandbox, and not a fork of it."""
        return self._process == os.getpid()

    def begin(self, payload: bytes) -> calls.ExecCall | None:
        """Handle the daemon's first reply, and return the call that runs the policy's setup command, if any."""
        ready = calls.checked(payload)
        self.notices = ready["task"]["notices"]
        return ready["setup"] and calls.ExecCall(ready["setup"], None, b"", None, "", (4000, None, None))

    def code_call(
        self, code: str, language: str, timeout: float | str | None, output: tuple[int, calls.Listener, calls.Listener]
    ) -> calls.CodeCall:
        if language == "python":
            interpreter = {"op": language, "python": self.python, "keep_figures": self._keep_figures}
            return calls.CodeCall(code, timeout, interpreter, self._reader.warnings, output)
        if language == "javascript":
            interpreter = {"op": language, "node": self._node}
            return calls.CodeCall(code, timeout, interpreter, code_warnings.javascript_warnings, output)
        raise ValueError(f'language is {language!r}: give "python" or "javascript"')

    def check_setup(self, result: ExecResult) -> None:
        if result.exit_code:
            raise SandboxError(f"{self.name} could not be set up:\n{result.stderr.strip()}", "Correct `setup`.")

    def borrow(self) -> Connection | None:
        """Return a connection for one call, or None if no daemon listens.

        Give it back if the call completes, or else hang it up.
        """
        if self.closing:
            raise SandboxError(f"{self.name} has been closed.", "Make a new sandbox.")
        if self.owner.is_readable():
            raise self._why_it_ended()
        with contextlib.suppress(IndexError):
            while self.is_ours:
                if not (link := self._idle.pop()).is_readable():  # else the daemon has hung up
                    return link
        return self._for_calls(connection.connect(self._directory))

    def reconnect(self) -> Connection:
        """Return a connection as `borrow` does, from the next daemon. This may block while that starts."""
        try:
            link = self._for_calls(daemon_control.reconnect(self._data_dir))
        except AgentGuardError as failure:
            raise SandboxError.of(failure) from None
        if not link:
            raise gone()
        return link

    def _for_calls(self, link: Connection | None) -> Connection | None:
        return link and link.request("errands", name=self.name)

    def give_back(self, link: Connection) -> None:
        if self.closing or not self.is_ours or len(self._idle) >= _MAX_IDLE:
            link.close()
        else:
            self._idle.append(link)

    def _why_it_ended(self) -> SandboxError:
        """Build the error for a sandbox that has ended.

        The daemon's last message is only peeked, and stays for `end`.
        """
        try:
            peeked = self.owner.socket.recv(16 * frames.CHUNK, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            ending = _ENDINGS[json.loads(peeked[frames.HEADER.size :])["value"]["ended_by"]] if peeked else "has ended"
        except (OSError, ValueError, KeyError):
            ending = "has ended"
        return SandboxError(f"{self.name} {ending}.", f"See `agentguard audit show {self.name}`.")

    def ask_for_end(self) -> bool:
        """Ask the daemon to end the sandbox, and tell whether there is a reply to wait for and pass to `end`."""
        waits, self.closing = self.is_ours and not self.closing, True
        if waits:
            self.owner.write(frames.message({"op": "end"}))
        return waits

    def end(self, payload: bytes | None) -> None:
        """Handle the last reply, and raise SandboxError if the export failed.

        Without one, as when no daemon ran or the runner was killed, this asks a daemon and blocks.
        """
        try:
            self._last = task = calls.checked(payload)["value"] if payload else daemon_control.run_result(self.name)
        except AgentGuardError as failure:
            raise SandboxError.of(failure) from None
        if task["state"] == "failed":
            raise SandboxError(
                f"the work of {self.name} could not be exported: {task['error']}",
                f"The worktree is kept. To try again: agentguard stop {self.name}",
            )

    @property
    def outcome(self) -> Outcome | None:
        return Outcome(self._last["branch"], self._last["held"], self._last["ended_by"]) if self._last else None

    def release(self) -> None:
        self.closing = True
        while self._idle:
            self._idle.pop().close()
        self.owner.hang_up()
        self._close_directory()
