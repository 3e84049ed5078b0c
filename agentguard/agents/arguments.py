"""An agent's command line."""

import os

from agentguard.policy.agent import Agent


def arguments(agent: Agent, argv: list[str]) -> list[str]:
    """The profile's arguments go first, except an option that the user has given too."""
    if os.path.basename(argv[0]) != agent.command:
        return argv
    given = {word.partition("=")[0] for word in argv[1:]}
    return [
        argv[0],
        *(word for group in agent.args if not given.intersection(group[:1]) for word in group),
        *argv[1:],
    ]


def continuation(agent: Agent, first_command: list[str]) -> list[str]:
    """What `resume` runs: the agent, told to go on with its conversation, or else the same command again."""
    if os.path.basename(first_command[0]) != agent.command or not agent.resume:
        return first_command
    unattended = set(agent.unattended).intersection(first_command[1:])
    return [first_command[0], *(agent.resume_unattended if unattended else agent.resume)]
