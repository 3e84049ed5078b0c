"""A repository's own policy file, `trust`, and `policy`."""

import json

from support.user import write

WIDER = 'env.set.FROM_REPO = "yes"\nfilesystem.protect = ["deploy"]\n'


def test_tightening_applies_at_once_and_widening_only_while_that_content_is_trusted(user):
    path = write(user.repo / ".agentguard.toml", WIDER)
    done = user.ag("run", "--name=t", "sh", "-c", "touch deploy; echo $FROM_REPO")
    assert (done.stdout, user.show("t")["held"]) == ("\n", ["deploy"])
    assert "Ignored: env.set. To review it: agentguard trust" in done.stderr

    assert 'env.set = {"FROM_REPO": "yes"}' in user.ag("trust", input="n\n", status=1).stdout
    assert user.inside("echo $FROM_REPO") == ""
    user.ag("trust", input="y\n")
    user.ag("daemon", "stop")
    assert user.inside("echo $FROM_REPO") == "yes"

    other = user.make_repo(user.home / "other")
    write(other / ".agentguard.toml", WIDER)
    assert user.inside("echo $FROM_REPO", cwd=other) == ""
    path.write_text(WIDER + "# edited\n")
    assert user.inside("echo $FROM_REPO") == ""


def test_a_yes_covers_the_content_that_was_shown(user):
    path = write(user.repo / ".agentguard.toml", WIDER)
    with user.start("trust") as client:
        assert b"[y/N]" in client.stderr.read1()
        path.write_text(WIDER.replace("yes", "swapped"))
        client.communicate(b"y\n")
    assert user.inside("echo $FROM_REPO") == ""


def test_policy_show_gives_each_values_origin(user):
    config = user.config('network.allow = ["user.test"]\nlimits.timeout = "2h"')
    own = write(user.repo / ".agentguard.toml", 'limits.timeout = "1h"\nnetwork.allow = ["repo.test"]')
    shown = json.loads(user.ag("policy", "show", "--json", "--profile=claude").stdout)
    origins = {(one["key"], str(one["value"])): one["origin"] for one in shown["values"]}
    assert origins["network.allow", "user.test"] == str(config)
    assert origins["limits.timeout", "1h"] == str(own)
    assert origins["backend", "jail"] == "the default"
    assert origins["credentials.ANTHROPIC_API_KEY.hosts", "api.anthropic.com"].endswith("/claude.toml")
    assert ("network.allow", "repo.test") not in origins
    assert "network.allow" in shown["notices"][0]
    text = user.ag("policy", "show", cwd="/").stdout
    assert 'From built-in standard:\n  filesystem.carry = "node_modules", ".venv"\n' in text
    assert 'From ~/.config/agentguard/config.toml:\n  network.allow = "user.test"\n' in text


def test_policy_check_reads_every_file(user):
    write(user.repo / ".agentguard.toml", WIDER)
    assert "valid: ~/project/.agentguard.toml" in user.ag("policy", "check").stdout
    path = write(user.home / ".config/agentguard/profiles/work.toml", "netwrk = {}")
    assert f"{path}: unknown key netwrk" in user.ag("policy", "check", status=125).stderr
