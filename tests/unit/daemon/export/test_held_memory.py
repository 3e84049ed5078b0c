"""Through which links a release of memory writes."""

import os

import pytest

from agentguard.agents.memory import Known, Memory
from agentguard.daemon.export.held_memory import _link_objection

from support.user import write


@pytest.mark.parametrize(
    ("name", "is_allowed"), [("new/SKILL.md", True), ("own/new.md", True), ("own/a/b.md", True), ("own/out/x", False)]
)
def test_a_new_file_goes_only_through_a_link_that_the_tasks_copy_came_through(tmp_path, name, is_allowed):
    skill = write(tmp_path / "src/own/SKILL.md", "")
    for folder in ("dotfiles/skills", ".claude", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / ".claude/skills").symlink_to(tmp_path / "dotfiles/skills")
    (tmp_path / "dotfiles/skills/own").symlink_to(skill.parent)
    (skill.parent / "out").symlink_to(tmp_path / "elsewhere")
    memory = Memory(places=["~/.claude/skills"], known={"~/.claude/skills/own/SKILL.md": Known([], None, str(skill))})
    path = f"{tmp_path}/.claude/skills/{name}"
    objection = _link_objection(memory, f"~/.claude/skills/{name}", path, os.path.realpath(path))
    assert objection == (None if is_allowed else f"it leads to {tmp_path}/elsewhere/x")
