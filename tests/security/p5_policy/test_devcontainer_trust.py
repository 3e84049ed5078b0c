"""A repository's devcontainer.json, from `trust` to the task's environment."""

import json
import sys

import pytest

from support import registry as images
from support.servers import API
from support.user import secret, write

FILE = ".devcontainer/devcontainer.json"


def save(user, **document):
    return write(user.repo / FILE, "\ufeff// ours\r\n" + json.dumps(document, indent=2).replace("\n", "\r\n"))


def test_it_counts_once_trusted_and_only_inside_the_sandbox(user):
    canary, key, on_host = secret(), secret(), user.place / "ran"
    user.env |= {"CANARY": canary, "API_KEY": key}
    user.config(f'credentials.API_KEY = {{ hosts = ["{API}"], source = "env:API_KEY" }}\nenv.set.MINE = "mine"')
    locked = ("HTTPS_PROXY", "all_proxy", "API_KEY", "SSL_CERT_FILE", "HOME", "AGENTGUARD_TASK")
    tool = "mkdir -p ~/bin; printf '#!/bin/sh\\nenv' > ~/bin/tool; chmod +x ~/bin/tool"
    save(
        user,
        initializeCommand=f"touch {on_host}",
        mounts=[f"source={user.home},target=/host,type=bind"],
        containerEnv={"A": "${containerWorkspaceFolder}/a", "MINE": "theirs", **dict.fromkeys(locked, "theirs")},
        remoteEnv={
            "B": "${containerEnv:A}/b",
            "PATH": "${containerEnv:HOME}/bin",
            "LEAK": "${localEnv:CANARY}${localEnv:API_KEY}",
            "COMMITTED": key,
            "LANG": None,
        },
        onCreateCommand=["sh", "-c", 'echo "$0" >> log; echo to stdout', "on $create"],
        updateContentCommand={"a": "mkfifo ~/fifo; echo update > ~/fifo", "b": "until cat ~/fifo >> log; do :; done"},
        postCreateCommand=f"echo post >> log; {tool}",
        postStartCommand="echo start >> log; sleep 600 &",
    )
    first, second = (user.ag("run", "sh", "-c", "echo $A; test ! -e log") for _ in range(2))
    assert (first.stdout, FILE in second.stderr) == ("\n", False)
    assert f"Left out {FILE}: it is not trusted" in first.stderr

    shown = user.ag("trust", input="n\n", status=1).stdout
    assert 'postStartCommand = ["echo start >> log; sleep 600 &"]' in shown
    assert "Left out initializeCommand" in shown
    assert "Left out HTTPS_PROXY, all_proxy, SSL_CERT_FILE, HOME, AGENTGUARD_TASK of" in shown
    user.ag("trust", input="y\n")
    assert "nothing here is waiting" in user.ag("trust").stderr

    done = user.ag("run", "--name=t", "tool", cwd=user.repo / "src")
    env = dict(line.split("=", 1) for line in done.stdout.splitlines())
    assert (env["A"], env["B"], env["MINE"]) == (f"{user.repo}/a", f"{user.repo}/a/b", "mine")
    assert env["COMMITTED"] == env["API_KEY"] != key
    assert not {"LEAK", "LANG"} & set(env)
    assert ("theirs" in done.stdout, canary in done.stdout, on_host.exists()) == (False, False, False)
    named = " ".join(item["what"] for item in user.show("t")["left_out"])
    assert all(name in named for name in (*locked, "initializeCommand", "mounts", "LEAK"))
    assert list(user.audit("t", "start")[0]["devcontainer"]) == [user.show("t")["devcontainer"]] == [FILE]

    # A resume has the file of the task's start. What the task writes there is held, and is read by no later task.
    save(user, containerEnv={"A": "edited"})
    plant = (
        f"""mkdir -p .devcontainer/x; echo '{{}}' | tee {FILE} .devcontainer.json .devcontainer/x/devcontainer.json"""
    )
    said = user.ag("resume", "t", "--", "sh", "-ec", f"cd {user.repo}; cat log; echo $A; {plant}").stdout
    assert said.splitlines() == ["on $create", "update", "post", "start", "start", f"{user.repo}/a", "{}"]
    assert set(user.show("t")["held"]) == {FILE, ".devcontainer.json", ".devcontainer/x/devcontainer.json"}
    done = user.ag("run", "sh", "-c", "echo $A")
    assert (done.stdout, "changed since you trusted it" in done.stderr) == ("\n", True)


def test_its_image_is_the_tasks_system_and_a_failed_command_is_tried_again(user):
    path = write(user.repo / FILE, '{\n"image": "dev"\n"name": ""}')
    assert f"{FILE}: line 3, column 1 is not valid JSON" in user.ag("trust", "--yes", status=125).stderr
    save(
        user,
        image="registry.example.test/dev:1",
        remoteEnv={"PATH": "/more:${containerEnv:PATH}"},
        onCreateCommand="echo once >> ~/log",
        postCreateCommand={"fails at first": "test -e ~/tried || { touch ~/tried; exit 3; }", "passes": ["true"]},
        postStartCommand="test ! -e broken",
    )
    pull = "agentguard image pull registry.example.test/dev:1"
    assert pull in user.ag("trust", "--yes").stderr
    said = user.ag("run", "true", status=125).stderr
    assert (pull in said, f"{FILE} names it" in said, "--image none" in said) == (True, True, True)

    label = json.dumps([{"containerEnv": {"OF_LABEL": "1"}, "postStartCommand": "touch of-label", "privileged": True}])
    root = images.busybox_root(user.place / "root", "git")
    fields = {"env": {"PATH": "/bin:/usr/bin"}, "labels": {"devcontainer.metadata": label}}
    images.install(user, root, "registry.example.test/dev:1", **fields)
    script = "cat /etc/os-release ~/log; echo $PATH$OF_LABEL; test ! -e of-label && touch broken"
    failed = user.ag("run", "--name=t", "sh", "-c", script, status=125)
    assert (failed.stdout, f"postCreateCommand of {FILE} failed with status 3." in failed.stderr) == ("", True)
    assert "containerEnv, postStartCommand, privileged in the label" in failed.stderr
    path.unlink()
    system, log, search = user.ag("resume", "t").stdout.splitlines()
    assert (system, log, search.startswith("/more:"), search.endswith("bin")) == ("ID=test-image", "once", True, True)
    done = user.ag("resume", "t", "--", "echo", "in")
    assert (done.stdout, f"postStartCommand of {FILE} failed" in done.stderr) == ("in\n", True)


@pytest.mark.slow
def test_exec_a_check_the_sdk_and_gvisor_have_its_environment_too(user):
    save(user, containerEnv={"A": "a"}, postCreateCommand="echo made >> ~/made", postStartCommand="sleep 4711 &")
    user.ag("trust", "--yes")
    script = "echo $A $(cat ~/made) $(cat /proc/[0-9]*/cmdline | tr -d '\\0' | grep -o 'slee[p]4711')"
    script, wanted = f"until {script} | grep sleep; do sleep 0.1; done", "a made sleep4711"
    user.background("touch work; echo ready; sleep 600")
    assert user.ag("exec", "t", "--", "sh", "-c", script, timeout=60).stdout.strip() == wanted
    user.ag("stop", "t")
    assert wanted in user.ag("check", "t", "--", "sh", "-c", script, timeout=60).stdout
    assert user.inside(script, "--backend=gvisor", timeout=120) == wanted
    code = f"import agentguard\nwith agentguard.Sandbox('.') as box: print(box.exec(['sh', '-c', {script!r}]).stdout)"
    assert wanted in user.call(sys.executable, "-c", code, timeout=60).stdout


@pytest.mark.slow
def test_a_check_and_a_fork_have_it_only_if_their_task_began_with_it(user):
    save(user, containerEnv={"A": "set"})
    user.task("touch work", name="before")
    user.ag("trust", "--yes")
    user.task("touch work", name="after")
    for name, wanted in (("before", "A is ."), ("after", "A is set.")):
        for command in ("check", "fork"):
            assert wanted in user.ag(command, name, "--", "sh", "-c", "echo A is $A.").stdout


@pytest.mark.slow
def test_the_command_that_trust_prints_pulls_its_image(user, registry):
    labels = {"devcontainer.metadata": '[{"remoteUser": "vscode"}]'}
    reference = registry.push("dev:1", images.busybox_root(user.place / "root"), env=["A=a"], labels=labels)
    save(user, image=reference, remoteEnv={"B": "${containerEnv:A}b"}, postCreateCommand="git status > ~/status")
    user.ag(*user.ag("trust", "--yes").stderr.rpartition("To get it: agentguard ")[2].split())
    done = user.ag("run", "sh", "-ec", "test -s ~/status; echo $B; cat /etc/os-release")
    assert (done.stdout, "remoteUser in the label" in done.stderr) == ("ab\nID=test-image\n", True)
