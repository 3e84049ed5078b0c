"""Parse durations and sizes."""

import pytest

from agentguard.policy import values


def test_durations():
    same = ["5400", "90m", "1h30m", "1h 30m", "1H30M", "1.5h", " 90 min ", "1 hour and 30 minutes", "1:30:00", "30m1h"]
    assert {text: values.seconds(text) for text in same} == dict.fromkeys(same, 5400)
    assert list(map(values.seconds, ["500ms", ".5s", "1w1d", "2 days, 1 sec"])) == [0.5, 0.5, 8 * 86400, 172801]


@pytest.mark.parametrize("text", ["", "0", "0h0m", "-5m", "1:30", "1h30", "1,5h", "1h1h", "1 month", "1e3", "inf", "m"])
def test_a_duration_that_would_be_a_guess_is_refused(text):
    with pytest.raises(ValueError, match="such as 90s"):
        values.seconds(text)


def test_sizes():
    same = ["512M", "512m", "512 MB", "512Mi", "512MiB", ".5G", "0.5 gb", " 512 megabytes ", "536870912B", "524288k"]
    assert {text: values.size(text) for text in same} == dict.fromkeys(same, 512 << 20)
    assert [values.share(text, 1000) for text in ("50 %", "12.5%", "100%")] == [500, 125, 1000]
    for text in ("512", "1,5G", "1,024M", "2 bits", "G", "-1G", "0%", "101%"):
        with pytest.raises(ValueError, match="write a"):
            values.share(text, 1000)
