"""Decides whether a task's agent is working, idle or asking, and types prompts for it when it is idle.

All that this reads comes from the task, so the result is a hint: it decides when to type, and grants nothing.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Iterator

import msgspec

from agentguard.protocol import frames
from agentguard.protocol import runner as messages
from agentguard.protocol.run_state import MAX_MESSAGE, AgentActivity, now
from agentguard.runner import screen_rules
from agentguard.runner.command import Command
from agentguard.runner.screen_rules import Reading
from agentguard.runner.terminal_emulator import ScreenFollower
from agentguard.terminal import ansi

_READ_SECONDS = 0.25  # between two readings of a screen that keeps changing
_READ_SHARE = 0.1  # of a core, whatever the task prints
_SETTLE_SECONDS = 0.7  # an agent may look idle for a moment between two steps
_SUBMIT_SECONDS = 4  # after which a prompt that has started no work, such as /clear, counts as done
_ENTER_SECONDS = 0.4  # an earlier Enter would count as part of the paste
_REDRAW_SECONDS = 1.5  # after a resize, in which a half-drawn screen changes nothing
_USER_SECONDS = 5  # after a key of the user's, in which nothing is typed

DRAFT_QUESTION = "Its prompt has unsent text. Send or delete that, and the queued prompt follows."

_TITLE = re.compile(rb"\x1b\][02];([^\x07\x1b]{0,256})")


class ActivityMonitor:
    """Follows one run's agent. It sleeps until there is output, a model request or a prompt."""

    def __init__(self, config: messages.Configure, command: Command) -> None:
        self._rules, self._mode = config.policy.agent.activity, config.agent_mode
        self._command, self._attachment, self._reporter = command, command.attachment, command.reporter
        self._wake = asyncio.Event()
        self._joiner, self._title = ansi.Joiner(), ""
        self._stdout = b""  # the end of an unattended agent's
        self._follower: ScreenFollower | None = None
        self._reading_turn = asyncio.Lock()
        self._reading = Reading("working")  # until it has drawn something
        self._requests = 0
        self._calm_since: float | None = None
        self._awaits_work = config.has_prompt  # it has a prompt, and has not been seen to begin
        self._is_typing = False
        self._is_blocked = False  # a prompt could not be typed, for a draft of the user's
        self._has_had_prompt = config.has_prompt
        self._last_prompt = 0
        self._submitting: asyncio.Task[None] | None = None
        if self._mode == "acp":
            command.on_activity = self._report  # the bridge knows when a turn begins and ends
        elif self._mode:
            command.on_output = self._on_output

    def on_model_request(self, change: int) -> None:
        """Count requests to a model that have begun, or with a negative number, ended."""
        self._requests += change
        self._has_had_prompt |= self._attachment.last_key > 0
        self._calm_since, self._awaits_work = None, self._awaits_work and self._is_typing
        self._wake.set()

    def _on_output(self, kind: int, payload: bytes) -> None:
        if self._follower:
            if titles := _TITLE.findall(self._joiner.feed(payload)):
                self._title = titles[-1].decode(errors="replace")
            self._wake.set()
        elif kind != frames.STDERR:
            self._stdout = (self._stdout + payload)[-4 * MAX_MESSAGE :]

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follow the command while it runs. An unattended agent works until it ends, and its output is its message."""
        screen = self._attachment.screen if self._mode == "interactive" else None
        self._follower = ScreenFollower(screen) if screen and self._rules.idle else None
        if self._follower or (self._mode and not screen):
            self._report("working")
        job = asyncio.create_task(self._follow()) if self._follower else None
        try:
            yield
        finally:
            for one in filter(None, (job, self._submitting)):
                one.cancel()
        text = ansi.SEQUENCE.sub(b"", self._stdout).decode(errors="replace").replace("\r", "").strip()
        self._report(None, message=None if screen else text[-MAX_MESSAGE:])

    async def _follow(self) -> None:
        while True:
            self._wake.clear()
            began = time.process_time()
            await self._read()
            again = self._decide()
            await asyncio.sleep(max(_READ_SECONDS, (time.process_time() - began) / _READ_SHARE))
            if not again:
                await self._wake.wait()

    async def _read(self) -> None:
        assert self._follower is not None
        async with self._reading_turn:
            if self._follower.catch_up():
                self._reading = await asyncio.to_thread(self._render, self._follower, self._title)

    def _render(self, follower: ScreenFollower, title: str) -> Reading:
        lines = ["".join(text for text, _ in line) for line in follower.lines()]
        return screen_rules.read(self._rules, lines, title, follower.cursor) if lines else Reading("working")

    def _decide(self) -> bool:
        """Report the activity. Return whether time alone may change it."""
        reading, screen = self._reading, self._attachment.screen
        is_redrawing = screen and time.monotonic() < screen.resized_at + _REDRAW_SECONDS
        if is_redrawing and reading.activity != "asking" and not (self._requests or self._is_typing):
            return True
        self._is_blocked &= reading.has_draft
        if self._is_blocked:
            self._report("asking", DRAFT_QUESTION)
        elif reading.activity == "asking":
            self._calm_since = None
            self._report("asking", reading.question)
        elif reading.activity == "working" or self._requests or self._is_typing:
            has_begun = self._calm_since is not None and not self._is_typing
            self._calm_since, self._awaits_work = None, self._awaits_work and not has_begun
            self._report("working")
        else:
            self._calm_since = self._calm_since or time.monotonic()
            if time.monotonic() - self._calm_since < (_SUBMIT_SECONDS if self._awaits_work else _SETTLE_SECONDS):
                return True
            self._awaits_work = self._awaits_work and not reading.activity
            self._report(reading.activity, message=reading.message)
        return False

    def _report(self, activity: AgentActivity | None, question: str | None = None, message: str | None = None) -> None:
        old, replace = self._reporter.state.agent, msgspec.structs.replace
        new = replace(old, activity=activity, question=question, last_message=message or old.last_message)
        if activity != old.activity:
            new = replace(
                new, since=now(), attached=self._attachment.viewer is not None, has_had_prompt=self._has_had_prompt
            )
        if new != old:
            self._reporter.state.agent = new
            self._reporter.progress(state=True)

    async def type_prompt(self, prompt: messages.TypePrompt) -> bool:
        """Type a prompt if the agent is idle and the user is not typing. Return whether it has the prompt now."""
        if prompt.number == self._last_prompt:
            return True  # a daemon ended before it heard so
        if not (screen := self._attachment.screen) or not self._follower:
            return False
        await self._read()
        self._decide()
        is_idle = self._reporter.state.agent.activity == self._reading.activity == "idle"
        if not is_idle or self._command.ending or time.monotonic() < self._attachment.last_key + _USER_SECONDS:
            return False
        if self._reading.has_draft:
            self._is_blocked = True
            self._decide()
            return False
        self._has_had_prompt = True
        self._last_prompt, self._is_typing, self._awaits_work = prompt.number, True, True
        # After a space no list of completions is open, which Enter would pick from.
        text = f"\x1b[200~{prompt.text} \x1b[201~" if screen.bracketed_paste else " ".join([*prompt.text.split(), ""])
        self._command.type(text.encode())
        self._report("working")
        self._reporter.flush()
        if self._submitting:
            self._submitting.cancel()
        self._submitting = asyncio.create_task(self._submit())
        return True

    async def _submit(self) -> None:
        """Press Enter once no dialog is open, and again if the agent has not taken it."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._wake.set)
            while self._is_typing:
                await asyncio.sleep(_ENTER_SECONDS)
                await self._read()
                self._is_typing = self._reading.activity == "asking"
            self._command.type(b"\r")
            self._calm_since = time.monotonic()
        await asyncio.sleep(_SUBMIT_SECONDS / 2)
        await self._read()
        if self._awaits_work and self._reading.activity == "idle" and not self._attachment.viewer:
            self._command.type(b"\r")
