"""Content whose clean filter did not run is held, and a release passes it through the user's filter."""

import pytest

from support.forge import Forge
from support.user import need, secret, write

ROT13 = "tr a-z $(cat ~/.alphabet)"  # it needs a file that no task has, and so stays out


def all_objects(user):
    return user.call("git", "cat-file", "--batch-all-objects", "--batch", input=b"").stdout


@pytest.fixture
def rot13(user):
    write(user.home / ".alphabet", "n-za-m")
    user.git("config", "filter.rot.clean", ROT13)
    user.git("config", "filter.rot.smudge", ROT13)


def test_plaintext_never_enters_a_git_crypt_repository(user):
    need("git-crypt", user.env["PATH"])
    user.sh("git-crypt init; git-crypt export-key ../key")
    user.commit({".gitattributes": "secrets/** filter=git-crypt\n.env filter=git-crypt\n", "secrets/old": "old"})
    plain = secret()
    script = f"echo {plain} | tee secrets/new .env; git mv secrets/old secrets/moved; touch ok"
    assert user.task(script)["held"] == [".env", "secrets/new"]
    user.sh("git-crypt lock")
    assert "Unlock the repository" in user.ag("release", "--yes", "t", "secrets", status=None).stderr
    user.sh("git-crypt unlock ../key")
    user.ag("release", "--yes", "t", "secrets", ".env")
    assert user.show("t")["held"] == []
    user.ag("merge", "t")
    assert user.sh("cat secrets/new .env secrets/moved; git status --porcelain") == f"{plain}\n{plain}\nold"
    assert plain.encode() not in all_objects(user)


def test_a_filter_counts_wherever_its_attribute_is_set(user, rot13):
    write(user.repo / ".git/info/attributes", "info filter=rot\n")
    write(user.home / ".config/git/attributes", "global filter=rot\n")
    user.commit({"src/.gitattributes": "nested filter=rot\nother filter=unconfigured\nlocked filter=git-crypt\n"})
    script = "echo plaintext | tee info global src/nested src/locked own; echo 'own filter=rot' > .gitattributes"
    task = user.task(f"{script}; touch src/other; git rm -q src/.gitattributes")
    filtered = ["global", "info", "own", "src/nested"]
    assert task["held"] == sorted([*filtered, "src/locked", ".gitattributes", "src/.gitattributes"])
    assert task["held_reasons"]["info"] == "your clean filter rot has not run on it"
    user.ag("release", "--yes", "t", *filtered)
    assert {user.git("show", f"agentguard/t:{path}") for path in filtered} == {"cynvagrkg"}
    assert b"plaintext" not in all_objects(user)


def test_a_later_edit_is_held_again_and_a_failing_filter_releases_nothing(user, rot13):
    user.commit({".gitattributes": "s filter=rot"})
    user.task("echo first > s; git add s; git commit -qm s")
    user.ag("release", "--yes", "t", "s")
    user.ag("resume", "t", "--", "touch", "more")
    assert user.show("t")["held"] == []
    user.ag("resume", "t", "--", "sh", "-c", "echo second > s")
    user.git("config", "filter.rot.clean", "false")
    assert "your filter rot failed on s" in user.ag("release", "--yes", "t", "s", status=None).stderr
    assert (user.show("t")["held"], user.git("show", "agentguard/t:s")) == (["s"], "svefg")
    assert b"second" not in all_objects(user)


def test_a_push_of_unfiltered_content_is_refused(user, rot13, serve, certificates):
    user.commit({".gitattributes": "s filter=rot"})
    forge = Forge(user, password=user.env.setdefault("TOKEN", secret()))
    forge.add("me/p.git")
    user.git("remote", "add", "origin", "https://git.example.test/me/p.git")
    user.config(f"""
        credentials.TOKEN = {{ hosts = ["git.example.test"], source = "env:TOKEN" }}
        [network]
        extra_ca = ["{certificates.ca}"]
        resolve = {{ "git.example.test:443" = "{serve(forge, certificates).address}" }}
        push = [{{ repository = "git.example.test/me/*", refs = ["refs/heads/**"], action = "allow" }}]
    """)
    push = "echo text > {0}; git add .; git commit -qm {0}; git push -q origin HEAD:refs/heads/{0} 2>&1 || true"
    said = user.inside(f"{push.format('ok')}; {push.format('s')}")
    assert sorted(forge.refs("me/p.git")) == ["refs/heads/main", "refs/heads/ok"]
    assert "s: your clean filter rot has not run on it" in said


def test_holding_unfiltered_content_can_be_turned_off(user, rot13):
    user.config("filesystem.hold_unfiltered = false")
    user.commit({".gitattributes": "s filter=rot"})
    assert (user.task("echo text > s")["held"], user.git("show", "agentguard/t:s")) == ([], "text")
