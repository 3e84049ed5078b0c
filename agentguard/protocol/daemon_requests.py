"""The requests about the daemon itself, its host, and the logins and images that it keeps."""

from typing import Literal

import msgspec

from agentguard.protocol.control import Caller, Request

# The daemon


class Status(Request, tag="status"):
    """Describe the daemon."""


class Shutdown(Request, tag="shutdown"):
    """End the daemon. With `keep_tasks` its tasks go on, for the next daemon to adopt."""

    if_idle: bool = False
    keep_tasks: bool = False


class Doctor(Request, tag="doctor"):
    """Check the host, the daemon's state and the user's config."""

    env: dict[str, str]


class DoctorProject(Request, tag="doctor-project"):
    """Compare what a task would get in the caller's checkout with what the caller has."""

    caller: Caller
    profile: str | None = None
    backend: str | None = None


# Logins and images


class Login(Request, tag="login"):
    """Sign an agent in, on the client's terminal."""

    agent: str
    caller: Caller


class Logout(Request, tag="logout"):
    """Delete an agent's login."""

    agent: str
    caller: Caller


class Image(Request, tag="image"):
    """Pull, build, list or remove images."""

    action: Literal["pull", "build", "ls", "rm"]
    caller: Caller
    name: str | None = None
    source: str | None = None
    kernel: str | None = None
    without: list[str] = msgspec.field(default_factory=list)
    reference: str | None = None
    run: list[str] = msgspec.field(default_factory=list)  # lines for sh
    allow: list[str] = msgspec.field(default_factory=list)  # hosts that they may reach
