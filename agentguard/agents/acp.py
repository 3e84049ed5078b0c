"""The command line and the variables with which an agent speaks the Agent Client Protocol."""

import os
import shutil
from collections.abc import Mapping

from agentguard import errors
from agentguard.agents import arguments
from agentguard.errors import AgentGuardError
from agentguard.policy.agent import Agent


def command(agent: Agent, argv: list[str], env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return what to run in place of `argv`, and its further variables. Any command but the agent runs as it is."""
    acp, (program, words) = agent.acp, arguments.split(argv)
    if not arguments.is_agent(agent, argv):
        return argv, dict(acp.env)
    if not acp.adapter and not acp.args:
        raise AgentGuardError(
            f"the profile of {agent.command} has no agent.acp, which says how it speaks ACP.",
            f"Use it in a terminal: agentguard run {agent.command}",
        )
    if not acp.adapter:
        return [*program, *(word for word in acp.args if word not in words), *words], dict(acp.env)
    if argv[1:]:
        raise AgentGuardError(
            f"{agent.command} runs through {acp.adapter}, which would ignore the rest of its command line.",
            f"Give only `{agent.command}`, and choose the model and the mode in the editor or in its settings.",
        )
    path = env.get("PATH", os.defpath)
    if not shutil.which(acp.adapter, path=path):
        raise AgentGuardError(
            f"{agent.command} speaks ACP through {acp.adapter}, which is not on the editor's PATH.",
            acp.install or "Install it.",
            errors.NOT_FOUND,
        )
    own = {acp.program_variable: shutil.which(argv[0], path=path) or argv[0]} if acp.program_variable else {}
    return [acp.adapter, *acp.args], acp.env | own


def in_terminal(agent: Agent, argv: list[str], conversations: list[str]) -> list[str]:
    """Make the command of a resume name the task's one conversation, which began in an editor.

    Claude Code's option for the latest conversation passes over those.
    """
    rules, ids = agent.conversations, set(filter(None, conversations))
    if len(ids) != 1 or not rules.chosen or agent.resume != rules.latest:
        return argv
    if not agent.acp.adapter or not arguments.is_agent(agent, argv):
        return argv
    program, words = arguments.split(argv)
    return [*program, rules.chosen[0], *ids, *words[len(agent.resume) :]]
