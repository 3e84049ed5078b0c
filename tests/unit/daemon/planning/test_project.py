"""What of a project's set-up is taken for harmless."""

import os

import pytest

from agentguard.daemon.planning.project import discovery, dotenv, pre_commit, scripts
from agentguard.daemon.planning.project.setup import Project, ProjectSetup
from agentguard.git import gitconfig
from agentguard.git.repository import GitSetting, Repository, read_optional
from agentguard.policy.schema import Policy

from support.user import write

KEY = "Zk3q9XvB7mW2pL8rT5nY"


def project_in(home, settings=(), ignored=()):
    """Its `git` is None, so that starting a process fails the test."""
    root = home / "repo"
    config = tuple(GitSetting(".git/config", key, value) for key, value in settings)
    repository = Repository(None, str(root), f"{root}/.git", ".", "0" * 40, None, None, {}, {}, frozenset(), config, "")
    return Project(repository, Policy(), {"HOME": str(home), "PATH": "/usr/bin:/bin", "MINE": "1"}, ignored=ignored)


def test_a_plain_repository_costs_no_process_and_adds_nothing(tmp_path):
    write(tmp_path / "repo/.git/hooks/pre-commit.sample", "#!/bin/sh\n", 0o755)
    setup = discovery.discover(project_in(tmp_path, ignored=["node_modules"]))
    assert not any(vars(setup).values())


@pytest.mark.parametrize(
    ("name", "command", "why"),
    [
        ("strip", "sed -e 's/ *$//'", None),
        ("indent", "expand -t4 | tr -d '\\r' || cat", None),
        ("own", "~/scripts/plain %f", None),
        ("git-crypt", '"git-crypt" clean', "secret"),
        ("x", "openssl enc -aes-256-cbc -pass file:key", "secret"),
        ("x", "age -r age1abc", "secret"),
        ("x", "~/scripts/wrapper", "secret"),
        ("x", f"sed s/a/b/ --token {KEY}", "secret"),
        ("x", "sed s/$MINE/x/", "your $MINE"),
        ("x", 'tr a-z "$(cat ~/.alphabet)"', "~/.alphabet"),
        ("x", "sed -f .git/rules", ".git/"),
        ("x", "sed s/$(git config my.word)/x/", "git config"),
        ("x", "sed -f rules.local", "rules.local, which is not committed"),
        ("x", "no-such-program", "not on PATH"),
        ("annex", "git-annex smudge --clean -- %f", "your git directory"),
    ],
)
def test_a_filter_runs_inside_only_if_it_needs_nothing_that_stays_out(tmp_path, name, command, why):
    write(tmp_path / "scripts/plain", "#!/bin/sh\nsort\n", 0o755)
    write(tmp_path / "scripts/wrapper", "#!/bin/sh\nexec gpg -e\n", 0o755)
    write(tmp_path / ".alphabet", "n-za-m")
    write(tmp_path / "repo/rules.local", "")
    setup = discovery.discover(project_in(tmp_path, [(f"filter.{name}.clean", command)], ["rules.local"]))
    assert setup.filters == ({} if why else {name: {"clean": command}})
    assert [why in item.why for item in setup.left_out] == ([True] if why else [])
    assert KEY not in repr(setup)


@pytest.mark.parametrize(
    "line",
    [
        "export SLACK_TOKEN={}",
        "X='{}'",
        'password = "{}"',
        "curl -H 'Authorization: Bearer {}' x",
        "curl -u me:{} x",
        "git push https://me:{}@host/x",
        "curl https://hooks.example.test/services/T000/B000/{}",
        "tool --api-key {}",
    ],
)
def test_a_secret_is_taken_out_of_a_script(tmp_path, line):
    assert scripts.without_secrets(project_in(tmp_path), line.format(KEY))[0].count("left-out") == 1
    assert KEY not in scripts.without_secrets(project_in(tmp_path), line.format(KEY))[0]


def test_ordinary_hook_code_stays_as_it_is(tmp_path):
    text = """against=4b825dc642cb6eb9a060e54bf8d69288fbee4904
        TOKEN=$(cat file) KEY="$OTHER" SECRET_FILE=/etc/thing PASS=true
        git diff --cached | grep -E 'password=|AKIA[0-9A-Z]{16}'
        # ID: 138fd403232d2ddd5efb44317e38bf03
        token = line.strip()
        secrets = findings
        echo "Possible secret: please check"
    """
    assert scripts.without_secrets(project_in(tmp_path), text) == (text, False)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("\ufeffexport NODE_ENV=development\r\nPORT = 3000 # was 80\r\n", "export NODE_ENV=development\nPORT=3000\n"),
        ('NAME="My App"\nHOSTS=a.test,b.test\nDIR=./var/log\n', 'NAME="My App"\nHOSTS=a.test,b.test\nDIR=./var/log\n'),
        ("URL=http://127.0.0.1:8000/api\nAUTH_ENABLED=true\n", "URL=http://127.0.0.1:8000/api\nAUTH_ENABLED=true\n"),
        (f"DB_PASSWORD=hunter\nSTRIPE={KEY}\nX=hunter2\n# OLD={KEY}\n", "DB_PASSWORD=\nSTRIPE=\nX=\n"),
        ("A=redis://:p@ss@host:1/0?password=x\nB=https://word@host/1\n", "A=redis://host:1/0\nB=https://host/1\n"),
        (f"A=https://host/{KEY}\n", "A=\n"),
        ('PEM="-----BEGIN\nINNER=word\n-----END"\nNEXT=1\n', 'PEM=""\nNEXT=1\n'),
        ("PEM=-----BEGIN X-----\nABC=\n-----END X-----\nNEXT=1\n", "PEM=\nNEXT=1\n"),
        ("OPEN='never closed\nINNER=word\n", "OPEN=''\n"),
        (f"{KEY}\n{KEY}=\nabcd==\n", ""),
    ],
)
def test_only_harmless_values_stay_in_a_dotenv(tmp_path, given, kept):
    assert dotenv.redacted(project_in(tmp_path), given)[0].partition("\n")[2] == kept


def test_settings_come_without_secrets_and_no_rewrite_leads_away_from_https(tmp_path):
    settings = {
        f"url.https://me:{KEY}@git.test/.insteadof": "git@git.test:",
        f"url.https://{KEY}@github.com/.insteadof": "https://github.com/",
        "url.git@other.test:.insteadof": "https://other.test/",
        "url.git@github.com:me/.insteadof": "me:",
        "url.https://push.test/.pushinsteadof": "git@git.test:",
        "remote.origin.url": "git@git.test:a/b",
        "alias.st": "status -s",
        "alias.api": f"!curl -H 'Authorization: Bearer {KEY}' x",
        "hooks.slacktoken": "word",
        "log.showsignature": "true",
    }
    project = project_in(tmp_path, settings.items())
    setup = discovery.discover(project)
    text = gitconfig.home_files(project.repository, (), (), setup.preferences)[".gitconfig"]
    assert (setup.preferences, len(setup.left_out)) == ([("alias.st", "status -s")], 2)
    assert '[url "https://git.test/"]\n\tinsteadof = "git@git.test:"' in text
    assert '[url "https://github.com/me/"]\n\tinsteadof = "me:"' in text
    assert not any(word in text for word in (KEY, "other.test"))
    assert gitconfig.remote_hosts(project.repository) == ["git.test:443", "push.test:443"]


def test_a_link_to_what_has_no_end_is_read_as_empty(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to(write(tmp_path / "file", "text"))
    assert read_optional(str(tmp_path / "link")) == "text"
    assert read_optional(str(tmp_path / "link"), follow_symlinks=False) == ""
    assert [read_optional(path) for path in (str(tmp_path / "pipe"), "/proc/self/status")] == ["", ""]


def test_the_ignore_file_is_not_read_through_a_link_of_the_checkout(tmp_path, monkeypatch):
    monkeypatch.setattr(gitconfig.lfs, "is_available", lambda _: False)
    project = project_in(tmp_path, [("core.excludesfile", ".gitignore")])
    own = write(tmp_path / "repo/.gitignore", KEY)
    assert KEY in gitconfig.git_files(project.repository, project.env)["info/exclude"]
    own.rename(tmp_path / "diary")
    own.symlink_to(tmp_path / "diary")
    assert KEY not in gitconfig.git_files(project.repository, project.env)["info/exclude"]


def test_only_the_user_can_choose_a_pre_commit_config_outside_the_checkout(tmp_path):
    other = write(tmp_path / "other/config.yaml", "repos:\n- repo: https://git.test/private\n")
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/.pre-commit-config.yaml").symlink_to(other)

    def is_read(hooks, own_hooks, ignored=()):
        pre_commit.add(project_in(tmp_path, ignored=ignored), setup := ProjectSetup(), hooks, own_hooks)
        return "git.test/private" in repr(setup)

    option = f"--config={other}"
    assert is_read(option, option)
    assert is_read("", "", [".pre-commit-config.yaml"])
    assert not is_read(option, "")
    assert not is_read("", "")
