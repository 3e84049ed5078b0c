"""Clone, fetch and push with real git, against a real git http-backend."""

import pytest

from support.forge import Forge
from support.shell import Shell
from support.user import secret, wait_for, write

HOST = "git.example.test"
NAME = "me/project.git"
COMMIT = "echo $$ $(date +%N) >> work; git add -A; git commit -qm work"
WORKFLOW = "mkdir -p .github/workflows; echo 'run: evil' > .github/workflows/ci.yml; git add -A; git commit -qm ci"


@pytest.fixture
def forge(user, serve, certificates):
    forge = Forge(user, password=user.env.setdefault("TOKEN", secret()))
    forge.path = forge.add(NAME)
    forge.server = serve(forge, certificates)

    def configure(rules="", host=HOST, url=f"https://{HOST}/{NAME}"):
        user.git("config", "remote.origin.url", url)
        user.git("config", "remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*")
        user.config(f"""
            credentials.TOKEN = {{ hosts = ["{host}"], source = "env:TOKEN" }}
            [network]
            extra_ca = ["{certificates.ca}"]
            resolve = {{ "{host}:443" = "{forge.server.address}" }}
            push = [{rules}]
        """)

    forge.configure = configure
    configure()
    return forge


def allow(refs="refs/heads/agentguard/**", more=""):
    return f'{{ repository = "{HOST}/me/*", refs = ["{refs}"], action = "allow" {more} }}'


def test_clone_and_fetch_use_the_credential_that_the_task_never_has(user, forge):
    said = user.inside(
        f"git clone -q https://{HOST}/{NAME} /tmp/c; cat /tmp/c/README; git fetch -q; env; git config -l"
    )
    assert said.startswith("hello")
    assert forge.password not in said


def test_a_push_waits_for_a_person_who_sees_its_refs(user, forge):
    user.git("update-ref", "refs/remotes/origin/main", "HEAD")  # as in a clone, so that commit is not listed as new
    shell = Shell(user)
    tip = shell.run(f"{COMMIT}; git rev-parse HEAD")[1]
    shell.begin("git push -u origin HEAD")
    asked = user.asked()
    assert (asked["kind"], asked["subject"]) == ("push", f"{HOST}/me/project refs/heads/agentguard/t")
    subject = user.git("log", "-1", "--format=%s", wait_for(user.branches)[0])
    assert asked["detail"] == f"create refs/heads/agentguard/t at {tip}\ncommit: {tip[:7]} {subject}"
    assert list(forge.refs(NAME)) == ["refs/heads/main"]
    user.ag("approve", asked["id"], "--scope=task")
    assert shell.result()[0] == 0
    assert forge.refs(NAME)["refs/heads/agentguard/t"] == tip
    assert shell.run(f"{COMMIT}; git push")[0] == 0
    before = forge.refs(NAME)
    for uncovered in ("HEAD:main", "--force HEAD~:agentguard/t", ":agentguard/t", "-o merge HEAD:other"):
        shell.begin(f"git push origin {uncovered}")
        user.ag("deny", user.asked()["id"])
        status, said = shell.result()
        assert (status, "[remote rejected]" in said, "the user said no" in said) == (1, True, True)
    assert forge.refs(NAME) == before
    shell.end()


def test_rules_decide_by_repository_and_ref(user, forge):
    forge.add("other/project.git")
    forge.configure(f'{allow()}, {{ repository = "{HOST}/**", action = "deny" }}')
    shell = Shell(user)
    assert shell.run(f"{COMMIT}; {COMMIT}; git push origin HEAD")[0] == 0
    before = forge.refs(NAME)
    assert "refs/heads/agentguard/t" in before
    for refused in (
        "origin HEAD:main",
        "origin HEAD:agentguard/two HEAD:main",
        "--force origin HEAD~:agentguard/t",
        "origin :agentguard/t",
        f"https://{HOST}/other/project.git HEAD",
    ):
        status, said = shell.run(f"git push {refused}")
        assert (status, "network.push has" in said) == (1, True), said
    shell.end()
    assert (forge.refs(NAME), list(forge.refs("other/project.git"))) == (before, ["refs/heads/main"])
    forge.configure(allow(more=", force = true"))
    user.inside("git push origin :agentguard/t")
    assert list(forge.refs(NAME)) == ["refs/heads/main"]


def test_a_push_with_held_content_is_refused_with_its_paths_until_that_is_released(user, forge):
    forge.configure(allow())
    done = user.ag("run", "--name=t", "sh", "-ec", f"{WORKFLOW}; git push origin HEAD", status=1)
    assert "held: .github/workflows/ci.yml" in done.stderr
    undone = "git rm -qr .github; git commit -qm undo; git push origin HEAD || git reset -q --hard HEAD~"
    assert "the gate holds .github/workflows/ci.yml" in user.ag("resume", "t", "--", "sh", "-ec", undone).stderr
    assert list(forge.refs(NAME)) == ["refs/heads/main"]
    user.ag("release", "t", ".github", "--yes")
    user.ag("resume", "t", "--", "git", "push", "origin", "HEAD")
    assert "refs/heads/agentguard/t" in forge.refs(NAME)


def test_only_the_remotes_default_branch_vouches_for_a_fetched_workflow(user, forge):
    forge.configure(allow())
    user.git("clone", "-q", forge.path, other := user.place / "other")
    for branch in ("main", "stranger"):
        write(other / ".github/workflows/ci.yml", f"run: {branch}\n")
        user.sh(f"git add -A; git commit -qm ci; git push -q origin HEAD:{branch}", cwd=other)
    on = "git fetch -q; git reset -q --hard origin/{}; {}; git push origin HEAD"
    user.inside(on.format("main", COMMIT), "--name=good")
    assert "the gate holds" in user.ag("run", "sh", "-ec", on.format("stranger", COMMIT), status=1).stderr
    assert "the gate holds" in user.ag("run", "sh", "-ec", on.format("stranger", ":"), status=1).stderr
    assert [ref for ref in forge.refs(NAME) if "agentguard" in ref] == ["refs/heads/agentguard/good"]


@pytest.mark.slow
def test_a_pack_too_large_for_one_request_body_of_gits(user, forge):
    forge.configure(allow())
    tip = user.inside(f"head -c 5000000 /dev/urandom > big; {COMMIT}; git push -q origin HEAD; git rev-parse HEAD")
    assert tip in forge.refs(NAME).values()
    again = f"head -c 5000000 /dev/urandom > big; {COMMIT}; git push origin HEAD"
    assert "413" in user.ag("run", "--disk=16M", "sh", "-ec", again, status=1).stderr


def test_what_only_looks_like_a_push_reaches_no_server(user, forge):
    forge.configure(allow("refs/**"))
    post = f'curl -sS --path-as-is -u "x:$TOKEN" -d 00000000 https://{HOST}/{NAME}'
    tricks = ("/git-receive-pack", "/git-receive-pack/", "/GIT-receive%2dpack", "/x?service=git-receive-pack")
    for said in user.inside("; ".join(f"{post}{trick}" for trick in tricks)).splitlines():
        assert "was refused: it " in said
    assert forge.server.requests == []


@pytest.mark.parametrize("url", [f"git@github.com:{NAME}", f"ssh://git@github.com/{NAME}"])
@pytest.mark.sample(1)
def test_an_ssh_remote_of_a_known_forge_goes_over_https(user, forge, url):
    forge.configure('{ repository = "github.com/me/project", action = "allow" }', "github.com", url)
    user.inside(f"{COMMIT}; git push -q origin HEAD", "--name=t")
    assert "refs/heads/agentguard/t" in forge.refs(NAME)
    assert user.git("config", "remote.origin.url") == url
