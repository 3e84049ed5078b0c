"""Every command has completions, and examples that parse."""

import shlex

import pytest

from agentguard.cli import examples, parser
from agentguard.cli.completions import offers


@pytest.mark.parametrize("command", parser.summaries())
def test_every_command_completes_and_has_examples_that_parse(command):
    built = parser.parser_of(command)
    assert command in offers([], "")
    assert set(offers([command], "-")) == set(built._option_string_actions)
    assert command in examples.EXAMPLES, "add it to agentguard/cli/examples.py"
    for words in examples.EXAMPLES[command]:
        parser.parse([command, *shlex.split(words)])
        assert f"  agentguard {command} {words}" in built.format_help().split("\nexamples:\n")[1]
