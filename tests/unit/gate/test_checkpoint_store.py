"""Which checkpoints are dropped to make room."""

import datetime

import pytest

from agentguard.errors import AgentGuardError
from agentguard.gate.checkpoint_store import Checkpoint, choose_evictions


def test_automatic_ones_thin_out_and_never_displace_those_that_are_kept():
    def at(minute, size=1, kept=False):
        time = datetime.datetime(2026, 1, 1) + datetime.timedelta(minutes=minute)
        return Checkpoint(
            number=minute, time=time, cause="auto", tip="", head="", parent=minute - 1, bytes=size, kept=kept
        )

    have = []
    for minute in range(1, 1001):
        new = at(minute, kept=minute == 123)
        going = choose_evictions(have, new, 20, 100, ())
        have = [*(one for one in have if one.number not in going), new]
    numbers = [one.number for one in have]
    assert len(numbers) == 20
    assert {123, 999, 1000} <= set(numbers)
    assert all(any(low <= 1000 - number < 4 * low for number in numbers) for low in (1, 4, 16, 64, 256))
    assert choose_evictions(have, at(1001, size=99), 20, 100, ()) == set(numbers) - {123}
    with pytest.raises(AgentGuardError, match="no room"):
        choose_evictions(have, at(1001, size=100), 20, 100, ())
