"""Shorten and redact a command for the audit log."""

from agentguard.runner.exec_policy import for_the_log


def test_a_password_at_the_place_where_a_command_is_cut_stays_out_of_the_log():
    assert for_the_log(["curl", "https://ada:hunter2@example.test/", "more"], 24) == ["curl", "https://example.tes"]
