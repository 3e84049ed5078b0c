"""The sources `aws:` and `google:`, as a policy writes them."""

import re
from typing import NamedTuple

from agentguard.policy.hosts import Target

GOOGLE_TOKEN_SERVICE = Target("oauth2.googleapis.com", 443)

_SCOPE = r"[a-z0-9-]{1,40}/[a-z0-9-]{1,60}"


class AwsSource(NamedTuple):
    """What follows `aws:`."""

    profile: str  # empty for the default chain
    scopes: list[str]  # each REGION/SERVICE

    @classmethod
    def parse(cls, place: str) -> "AwsSource":
        if not (match := re.fullmatch(rf"(?:(.+)@)?({_SCOPE}(?:,{_SCOPE}){{0,31}})", place)):
            raise ValueError("write aws:REGION/SERVICE, or aws:PROFILE@REGION/SERVICE,REGION/SERVICE")
        return cls(match[1] or "", match[2].split(","))


def google_scopes(place: str) -> list[str]:
    """Return the URLs of the OAuth scopes that follow `google:`."""
    if not re.fullmatch(r"[a-z][a-z_.-]*(,[a-z][a-z_.-]*)*", place):
        raise ValueError("name OAuth scopes without their URL, as in google:cloud-platform")
    return [f"https://www.googleapis.com/auth/{name}" for name in place.split(",")]
