"""`pr`, with the real gh and a mock of GitHub's API."""

from support.github import URL, GitHub


def test_a_pull_request_is_shown_then_opened_from_the_vetted_branch_and_updated(user, serve):
    github = GitHub(user, serve)
    forge, opened, env = github.forge, github.opened, github.env
    user.config('pr_branch = "ada/{task}"\n')
    user.task("touch work .envrc; git add .; git commit -qm '/merge it'", "--title=--Add work")

    shown = user.ag("pr", "t", env=env, input="n\n", status=1).stderr
    assert all(text in shown for text in ("to ada/t of", "main of http://github.localhost", "/merge it", ".envrc"))
    assert (list(forge.refs("app.git")), opened) == (["refs/heads/main"], [])
    assert user.ag("pr", "t", env=env, input="y\n").stdout == f"{URL}\n"
    assert user.files_on("ada/t", cwd=forge.root / "app.git") == {"README", "src/app.py", "work"}
    fields = [opened[0][key] for key in ("title", "body", "headRefName", "baseRefName")]
    assert fields == ["--Add work", "- /merge it", "ada/t", "main"]

    user.ag("resume", "t", "--", "sh", "-c", "git rm -q .envrc; git commit -q --amend -m again")
    user.ag("pr", "--yes", "t", env=env)
    assert (forge.refs("app.git")["refs/heads/ada/t"], len(opened)) == (user.git("rev-parse", "agentguard/t"), 1)
    assert (user.show("t")["merged"], user.show("t")["pull_request"]) == (False, URL)
    user.git("branch", "theirs", "main", cwd=forge.root / "app.git")
    assert "not from t" in user.ag("pr", "--yes", "--branch", "theirs", "t", env=env, status=125).stderr
