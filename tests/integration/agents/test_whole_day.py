"""A day's work with five real agents against the mock model. Nothing attaches to any of them."""

import json
from collections import Counter

import pytest

from support.agents import CLAUDE, CODEX, install, route
from support.conversation import QUESTION, Conversation
from support.github import URL, GitHub
from support.user import wait_for

# Each task edits its own setting in one file, but for two that edit the same.
SETTINGS = "colour = none\n\n\n\nname = none\n\n\n\nport = 1\n\n\n\nsize = none\n"
PROJECT = {
    "settings.ini": SETTINGS,
    "set.sh": 'sed -i "s/^$1 = .*/$1 = $2/" settings.ini && git commit -qam "Set $1 to $2"\n',
    "resolve.sh": "git rebase main && exit 1\n"
    "git checkout --ours settings.ini && sed -i 's/^colour = .*/& or green/' settings.ini\n"
    "git add -A && GIT_EDITOR=true git rebase --continue\n",
    "check.sh": "grep -q '^port = [0-9]' settings.ini || { echo the port is no number; exit 1; }\n",
}


@pytest.fixture
def model(user, serve, certificates):
    server = serve(model := Conversation(), certificates)
    for agent in (CLAUDE, CODEX):
        install(user, agent, server, certificates)
    route(user, server, certificates, CLAUDE.host, CODEX.host)
    user.defaults('check = "sh check.sh"\n[network]\nunknown = "deny"\npresets = []\n[approvals]\ntimeout = "5m"\n')
    model.requests = server.requests
    return model


def wait(user, *names):
    done = user.ag("wait", "--json", "--timeout", "150s", *names, status=None)
    assert done.returncode == 0, [user.ag("logs", "--text", name).stdout for name in names]
    return {task["name"]: task for task in json.loads(done.stdout)}


@pytest.mark.timeout(600)
def test_five_tasks_with_overlapping_edits_all_land(user, serve, model):
    user.commit(PROJECT)
    github = GitHub(user, serve)
    model.understands = {
        b"Blue, please": b"%%run sh set.sh colour blue%%",
        b"Use a capital letter": b"%%run sh set.sh name Ada%%",
        b"the port is no number": b"%%run sh set.sh port 80%%",
        b"Your work conflicts with main in settings.ini": b"%%run sh resolve.sh%%",
    }
    day = {
        "asks": ["claude", "Choose a colour\n%%ask 1%%"],
        "reviewed": ["codex", "Choose a name\n%%run sh set.sh name ada%%"],
        "fails": ["codex", "exec", "Choose a port\n%%run sh set.sh port eighty%%"],
        "conflicts": ["claude", "-p", "Make it green\n%%run sh set.sh colour green%%"],
        "costly": ["--budget", "1", "codex", "exec", "Choose a size\n%%run sh set.sh size large%%"],
    }
    for name, command in day.items():
        user.ag("run", "-d", "--name", name, "--group", "day", *command)

    # Who needs me?
    tasks = wait(user, *day)
    assert [task["reason"] for task in tasks.values()] == ["asking", "idle", "ended", "ended", "approval"]
    assert QUESTION in tasks["asks"]["question"]
    needing = json.loads(user.ag("ls", "--needs-me", "--json").stdout)
    assert [task["title"] for task in needing] == ["Choose a colour", "Choose a name", "Choose a size"]

    # One has met its budget.
    [approval] = user.approvals()
    assert (approval["task"], approval["subject"]) == ("costly", "raise the budget from $1.00 to $2.00")
    user.ag("approve", approval["id"])

    # One gets its answer, and one a comment on a line.
    user.ag("stop", "asks")
    user.ag("send", "asks", "Blue, please")
    assert "+name = ada" in user.ag("diff", "reviewed").stdout
    user.ag("send", "reviewed", "-", input="settings.ini:5\n> name = ada\nUse a capital letter\n")
    tasks = wait(user, "asks", "reviewed", "costly")
    assert [task["reason"] for task in tasks.values()] == ["idle", "idle", "ended"]
    assert (tasks["costly"]["cost"], tasks["costly"]["budget"], tasks["costly"]["exit_code"]) == (2, 2, 0)
    wait_for(lambda: user.show("conflicts")["conflicts"] == {"asks": ["settings.ini"]})
    assert "conflicts conflicts with asks in settings.ini" in user.ag("ls").stdout

    # A failure and a conflict land nothing, while two tasks land that are still running.
    queue = user.ag("merge", "--check", "--json", "asks", "fails", "conflicts", "reviewed", status=1)
    assert [one["landed"] for one in json.loads(queue.stdout)] == [True, False, False, True]
    assert [user.show(name)["state"] for name in ("asks", "reviewed")] == ["running", "running"]
    assert "check failed" in user.ag("ls", "--unmerged").stdout
    assert [task["name"] for task in json.loads(user.ag("ls", "--merged", "--json").stdout)] == ["asks", "reviewed"]
    assert "with main in settings.ini" in user.ag("show", "conf").stdout
    assert "port = 1\n" in (user.repo / "settings.ini").read_text()

    # Their agents mend both.
    user.ag("rebase", "--fix", "1", "conflicts")
    user.ag("merge", "--check", "--fix", "1", "fails", "conflicts")

    # The last goes by a pull request, which someone merges at the forge.
    user.git("push", "-q", "origin", "main")
    user.ag("rebase", "costly")
    assert user.ag("pr", "--yes", "costly", env=github.env).stdout == f"{URL}\n"
    assert [(one["title"], one["body"]) for one in github.opened] == [("Choose a size", "- Set size to large")]
    user.git("update-ref", "refs/heads/main", "agentguard/costly", cwd=github.repository)
    user.git("pull", "-q", "--ff-only", github.repository, "main")

    settings = [line for line in (user.repo / "settings.ini").read_text().splitlines() if line]
    assert settings == ["colour = blue or green", "name = Ada", "port = 80", "size = large"]
    user.ag("stop", "asks", "reviewed")
    assert [user.show(name)["merged"] for name in day] == [True] * 5
    paths = Counter(one.path.partition("?")[0] for one in model.requests)
    dollars = paths["/v1/messages"] + paths["/v1/responses"]
    assert f"The group day: 5 tasks, ${dollars}.00" in user.ag("ls", "--group", "day").stdout, paths
