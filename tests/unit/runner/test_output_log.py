"""A task's stored output."""

from agentguard.protocol import frames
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
