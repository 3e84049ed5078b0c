"""The caller's variables by which an engine's client finds its engine."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from agentguard.errors import AgentGuardError

# These belong to a login session, so a later caller's take the place of the remembered ones.
OF_SESSION = ("DBUS_SESSION_BUS_ADDRESS", "SSH_AUTH_SOCK")
_OF_ENGINE = (
    *("HOME", "USER", "LOGNAME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR"),
    *("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_API_VERSION"),
    *("DOCKER_CERT_PATH", "DOCKER_TLS", "DOCKER_TLS_VERIFY"),
    *("CONTAINER_HOST", "CONTAINER_CONNECTION", "CONTAINER_SSHKEY"),
    *("CONTAINERS_CONF", "CONTAINERS_CONF_OVERRIDE", "CONTAINERS_STORAGE_CONF", "STORAGE_DRIVER", "STORAGE_OPTS"),
)


def for_client(caller: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a client gets. They are stored with the task, so a password in one is refused."""
    for name in ("DOCKER_HOST", "CONTAINER_HOST"):
        try:
            has_password = urlsplit(caller.get(name, "")).password
        except ValueError as error:
            raise AgentGuardError(f"{name} is no URL: {error}.", "Correct it, or unset it.") from None
        if has_password:
            raise AgentGuardError(
                f"{name} holds a password, which agentguard would have to store.", "Log in with a key or an ssh-agent."
            )
    return {name: caller[name] for name in (*_OF_ENGINE, *OF_SESSION) if caller.get(name)}
