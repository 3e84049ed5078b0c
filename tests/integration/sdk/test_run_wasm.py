"""`run_wasm`: real WASI modules, written as text, under Wasmtime in the sandbox."""

import asyncio
import sys

import pytest
import wasmtime

from agentguard import AsyncSandbox, SandboxError

from support.sdk import box, program  # noqa: F401  fixtures

# ruff: noqa: F811

NOT_PERMITTED, BAD_DESCRIPTOR = 63, 8  # WASI's errno values


def module(body, data="", pages=1):
    """A command whose memory has `data` at 100, and at 0 an I/O vector for the 60,000 bytes from 1000."""
    imports = {
        "fd_read": "(param i32 i32 i32 i32) (result i32)",
        "fd_write": "(param i32 i32 i32 i32) (result i32)",
        "args_get": "(param i32 i32) (result i32)",
        "environ_get": "(param i32 i32) (result i32)",
        "path_open": "(param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)",
        "proc_exit": "(param i32)",
    }
    return f"""(module
        {"".join(f'(import "wasi_snapshot_preview1" "{name}" (func ${name} {kind}))' for name, kind in imports.items())}
        (memory (export "memory") {pages})
        (data (i32.const 100) "{data}")
        (func $print (param $fd i32) (param $length i32)
            (i32.store (i32.const 4) (local.get $length))
            (loop $rest
                (drop (call $fd_write (local.get $fd) (i32.const 0) (i32.const 1) (i32.const 8)))
                (i32.store (i32.const 0) (i32.add (i32.load (i32.const 0)) (i32.load (i32.const 8))))
                (i32.store (i32.const 4) (i32.sub (i32.load (i32.const 4)) (i32.load (i32.const 8))))
                (br_if $rest (i32.load (i32.const 4))))
            (i64.store (i32.const 0) (i64.const {1000 + (60_000 << 32)})))
        (func $copy (param $fd i32)
            (loop $more
                (drop (call $fd_read (local.get $fd) (i32.const 0) (i32.const 1) (i32.const 12)))
                (call $print (i32.const 1) (i32.load (i32.const 12)))
                (br_if $more (i32.load (i32.const 12)))))
        (func (export "_start") (local $errno i32)
            (i64.store (i32.const 0) (i64.const {1000 + (60_000 << 32)}))
            {body}))"""


def opening(path, *, create=False):
    """A command that prints a file of its first directory, or exits with the errno."""
    flags, rights = (1, 66) if create else (0, 2)
    call = f"""(call $path_open (i32.const 3) (i32.const 1) (i32.const 100) (i32.const {len(path)}) (i32.const {flags})
        (i64.const {rights}) (i64.const 0) (i32.const 0) (i32.const 16))"""
    body = f"(if (local.tee $errno {call}) (then (call $proc_exit (local.get $errno))))"
    return module(body + "(call $copy (i32.load (i32.const 16)))", path)


CAT = module("(call $copy (i32.const 0))")
ENDLESS = module("(loop $again (br $again))")


def test_a_module_gets_only_its_fuel_its_memory_and_the_named_directories(box):
    done = box.run_wasm(wasmtime.wat2wasm(CAT), input="é" * 400_000)
    assert (done.exit_code, done.stdout == "é" * 400_000, done.stderr, done.error) == (0, True, "", None)

    counting = module(
        "(loop $n (br_if $n (i32.lt_u (local.tee $errno (i32.add (local.get $errno) (i32.const 1))) (i32.const 9999))))"
    )
    assert ((done := box.run_wasm(counting)).exit_code, done.fuel_used > 9999) == (0, True)
    done = box.run_wasm(counting, fuel=9999)
    assert (done.exit_code, done.error.type, done.fuel_used) == (134, "OutOfFuel", 9999)

    growing = module("(call $proc_exit (i32.eq (memory.grow (i32.const 16)) (i32.const -1)))")
    assert [box.run_wasm(growing, memory=pages << 16).exit_code for pages in (17, 16)] == [0, 1]

    box.exec("mkdir data; echo in > data/in; echo out > out; ln -s ../out data/link")
    assert box.run_wasm(opening("in")).exit_code == BAD_DESCRIPTOR
    assert box.run_wasm(opening("data/link"), read=["."]).stdout == "out\n"
    assert box.run_wasm(opening("link"), read=["data"]).exit_code == NOT_PERMITTED
    assert box.run_wasm(opening("new", create=True), read=["data"]).exit_code == NOT_PERMITTED
    assert "new" not in [entry.name for entry in box.listdir("data")]
    assert box.run_wasm(opening("new", create=True), write={"/data": "data"}).exit_code == 0
    assert box.read("data/new") == b""


@pytest.mark.slow
def test_every_failure_is_named(box, program):
    box.write(
        "args.wasm",
        wasmtime.wat2wasm(
            module(
                "(drop (call $args_get (i32.const 200) (i32.const 1000))) (call $print (i32.const 2) (i32.const 14))"
            )
        ),
    )
    assert box.run_wasm("args.wasm", ["a b"]).stderr == "args.wasm\0a b\0"
    variables = module(
        "(drop (call $environ_get (i32.const 200) (i32.const 1000))) (call $print (i32.const 1) (i32.const 999))"
    )
    assert box.run_wasm("\ufeff" + variables, env={"K": "private"}).stdout.rstrip("\0") == "K=private"
    assert box.run_wasm(opening("../args.wasm"), read=["."]).exit_code == NOT_PERMITTED

    for source, options, status, kind, message in (
        (module("unreachable"), {}, 134, "Trap", "unreachable"),
        (module("(drop (i32.load (i32.const 70000)))"), {}, 134, "Trap", "out of bounds"),
        (module("", pages=17), {"memory": 1 << 20}, 126, "MemoryLimit", "17 pages"),
        ("(module (memory 1) (memory 1))", {}, 126, "InvalidModule", "memory count"),
        ("(module)", {}, 126, "InvalidModule", "_start"),
        ("(module", {}, 126, "InvalidModule", "expected"),
        ("(component)", {}, 126, "InvalidModule", "preview 1"),
        (b"", {}, 126, "InvalidModule", "expected"),
        (b"\0asm\1\0\0\0\xff", {}, 126, "InvalidModule", "parse"),
        ('(module (import "env" "f" (func)))', {}, 126, "InvalidModule", "env::f"),
        (ENDLESS, {"fuel": 1 << 62, "timeout": 2}, 124, "Timeout", "after 2 s"),
    ):
        done = box.run_wasm(source, **options)
        assert (done.exit_code, done.error.type, message in done.error.message) == (status, kind, True), done

    for source, options, error, message in (
        ("absent.wasm", {}, FileNotFoundError, "absent.wasm"),
        (CAT, {"read": ["args.wasm"]}, NotADirectoryError, "args.wasm"),
        (CAT, {"write": ["/tmp"]}, ValueError, "which runs it"),
        (CAT, {"read": ["."], "write": ["."]}, ValueError, "named twice"),
        (CAT, {"read": "."}, TypeError, "takes a list"),
        (CAT, {"fuel": -1}, ValueError, "above 0"),
        (CAT, {"memroy": 1}, TypeError, "no option"),
    ):
        with pytest.raises(error, match=message):
            box.run_wasm(source, **options)

    box.exec("rm -r /tmp/.agentguard-wasmtime")
    assert box.run_wasm(CAT, input="again").stdout == "again"
    log = program.ag("audit", "show", box.name).stdout
    assert ("wasi_main.py" in log, "private" in log) == (True, False)


@pytest.mark.slow
def test_first_calls_may_come_at_once_and_what_is_missing_is_named(program):
    async def job():
        async with AsyncSandbox() as box:
            results = await asyncio.gather(*(box.run_wasm(CAT, input=word) for word in "abc"))
            assert [one.stdout for one in results] == list("abc")
        async with AsyncSandbox(python="absent-python") as box:
            with pytest.raises(SandboxError, match="absent-python"):
                await box.run_wasm(CAT)

    asyncio.run(job())
    script = "import sys, agentguard; sys.modules['wasmtime'] = None; agentguard.Sandbox().run_wasm(b'')"
    assert ".[wasm]" in program.call(sys.executable, "-c", script, status=1).stderr
