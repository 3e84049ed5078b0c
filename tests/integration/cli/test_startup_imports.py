"""The commonest command loads next to nothing, and its short cuts agree with the long way."""

import sys

import pytest

from agentguard.cli import parser, plain_run


def test_a_plain_run_imports_none_of_the_slow_modules(user):
    user.ag("ls")
    start = "import sys; from agentguard.cli.main import main; main(); print(*sys.modules)"
    before = user.call(sys.executable, "-Pc", "import sys; print(*sys.modules)").stdout.split()
    after = user.call(sys.executable, "-Pc", start, "run", "true").stdout.split()
    assert "agentguard.cli.run" in after
    assert {"argparse", "asyncio", "msgspec", "socket", "typing"} & set(after) <= set(before)


@pytest.mark.parametrize("line", ["run claude", "run -- true", "run ls -l --name x -- y", "run -- -x", "run --"])
def test_a_plain_run_is_read_as_the_parser_reads_it(line):
    assert vars(plain_run.parse(line.split())) == vars(parser.parse(line.split()))


@pytest.mark.parametrize("line", ["", "run", "run -d true", "run --help", "ls"])
def test_any_other_line_is_left_to_the_parser(line):
    assert plain_run.parse(line.split()) is None
