"""Finds the prompt on an agent's command line, and prepares the text of a later one."""

from agentguard.agents import arguments
from agentguard.agents.options import Parser
from agentguard.errors import InvalidArgumentError
from agentguard.policy.agent import Agent
from agentguard.protocol.run_state import AgentMode
from agentguard.terminal import ansi

MAX_PROMPT_BYTES = 64 * 1024  # half of what the kernel allows one argument
MAX_TITLE = 100
OPERAND = "OPERAND"  # in `agent.activity.prompt`


def mode(agent: Agent, argv: list[str]) -> AgentMode | None:
    """Tell how a command line runs the agent. Return None if it runs something else."""
    if not arguments.is_agent(agent, argv):
        return None
    return "unattended" if arguments.is_unattended(agent, argv) else "interactive"


def first_prompt(agent: Agent, argv: list[str]) -> str | None:
    """Return the prompt that a command line gives the agent, if any."""
    if (words := arguments.own_words(agent, argv)) is None:
        return None
    parser, places = Parser(agent), agent.activity.prompt
    given = list(parser.parse(words))
    for one in given:
        if one.values and any(parser.matches(one, option) for option in places):
            return one.values[0]
    if OPERAND not in places:
        return None
    subcommands = {*agent.unattended, *agent.resume}
    operands = [one.values[0] for one in given if one.option is None and one.values[0] not in subcommands]
    operands += words[words.index("--") + 1 :] if "--" in words else []
    return max(operands, key=len, default=None)  # a shorter one may be an unknown option's value


def title_of(text: str | None) -> str | None:
    """Return the first line that is not blank, printable and of at most MAX_TITLE characters."""
    line = ansi.visible(" ".join((text or "").strip().partition("\n")[0].split()))
    return (line if len(line) <= MAX_TITLE else f"{line[: MAX_TITLE - 3]}...") or None


def as_typed(text: str) -> str:
    """Return a prompt without escape sequences and control characters, which an agent would take for keys."""
    data = text.encode(errors="backslashreplace")
    if len(data) <= MAX_PROMPT_BYTES:
        plain = ansi.SEQUENCE.sub(b"", data).decode().removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        text = ansi.visible(plain, keep="\n\t\u00a0\u200c\u200d\u3000").strip()
    if max(len(data), len(text.encode(errors="backslashreplace"))) > MAX_PROMPT_BYTES:
        raise InvalidArgumentError(
            f"the prompt is over {MAX_PROMPT_BYTES // 1024} KiB.", "Shorten it, or name a file that has the rest."
        )
    if not text:
        raise InvalidArgumentError("the prompt is empty.", "Say what the agent is to do.")
    return text


def unattended_continuation(agent: Agent, first_command: list[str], prompt: str) -> list[str]:
    """Return what `resume` would run for an unattended agent, with this prompt in place of the profile's."""
    usual = agent.resume_unattended[-1]
    prompt = f" {prompt}" if prompt.startswith("-") else prompt
    words = arguments.continuation(agent, first_command)
    words[words.index(usual, 1)] = prompt
    return words
