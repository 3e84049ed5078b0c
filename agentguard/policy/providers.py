"""The entries of `agent.providers`: the settings by which an agent uses another service than its usual one.

A setting has a dotted name: `env.NAME` for a variable, or its key in the agent's files. In a template, `${SETTING}`
is its value and `${SETTING%%/*}` the part before a slash. A template that names an unset one has no value.
"""

from collections.abc import Callable

from msgspec import field

from agentguard.policy import values
from agentguard.policy.hosts import HostPattern
from agentguard.policy.values import Section


class Provider(Section, frozen=True, kw_only=True, omit_defaults=True):
    """A model service that an agent can be set to use, and the settings that select it."""

    name: str
    group: str = ""  # of the providers in a group, the agent uses the first that is selected
    # It is selected if any of these settings has a value that fits, or, with none here, if `url` has a value.
    when: dict[str, tuple[str, ...]] = field(default_factory=dict)
    unless: dict[str, tuple[str, ...]] = field(default_factory=dict)
    url: tuple[str, ...] = ()  # templates, of which the first that has a value counts
    usual: tuple[str, ...] = ()  # hosts for which the profile is set up as it is
    hosts: tuple[str, ...] = ()  # a cloud's own, whose addresses are public
    # The rest is for the config that a refusal prints. Without `keys` there is none.
    keys: tuple[str, ...] = ()  # templates for the variables that may hold its key
    bring: tuple[str, ...] = ()  # more settings that a task needs, each with all that is under it
    set: dict[str, str] = field(default_factory=dict)  # settings to add; `${url}` is the URL
    set_with_key: dict[str, str] = field(default_factory=dict)  # the same if there is a key; `${key}` is its variable
    file: str = ""  # where in HOME the settings go that are not variables
    advice: str = ""


CHECKS: dict[str, Callable[[str], object]] = {
    "agent.providers.usual": HostPattern.parse,
    "agent.providers.hosts": HostPattern.parse,
    "agent.providers.file": values.relative_path,
}
