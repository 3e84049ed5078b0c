"""Filter out the escape sequences that reach the clipboard or a file."""

import random
import re

import pytest

from agentguard.terminal.osc_filter import OscFilter

HARMLESS = (
    b"plain \xc2\xa9 \xe2\x9c\x9d\x07",
    b"\x1b[1;31m\x1b[?1049h\x1b7\x1b(B\x1b[6n",
    b"\x1b]0;title\x07\x1b]8;;https://a.test\x1b\\link\x1b]8;;\x1b\\\x1b]11;?\x07\x1b]112\x07",
    b"\x1bP+q544e\x1b\\\x1bP0;1q#0~\x1b\\\x1b_Ga=T;AAAA\x1b\\\x1b]1337;File=inline=1:AAAA\x07",
    b"\x1b]1337;File=name=YS5wbmc=;size=3;inline=1;width=50%:AAAA\x07\x1b]9;4;1;50\x07\x1b]9;3 tests failed\x07",
    b"\x1b]1337;MultipartFile=inline=1;size=3\x1b\\\x1b]1337;FilePart=AAAA\x07\x1b]1337;FileEnd\x07",
    b"\x1b_Gi=31,s=1,v=1,a=q,t=d,f=24,z=-1;AAAA\x1b\\\x1b_Ga=d,d=A\x1b\\\x1b]777;notify;a;b\x07\x1b]9;done\x07",
)
HARMFUL = (
    b"\x1b]52;c;DATA\x07",
    b"\x1b]52;c;?DATA\x1b\\",
    b"\x1b]052;c;DATA\x07",
    b"\x1b]5\r2;c;DATA\x07",
    b"\x1b]5522;type=read;DATA\x1b\\",
    b"\x1b]1337;Copy=:DATA\x07",
    b"\x1b]50;CopyToClipboard=DATA\x07",
    b"\x1bPtmux;\x1b\x1b]52;c;DATA\x07\x1b\\",
    b"\x1bP@kitty-cmd{DATA}\x1b\\",
    b"\x1b]0;title\x1b]52;c;DATA\x07",
)
# Each has a terminal save, read, delete or run a file.
USES_A_FILE = (
    b"\x1b]1337;File=name=eC5zaA==:DATA\x07",
    b"\x1b]1337;File=:DATA;inline=1:\x07",
    b"\x1b]1337;File=inline=1;inline=0:DATA\x07",
    b"\x1b]1337;File=inline=10:DATA\x07",
    b"\x1b]1337;File=name=inline=1:DATA\x07",
    b"\x1b]1337;MultipartFile=name=DATA\x07",
    b"\x1b_Ga=T,t=f;DATA\x1b\\",
    b"\x1b_Gt=d,t=t;DATA\x1b\\",
    b"\x1b_Ga=T,t\r=s;DATA\x1b\\",
    b"\x1b_G" + b"a=T," * 300 + b"t=f;DATA\x1b\\",
    b"\x1b]9;7;DATA\x07",
    b"\x1b]777;perl;DATA\x07",
)


def in_pieces(data, rng):
    one, cuts = OscFilter(), sorted(rng.choices(range(len(data) + 1), k=rng.randint(0, 8)))
    return b"".join(one.feed(data[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True))


def test_ordinary_output_passes_unchanged_and_the_rest_is_dropped_however_it_is_cut():
    rng = random.Random(1)
    for _ in range(300):
        before, after = rng.choices(HARMLESS, k=2)
        assert in_pieces(before + after, rng) == before + after
        kept = in_pieces(before + rng.choice(HARMFUL) + b"\x1b[m" + after, rng)
        assert (b"DATA" in kept, kept.startswith(before), kept.endswith(after)) == (False, True, True)


@pytest.mark.parametrize("sequence", USES_A_FILE, ids=range(len(USES_A_FILE)))
def test_a_sequence_that_makes_the_terminal_use_a_file_is_dropped(sequence):
    for cut in range(len(sequence)):
        one = OscFilter()
        kept = one.feed(b"before" + sequence[:cut]) + one.feed(sequence[cut:] + b"after")
        assert kept.replace(b"\x1b\\", b"") == b"beforeafter"


def test_the_8_bit_start_of_a_graphics_command_is_dropped():
    assert OscFilter().feed(b"\xc2\x9fGt=f;DATA") == b"\x1b\\Gt=f;DATA"


def test_a_stray_start_hides_no_later_output():
    assert OscFilter().feed(b"\xc3\xa2\xc2\x80\xc2\x9d 3 failed").endswith(b"\x1b\\ 3 failed")
    assert OscFilter().feed(b"\x1b]junk\n3 failed") == b"\x1b\\\n3 failed"


def test_no_mixture_of_parts_leaves_one_that_a_lenient_terminal_would_take():
    rng = random.Random(2)
    parts = [b"\x1b", b"\x1b]", b"]", b"52;", b"5", b"2", b"0", b"\0", b"\x07", b"\x7f", b"\xc2", b"\x9d", b"\\", b"P"]
    taken = re.compile(rb"(?:\x1b[^ -~]*\]|\xc2\x9d)[0\0\x7f]*5[\0\x7f]*2")
    mixtures = [b"".join(rng.choices(parts, k=8)) for _ in range(20000)]
    assert sum(bool(taken.search(mixture)) for mixture in mixtures) > 100
    assert not [mixture for mixture in mixtures if taken.search(in_pieces(mixture, rng))]
