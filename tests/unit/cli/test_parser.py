"""The argument parser refuses empty values."""

import argparse

import pytest

from agentguard.cli import parser
from agentguard.errors import AgentGuardError


@pytest.mark.parametrize("value", ["", " \t"])
def test_every_option_of_every_command_refuses_an_empty_value(value):
    tried = 0
    for command in parser.summaries():
        for action in parser.parser_of(command)._actions:
            if action.option_strings and action.nargs not in (0, argparse.REMAINDER):
                flag = action.option_strings[-1]
                for words in ([f"{flag}={value}"], [flag, value]):
                    with pytest.raises(AgentGuardError, match=f"argument [-\\w/]*{flag}: "):
                        parser.parse([command, *words])
                    tried += 1
    assert tried > 50
