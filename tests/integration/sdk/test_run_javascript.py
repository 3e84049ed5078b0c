"""`run_code` for JavaScript: one Node.js that keeps its variables, and outlives what the code does."""

import asyncio

import pytest

from agentguard import AsyncSandbox, SandboxError, Variable

from support.sdk import box, marker, program, sleeping  # noqa: F401  fixtures
from support.user import SYSTEM_PATH, need, wait_for

# ruff: noqa: F811


@pytest.fixture
def js(box):
    need("node", SYSTEM_PATH)
    return lambda code, timeout=100, **options: box.run_code(code, language="javascript", timeout=timeout, **options)


def test_a_result_has_the_output_the_value_the_variables_and_the_error(js, box, program):
    done = js("console.log('é'); console.error('b'); let x = [1, 2]; x")
    assert (done.stdout, done.stderr, done.value, done.error, done.fresh) == ("é\n", "b\n", "[ 1, 2 ]", None, True)
    done = js("const n = 3n, _private = 1; var s = 'ab'; function f() {}; class C {}; let m = new Map([[1, new C]])")
    assert (done.value, done.fresh, done.results) == (None, False, [])
    assert done.variables == {
        "x": Variable("Array", "length 2"),
        "n": Variable("bigint", "3n"),
        "s": Variable("string", "'ab'"),
        "f": Variable("function", ""),
        "C": Variable("function", ""),
        "m": Variable("Map", "size 1"),
    }
    box.write("own.js", "exports.answer = 42")
    box.write("own.mjs", "export default 43")
    for code, value in {
        "": None,
        "let x = 20; const n = 1; x + n // declared again": "21",
        "const later = await new Promise((resolve) => setTimeout(resolve, 1, 'a')); later": "'a'",
        "(async () => later + await later)()": "'aa'",
        "[require('./own.js').answer, (await import('./own.mjs')).default]": "[ 42, 43 ]",
        "const fs = require('fs'); fs.readFileSync(0, 'utf8')": "''",
        "import own, * as all from './own.mjs'; import 'os'; own + all.default": "86",
        "1\r\n\timport { sep as slash, } from 'path'; slash": "'/'",
        "({ import(a) { return a } }).import(`import('a')\nimport b from 'b'`.length) // import(c)": "29",
        "-0": "-0",
        "null": "null",
        "Symbol('s')": "Symbol(s)",
        f"'{'é' * 400_000}'.length": "400000",
    }.items():
        assert ((done := js(code)).value, done.error) == (value, None), code
    assert js("console.log('x'.repeat(900_000))").stdout == "x" * 900_000 + "\n"
    assert (box.run_code("x = 1; x").value, js("x").value) == ("1", "20")

    js("function fail() {\n  return null.field\n}")
    error = js("let before = 1\nfail()\nlet after = 1").error
    assert (error.type, error.line, "of null" in error.message) == ("TypeError", 2, True)
    assert ("at fail (cell-" in error.traceback, "node:" in error.traceback) == (True, False)
    for code, expected in {
        "1\nif (": ("SyntaxError", 2),
        "import {\n EOL\n} from 'os'\nmissing": ("ReferenceError", 4),
        "await 0\n\nthrow new (class Own extends Error {})('a')": ("Own", 3),
        "throw '\\ud800'": ("Error", None),
        "\nJSON.parse('{')": ("SyntaxError", 2),
        "await new Promise(() => setTimeout(() => missing))": ("ReferenceError", 1),
        "Promise.reject(new RangeError('unhandled')); 1": ("RangeError", 1),
        "(function deep() { deep() })()": ("RangeError", 1),
    }.items():
        assert ((done := js(code)).error.type, done.error.line, done.fresh) == (*expected, False), code
    assert js("before").value == "1"

    assert [one.kind for one in js("process.env.HOME; require('node:child_process')").warnings] == [
        "environment",
        "process",
    ]
    wait_for(lambda: "process.env reads variables" in program.ag("audit", "show", box.name).stdout)
    with pytest.raises(ValueError, match='"python" or "javascript"'):
        box.run_code("1", language="ruby")


def test_a_timeout_keeps_the_variables_unless_the_interpreter_must_be_killed(js, box):
    js("let kept = 1; require('v8').setFlagsFromString('--expose-gc'); const gc = require('vm').runInNewContext('gc')")
    for code in (
        "while (true);",
        "await new Promise(() => {})",
        "await new Promise((resolve) => setTimeout(resolve)); while (true);",
        "while (true) await 0",
        "await new Promise(() => setTimeout(() => { while (true); }))",
        "require('child_process').execSync('sleep 100')",
    ):
        done = js(f"console.log('begun'); {code}", timeout=0.3)
        assert (done.timed_out, done.error.type, done.stdout) == (True, "Timeout", "begun\n"), code
        assert js("await new Promise((resolve) => setTimeout(resolve, 1, gc() ?? kept))").value == "1", code

    done = js(f"require('child_process').execSync('trap \"\" INT; sleep {(mark := marker())}')", timeout=1)
    assert "variables are lost" in done.error.message
    wait_for(lambda: not sleeping(box, mark))
    assert ((done := js("kept")).error.type, done.fresh) == ("ReferenceError", True)
    assert ((error := js("process.exit(3)").error).type, "status 3" in error.message) == ("InterpreterExit", True)


@pytest.mark.slow
def test_cancelling_interrupts_one_language_and_a_missing_node_is_named(program):
    need("node", SYSTEM_PATH)

    async def job():
        async with AsyncSandbox() as box:
            await box.run_code("let kept = 1", "javascript")
            begun, code = asyncio.Event(), "console.log(1); while (true);"
            loop = asyncio.create_task(box.run_code(code, "javascript", on_stdout=lambda _: begun.set()))
            await begun.wait()
            assert (await box.run_code("2")).value == "2"
            loop.cancel()
            assert (await box.run_code("kept", "javascript")).value == "1"
        async with AsyncSandbox(node="absent-node") as box:
            with pytest.raises(SandboxError, match="absent-node"):
                await box.run_code("1", "javascript")

    asyncio.run(job())
