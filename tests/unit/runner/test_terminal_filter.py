import asyncio

import pytest

from agentguard.runner.terminal_filter import BURST_SECONDS, SHARE, CpuBudget, TerminalFilter


def test_a_burst_is_free_and_steady_work_gets_its_share():
    budget, now, used = CpuBudget(0), 0.0, 0.0
    assert budget.charge(BURST_SECONDS, now) == 0
    for _ in range(1000):
        used, now = used + 0.002, now + 0.002
        now += budget.charge(0.002, now)
    assert used / now == pytest.approx(SHARE, rel=0.01)


class Spent:
    def charge(self, seconds, now):
        return 1e-6


def test_a_flood_of_escapes_lets_other_work_run_and_is_filtered_across_slices():
    async def turns_and_output():
        data = b"x" * 2046 + b"\x1b]52;c;eA==\x07y" + b"\x1b" * 20_000
        feeding, turns = asyncio.create_task(TerminalFilter(Spent(), allow_all=False).feed(data)), 0
        while not feeding.done():
            turns += 1
            await asyncio.sleep(0)
        return turns, feeding.result()

    turns, output = asyncio.run(turns_and_output())
    assert turns > 10
    assert output.startswith(b"x" * 2046 + b"\x1b\\y")
