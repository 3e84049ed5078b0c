"""Format numbers and states for the task table."""

from agentguard_tui import formatting, pane_render


def test_numbers_fit_their_columns():
    sizes = [formatting.size(number) for number in (0, 999, 1000, 9949, 9950, 999_499, 999_500, 3e12)]
    assert sizes == ["0B", "999B", "1.0k", "9.9k", "10k", "999k", "1.0M", "3.0T"]
    assert [formatting.duration(seconds) for seconds in (-1, 99, 100, 3600, 86400)] == ["0s", "99s", "1m", "1h", "1d"]
    assert formatting.sparkline([0, 0.5, 1], 4, 1) == " ▁▄▇"


def test_a_task_that_was_stopped_at_a_limit_says_so():
    assert formatting.state({"state": "finished", "ended_by": "limit", "exit_code": 137}).plain == "over limit"


def test_a_screen_that_is_too_high_loses_its_longest_gap_first():
    lines = [formatting.plain(line.strip(".")) for line in "a.b....c"]
    fitted = ["".join(line.plain or "." for line in pane_render.without_gaps(lines, rows)) for rows in (9, 5, 1)]
    assert fitted == ["a.b....c", "a.b.c", "abc"]
