"""A program that asks botocore for the user's credentials, and prints signing keys. The secret access key stays here.

Its arguments are a profile, a command that exports credentials, and scopes. The first two may be empty.
"""

import datetime
import json
import os
import shlex
import subprocess
import sys
from typing import Any

from agentguard.credentials.cloud.sigv4 import signing_key


def _exported(command: str) -> tuple[str, str, str | None]:
    found = json.loads(subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE).stdout)
    found = found.get("Credentials", found)
    return found["AccessKeyId"], found["SecretAccessKey"], found.get("SessionToken")


def _from_chain(profile: str) -> tuple[str, str, str | None]:
    from botocore import exceptions, session, utils

    own = session.Session(profile=profile or None)
    # The AWS CLI's cache has the sessions of roles that need a second factor, which nobody can type here.
    cache = utils.JSONFileCache(os.path.expanduser("~/.aws/cli/cache"))
    own.get_component("credential_provider").get_provider("assume-role").cache = cache
    if not (credentials := own.get_credentials()):
        raise exceptions.NoCredentialsError
    frozen = credentials.get_frozen_credentials()
    return frozen.access_key, frozen.secret_key, frozen.token


def _failure(error: Exception, profile: str, command: str) -> dict[str, str]:
    """Name an error by its class alone, since its text may quote what a helper printed."""
    kind, name = type(error).__name__, profile or os.environ.get("AWS_PROFILE", "")
    option = f" --profile {shlex.quote(name)}" if name else ""
    if command:
        return {"why": f"the command that exports AWS credentials failed ({kind})", "fix": "Run it yourself to see why"}
    if "SSO" in kind or kind == "TokenRetrievalError":
        return {"why": "your AWS SSO session is missing or has expired", "fix": f"Run `aws sso login{option}`"}
    if kind == "NoCredentialsError":
        return {"why": "no AWS credentials were found", "fix": "Set AWS_PROFILE, or run `aws configure`"}
    if kind == "ProfileNotFound":
        return {"why": f"there is no AWS profile {name}", "fix": "Name one that `aws configure list-profiles` lists"}
    check = f"Run `aws sts get-caller-identity{option}` to see why"
    return {"why": f"your AWS credentials cannot be read ({kind})", "fix": check}


def _answer(profile: str, command: str, *scopes: str) -> dict[str, Any]:
    try:
        access_key, secret_key, token = _exported(command) if command else _from_chain(profile)
    except ImportError:
        return {"library": "botocore"}
    except Exception as error:  # each link of the chain has errors of its own
        return _failure(error, profile, command)
    now = datetime.datetime.now(datetime.UTC)
    days = [f"{now + datetime.timedelta(days):%Y%m%d}" for days in (0, 1)]
    keys = {f"{day}/{one}": signing_key(secret_key, f"{day}/{one}").hex() for day in days for one in scopes}
    return {"access_key": access_key, "token": token or "", "keys": keys}


def main() -> int:
    print(json.dumps(_answer(*sys.argv[1:])))
    return 0
