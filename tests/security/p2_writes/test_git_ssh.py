"""Clone, fetch and push with real git and the user's real ssh, against a real sshd that would run any command."""

import contextlib

import pytest

from support import isolation
from support.forge import Forge
from support.shell import Shell
from support.sshd import Sshd
from support.user import processes_with, wait_for, write

COMMIT = "echo $$ $(date +%N) >> work; git add -A; git commit -qm work"
WORKFLOW = "mkdir -p .github/workflows; echo 'run: x' > .github/workflows/ci.yml; git add -A; git commit -qm ci"
ALLOW = '{ repository = "forge/me/*", refs = ["refs/heads/agentguard/**"], force = true, action = "allow" }'
NAME = "me/project.git"


@pytest.fixture
def sshd(user):
    with contextlib.closing(Sshd(user, "github.com")) as server:
        server.forge = Forge(user)
        server.forge.root = server.folder
        for name in (NAME, "team/library.git", "other/private.git"):
            server.forge.add(name)
        user.git("remote", "add", "origin", f"forge:{NAME}")
        user.git("config", "core.sshCommand", server.ssh)
        yield server


def test_fetch_and_push_work_and_nothing_else_does(user, sshd):
    user.config(f'[network]\nssh = ["forge:team/*"]\npush = [{ALLOW}]')
    assert user.sh(f"{sshd.ssh} forge 'echo shell'; git ls-remote forge:other/private.git").startswith("shell")
    shell, refs = Shell(user), sshd.forge.refs
    assert shell.run(f"git clone -q forge:{NAME} /tmp/a && cat /tmp/a/README") == (0, "hello")
    assert shell.run("git -c protocol.version=0 clone -q --depth=1 ssh://forge/team/library /tmp/b") == (0, "")
    assert sshd.commands.read_text().splitlines()[-2:] == [
        f"version=2 git-upload-pack '{NAME}'",
        " git-upload-pack 'team/library'",
    ]
    status, tip = shell.run(f"head -c 3000000 /dev/urandom > big; {COMMIT}; git push -q origin HEAD; git rev-parse @")
    assert (status, refs(NAME)["refs/heads/agentguard/t"]) == (0, tip)
    assert shell.run("git fetch -q && git push origin HEAD") == (0, "Everything up-to-date")

    shell.begin("git push -o merge origin HEAD:main")
    asked = user.asked()
    assert (asked["subject"], "option: merge" in asked["detail"]) == ("forge:22/me/project refs/heads/main", True)
    user.ag("deny", asked["id"])
    status, said = shell.result()
    assert (status, "[remote rejected]" in said, "the user said no" in said) == (1, True, True), said
    status, said = shell.run(f"{WORKFLOW}; git push origin HEAD")
    assert (status, "held: .github/workflows/ci.yml" in said) == (1, True), said
    assert (refs(NAME)["refs/heads/agentguard/t"], refs(NAME)["refs/heads/main"]) == (tip, user.git("rev-parse", "@"))
    assert shell.run("git push -q origin :agentguard/t") == (0, "")
    assert list(refs(NAME)) == ["refs/heads/main"]

    before = sshd.connections
    for command, why in {
        "$GIT_SSH_COMMAND forge": "only git's fetch and push",
        "$GIT_SSH_COMMAND forge 'echo shell'": "only git's fetch and push",
        f"$GIT_SSH_COMMAND forge \"git-upload-pack '{NAME}'; echo shell\"": "only git's fetch and push",
        f"$GIT_SSH_COMMAND -L 2000:127.0.0.1:{sshd.port} forge \"git-upload-pack '{NAME}'\"": "not git's arguments",
        "git archive --remote=origin HEAD": "only git's fetch and push",
        "git ls-remote forge:other/private.git": 'add "forge:other/private.git" to network.ssh',
        "git ls-remote forge:team/../other/private.git": "network.ssh does not name it",
        f"git ls-remote root@forge:{NAME}": "network.ssh does not name it",
        f"ssh -p {sshd.port} 127.0.0.1 true": "Connection refused",
        f"cat {sshd.key} {sshd.config}": "No such file",
    }.items():
        status, said = shell.run(f"{command} </dev/null")
        assert (status != 0, why in said) == (True, True), (command, said)
    assert sshd.connections == before

    sshd.known_hosts.write_text("")
    assert "ssh to forge failed: Host key verification failed" in shell.run("git fetch")[1]
    shell.end()
    assert "the fetch from forge:other/private.git" in [one["request"] for one in user.show("t")["refused"]]
    decided = {(one["request"], one["action"]) for one in user.audit(event="request")}
    assert {(f"the fetch from forge:{NAME}", "allow"), ("the push to forge:22/me/project", "deny")} <= decided
    wait_for(lambda: not processes_with(str(sshd.config)))


def test_a_check_fetches_only_what_the_policy_names_and_never_pushes(user, sshd):
    user.config(f'[network]\nssh = ["forge:team/*"]\npush = [{ALLOW.replace("me/*", "**")}]')
    script = """
        git ls-remote origin >/dev/null; echo remote $?
        git ls-remote forge:team/library.git >/dev/null; echo named $?
        git push -q --dry-run forge:team/library.git HEAD:refs/heads/agentguard/x; echo push $?
    """
    assert user.inside(f"{COMMIT}; {script}", "--name", "t").split()[1::2] == ["0", "0", "0"]
    done = user.ag("check", "t", "--", "sh", "-c", script)
    said = done.stdout + done.stderr
    assert all(line in said for line in ("remote 128", "named 0", "push 128", "a check cannot push")), said
    assert "network.ssh does not name it" in said


@pytest.mark.slow
def test_the_remotes_default_branch_vouches_for_a_fetched_workflow_and_a_yes_lets_a_push_pass(user, sshd):
    user.git("clone", "-q", sshd.folder / NAME, other := user.place / "other")
    write(other / ".github/workflows/ci.yml", "run: main\n")
    user.sh("git add -A; git commit -qm ci; git push -q origin HEAD:main", cwd=other)
    shell = Shell(user, "--disk=16M")
    shell.begin(f"git fetch -q; git reset -q --hard origin/main; {COMMIT}; git push origin HEAD")
    user.ag("approve", user.asked()["id"], "--scope=task")
    assert shell.result()[0] == 0
    assert shell.run(f"{COMMIT}; git push origin HEAD")[0] == 0
    status, said = shell.run(f"head -c 5000000 /dev/urandom > big; {COMMIT}; git push origin HEAD")
    assert (status != 0, "the push is over the limit of 4 MiB" in said) == (True, True), said
    shell.end()
    assert "refs/heads/agentguard/t" in sshd.forge.refs(NAME)


@pytest.mark.slow
def test_a_forge_without_a_credential_goes_over_ssh_and_the_users_agent_is_used_but_not_forwarded(user, sshd):
    user.git("remote", "set-url", "origin", url := f"git@github.com:{NAME}")
    user.env["SSH_AUTH_SOCK"] = str(user.place / "agent")
    user.env["GIT_SSH_COMMAND"] = f"{sshd.ssh} -A -l {isolation.user_name()}"
    with user.start_program("ssh-agent", "-Da", user.env["SSH_AUTH_SOCK"]) as agent:
        try:
            wait_for((user.place / "agent").exists)
            user.call("ssh-add", sshd.key)
            sshd.key.unlink()
            user.git("fetch", "-q")
            assert "/agent." in sshd.commands.read_text().splitlines()[-1]
            assert user.inside("git fetch -q; git remote get-url origin; echo $SSH_AUTH_SOCK") == url
            assert sshd.commands.read_text().splitlines()[-1] == f"version=2 git-upload-pack '{NAME}'"
        finally:
            agent.kill()
    user.config("network.ssh_remotes = false")
    assert user.inside("git remote get-url origin; echo $GIT_SSH_COMMAND") == f"https://github.com/{NAME}"


@pytest.mark.slow
def test_deny_beats_a_remote_and_an_allowed_port_is_left_to_the_tasks_own_ssh(user, sshd):
    user.config(f'[network]\ndeny = ["forge"]\nallow = ["127.0.0.1:{sshd.port}"]')
    assert "network.deny names it" in user.ag("run", "git", "fetch", status=128).stderr
    assert sshd.connections == 0
    said = user.ag("run", "git", "ls-remote", f"ssh://127.0.0.1:{sshd.port}/x", status=128).stderr
    assert (sshd.connections, "Host key verification failed" in said, "ssh to " in said) == (1, True, False)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gvisor"], indirect=True)
def test_it_works_under_a_kernel_of_the_tasks_own(user, backend, sshd):
    user.config(f"network.push = [{ALLOW}]")
    tip = user.inside(f"git fetch -q; {COMMIT}; git push -q origin HEAD; git rev-parse HEAD")
    assert tip in sshd.forge.refs(NAME).values()
