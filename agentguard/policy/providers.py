"""The entries of `agent.providers`: the settings by which an agent uses another service than its usual one.

A setting has a dotted name: `env.NAME` for a variable, or its key in the agent's files. In a template, `${SETTING}`
is its value, `${SETTING:-TEXT}` has a default, and `${SETTING%%/*}` is the part before a slash. A template that names
an unset one has no value.
"""

from collections.abc import Callable
from typing import Literal

from msgspec import field

from agentguard.policy import values
from agentguard.policy.hosts import HostPattern
from agentguard.policy.values import Section

Cloud = Literal["bedrock", "bedrock-mantle", "aws-external-anthropic", "vertex"]


class Provider(Section, frozen=True, kw_only=True, omit_defaults=True):
    """A model service that an agent can be set to use, and the settings that select it."""

    name: str
    group: str = ""  # of the providers in a group, the agent uses the first that is selected
    # It is selected if any of these settings has a value that fits, or, with none here, if `url` uses a setting.
    when: dict[str, tuple[str, ...]] = field(default_factory=dict)
    also: dict[str, tuple[str, ...]] = field(default_factory=dict)  # any of these must fit too
    unless: dict[str, tuple[str, ...]] = field(default_factory=dict)
    url: tuple[str, ...] = ()  # templates, of which the first that has a value counts
    usual: tuple[str, ...] = ()  # hosts for which the profile is set up as it is
    hosts: tuple[str, ...] = ()  # a cloud's own, whose addresses are public

    cloud: Cloud | None = None  # it gives the default URL, the paths and, if there is no key, the credentials
    cloud_login: bool = True  # false for a gateway, which must not get the cloud's credentials
    region: tuple[str, ...] = ()  # templates, as for `url`
    more_regions: tuple[str, ...] = ()  # settings that put some models in another region
    projects: tuple[str, ...] = ()  # settings that name a Google project
    chain_env: dict[str, tuple[str, ...]] = field(default_factory=dict)  # more variables for the cloud's chain

    # Where its key is, in this order. A provider without `keys` cannot be set up.
    key_settings: tuple[str, ...] = ()  # settings that hold it, or refer to a variable or a file
    keys: tuple[str, ...] = ()  # templates for the variables that may hold it
    key_command: tuple[str, ...] = ()  # a setting with a line for sh; or those of a program, its arguments and its cwd
    stored_key: str = ""  # a setting that holds it, if nothing else does
    key_variable: str = ""  # for a key that is in no variable; by default the first of `keys`
    needs_key: bool = False
    headers: tuple[str, ...] = ()  # settings with more headers: a table, or a variable with `Name: value` entries
    header_variables: tuple[str, ...] = ()  # tables from a header to the variable with its value

    bring: tuple[str, ...] = ()  # more settings that a task needs, each with all that is under it
    private: tuple[str, ...] = ()  # settings that only the host uses, which a task does not get
    unsupported: tuple[str, ...] = ()  # settings with which it cannot be set up
    set: dict[str, str] = field(default_factory=dict)  # settings to add, with `${url}` and `${region}`
    set_with_key: dict[str, str] = field(default_factory=dict)  # the same if there is a key; `${key}` is its variable
    set_with_command: dict[str, str] = field(default_factory=dict)  # the same if a command gives the key
    file: str = ""  # where in HOME the settings go that are not variables
    advice: str = ""  # for a refusal


CHECKS: dict[str, Callable[[str], object]] = {
    "agent.providers.usual": HostPattern.parse,
    "agent.providers.hosts": HostPattern.parse,
    "agent.providers.file": values.relative_path,
    "agent.providers.key_variable": values.variable,
}
