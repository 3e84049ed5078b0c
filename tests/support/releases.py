"""The frozen releases in tests/releases, which tests/freeze.py writes."""

import contextlib
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from support import isolation
from support.servers import API
from support.user import User, write

FOLDER = isolation.CHECKOUT / "tests/releases"
# Stored tasks name their repository by its path, so it is at the same one when they are made and when they are used.
LOCATION = Path("/var/tmp/agentguard-release")
KEY = "made-up-api-key"
TOKENS = {"accessToken": "made-up-access", "refreshToken": "made-up-refresh", "expiresAt": 2**42, "scopes": ["user"]}
CLIENT = f"""
import os, urllib.request as http
headers = {{"Authorization": "Bearer " + os.environ["API_KEY"]}}
for path, body in (("text", None), ("echo", b'{{"say": "hello"}}'), ("stream", None), ("binary", None)):
    print(http.urlopen(http.Request("https://{API}/" + path, body, headers)).read())
"""

each_release = pytest.mark.parametrize("release", sorted(FOLDER.glob("*/")), ids=lambda path: path.name)


def load(release, name):
    return json.loads((release / f"{name}.json").read_text())


@contextlib.contextmanager
def user_at_location(place, archive=None):
    """Give a user whose place is at LOCATION, with a new HOME or that of an archive."""
    with isolation.bind_mount(place, LOCATION):
        user = User(LOCATION)
        if archive:
            shutil.rmtree(user.home)
            with tarfile.open(archive) as packed:
                packed.extraction_filter = lambda member, _: member
                packed.extractall(LOCATION)
        try:
            yield user
        finally:
            user.finish()


def changed_lines(patch):
    """Leave out the headers and notes, whose words may change."""
    return [line for line in patch.splitlines() if line.startswith(("+", "-"))]


def reports(user):
    """Collect what agentguard tells of each stored task."""
    return {
        (name := task["name"]): {
            "show": task,
            "logs": (logs := user.ag("logs", name)).stdout + logs.stderr,
            "diff": "\n".join(changed_lines(user.ag("diff", name).stdout)),
            "checkpoints": {
                str(one["number"]): one for one in json.loads(user.ag("checkpoints", name, "--json").stdout)
            },
            "audit": " ".join(record["event"] for record in user.audit(name)),
        }
        for task in user.tasks()
    }


def read_config(user, release):
    """Install the release's config as a profile, and give the values that agentguard takes from it."""
    profile = write(user.home / ".config/agentguard/profiles/every-key.toml", (release / "config.toml").read_text())
    shutil.copy(release / "company.pem", user.home)
    user.ag("policy", "check")
    found = {}
    for one in json.loads(user.ag("policy", "show", "--profile=every-key", "--json").stdout)["values"]:
        if one["origin"] == str(profile):
            found.setdefault(one["key"], []).append(one["value"])
    return found
