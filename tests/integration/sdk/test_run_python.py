"""`run_python`: one interpreter that keeps its variables, and outlives what the code does."""

import hashlib

import pytest

from agentguard import Sandbox, SandboxError, Variable
from agentguard.protocol import frames

from support.sdk import box, marker, program, sleeping  # noqa: F401  fixtures
from support.user import wait_for

# ruff: noqa: F811

UNRULY = """
class Unruly(Exception):
    def __repr__(self): raise SystemExit
    def __str__(self): raise SystemExit
    def __len__(self): raise SystemExit
unruly = Unruly()
"""


def test_a_result_has_the_output_the_value_and_the_variables(box):
    done = box.run_python("import os, sys\nprint('é'); print('b', file=sys.stderr); os.system('echo c')\nx = [1, 2]; x")
    assert (done.stdout, done.stderr, done.value, done.error, done.fresh) == ("é\nc\n", "b\n", "[1, 2]", None, True)
    done = box.run_python("n = 3; s = 'ab'; big = 10**5000; _private = 1; y = x * 2; None")
    assert (done.value, done.fresh) == (None, False)
    assert done.variables == {
        "x": Variable("list", "length 2"),
        "n": Variable("int", "3"),
        "s": Variable("str", "'ab'"),
        "big": Variable("int", ""),
        "y": Variable("list", "length 4"),
    }
    assert box.run_python("").value is None
    assert box.run_python("import asyncio\nawait asyncio.sleep(0, 'awaited')").value == "'awaited'"
    assert box.run_python("print('x' * 3_000_000)").truncated
    done = box.run_python("globals().update({'\\1' * 99 + str(i): '\\1' * 40 for i in range(500)})\n'\\1' * 10**6")
    assert (len(done.variables), len(done.value)) == (100, 16_000)
    assert box.run_python(f"len('{'é' * 400_000}')").value == "400000"
    with pytest.raises(ValueError, match="over the limit"):
        box.run_python("#" * (frames.MAX_CODE_BYTES + 1))


def test_the_code_is_an_ordinary_program_in_the_working_directory(box):
    for name in ("json", "traceback"):
        box.write(f"{name}.py", "raise SystemExit")
    assert box.run_python("import own").error.type == "ModuleNotFoundError"
    box.write("own.py", "ANSWER = 42")
    assert box.run_python("import own; own.ANSWER, __name__").value == "(42, '__main__')"
    pooled = "import multiprocessing\ndef f(n): return -n\nwith multiprocessing.Pool(2) as p: r = p.map(f, [1, 2])\nr"
    assert box.run_python(pooled).value == "[-1, -2]"
    assert box.run_python("import os\nif pid := os.fork(): os.waitpid(pid, 0)\nbool(pid)").value == "True"
    assert box.run_python("input()").error.type == "EOFError"
    assert box.run_python("def f(x: int): pass\nf.__annotations__").value == "{'x': <class 'int'>}"


def test_an_error_is_structured_and_keeps_the_variables(box):
    box.run_python("def divide(n):\n    return n / 0")
    error = box.run_python("before = 1\ndivide(1)\nafter = 1").error
    assert (error.type, error.message, error.line) == ("ZeroDivisionError", "division by zero", 2)
    assert error.traceback.startswith('Traceback (most recent call last):\n  File "<cell 2>", line 2')
    assert "return n / 0" in error.traceback
    error = box.run_python("never = 1\nif").error
    assert (error.type, error.line) == ("SyntaxError", 2)
    box.run_python(UNRULY)
    for code, kind in (
        ("raise SystemExit(2)", "SystemExit"),
        ("unruly", "SystemExit"),
        ("raise unruly", "Unruly"),
        ("raise OSError('\\udcff' * 10**6)", "OSError"),
        ("def f(): f()\nf()", "RecursionError"),
        ("import sys; sys.stdout.close(); print()", "ValueError"),
    ):
        assert (done := box.run_python(code)).error.type == kind
    assert done.variables.keys() & {"before", "after", "never"} == {"before"}


def test_a_timeout_interrupts_and_kills_only_code_that_will_not_stop(box):
    mark = marker()
    box.run_python(f"import signal, subprocess, time; subprocess.Popen(['setsid', 'sleep', '{mark}']); x = 1")
    done = box.run_python("print('begun')\ntime.sleep(100)", timeout=1)
    assert (done.timed_out, done.stdout, done.error.type, done.error.line) == (True, "begun\n", "Timeout", 2)
    assert (box.run_python("x").value, sleeping(box, mark)) == ("1", 1)
    box.run_python("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])")
    done = box.run_python("time.sleep(100)", timeout=0.1)
    assert (done.timed_out, "variables are lost" in done.error.message) == (True, True)
    wait_for(lambda: not sleeping(box, mark))
    assert ((done := box.run_python("x")).error.type, done.fresh) == ("NameError", True)


def test_a_crash_or_a_false_answer_costs_only_the_variables(box):
    for code, words in (
        ("import ctypes; print('last words'); ctypes.string_at(0)", "status 139"),
        ("import os; os.kill(os.getppid(), 9); __import__('time').sleep(100)", "status 137"),
        ("""import os; os.write(4, b'{"event": "evaluated", "value": 1}\\n'); os.read(3, 1)""", "status 137"),
        ("import os\nwhile True: os.write(4, bytes(10000))", "status 137"),
    ):
        done = box.run_python(code)
        assert (done.fresh, done.error.type, words in done.error.message) == (True, "InterpreterExit", True)
        assert done.stdout == "last words\n" * ("print" in code)
    pid = box.run_python("import os; os.getpid()").value
    box.exec(f"kill -9 {pid}; until grep -q zombie /proc/{pid}/status; do sleep 0.01; done")
    assert ((done := box.run_python("1")).value, done.fresh) == ("1", True)


def test_warnings_are_returned_and_logged_and_block_nothing(program):
    code = "import shutil as s, os\nos.mkdir('d')\ns.rmtree('d')\nos.path.exists('d')"
    with Sandbox(name="t") as box:
        done = box.run_python(code)
    warning = {"kind": "delete", "line": 3, "message": "shutil.rmtree deletes files"}
    assert (done.value, list(map(vars, done.warnings))) == ("False", [warning])
    (record,) = program.audit("t", "python")
    assert (record["sha256"], record["warnings"]) == (hashlib.sha256(code.encode()).hexdigest(), [warning])
    assert "line 3: shutil.rmtree deletes files" in program.ag("audit", "show", "t").stdout
    with Sandbox(python="python0") as box, pytest.raises(SandboxError, match="python0: command not found"):
        box.run_python("1")


def test_what_it_starts_goes_on_between_calls_however_much_it_prints(box):
    box.run_python("import subprocess; subprocess.Popen('sleep 0.2; head -c 2M /dev/zero; touch done', shell=True)")
    wait_for(box.listdir)
