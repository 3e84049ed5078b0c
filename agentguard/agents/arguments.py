"""An agent's command line."""

from agentguard.agents import launchers
from agentguard.agents.options import Argument, Parser
from agentguard.policy.agent import REPEATED, Agent


def is_agent(agent: Agent, argv: list[str]) -> bool:
    return launchers.find(argv).name == agent.command


def split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Split a command line into the program with its launchers, and the program's arguments."""
    end = launchers.find(argv).position + 1
    return argv[:end], argv[end:]


def own_words(agent: Agent, argv: list[str]) -> list[str] | None:
    """Return the agent's own arguments, or None if the command is not the agent."""
    return split(argv)[1] if is_agent(agent, argv) else None


def without_worktree(agent: Agent, argv: list[str]) -> tuple[list[str], list[Argument]]:
    """Take out the options with which the agent would work in a worktree of its own, and return them too."""
    if not agent.worktree or not is_agent(agent, argv):
        return argv, []
    (program, words), parser = split(argv), Parser(agent)
    given = list(parser.parse(words))
    if not (taken := [one for one in given if any(parser.matches(one, option) for option in agent.worktree)]):
        return argv, []
    kept = [word for one in given if one not in taken for word in one.words]
    has_rest = "--" in words and not any("--" in one.words for one in given)
    return [*program, *kept, *(words[words.index("--") :] if has_rest else ())], taken


def arguments(agent: Agent, argv: list[str]) -> list[str]:
    """Put the profile's arguments first, except those that the user has given too or that clash with the user's."""
    if not is_agent(agent, argv):
        return argv
    (program, words), parser = split(argv), Parser(agent)
    given = list(parser.parse(words))

    def is_wanted(first: str) -> bool:
        patterns = (first, *agent.unless.get(first, ()))
        return not any(parser.matches(one, text) or one.words == (text,) for one in given for text in patterns)

    added: list[str] = []
    for group in filter(None, agent.args):
        choices = filter(None, (group, agent.fallback.get(group[0])))
        added += next((choice for choice in choices if is_wanted(choice[0])), ())
    return [*program, *added, *words]


def is_unattended(agent: Agent, argv: list[str]) -> bool:
    """Tell whether a command line has the agent answer one prompt and exit."""
    parser = Parser(agent)
    given = list(parser.parse(split(argv)[1]))
    by_option = any(parser.matches(one, word) for one in given for word in agent.unattended)
    return by_option or _unattended_subcommand(agent, given) is not None


def continuation(agent: Agent, first_command: list[str]) -> list[str]:
    """Return what `resume` runs: the agent, told to go on with its conversation, or else the same command again."""
    if not is_agent(agent, first_command) or not agent.resume:
        return first_command
    (program, first_words), parser = split(first_command), Parser(agent)
    given = list(parser.parse(first_words))

    def repeated(part: list[Argument]) -> list[str]:
        kept = (one for one in part if any(parser.matches(one, option) for option in agent.repeat))
        return [word for one in kept for word in one.words]

    subcommand = _unattended_subcommand(agent, given)
    words = list(agent.resume_unattended if is_unattended(agent, first_command) else agent.resume)
    if REPEATED not in words:
        return [*program, *words, *repeated(given)]
    # An option stays on its side of the subcommand, since the other side may not know it.
    place, before, after = words.index(REPEATED), given[: subcommand or 0], given[subcommand or 0 :]
    return [*program, *repeated(before), *words[:place], *repeated(after), *words[place + 1 :]]


def _unattended_subcommand(agent: Agent, given: list[Argument]) -> int | None:
    """Return the index of the operand that is an unattended subcommand, or None.

    Only the first operand can be one, unless that may be an unknown option's value.
    """
    for index, one in enumerate(given):
        if one.option is None:
            if one.values[0] in agent.unattended:
                return index
            if agent.options and (index == 0 or given[index - 1].known):
                break
    return None
