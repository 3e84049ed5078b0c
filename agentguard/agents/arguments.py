"""An agent's command line."""

import os

from agentguard.policy.agent import Agent


def arguments(agent: Agent, argv: list[str]) -> list[str]:
    """The profile's arguments go first, except an option that the user has given too."""
    if os.path.basename(argv[0]) != agent.command:
        return argv
    given = {word.partition("=")[0] for word in argv[1:]}
    groups = (group for group in agent.args if group and given.isdisjoint((group[0], *agent.unless.get(group[0], ()))))
    return [argv[0], *(word for group in groups for word in group), *argv[1:]]


def continuation(agent: Agent, first_command: list[str]) -> list[str]:
    """What `resume` runs: the agent, told to go on with its conversation, or else the same command again."""
    if os.path.basename(first_command[0]) != agent.command or not agent.resume:
        return first_command
    program, *words = first_command
    unattended = any(word.partition("=")[0] in agent.unattended for word in words)
    repeated = []
    for index, word in enumerate(words):
        if word.partition("=")[0] in agent.repeat:
            repeated += [word] if "=" in word else words[index : index + 2]
    return [program, *(agent.resume_unattended if unattended else agent.resume), *repeated]
