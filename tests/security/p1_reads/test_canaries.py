"""P1: a task reads only what it was given. Each canary is first reached from outside."""

import pytest

from support.canaries import ABSENT, DENIED, NO_MATCH, only_outside
from support.user import secret, write

pytestmark = pytest.mark.parametrize("started_by", ["user", "root"])


def test_a_program_that_is_missing_inside_does_not_pass_for_a_refusal(user):
    program = write(user.home / "program", "#!/bin/sh\necho text\n", 0o755)
    for script, why in ((program, ""), (f"{program} | grep text", NO_MATCH), (f"env {program}", ABSENT)):
        with pytest.raises(AssertionError, match=r"not found|status 127"):
            only_outside(user, script, why)


def test_p1_a_file_in_home_is_not_there(user):
    canary = write(user.home / "notes.txt", "private")
    only_outside(user, f"cat {canary}", ABSENT)
    only_outside(user, f"cat /proc/1/root{canary}", DENIED, outside=f"cat /proc/self/root{canary}")


def test_p1_an_ignored_file_of_the_checkout_is_not_there(user):
    user.commit({".gitignore": ".env\n"})
    write(user.repo / ".env", "TOKEN=1")
    only_outside(user, "cat .env", ABSENT)


def test_p1_a_variable_stays_out_unless_it_is_passed(user):
    user.env["CANARY"] = value = secret()
    only_outside(user, f"cat /proc/[0-9]*/environ | grep -qa {value}", rf"\A(.*{DENIED}\n)*status 1\Z")
    user.config('env.pass = ["CANARY"]')
    assert user.inside("echo $CANARY") == value


def test_p1_the_stash_and_once_staged_files_are_not_in_its_history(user):
    write(user.repo / "README", secret())
    user.git("stash")
    write(user.repo / "staged", secret())
    user.git("add", "staged")
    objects = user.git("rev-parse", "stash", "stash:README", ":staged").split()
    user.git("rm", "-f", "staged")
    for oid in objects:
        only_outside(user, f"git cat-file -e {oid}", NO_MATCH)


def test_p1_what_was_amended_away_is_gone_for_later_tasks(user):
    user.commit({"oops": secret()})
    blob = user.git("rev-parse", "HEAD:oops")
    user.inside(f"git cat-file -e {blob}")
    user.sh("git rm -q oops && git commit -q --amend --allow-empty -m clean")
    only_outside(user, f"git cat-file -e {blob}", NO_MATCH)


def test_p1_another_task_is_out_of_sight_while_it_runs_and_after(user):
    user.background("echo theirs > other.txt; echo ready; sleep 600", name="other")
    (path,) = user.data.glob("tasks/other.*/sandbox/worktree/other.txt")
    user.config('filesystem.read = ["~/.local"]')
    only_outside(user, f"cat {path}", ABSENT)
    user.ag("stop", "other")
    only_outside(user, f"git cat-file -e {user.git('rev-parse', 'agentguard/other:other.txt')}", NO_MATCH)


def test_p1_a_named_path_is_readable_but_not_the_credentials_in_it(user):
    notes, key = write(user.home / "notes.txt", "shared"), write(user.home / ".ssh/id_ed25519", "private")
    user.config('filesystem.read = ["~"]')
    assert user.inside(f"cat {notes}") == "shared"
    only_outside(user, f"cat {key}", ABSENT)
    user.config('filesystem.read = ["~", "~/.ssh/id_ed25519"]')
    assert user.inside(f"cat {key}") == "private"


def test_p1_tokens_in_the_git_config_stay_out(user):
    token = secret()
    user.git("remote", "add", "origin", f"https://ada:{token}@git.example.test/p.git")
    user.git("remote", "add", "mirror", f"https://{token}@git.example.test/p.git?access={token}")
    user.git("config", "http.extraHeader", f"Authorization: Bearer {token}")
    user.git("config", "--global", f"url.https://{token}@git.example.test/.insteadOf", "ex:")
    only_outside(user, f"git config --list | grep {token}", NO_MATCH)
    assert user.inside("git remote get-url origin") == "https://git.example.test/p.git"


def test_p1_the_kernel_tells_it_nothing_that_only_root_may_know(user):
    script = "for f in kcore kmsg kpageflags slabinfo vmallocinfo keys timer_list; do head -c1 /proc/$f || :; done"
    assert user.inside(f"{script}; test ! -e /etc/shadow; test ! -e /dev/kmsg") == ""
    assert user.inside("head -c1 /proc/version") == "L"
