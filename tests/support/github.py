"""A mock of GitHub for the real gh: the remote `origin`, and the API that opens a pull request."""

import json

from support.forge import Forge
from support.user import need

URL = "http://github.localhost/ada/app/pull/7"


class GitHub:
    """`env` leads gh here. `opened` has the fields of each pull request."""

    def __init__(self, user, serve):
        need("gh")
        self.opened = []
        self.forge = Forge(user)
        self.repository = self.forge.add("app.git")
        user.git("remote", "add", "origin", "http://github.localhost/ada/app.git")
        user.git("remote", "set-url", "--push", "origin", self.repository)
        user.git("update-ref", "refs/remotes/origin/main", "main")
        self.env = {"GH_HOST": "github.localhost", "GH_TOKEN": "made-up", "HTTP_PROXY": f"http://{serve(self).address}"}

    def __call__(self, exchange):
        asked = json.loads(exchange.read() or "{}")
        if "createPullRequest" in asked.get("query", ""):
            self.opened.append(asked["variables"]["input"])
            data = {"createPullRequest": {"pullRequest": {"id": "P", "url": URL}}}
        elif "pullRequests(" in asked.get("query", ""):
            data = {"repository": {"pullRequests": {"nodes": []}}}
        else:
            about = {"id": "R", "name": "app", "owner": {"login": "ada"}, "defaultBranchRef": {"name": "main"}}
            data = {"repository": about | {"viewerPermission": "WRITE"}}
        exchange.reply(json.dumps({"data": data}), headers=[("Content-Type", "application/json")])
