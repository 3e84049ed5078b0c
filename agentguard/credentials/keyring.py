"""Secrets in the user's keyring, under the service `agentguard`."""

import sys

import keyring

from agentguard.errors import AgentGuardError

_SERVICE = "agentguard"


def store(name: str, value: str) -> None:
    try:
        keyring.set_password(_SERVICE, name, value)
    except Exception as error:  # each back end has errors of its own
        raise _unusable(error) from None


def remove(name: str) -> bool:
    try:
        if found := keyring.get_password(_SERVICE, name) is not None:
            keyring.delete_password(_SERVICE, name)
    except Exception as error:
        raise _unusable(error) from None
    return found


def _unusable(error: Exception) -> AgentGuardError:
    return AgentGuardError(
        f"cannot use the keyring ({type(error).__name__}): it is locked, or this session has no Secret Service.",
        "Unlock GNOME Keyring, KWallet or KeePassXC. Without one, use a file: or command: source.",
    )


def main() -> int:
    """Print the secret that the argument names, or nothing if there is none."""
    print(keyring.get_password(_SERVICE, sys.argv[1]) or "")
    return 0
