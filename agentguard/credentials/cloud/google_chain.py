"""A program that asks google-auth for an access token with the scopes in its arguments, and prints it."""

import json
import sys
from typing import Any

_LOGIN = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"


def _answer(scopes: list[str]) -> dict[str, Any]:
    try:
        import google.auth
        from google.auth.transport.requests import Request
    except ImportError:
        return {"library": "google-auth"}
    try:
        credentials, project = google.auth.default(scopes)
        credentials.refresh(Request())
    except Exception as error:  # named by its class alone, since its text may quote a file or an answer
        if (kind := type(error).__name__) == "TransportError":
            return {"why": "Google's token service cannot be reached", "fix": "Check the network and HTTPS_PROXY"}
        how = "are missing or invalid" if kind == "DefaultCredentialsError" else f"were refused ({kind})"
        return {"why": f"your Google default credentials {how}", "fix": _LOGIN}
    return {"token": credentials.token, "project": project, "quota_project": credentials.quota_project_id}


def main() -> int:
    print(json.dumps(_answer(sys.argv[1:])))
    return 0
