"""A notice about the user's set-up is printed once for each repository."""

from agentguard.daemon.state.printed_notices import PrintedNotices
from agentguard.daemon.state.task import GateState, Task, now
from agentguard.protocol.left_out import LeftOut

ENV = {"what": ".env", "why": "git ignores it", "fix": "--carry .env"}
EVERYTHING = {"notices": ["The kernel is old.", "Its port is 80."], "left_out": [ENV]}


def start(data_dir, repository="/repo", *more):
    fields = {"name": "t", "command": [], "profile": "", "backend": "", "base": None, "directory": ""}
    task = Task(**fields, repository=repository, created=now(), gate_state=GateState(), notices=["The kernel is old."])
    task.add_run_notices("Its port is 80.")
    task.leave_out([LeftOut(**ENV), LeftOut(**ENV), *more])
    printed = PrintedNotices(str(data_dir), task)
    new = printed.new()
    printed.record()
    assert task.public()["notices"] == EVERYTHING["notices"] and task.public()["left_out"][0] == ENV
    return new


def test_only_what_is_new_or_about_this_run_is_printed_again(tmp_path):
    assert start(tmp_path) == EVERYTHING
    assert start(tmp_path) == {"notices": ["Its port is 80."], "left_out": []}
    assert start(tmp_path, "/repo", LeftOut("a", "b"))["left_out"] == [{"what": "a", "why": "b", "fix": ""}]
    assert start(tmp_path, "/other") == EVERYTHING


def test_a_damaged_file_is_made_again(tmp_path):
    start(tmp_path)
    next((tmp_path / "notices").iterdir()).write_text("{")
    assert start(tmp_path) == EVERYTHING
    assert start(tmp_path)["left_out"] == []
