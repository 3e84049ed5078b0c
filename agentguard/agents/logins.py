"""Logins of agents, as sources of credentials."""

from agentguard.proxy.sources import Kinds

SOURCES: Kinds = {}
