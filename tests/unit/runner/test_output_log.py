"""A task's stored output."""

import resource

from agentguard.protocol import frames
from agentguard.runner.alerts import Alerts
from agentguard.runner.command import alert_of_lost_output
from agentguard.runner.output_log import OutputReader, OutputWriter


def test_a_new_reader_goes_on_from_any_position_and_reports_a_gap_once(tmp_path):
    writer = OutputWriter(str(tmp_path), 1000)
    for number in range(100):
        writer.append(frames.STDOUT, b"%10d" % number)
    writer.close()
    reader = OutputReader(str(tmp_path))
    whole, positions = zip(*((frame, reader.position) for frame in reader.frames()), strict=True)
    assert (b"was dropped" in whole[0][1], int(whole[-1][1]), len({segment for segment, _ in positions})) == (
        True,
        99,
        2,
    )
    for count, position in enumerate(positions, 1):
        assert tuple(OutputReader(str(tmp_path), position).frames()) == whole[count:]


def test_output_that_cannot_be_stored_raises_one_alert_and_tears_no_frame(tmp_path):
    writer, alerts = OutputWriter(str(tmp_path), 1_000_000), Alerts(listed := [], lambda _: None)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        for payload in (b"first", bytes(200), bytes(200), b"last"):
            writer.append(frames.STDOUT, payload)
            alert_of_lost_output(writer, alerts, "1M")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        writer.close()
    assert [(one.detail, one.count) for one in listed] == [
        ("some of its output could not be stored: File too large", 1)
    ]
    assert [payload for _, payload in OutputReader(str(tmp_path)).frames()] == [b"first", b"last"]
