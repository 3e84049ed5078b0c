"""Which repositories go over SSH, and the command that reaches them."""

import os
import subprocess
import types

import pytest

from agentguard.git import ssh_remotes
from agentguard.git.command import Git, locate
from agentguard.git.repository import GitSetting
from agentguard.policy import ssh
from agentguard.policy.schema import NetworkPolicy
from agentguard.proxy.git_ssh import parse_arguments

ENV = {"PATH": os.defpath, "GIT_CONFIG_NOSYSTEM": "1", "GIT_SSH_COMMAND": "printf '%s\\n' >&2", "LC_ALL": "C"}


@pytest.mark.parametrize(
    "url",
    [
        "git@Forge.example:me/project.git",
        "work_alias:/srv/git/it's here!.git",
        "ssh://git@host:2222/~ada/a%20b",
        "git+ssh://ada@corp.example@host/x/",
        "ssh://git@[::1]:22/x",
        "ssh://host:/x",
        "git@ssh.dev.azure.com:v3/org/My%20Project/repo",
    ],
)
def test_an_address_is_read_as_git_reads_it_and_gives_the_command_that_git_would_run(url):
    env = {**ENV, "GIT_SSH_VARIANT": "ssh"}
    said = subprocess.run(["git", "ls-remote", url], env=env, cwd="/", capture_output=True, text=True).stderr
    arguments = said.partition("\nfatal:")[0].splitlines()
    asked, service = parse_arguments(arguments)
    assert (asked, service) == (ssh.parse_url(url), "git-upload-pack")
    assert ssh.find(asked, [url], []) == asked
    assert ssh_remotes.command(Git(locate(env), "/", env), asked, service, has_version=True)[-2:] == arguments[-2:]


@pytest.mark.parametrize(
    "url",
    ["https://host/x", "/srv/x", "./a:b", "ext::ssh x", "-oX=y:x", "-l@host:x", "host:-x", "host:", "a`b`:x", "h:a\nb"],
)
def test_other_addresses_are_refused(url):
    with pytest.raises(ValueError, match=r"write USER@HOST|name a repository"):
        ssh.parse_url(url)


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("ssh://git@HOST:22/me/project/", "git@host:me/project.git"),
        ("git@host:me/project2", None),
        ("host:me/project.git", None),
        ("ssh://git@host:2222/me/project.git", None),
        ("ssh://git@host/team/a.git", "git@host:team/a.git"),
        ("git@host:team/.github", "git@host:team/.github"),
        ("git@host:team/a/b", None),
        ("git@host:team/..", None),
        ("git@host:team/$(id)", None),
        ("git@host:srv/a/b", "git@host:/srv/a/b"),
        ("git@host:/srv/a/../../etc", None),
        ("git@host:/srv//a", None),
        ("git@any:/etc/x", "git@any:etc/x"),
        ("git@any:~root/x", None),
        ("git@any:/-x", None),
    ],
)
def test_a_task_chooses_only_what_a_wildcard_stands_for(asked, found):
    patterns = ["git@host:team/*", "ssh://git@host/srv/**", "git@any:**"]
    assert ssh.find(ssh.parse_url(asked), ["git@host:me/project.git"], patterns) == (found and ssh.parse_url(found))


def test_remotes_follow_the_users_rewrites_unless_a_credential_reaches_them():
    config = {
        "remote.a.url": "git@github.com:me/a.git",
        "remote.b.url": "work:b",
        "remote.c.url": "https://corp.example/c",
        "remote.d.url": "https://public.example/d",
        "url.git@corp.example:team/.insteadof": "work:",
        "url.git@corp.example:.pushinsteadof": "https://corp.example/",
    }
    repository = types.SimpleNamespace(config=[GitSetting("", *one) for one in config.items()])
    found = ssh_remotes.find(repository, NetworkPolicy(), [])
    assert found.urls == ["git@github.com:me/a.git", "git@corp.example:team/b", "git@corp.example:c"]
    assert found.rewrites[1:] == [
        ("url.git@corp.example:team/b.insteadOf", "work:b"),
        ("url.git@corp.example:c.pushInsteadOf", "https://corp.example/c"),
    ]
    assert ssh_remotes.find(repository, NetworkPolicy(), ["github.com", "*.example"]).urls == [
        "git@corp.example:team/b"
    ]
    assert ssh_remotes.find(repository, NetworkPolicy(ssh_remotes=False), []) == ([], [])
