"""The program behind `run_python`. It is sent as text to the sandbox's own Python, which may be as old as 3.8.

So it imports nothing of ours, and little else: its start is part of the first call.
"""

from __future__ import annotations

import sys

# The working directory comes first on the path, for the code's sake. A json.py there is not for us.
_SEARCHED = sys.path[:]
sys.path[:] = filter(None, _SEARCHED)

import _ast  # noqa: E402
import _signal  # type: ignore[import-not-found]  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402

sys.path[:] = _SEARCHED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from agentguard.guest.rich_results import ResultCollector  # which has run in these globals

# In characters. With six bytes for each, all of them together fit in one answer.
MAX_VALUE = 16_000
MAX_MESSAGE = 2_000
MAX_TRACEBACK = 8_000
MAX_VARIABLES = 100
MAX_WORD = 50

_AWAIT = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
_COROUTINE = 0x80
_SIZED = (str, bytes, bytearray, list, tuple, set, frozenset, dict)


def _cut(text: str, most: int) -> str:
    text = text if len(text) <= most else f"{text[: most // 2 - 3]} ... {text[-(most // 2 - 2) :]}"
    return text.encode(errors="replace").decode()


def _summary(value: Any) -> str:
    """Describe a value briefly, without calling the code's own methods, which could take any time."""
    kind = type(value)
    if kind in (bool, float, complex, type(None)) or (kind is int and value.bit_length() < 160):
        return repr(value)
    if kind in _SIZED:
        return repr(value) if kind in (str, bytes) and len(value) <= 40 else f"length {len(value)}"
    if kind.__name__ in ("ndarray", "DataFrame", "Series", "Tensor") and not kind.__module__.startswith("__"):
        try:
            return f"shape {tuple(value.shape)}"
        except Exception:
            pass  # only its name is the same
    return ""


class _Session:
    def __init__(self) -> None:
        # A module of its own, so that pickle and multiprocessing find what the code defines.
        self._ours, self._main = sys.modules["__main__"], type(sys)("__main__")
        sys.modules["__main__"] = self._main
        self._sources: dict[str, str] = {}
        self._interruptible = False
        self._loop: Any = None
        self.results = ResultCollector()

    def _interrupt(self, *_: object) -> None:
        if self._interruptible:
            raise KeyboardInterrupt

    def answer(self, source: str, keep_figures: bool) -> dict[str, object]:
        value = error = None
        self.results.begin(keep_figures=keep_figures)
        _signal.signal(_signal.SIGINT, self._interrupt)
        try:
            try:
                self._interruptible = True
                value = self._evaluate_and_display(source)
            finally:
                self._interruptible = False
                self.results.close_figures()
        except BaseException as raised:
            error = self._describe(raised)
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except Exception:
                pass  # the code has closed or replaced it
        answer = {"event": "evaluated", "value": value, "error": error, "variables": self._variables()}
        return {**answer, "truncated": self.results.truncated}

    def _evaluate_and_display(self, source: str) -> str | None:
        """Run the code, collect its value and its figures, and return the value's repr."""
        try:
            found = self._evaluate(source)
        except Exception:  # but not after an interrupt, when there is no time to draw
            self.results.add_figures()
            raise
        value = None if found is None else _cut(repr(found), MAX_VALUE)
        if value is not None:
            self.results.add(found, value)
        self.results.add_figures()
        return value

    def _evaluate(self, source: str) -> object:
        name = f"<cell {len(self._sources) + 1}>"
        self._sources[name] = source
        if "importlib" in sys.modules:
            sys.modules["importlib"].invalidate_caches()  # a module may have been written a moment ago
        tree: Any = compile(source, name, "exec", _ast.PyCF_ONLY_AST | _AWAIT, dont_inherit=True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], _ast.Expr) else None
        parts = [(tree, "exec"), *([(_ast.Expression(last.value), "eval")] if last else [])]
        found = None
        for code in [compile(part, name, mode, _AWAIT, dont_inherit=True) for part, mode in parts]:
            found = eval(code, vars(self._main))
            if code.co_flags & _COROUTINE:
                found = self._await(found)
        return found

    def _await(self, coroutine: Any) -> object:
        self._loop = self._loop or __import__("asyncio").new_event_loop()
        job = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(job)
        finally:
            job.cancel()

    def _describe(self, error: BaseException) -> dict[str, object]:
        searched, sys.path[:] = sys.path[:], filter(None, sys.path)
        try:
            import linecache
            import traceback
        finally:
            sys.path[:] = searched

        for name, source in self._sources.items():
            linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename not in self._sources:
            trace = trace.tb_next
        line = trace.tb_lineno if trace else error.lineno if isinstance(error, SyntaxError) else None
        try:
            report = traceback.TracebackException(type(error), error, trace)
            if report.stack and report.stack[-1].name == "_interrupt":
                report.stack.pop()
            message, told = str(error), "".join(report.format())
        except BaseException:  # from the exception's own methods
            message, told = "", "".join(traceback.format_tb(trace))
        return {
            "type": _cut(type(error).__name__, MAX_WORD),
            "message": _cut(message, MAX_MESSAGE),
            "traceback": _cut(told, MAX_TRACEBACK),
            "line": line if isinstance(line, int) and 0 < line < 1 << 31 else None,
        }

    def _variables(self) -> list[list[str]]:
        """List the newest variables, without modules and private names."""
        named = [
            (name, value)
            for name, value in list(vars(self._main).items())
            if isinstance(name, str) and not name.startswith("_") and type(value) is not type(sys)
        ]
        return [
            [_cut(word, MAX_WORD) for word in (name, type(value).__name__, _summary(value))]
            for name, value in named[-MAX_VARIABLES:]
        ]


def _serve() -> None:
    session, pid = _Session(), os.getpid()
    line = sys.stdin.buffer.readline()  # it may have come with this program
    questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
    os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(null)
    while line.endswith(b"\n"):
        question = json.loads(line)
        answer = session.answer(question["code"], question["keep_figures"])
        if os.getpid() != pid:
            break  # the code has forked
        for message in (*session.results.messages(), answer):
            answers.write(json.dumps(message, ensure_ascii=False, separators=(",", ":")).encode() + b"\n")
        answers.flush()
        line = questions.readline()
    os._exit(0)


if __name__ == "__main__":
    _serve()
