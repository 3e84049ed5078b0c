"""Converts exceptions into errors for a client."""

import logging
import sqlite3

from agentguard.errors import AgentGuardError
from agentguard.util import installation

_log = logging.getLogger(__name__)


def failure_of(error: Exception, data_dir: str) -> AgentGuardError:
    """Return the error to show a client for an exception, and log an unexpected one."""
    if isinstance(error, AgentGuardError):
        return error
    if isinstance(error, OSError | sqlite3.OperationalError):
        return AgentGuardError(f"{error}.", f"Check that {data_dir} is writable and its disk has room.")
    if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        fix = "Run `agentguard daemon stop`. The next daemon rebuilds it, and no task's work is lost."
        return AgentGuardError(f"{data_dir}/state.db is damaged: {error}.", fix)
    _log.error("a request failed", exc_info=error)
    if installation.has_changed():  # a library of another release, or none
        return installation.changed_error()
    return AgentGuardError(f"internal error: {type(error).__name__}.", f"Please report it, with {data_dir}/daemon.log.")
