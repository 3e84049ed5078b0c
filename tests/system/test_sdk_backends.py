"""The Python SDK on each back end."""

import random

import pytest

from agentguard import ExecResult, Sandbox
from agentguard.protocol import mux

from support.backends import VMS, choose
from support.sdk import ESCAPING, marker, program, sleeping  # noqa: F401  `program` is a fixture
from support.user import SYSTEM_PATH, need, wait_for


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["jail", "gvisor", *(pytest.param(one, marks=pytest.mark.slow) for one in VMS)])
def test_every_back_end_serves_commands_files_and_python(kind, request):
    image = request.getfixturevalue("image") if kind in VMS else None
    choose(user := request.getfixturevalue("program"), kind, image)
    data, kept, ended = random.Random(1).randbytes(12 * mux.WINDOW), marker(), marker()
    with Sandbox() as box:
        assert user.show(box.name)["backend"] == ("microvm" if kind in VMS else kind)
        assert box.listdir() == []
        box.write("a/b.bin", data)
        assert box.read("a/b.bin") == data
        assert [(one.name, one.kind, one.size) for one in box.listdir("a")] == [("b.bin", "file", len(data))]
        assert box.exec("wc -c; echo bad >&2; exit 3", input=data) == ExecResult(3, f"{len(data)}\n", "bad\n", 0, 0)

        box.exec(f"sleep {kept} &")
        tries = (box.exec(ESCAPING.format(ended), timeout=seconds) for seconds in (0.5, 2, 8, 32))
        assert next(one for one in tries if one.stdout) == ExecResult(124, "begun\n", "", False, True)
        wait_for(lambda: not sleeping(box, ended))
        assert sleeping(box, kept) == 1

        assert box.run_python("x = 20").fresh
        assert box.run_python("while True: pass", timeout=0.2).timed_out
        assert box.run_python("x + 1").value == "21"
        assert box.run_python("import os; os._exit(3)").error.type == "InterpreterExit"
        assert box.run_python("print(1)").stdout == "1\n"
        assert box.exec("cd /proc/$$/fd; echo *").stdout == "0 1 2 3\n"
    user.assert_nothing_left()
    with Sandbox(user.repo) as box:
        box.write("new", box.read("README"))
    assert user.git("show", f"{box.outcome.branch}:new") == "hello"


@pytest.mark.slow
def test_gvisor_runs_javascript_and_a_wasi_module(program):  # noqa: F811
    need("node", SYSTEM_PATH)
    choose(program, "gvisor", None)
    with Sandbox() as box:
        assert box.run_code("let rows = [{ a: 20 }]; rows", "javascript").results[0].json["data"] == [[20]]
        assert box.run_code("while (true);", "javascript", timeout=0.2).timed_out
        assert box.run_code("rows[0].a + 1", "javascript").value == "21"
        assert box.run_wasm('(module (func (export "_start") (loop (br 0))))', fuel=99).error.type == "OutOfFuel"
