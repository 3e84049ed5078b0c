"""Applies the policy's command rules to the programs that a live task starts, and reports refused system calls."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Protocol

from agentguard.audit.redaction import without_queries
from agentguard.policy import commands
from agentguard.policy.verdicts import Verdict
from agentguard.runner.alerts import Alerts
from agentguard.runner.runtime_policy import RuntimePolicy
from agentguard.sandbox.base import ExecEvent

_MAX_RECORDED = 8192  # characters of one command
_MOUNTING = ("mount", "umount2", "fs", "move_mount", "open_tree", "pivot_root", "chroot")
_MEANT = {"clone": "make a namespace", "unshare": "make a namespace", "ioctl": "type into a terminal"}


def for_the_log(words: Iterable[str], room: int) -> list[str]:
    """Cut a command's words to `room` characters, for the audit log.

    URLs are redacted first, since a password could not be recognized in a truncated one.
    """
    kept = []
    for word in words:
        if room <= 0:
            break
        kept.append(without_queries(word)[:room])
        room -= len(word) + 1
    return kept


class ExecRecorder(Protocol):
    """A function that writes an audit record."""

    def __call__(self, event: str, /, **fields: object) -> None: ...


class ExecMonitor:
    """Decides on and records each program that starts in a sandbox."""

    def __init__(
        self,
        runtime_policy: RuntimePolicy,
        alerts: Alerts,
        record: ExecRecorder,
        redact: Callable[[str], str],
        own: Collection[list[str]],
    ) -> None:
        """Set up the monitor. `own` has the commands that the user gave, which need no approval."""
        self._runtime_policy, self._alerts, self._record = runtime_policy, alerts, record
        self._redact, self._own = redact, own

    def forbidden(self, call: str) -> None:
        """Raise an alert for a system call that was refused."""
        meant = "change its mounts" if call.startswith(_MOUNTING) else _MEANT.get(call, "use a forbidden system call")
        self._alerts.add("syscall", call, f"a process tried to {meant}, and was refused")

    def may_start(self, program: ExecEvent) -> bool | Awaitable[bool]:
        """Decide whether a program may start. Return an awaitable if the user must be asked."""
        rules, is_own = self._runtime_policy.policy.commands, program.argv in self._own
        program = program._replace(argv=list(map(self._redact, program.argv)))
        if not commands.has_rules(rules):
            return self._settled(program, Verdict("allow", ""))
        if not program.path and not program.argv:
            return self._settled(program, Verdict("deny", "its arguments cannot be read, so no rule can be applied"))
        verdict = commands.decide(rules, program.path, program.argv, whole=program.whole)
        if is_own and (verdict.unknown or verdict.action == "ask"):
            verdict = Verdict("allow", "it is the task's own command")
        return self._asked(program, verdict) if verdict.action == "ask" else self._settled(program, verdict)

    async def _asked(self, program: ExecEvent, verdict: Verdict) -> bool:
        assert verdict.question is not None
        why_not = await self._runtime_policy.ask(verdict.question)
        reason = f"{verdict.reason}, and {why_not or 'the user said yes'}"
        return self._settled(program, verdict._replace(action="deny" if why_not else "allow", reason=reason))

    def _settled(self, program: ExecEvent, verdict: Verdict) -> bool:
        """Record a verdict, raise an alert if it is a denial, and return whether the program may start."""
        argv = for_the_log(program.argv, _MAX_RECORDED)
        more = {} if program.whole and len(" ".join(program.argv)) <= _MAX_RECORDED else {"whole": False}
        reason = {"reason": verdict.reason} if verdict.reason else {}
        self._record("command", program=program.path, argv=argv, action=verdict.action, **reason, **more)
        if verdict.action == "deny":
            self._alerts.add("command", commands.line_of(program.path, argv), f"it was refused: {verdict.reason}")
            if verdict.question and without_queries(verdict.question.subject) == verdict.question.subject:
                self._runtime_policy.suggest(verdict.question)
        return verdict.action == "allow"
