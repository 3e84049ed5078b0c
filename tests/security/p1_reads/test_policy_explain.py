"""`policy explain` says what a real task then finds."""

import json

from support.user import write


def test_each_answer_is_what_a_task_finds(user):
    user.commit({".gitignore": "*.log\nnode_modules\n", "deploy/run": "x", ".envrc": "x"})
    for path in ("data/set", "data/key", "notes", ".ssh/id", "tools/bin/tool", "project/a.log", "project/new"):
        write(user.home / path, "x", 0o755)
    write(user.repo / "node_modules/x/index.js", "x")
    user.add_to_path(user.home / "tools/bin")
    config = user.config("""
        filesystem = { read = ["~/data"], protect = ["deploy/**"] }
        credentials.K = { hosts = ["a.test"], source = "file:~/data/key" }
    """)
    expected = {
        "README": ("visible", "goes to the task's branch"),
        "deploy/run": ("protected", "filesystem.protect has deploy/**"),
        ".envrc": ("protected", "the gate holds that: "),
        "node_modules/x/index.js": ("private", "filesystem.carry has node_modules"),
        ".git/config": ("private", "git directory of its own"),
        "a.log": ("hidden", "git ignores it"),
        "new": ("hidden", "not committed"),
        "~/data/set": ("visible", "filesystem.read has ~/data"),
        "~/data/key": ("hidden", "source of a credential"),
        "../notes": ("hidden", "the paths that you name"),
        "~/.ssh/id": ("hidden", "known place for credentials"),
        "~/tools/bin/tool": ("visible", "a tool on your PATH"),
        "/usr/bin/env": ("visible", "the system"),
        "/etc/passwd": ("private", "one of its own"),
        str(config): ("hidden", "agentguard's own"),
    }
    found = user.inside("; ".join(f"test -e {path} && echo there || echo absent" for path in expected)).split()
    for (path, (action, reason)), there in zip(expected.items(), found, strict=True):
        answer = json.loads(user.ag("policy", "explain", "--json", path).stdout)
        assert (answer["action"], reason in answer["reason"], there == "absent") == (action, True, action == "hidden")
    assert "config.toml" in user.ag("policy", "explain", "deploy/other").stdout
    assert user.ag("policy", "explain", "/usr", cwd="/").stdout.startswith("visible  /usr\n")


def test_a_credential_is_named_only_for_the_requests_that_it_may_go_with(user):
    user.config('credentials.K = { hosts = ["a.test"], source = "env:K", only = ["a.test/v1/**"] }')
    for path, carried in (("v1/x", ["K"]), ("v1/../admin", [])):
        answer = json.loads(user.ag("policy", "explain", "--json", f"https://a.test/{path}").stdout)
        assert (answer["action"], answer["credentials"]) == ("allow", carried)
