"""Download caches: a task reads no credential or other project in them (P1, P4), and changes them for nobody (P2)."""

import base64
import hashlib
import json
import os

import pytest

from support.backends import choose
from support.user import secret, wait_for, write

MANIFESTS = ("pyproject.toml", "poetry.lock", "package.json", "pnpm-lock.yaml", "yarn.lock", ".yarnrc.yml", "bun.lock")
MANIFESTS += ("go.mod", "Cargo.toml", "pom.xml", "build.gradle", "Gemfile")
DOWNLOADS = (
    ".cache/uv/archive-v0/public/a.py",
    ".cache/pip/http-v2/a",
    ".cache/pypoetry/artifacts/a",
    ".npm/_cacache/content-v2/a",
    ".local/share/pnpm/store/v11/files/a",
    ".cache/yarn/v6/npm-a-1-integrity/a",
    ".yarn/berry/cache/a-npm-1.zip",
    ".bun/install/cache/a@1/a",
    "go/pkg/mod/example.test/a@v1/a",
    ".cargo/registry/cache/a",
    ".m2/repository/org/a/1/a.jar",
    ".gradle/caches/modules-2/a",
    ".gem/ruby/3.1.0/gems/a/a",
)
PRIVATE = (
    *(".cache/uv/git-v0/db/a", ".cache/uv/archive-v0/built/a.py", ".cache/uv/sdists-v9/path/a", ".cache/uv/unknown/a"),
    *(
        ".cache/pip/wheels/a",
        ".cache/pypoetry/virtualenvs/other-12345678-py3.11/a",
    ),
    ".cache/pypoetry/cache/repositories/co/_http_/a",
    *(".npm/_logs/a", ".npm/_cacache/tmp/a", ".local/share/pnpm/store/v11/projects/a", ".cache/pnpm/dlx/a"),
    *(".cache/yarn/v6/npm-own-1-abc/a", ".yarn/berry/cache/own-file-1.zip", ".bun/install/cache/@G@1/a"),
    *("go/pkg/mod/cache/vcs/a", "go/pkg/mod/corp.test/!own@v1/a", "go/pkg/mod/cache/download/corp.test/!own/@v/a"),
    *(".cache/go-build/a", ".cargo/git/db/a", ".m2/repository/com/own/1/own.jar", ".gradle/caches/build-cache-1/a"),
    *(".gem/credentials", ".gem/ruby/3.1.0/bundler/gems/a", ".m2/repository/com/own/maven-metadata-local.xml"),
)


def fill(user, canary=""):
    user.commit(dict.fromkeys(MANIFESTS, ""))
    for path in DOWNLOADS:
        write(user.home / path, "downloaded\n")
    for path in PRIVATE:
        write(user.home / path, canary)
    (link := user.home / ".cache/uv/wheels-v8/pypi/a/1").parent.mkdir(parents=True)
    link.symlink_to("../../../archive-v0/public")
    digest = hashlib.sha512(canary.encode()).digest()
    entry = {"key": "pacote:tarball:file:/own", "integrity": f"sha512-{base64.b64encode(digest).decode()}"}
    write(user.home / ".npm/_cacache/index-v5/aa/bb/packed", f"\nsum\t{json.dumps(entry, separators=',:')}")
    name = digest.hex()
    write(user.home / f".npm/_cacache/content-v2/sha512/{name[:2]}/{name[2:4]}/{name[4:]}", canary)
    entry = f'\nsum\t{{"key":"make-fetch-happen:request-cache:a","metadata":{{"url":"https://a:{canary}@a.test"}}}}'
    write(user.home / ".npm/_cacache/index-v5/aa/bb/fetched", entry)
    user.env["GOPRIVATE"] = "*.test/Own"


@pytest.mark.parametrize("kind", ["jail", pytest.param("gvisor", marks=pytest.mark.slow)])
def test_a_task_has_the_downloads_and_nothing_else_and_poisons_them_only_for_itself(user, kind):
    choose(user, kind)
    fill(user, canary := secret())
    search = f"grep -rlF {canary} ~ --exclude-dir=agentguard || :"
    assert len(user.sh(search).splitlines()) == len(PRIVATE) + 2
    read = f"cd; cat {' '.join(DOWNLOADS)}"
    poison = f"cd; for f in {' '.join(DOWNLOADS)}; do echo poisoned >$f; done"

    assert user.inside(f"{search}; {read}; {poison}", "--name", "t").split() == ["downloaded"] * len(DOWNLOADS)

    assert user.sh(read).split() == user.inside(read).split() == ["downloaded"] * len(DOWNLOADS)
    assert user.ag("resume", "t", "--", "sh", "-c", read).stdout.split() == ["poisoned"] * len(DOWNLOADS)
    named = user.home / ".m2/repository/com/own"
    assert len(user.inside(search, "--read", named).splitlines()) == 2
    explained = (user.ag("policy", "explain", "--json", user.home / path).stdout for path in (DOWNLOADS[0], PRIVATE[0]))
    assert [json.loads(text)["action"] for text in explained] == ["private", "hidden"]
    user.config("filesystem.caches = false")
    assert user.inside("grep -rl downloaded ~ || :") == ""


def test_what_is_hidden_stays_so_when_the_host_makes_it_anew_and_deleted_files_count_as_disk(user):
    user.commit({"go.mod": ""})
    write(user.home / "go/pkg/mod/cache/download/a", "")
    user.config('limits.disk = "20M"')
    user.background(
        "cd ~/go/pkg/mod; echo ready; until test -e ~/signal/go; do sleep 0.05; done; echo listed $(ls cache);"
        "exec 3>big; rm big; head -c 40M /dev/zero >&3; sleep 120",
        *("--read", write(user.home / "signal/a", "").parent),
    )
    write(user.home / "go/pkg/mod/cache/vcs/a", secret())
    write(user.home / "signal/go", "")
    wait_for(lambda: user.show("t")["ended_by"], 90)
    assert user.show("t")["ended_by"] == "limit"
    assert any(subject == "disk" for _, subject in user.alerts())
    assert "listed download\n" in user.ag("logs", "t").stdout
    assert sorted(os.listdir(user.home / "go/pkg/mod")) == ["cache"]


def test_a_repository_cannot_choose_what_is_shown_as_a_cache(user):
    write(user.home / "diary/v1/files/a", canary := secret())
    store = json.dumps({"storeDir": str(user.home / "diary/v1")}, indent=1)
    user.commit({"pnpm-lock.yaml": "", "Gemfile": "", "Cargo.toml": "", "node_modules/.modules.yaml": store})
    user.commit({".bundle/config": f'BUNDLE_PATH: "{user.home}/diary"\n', ".gitignore": "node_modules\n"})
    user.env["UV_CACHE_DIR"] = user.env["GEM_HOME"] = str(user.home)
    search = f"grep -rlF {canary} ~ || :"
    assert user.inside(search) == ""
    user.sh("git rm -rq --cached node_modules; git commit -qm untrack")  # now it is what the user's pnpm has written
    assert user.inside(search) == str(user.home / "diary/v1/files/a")
