"""What a task adds to its agent's memory reaches the host only by `release`, and exactly as shown."""

import json

import pytest

from agentguard.agents.memory import Memory
from agentguard.agents.path_mapping import slug

from support.agent_setups import plant
from support.user import secret

TOKEN = "ghp_" + "t0ken" * 7


@pytest.fixture
def notes(user):
    """The name of the project's memory in HOME."""
    user.env["ANTHROPIC_API_KEY"] = "made-up-key"
    user.commit({".gitignore": "CLAUDE.local.md\n", "CLAUDE.md": "tracked\n"})
    return f".claude/projects/{slug(str(user.repo))}/memory"


def test_it_is_reported_kept_and_released_and_a_hook_that_links_to_a_secret_brings_nothing(user, notes):
    key, hooks = secret(), {"Stop": [{"hooks": [{"command": "sh ~/.claude/scripts/guard.sh"}]}]}
    plant(user.home, {f"{notes}/MEMORY.md": "one\n", ".claude/CLAUDE.md": f"Use {TOKEN}\n\nBe brief.\n"})
    plant(user.home, {".ssh/id_work": key, ".claude/settings.json": {"hooks": hooks}, ".claude/scripts/other": ""})
    plant(user.repo, {"CLAUDE.local.md": "mine\n"})
    (user.home / ".claude/scripts/guard.sh").symlink_to(user.home / ".ssh/id_work")
    assert user.sh("cat ~/.claude/scripts/guard.sh") == key
    script = f"""test ! -e ~/.claude/scripts/guard.sh; echo two >>~/{notes}/MEMORY.md;
        printf 'é\\r\\n' >~/{notes}/new.md
        echo 'Be kind.' >>~/.claude/CLAUDE.md; echo more >>CLAUDE.local.md; echo {{}} >~/.claude/settings.json
        ln -s /etc/passwd ~/{notes}/link.md"""
    said = user.ag("run", "--name", "t", "--profile", "claude", "--", "sh", "-ec", script).stderr
    assert "Left out ~/.claude/scripts/guard.sh: it may hold a secret" in said
    assert "agentguard release t" in said
    held = {f"~/{notes}/MEMORY.md", f"~/{notes}/new.md", "~/.claude/CLAUDE.md", "CLAUDE.local.md"}
    assert set(user.show("t")["held"]) == held
    assert (user.home / notes / "MEMORY.md").read_text() == "one\n"
    assert "held " in user.ag("rm", "t", status=None).stderr
    assert TOKEN not in (shown := user.ag("diff", "t").stdout)
    assert "+two" in shown

    user.ag("release", "--yes", "t", user.home / notes / "new.md")
    assert (user.home / notes / "new.md").read_bytes() == "é\r\n".encode()
    assert (user.repo / "CLAUDE.local.md").read_text() == "mine\n"
    (user.home / notes / "MEMORY.md").write_text("one\nmeanwhile\n")
    user.ag("release", "--yes", "t", ".")
    assert (user.home / notes / "MEMORY.md").read_text() == "one\nmeanwhile\ntwo\n"
    assert (user.home / ".claude/CLAUDE.md").read_text() == f"Use {TOKEN}\n\nBe brief.\nBe kind.\n"
    assert (user.repo / "CLAUDE.local.md").read_text() == "mine\nmore\n"
    user.ag("resume", "t", "--", "true")
    assert user.show("t")["held"] == []
    user.ag("rm", "t")


@pytest.mark.slow
def test_it_is_held_beside_the_branchs_files_and_an_approval_releases_only_what_it_showed(user, notes):
    plant(user.home, {f"{notes}/old.md": "old\n", f"{notes}/MEMORY.md": "one\n"})
    script = (
        f"cd ~/{notes}; rm old.md; echo two >>MEMORY.md; printf '\\0' >blob; cd -; echo x >>CLAUDE.md; touch .envrc"
    )
    task = user.task(script, "--profile", "claude")
    assert set(task["held"]) == {".envrc", f"~/{notes}/old.md", f"~/{notes}/MEMORY.md"}
    assert [item.partition(":")[0] for item in task["left"]] == [f"~/{notes}/blob"]
    assert [one["name"] for one in json.loads(user.ag("gc", "--json").stdout)["kept"]] == ["t"]
    offers = {one["subject"]: one["id"] for one in user.approvals()}
    (user.home / notes / "MEMORY.md").write_text("changed since\n")
    assert "has changed since" in user.ag("approve", offers[f"~/{notes}/MEMORY.md"], status=None).stderr
    assert (user.home / notes / "MEMORY.md").read_text() == "changed since\n"
    user.ag("release", "--yes", "t", ".envrc", f"~/{notes}/old.md")
    assert not (user.home / notes / "old.md").exists()
    assert ".envrc" in user.files_on("agentguard/t")


@pytest.mark.slow
def test_a_release_does_not_write_through_a_link_of_the_repositorys(user, notes):
    user.task("mkdir -p .claude/agent-memory-local; echo x >.claude/agent-memory-local/a.md", "--profile", "claude")
    (user.repo / ".claude").mkdir()
    (user.home / "elsewhere").mkdir()
    (link := user.repo / ".claude/agent-memory-local").symlink_to(user.home / "elsewhere")
    assert "it leads to" in user.ag("release", "--yes", "t", ".", status=None).stderr
    assert not [*(user.home / "elsewhere").iterdir()]
    link.unlink()
    user.ag("release", "--yes", "t", ".")
    assert (link / "a.md").read_text() == "x\n"


def test_a_guest_can_name_only_files_of_memory():
    memory = Memory(places=["~/.claude/*.md", "~/.claude/rules", "CLAUDE.local.md"])
    assert all(map(memory.covers, ["~/.claude/CLAUDE.md", "~/.claude/rules/a/b.md", "CLAUDE.local.md"]))
    others = ["~/.bashrc", "~/.claude/rules/../../.bashrc", "~/.claude/hooks/a.md", "/etc/x", "~/.claude/rules/a\n.md"]
    others += ["~/.claude/rules/.git/config", "~/.claude/rules-2/a.md", "~/.claude/rules//a", "~/.claude/rules/a.json"]
    assert not any(map(memory.covers, others))
