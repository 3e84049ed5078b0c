"""The source `google:`, whose value is an access token from the user's Application Default Credentials."""

import json
from collections.abc import Mapping

from agentguard import paths
from agentguard.credentials.cloud.chain import ChainCommand
from agentguard.credentials.sources import Source
from agentguard.policy.clouds import google_scopes

_FILE_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
# For Node, Python, and gcloud, which the libraries ask for the project. Each would look for a metadata server.
_NO_METADATA = {
    "METADATA_SERVER_DETECTION": "none",
    "NO_GCE_CHECK": "true",
    "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
}


class GooglePlaceholder(Source):
    """Made-up default credentials, whose refresh token the proxy answers with the placeholder."""

    _project: str | None = None
    _quota_project: str | None = None

    def home(self, placeholder: str) -> dict[str, str]:
        user = {"type": "authorized_user", "client_id": "agentguard", "client_secret": "none"}
        quota = {"quota_project_id": self._quota_project} if self._quota_project else {}
        text = json.dumps({**user, "refresh_token": placeholder, **quota}, indent=2)
        return {".config/gcloud/application_default_credentials.json": text}

    def variables(self, placeholder: str) -> dict[str, str | None]:
        project = {"GOOGLE_CLOUD_PROJECT": self._project} if self._project else {}
        return {_FILE_VARIABLE: None, "CLOUDSDK_CONFIG": None, **_NO_METADATA, **project}


class GoogleChain(GooglePlaceholder):
    """The token that google-auth's default chain gives."""

    lasts = 900  # each reading makes a new token, which is valid for an hour

    def __init__(self, place: str, env: Mapping[str, str]) -> None:
        self._command = ChainCommand("google_chain", google_scopes(place), env, extra="google")
        named = (env.get(name, "") for name in (_FILE_VARIABLE, "CLOUDSDK_CONFIG"))
        self.files = tuple(paths.expand(path, env) for path in named if path.startswith(("/", "~")))

    def read(self) -> str:
        answer = self._command.answer()
        self._project, self._quota_project = answer["project"], answer["quota_project"]
        return str(answer["token"])
