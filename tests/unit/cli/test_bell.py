"""The bell and the title are written only between a task's escape sequences."""

import random

from agentguard.cli.bell import Bell

PIECES = [
    *(b"a", b"\r", b"\x07", b"\\", "é".encode(), "€".encode(), "😀".encode()),
    *(b"\x1b[1;38;2;10;20;30m", b"\x1b[?2026h", b"\x1b[2 q", b"\x1b7", b"\x1b(B", b"\x1b%G", b"\x1b\\"),
    *(b"\x1b]0;title\x07", b"\x1b]8;;http://a.test/\x1b\\", b"\x1b]\x07", b"\x1b]52;c;" + b"QUJD" * 1200 + b"\x07"),
    *(b"\x1bPq#0\x07~\x1b\\", b"\x1b_Gf=1;AA\x1b\\", b"\x1bkname\x1b\\", b"\x1bP\x1b\\", b"\x1bP\x1b\x1b\\ab\x1b\\"),
    b"\x1bPtmux;\x1b\x1b]52;c;AA\x1b\x1b\\\x1b\\",
]


def test_it_rings_at_the_first_gap_between_sequences_however_the_output_is_cut():
    chance = random.Random(1)
    for _ in range(300):
        pieces = chance.choices(PIECES, k=8)
        stream = b"".join(pieces)
        gaps = {len(b"".join(pieces[:count])) for count in range(9)}
        bell, position = Bell(), 0
        while position < len(stream):
            step = chance.choice((1, 1, 2, 3, 5, 9)) if stream[position : position + 20].count(b"QUJD") < 4 else 997
            bell.feed(stream[position : (position := min(position + step, len(stream)))])
            bell.set("t", ring=True)
            assert bool(bell.due()) == (position in gaps), (pieces, position)
