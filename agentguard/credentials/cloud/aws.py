"""The source `aws:`, whose value is a set of signing keys."""

import json
import secrets
from collections.abc import Mapping

from agentguard import paths
from agentguard.credentials.cloud.chain import ChainCommand
from agentguard.credentials.sources import Source
from agentguard.policy.clouds import AwsSource

# A command that prints credentials as STS does, and takes the chain's place.
EXPORT_COMMAND = "AGENTGUARD_AWS_EXPORT"
# A profile that wins over keys in the environment, as AWS_PROFILE does in the SDK for JavaScript.
PROFILE = "AGENTGUARD_AWS_PROFILE"
_FILES = ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE")
_OTHER_WAYS = (
    *("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN", "AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_ROLE_ARN", *_FILES),
    *("AWS_CONTAINER_AUTHORIZATION_TOKEN", "AWS_CREDENTIAL_EXPIRATION"),
)


class AwsPlaceholder(Source):
    """The made-up access key with which a task signs."""

    def placeholder(self, value: str) -> str:
        return "AGENTGUARD" + secrets.token_hex(11).upper()

    def variables(self, placeholder: str) -> dict[str, str | None]:
        return dict.fromkeys(_OTHER_WAYS) | {
            "AWS_ACCESS_KEY_ID": placeholder,
            "AWS_SECRET_ACCESS_KEY": "the-proxy-signs-again",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


class AwsChain(AwsPlaceholder):
    """The keys that botocore's default chain leads to, each for one day, region and service."""

    lasts = 240  # in the daemon and again in the runner; botocore renews a session that has under 10 minutes left

    def __init__(self, place: str, env: Mapping[str, str]) -> None:
        profile, scopes = AwsSource.parse(place)
        arguments = [profile or env.get(PROFILE, ""), env.get(EXPORT_COMMAND, ""), *scopes]
        self._command = ChainCommand("aws_chain", arguments, env, extra="aws")
        self.files = tuple(paths.expand(env[name], env) for name in _FILES if env.get(name, "").startswith(("/", "~")))

    def read(self) -> str:
        return json.dumps(self._command.answer())
