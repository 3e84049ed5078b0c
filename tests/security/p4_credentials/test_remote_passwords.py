"""No password of a remote reaches a task or the data directory."""

import contextlib
import json
import sqlite3

import pytest

from support.user import write

FORMS = {
    "https://u:pa/ssCANARY@host.test/r.git": "https://host.test/r.git",
    "https://u:CANARY/a@b/c@host.test:8443/r": "https://host.test:8443/r",
    "https://u:12/CANARY@host/r": "https://host/r",
    "https://me@corp.test:CANARY/x?y#z@host.test/r": "https://host.test/r",
    "https://CANARY/x@host.test/r": "https://host.test/r",
    "HTTPS://CANARY@host.test/r": "HTTPS://host.test/r",
    " https://u:CANARY@host.test/r": "https://host.test/r",
    "https://u:CANARY/cut": "https://removed.invalid",
    "https://host.test/r?private_token=CANARY#CANARY": "https://host.test/r",
    "https://host.test/r?token=CANARY/a@b.test/c": "https://host.test/r",
    "https://host.test/r;jsessionid=CANARY": "https://host.test/r",
    "ssh://git:CANARY@[::1]:22/r": "ssh://git@[::1]:22/r",
    "git+ssh://git%3ACANARY@host.test/r": "git+ssh://git@host.test/r",
    "git:CANARY@host.test:me/r.git": "git@host.test:me/r.git",
    "u:CANARY@host.test/r.git": "u@host.test/r.git",
    "git@host.test:r.git?token=CANARY": "git@host.test:r.git",
    "../sibling.git?token=CANARY": "../sibling.git",
    "ext::sshpass -p CANARY ssh host %S r": "ext::removed.invalid",
    "ext::/bin/CANARY": "ext::removed.invalid",
    "hg::https://u:CANARY/x@host.test/r": "hg::https://host.test/r",
    "gcrypt::u:CANARY@host.test:r": "gcrypt::u@host.test:r",
}
HARMLESS = (
    "origin",
    ".",
    "git@github.com:me/r.git",
    "host:dir/a@b",
    "ssh://git@host:2222/~me/r",
    "https://host.test:8443/@scope/r",
    "https://host/me@work",
    "file:///srv/a@b.test/c",
    "/srv/why?/a:b@c:d",
    "codecommit::eu-west-1://r",
)


def found_in(user):
    return [path for path in user.data.rglob("*") if path.is_file() and b"CANARY" in path.read_bytes()]


def test_each_form_in_each_key_arrives_without_its_secret(user):
    expected = {}
    forms = {**FORMS, **{address: address for address in HARMLESS}}
    config = ""
    for number, (given, kept) in enumerate(forms.items()):
        for key in ("remote.url", "remote.pushurl", "submodule.url", "branch.remote", "branch.pushremote"):
            section, variable = key.split(".")
            config += f'[{section} "n{number}"]\n{variable} = "{given}"\n'
            expected[f"{section}.n{number}.{variable}"] = kept
    secret = "https://u:pa/CANARY@host.test/"
    config += f'[remote "{secret}"]\ntagopt = --no-tags\n[remote]\npushDefault = {secret}\n[lfs]\nurl = {secret}\n'
    config += f'[url "{secret}"]\ninsteadOf = a:\n[http]\nextraHeader = CANARY\n[remote "n0"]\nproxy = {secret}\n'
    user.sh("cat >> .git/config", input=config)
    inside = dict(line.split("=", 1) for line in user.inside("git config --list").splitlines())
    assert {key: inside[key] for key in expected} == expected
    assert found_in(user) == []


@pytest.mark.parametrize("then", [("resume", "t"), ("fork", "t")])
def test_passwords_that_an_earlier_release_stored_are_removed(user, then):
    inner = user.make_repo(user.home / "inner")
    user.sh(f"git -c protocol.file.allow=always submodule add -q {inner} sub && git commit -qm sub")
    directory = user.data / user.task("git remote add own https://x:own@host.test/; echo 1 > work")["directory"]
    user.ag("daemon", "stop")
    old = '[remote "a"]\n\turl = "https://u:pa/CANARY@host.test/r"\n\tpushurl = "ext::sshpass -p \\"CANARY\\" ssh"\n'
    with contextlib.closing(sqlite3.connect(user.data / "state.db", isolation_level=None)) as database:
        frozen = json.loads(database.execute("SELECT frozen FROM tasks").fetchone()[0])
        frozen = {key: value for key, value in frozen.items() if key not in ("saved", "version")}
        frozen["git_files"]["config"] += old
        database.execute("UPDATE tasks SET frozen = ?", (json.dumps(frozen),))
    (listing,) = directory.glob("history/submodules*")
    submodules = json.loads(listing.read_text())
    submodules[0]["git_files"]["config"] += old
    write(listing, json.dumps(submodules))
    configs = [directory / "sandbox/worktree/.git" / name for name in ("config", "modules/sub/config")]
    for path in configs:
        write(path, path.read_text() + old)
    assert len(found_in(user)) == 4
    said = user.ag(*then, "--", "sh", "-c", "git remote -v; git -C sub remote -v").stdout
    assert "CANARY" not in said and "a\thttps://host.test/r (fetch)" in said
    if then[0] == "resume":
        assert "https://x:own@host.test/" in said
    assert set(found_in(user)) == (set() if then[0] == "resume" else set(configs))
