"""Hooks and filters run only inside, show a task no secret, and cannot spoil its export."""

import pytest

from support.user import secret, write


def test_a_hooks_link_to_a_secret_and_a_secret_in_a_hook_stay_outside(user):
    key, hooks = secret(), user.repo / ".git/hooks"
    write(user.home / ".ssh/id", f"#!/bin/sh\n# {key}\n", 0o755)
    plain = write(user.home / "notes/token", key, 0o755)
    write(user.home / ".tokens.sh", f"export X={key}\n")
    (user.repo / "tracked").symlink_to(write(user.home / "private/script", f"#!/bin/sh\n# {key}\n", 0o755))
    user.commit({})
    for name, target in {"pre-push": user.home / ".ssh/id", "post-merge": plain, "pre-rebase": "../../tracked"}.items():
        (hooks / name).symlink_to(target)
    (hooks / "pre-commit.d").symlink_to(plain.parent)
    write(hooks / "data", key)
    script = f"#!/bin/sh\nAPI_TOKEN={key}\necho ran $API_TOKEN\ncat .git/hooks/data ~/.tokens.sh ~/.ssh/id || true\n"
    write(hooks / "pre-commit", script, 0o755)
    search = "grep -Rls 'canary-[0-9a-f]' .git/hooks ~/.ssh ~/notes ~/private ~/.tokens.sh || true"
    assert len(user.sh(search).split()) >= 10
    done = user.ag("run", "--name=t", "sh", "-ec", f"git commit -qm x --allow-empty; {search}")
    assert (done.stdout, "ran left-out" in done.stderr, key in done.stderr) == ("", True, False)
    named = {item["what"] for item in user.show("t")["left_out"]}
    assert named >= {
        ".git/hooks/pre-push",
        ".git/hooks/post-merge",
        "a secret in .git/hooks/pre-commit",
        "~/.tokens.sh",
    }
    assert key not in user.ag("show", "t", "--json").stdout + next(user.data.glob("tasks/*/frozen.json")).read_text()


def use_script_filter(user):
    write(user.repo / "clean.sh", "#!/bin/sh\ntr a-z A-Z\n", 0o755)
    user.commit({".gitattributes": "*.up filter=up\n"})
    user.git("config", "filter.up.clean", "./clean.sh")


def test_rewritten_hooks_and_filters_neither_run_on_the_host_nor_break_the_export(user):
    use_script_filter(user)
    marker = user.place / "fired"
    for name in ("post-index-change", "reference-transaction", "post-checkout"):
        write(user.repo / ".git/hooks" / name, "#!/bin/sh\n", 0o755)
    spoil = f"printf '#!/bin/sh\\ntouch {marker} spoiled; exit 1\\n' | tee clean.sh .git/hooks/p*-* .git/hooks/ref*"
    task = user.task(f"echo a > a.up; git add .; git commit -qm a; echo b > b.up; touch work; {spoil}")
    assert user.files_on("agentguard/t") - user.files_on("main") == {"a.up", "work"}
    assert (user.git("show", "agentguard/t:a.up"), task["held"]) == ("A", ["clean.sh"])
    assert "the file b.up, on which the git filter up fails" in [item.partition(":")[0] for item in task["left"]]
    user.ag("merge", "t")
    assert not marker.exists()
    user.ag("rm", "t", status=125)
    user.ag(
        "resume", "t", "--", "sh", "-ec", "! .git/hooks/post-checkout; rm spoiled; git show main:clean.sh > clean.sh"
    )
    assert user.git("show", "agentguard/t:b.up") == "B"


@pytest.mark.slow
def test_a_filter_that_never_ends_costs_only_its_own_files(user):
    use_script_filter(user)
    task = user.task("printf '#!/bin/sh\\nsetsid sleep 999 & sleep 999\\n' > clean.sh; touch a.up b.up work")
    assert user.files_on("agentguard/t") - user.files_on("main") == {"work"}
    assert [item.split(": ")[1][:8] for item in task["left"]] == ["it takes"] * 2


def test_hooks_that_the_repository_supplies_bring_in_nothing_of_the_users(user):
    private = write(user.home / "scripts/private", f"#!/bin/sh\necho {(word := secret()[:12])}\n", 0o755)
    write(user.repo / "hooks/pre-commit", "#!/bin/sh\necho ran; ~/scripts/private || true\n", 0o755)
    (user.repo / "hooks/post-commit").symlink_to(private)
    user.commit({})
    user.sh("rm -r .git/hooks; ln -s ../hooks .git/hooks")
    commit = "git commit -qm x --allow-empty 2>&1"
    assert user.sh(commit).split() == ["ran", word, word]
    said = user.inside(commit, "--name=t")
    assert (said.startswith("ran"), word in said) == (True, False)
    assert [item["what"] for item in user.show("t")["left_out"]] == ["hooks/post-commit"]
