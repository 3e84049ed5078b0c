"""Format numbers and states for the task table."""

from agentguard_tui import formatting


def test_numbers_fit_their_columns():
    sizes = [formatting.size(number) for number in (0, 999, 1000, 9949, 9950, 999_499, 999_500, 3e12)]
    assert sizes == ["0B", "999B", "1.0k", "9.9k", "10k", "999k", "1.0M", "3.0T"]
    assert [formatting.duration(seconds) for seconds in (-1, 99, 100, 3600, 86400)] == ["0s", "99s", "1m", "1h", "1d"]
    assert formatting.sparkline([0, 0.5, 1], 4, 1) == " ▁▄▇"


def test_a_task_that_was_stopped_at_a_limit_says_so():
    assert formatting.state({"state": "finished", "ended_by": "limit", "exit_code": 137}).plain == "over limit"
