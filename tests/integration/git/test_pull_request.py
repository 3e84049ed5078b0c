"""`pr`, with the real gh and glab, and mocks of the forges' APIs."""

import json
from pathlib import Path

import pytest

from support.forge import Forge
from support.github import URL, GitHub
from support.user import need, write


def test_a_pull_request_is_shown_then_opened_from_the_vetted_branch_and_updated(user, serve):
    github = GitHub(user, serve)
    forge, opened, env = github.forge, github.opened, github.env
    shim = f'#!/bin/sh\npwd -P >~/started\ngit rev-parse --show-toplevel >>~/started\nexec {need("gh")} "$@"\n'
    user.add_to_path(write(user.home / "shims/gh", shim, 0o755).parent)
    user.config('pr_branch = "ada/{task}"\n')
    user.task("touch work .envrc; git add .; git commit -qm '/merge it'", "--title=--Add work")

    shown = user.ag("pr", "t", env=env, input="n\n", status=1).stderr
    assert all(text in shown for text in ("to ada/t of", "main of http://github.localhost", "/merge it", ".envrc"))
    assert (list(forge.refs("app.git")), opened) == (["refs/heads/main"], [])
    assert user.ag("pr", "t", env=env, input="y\n").stdout == f"{URL}\n"
    assert user.files_on("ada/t", cwd=forge.root / "app.git") == {"README", "src/app.py", "work"}
    fields = [opened[0][key] for key in ("title", "body", "headRefName", "baseRefName")]
    assert fields == ["--Add work", "- /merge it", "ada/t", "main"]
    assert (user.home / "started").read_text() == f"/\n{user.repo}\n"

    user.ag("resume", "t", "--", "sh", "-c", "git rm -q .envrc; git commit -q --amend -m again")
    user.ag("pr", "--yes", "t", env=env)
    assert (forge.refs("app.git")["refs/heads/ada/t"], len(opened)) == (user.git("rev-parse", "agentguard/t"), 1)
    assert (user.show("t")["merged"], user.show("t")["pull_request"]) == (False, URL)
    user.git("branch", "theirs", "main", cwd=forge.root / "app.git")
    assert "not from t" in user.ag("pr", "--yes", "--branch", "theirs", "t", env=env, status=125).stderr


@pytest.mark.slow
def test_a_merge_request_is_opened_with_glab(user, serve):
    user.add_to_path(Path(need("glab")).parent)
    opened = []

    def api(exchange):
        body, url = exchange.read(), f"http://{server.address}/ada/app"
        about = {"id": 1, "path_with_namespace": "ada/app", "default_branch": "main", "web_url": url}
        about["http_url_to_repo"] = "http://gitlab.localhost/ada/app.git"
        answer = about | {"merge_requests_enabled": True, "merge_requests_access_level": "enabled"}
        if exchange.command == "POST":
            opened.append(json.loads(body))
            answer = {"id": 7, "iid": 7, "state": "opened", "web_url": f"{url}/-/merge_requests/7"}
        exchange.reply(json.dumps(answer), headers=[("Content-Type", "application/json")])

    server, forge = serve(api), Forge(user)
    settings = f"hosts: {{gitlab.localhost: {{api_host: '{server.address}', api_protocol: http, token: made-up}}}}"
    write(user.home / ".config/glab-cli/config.yml", f"check_update: false\ntelemetry: false\n{settings}", 0o600)
    user.git("remote", "add", "origin", "http://gitlab.localhost/ada/app.git")
    user.git("remote", "set-url", "--push", "origin", forge.add("app.git"))
    user.git("update-ref", "refs/remotes/origin/main", "main")
    user.task("touch work", "--title", "Add work")

    assert user.ag("pr", "--yes", "--draft", "t").stdout.endswith("/ada/app/-/merge_requests/7\n")
    fields = [opened[0][key] for key in ("title", "description", "source_branch", "target_branch")]
    assert fields == ["Draft: Add work", "- Add work", "agentguard/t", "main"]
