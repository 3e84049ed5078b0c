"""The `[agent]` section of a profile."""

import fnmatch
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from msgspec import field

from agentguard.policy import providers, values
from agentguard.policy.providers import Provider
from agentguard.policy.values import Section

REPEATED = "${repeat}"  # in the arguments of a resume: where the repeated options go, if not at the end
SETTINGS_FORMATS = {".json": "JSON", ".jsonc": "JSON", ".toml": "TOML", ".yml": "YAML", ".yaml": "YAML"}


class OptionSpec(NamedTuple):
    """An entry of `agent.options`, as in `-m --model VALUE`."""

    names: tuple[str, ...]
    argument: str  # empty, or one of VALUE, [VALUE], VALUE... and [VALUE...]

    @classmethod
    def parse(cls, text: str) -> "OptionSpec":
        if not (match := re.fullmatch(r"(-[\w-]+(?: -[\w-]+)*)(?: (VALUE(?:\.{3})?|\[VALUE(?:\.{3})?]))?", text)):
            raise ValueError("write the option's names, then VALUE, [VALUE] or VALUE... if it takes any")
        return cls(tuple(match[1].split()), match[2] or "")


class SettingsFilter(Section, frozen=True):
    """Which keys of one settings file are copied. Each is a dotted key, in which `*` stands for any name."""

    keep: tuple[str, ...] = ()  # if there are any, nothing else is copied
    drop: tuple[str, ...] = ()
    private: tuple[str, ...] = ()  # records of the user's other work, dropped without a notice
    servers: tuple[str, ...] = ()  # tables of MCP servers
    paths: tuple[str, ...] = ()  # values that name further files or folders
    names: tuple[str, ...] = ()  # values that are further names of instruction files
    memory: tuple[str, ...] = ()  # values that name a folder of memory


class Unprompt(Section, frozen=True):
    """How to keep a project's settings from bringing the agent's prompts back."""

    when: tuple[str, ...] = ()  # the dotted keys that do so
    files: dict[str, str] = field(default_factory=dict)  # settings to add in that case
    flag: str = ""  # while the agent has this argument, AGENTGUARD_NO_PROMPTS is set


class Conversations(Section, frozen=True):
    """Where an agent keeps its conversations, and how a command line asks for one."""

    files: str = ""  # a pattern in HOME
    beside: tuple[str, ...] = ()  # the names of a conversation's other files, in the same folder
    latest: tuple[str, ...] = ()  # options that continue the last one
    chosen: tuple[str, ...] = ()  # options and subcommands that take an id, or else let the user choose


class ActivityRules(Section, frozen=True):
    """How to tell what an agent is doing. All but `prompt` are regular expressions, for its screen or its title."""

    prompt: tuple[str, ...] = ()  # the options whose value is a prompt, and OPERAND if an operand is one
    asking: tuple[str, ...] = ()
    asking_title: tuple[str, ...] = ()
    working: tuple[str, ...] = ()
    working_title: tuple[str, ...] = ()
    idle: tuple[str, ...] = ()
    draft: tuple[str, ...] = ()  # for the text before the cursor: its prompt has unsent text
    message: tuple[str, ...] = ()  # the first group is one of its messages


class Acp(Section, frozen=True):
    """How an agent speaks the Agent Client Protocol: by itself with `args`, or through an adapter."""

    args: tuple[str, ...] = ()
    adapter: str = ""  # the program that runs in its place
    install: str = ""  # how to get that
    program_variable: str = ""  # the variable that tells the adapter where the agent is
    env: dict[str, str] = field(default_factory=dict)


class Agent(Section, frozen=True):
    """How to run one coding agent: its arguments, its HOME, its settings and its providers."""

    command: str | None = None
    keys: tuple[str, ...] = ()  # credentials of which any one is enough, so a missing one gets no notice
    args: tuple[tuple[str, ...], ...] = ()
    unless: dict[str, tuple[str, ...]] = field(default_factory=dict)  # options that clash with a group of `args`
    fallback: dict[str, tuple[str, ...]] = field(default_factory=dict)  # what replaces a group that is left out
    options: tuple[str, ...] = ()
    abbreviations: bool = False  # whether the start of a long option stands for it
    exclude: tuple[str, ...] = ()
    resume: tuple[str, ...] = ()
    unattended: tuple[str, ...] = ()
    resume_unattended: tuple[str, ...] = ()
    repeat: tuple[str, ...] = ()  # options that a resume is given again
    home: dict[str, str] = field(default_factory=dict)
    home_with: dict[str, dict[str, str]] = field(default_factory=dict)  # by credential: merged over `home`
    override: dict[str, str] = field(default_factory=dict)  # merged over both
    copy: tuple[str, ...] = ()
    project: tuple[str, ...] = ()  # what it reads in the project's folders
    above: tuple[str, ...] = ()  # and in the folders around the repository
    system: tuple[str, ...] = ()  # an administrator's files
    reads: tuple[str, ...] = ()  # options, and variables as env.NAME, that name files
    directories: tuple[str, ...] = ()  # options and settings that name further directories to work in
    private: tuple[str, ...] = ()  # its records in HOME, which no setting brings in
    memory: tuple[str, ...] = ()  # its instructions and memory in HOME, whose changes are held
    layout: Literal["", "claude", "codex", "gemini", "copilot", "opencode"] = ""  # whose way it keeps plugins in
    worktree: tuple[str, ...] = ()  # options that would have it make a worktree
    note: dict[str, str] = field(default_factory=dict)  # what to add to which file, to tell it of the sandbox
    tell: bool = True
    downloads: dict[str, str] = field(default_factory=dict)  # by a program that it fetches, its package
    unprompt: Unprompt = field(default_factory=Unprompt)
    conversations: Conversations = field(default_factory=Conversations)
    moved: dict[str, str] = field(default_factory=dict)
    settings: dict[str, SettingsFilter] = field(default_factory=dict)
    harmless: tuple[str, ...] = ()  # variables whose values in settings are no secret
    sources: tuple[str, ...] = ()  # where the agent reads its settings; a later one wins
    aliases: dict[str, str] = field(default_factory=dict)  # from an option or a setting to the setting that it sets
    providers: tuple[Provider, ...] = ()
    several_providers: bool = False  # whether it uses other providers' keys beside the selected one's
    set_up_providers: bool = True  # if false, a provider that the config does not set up refuses the start
    keep_conversation: str = "7d"  # how long after its end `gc` keeps an agent's task; "" for no time
    commit_under_title: bool = True  # whether the task's title is the subject of the commit of its leftovers
    activity: ActivityRules = field(default_factory=ActivityRules)
    acp: Acp = field(default_factory=Acp)

    def settings_of(self, path: str) -> SettingsFilter | None:
        """Return the rules for a copied file, if it holds settings."""
        fitting = (rules for pattern, rules in self.settings.items() if fnmatch.fnmatchcase(path, pattern))
        return self.settings.get(path) or next(fitting, None)


def _settings_file(text: str) -> None:
    values.relative_path(text)
    if not text.endswith(tuple(SETTINGS_FORMATS)):
        raise ValueError(f"name a file that ends in one of {', '.join(SETTINGS_FORMATS)}")


def _any_settings_file(text: str) -> None:
    _settings_file(text.removeprefix("/"))


def _source(text: str) -> None:
    if not re.fullmatch(r"env|args|(json|toml|yaml|dotenv|aws|table):.+", text):
        raise ValueError("write env, args, table:SETTING, or json, toml, yaml, dotenv or aws, a colon and a path")


def _moved(text: str) -> None:
    if not re.fullmatch(r"\$[A-Za-z_]\w*(/.+)?", text):
        raise ValueError("write $VARIABLE or $VARIABLE/PATH")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"write a regular expression ({error})") from None


def _pattern_with_group(text: str) -> None:
    if _pattern(text).groups != 1:
        raise ValueError("write a regular expression with one group")


CHECKS: dict[str, Callable[[str], object]] = {
    **{
        f"agent.activity.{key}": _pattern
        for key in ("asking", "asking_title", "working", "working_title", "idle", "draft")
    },
    "agent.keep_conversation": lambda text: text and values.seconds(text),
    "agent.activity.message": _pattern_with_group,
    "agent.keys": values.variable,
    "agent.acp.env.<key>": values.variable,
    "agent.acp.program_variable": lambda text: values.variable(text) if text else None,
    "agent.options": OptionSpec.parse,
    "agent.home.<key>": values.relative_path,
    "agent.home_with.<key>": values.variable,
    "agent.home_with.*.<key>": _settings_file,
    "agent.override.<key>": _settings_file,
    "agent.sources": _source,
    **providers.CHECKS,
    "agent.copy": values.relative_path,
    "agent.moved.<key>": values.relative_path,
    "agent.moved.*": _moved,
    "agent.settings.<key>": _any_settings_file,
    **dict.fromkeys(("agent.project", "agent.above", "agent.private", "agent.memory"), values.relative_path),
    "agent.system": values.host_path,
    "agent.unprompt.files.<key>": _any_settings_file,
    "agent.note.<key>": lambda text: values.relative_path(text.removeprefix("/")),
    "agent.conversations.files": values.relative_path,
    "agent.harmless": values.variable_pattern,
}

REPLACED = frozenset({"agent.args", "agent.acp.args", "agent.resume", "agent.resume_unattended"})
_SET_UP = ("project", "above", "system", "memory", "worktree", "unprompt.when")
CLEARABLE = frozenset(f"agent.{key}" for key in ("copy", "keys", "repeat", "providers", *_SET_UP))
