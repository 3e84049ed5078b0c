"""A terminal's output as text."""

from agentguard.runner.transcript import render


def test_a_redrawn_line_is_there_once_and_scrolled_lines_are_kept():
    lines = [f"line {number}" for number in range(100)]
    output = "".join(f"spinning\r\x1b[K\x1b[1m{line}\x1b[0m\r\n" for line in lines)
    assert render(output.encode()).splitlines() == lines


def test_the_alternate_screen_is_kept_and_no_sequence_passes():
    output = "before\x1b[?1049h\x1b[3;3Hin\x1b]52;c;eA==\x07side\u202e\x1b[?1049lafter"
    assert render(output.encode()).split() == ["before", "inside\\u202e", "after"]
