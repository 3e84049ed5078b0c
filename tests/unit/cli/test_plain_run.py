"""The fast parser of a plain `run` agrees with the full one."""

import pytest

from agentguard.cli import parser, plain_run


@pytest.mark.parametrize("line", ["run claude", "run -- true", "run ls -l --name x -- y", "run -- -x", "run --"])
def test_a_plain_run_is_read_as_the_parser_reads_it(line):
    assert vars(plain_run.parse(line.split())) == vars(parser.parse(line.split()))


@pytest.mark.parametrize("line", ["", "run", "run -d true", "run --help", "ls"])
def test_any_other_line_is_left_to_the_parser(line):
    assert plain_run.parse(line.split()) is None
